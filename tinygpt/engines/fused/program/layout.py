"""The operations of a program, and the records through which the engine describes one to the kernel."""

from enum import IntEnum, auto

from tinygpt.engines.fused.float32.layout import CALL, FLOAT, INT, MATRIX, MUON_SCRATCH, OPTIMIZER, QUERY_BLOCK
from tinygpt.engines.fused.records import array, pointer, record


class Op(IntEnum):
    """The inputs are a, b, c and d, and the first output is y. A truth value is 1 or 0."""

    # Functions of one row. A second output, if there is one, gets the slope.
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    RSQRT = auto()
    SQUARE = auto()
    ABS = auto()
    ROUND = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    ERF = auto()
    SIGMOID = auto()
    SILU = auto()
    GELU = auto()
    GELU_TANH = auto()
    RELU = auto()

    # Functions of up to four rows, which can add to y.
    COPY = auto()
    DETACH = auto()  # a copy that no gradient passes through
    NEGATE = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    MULTIPLY_NEGATED = auto()
    MULTIPLY_ADD = auto()  # a · b + c
    ADD_PRODUCTS = auto()  # a · b + c · d
    SUBTRACT_PRODUCTS = auto()
    DIVIDE = auto()
    LESS = auto()
    EQUAL = auto()
    WHERE = auto()  # b where a, and else c
    MASK = auto()  # b where a, and else nothing: it then leaves y untouched if it accumulates
    UNLESS = auto()  # the same, where not a
    RAISE = auto()  # y becomes the greater of y and a
    DROP = auto()  # dropout of the share `number`, from the random stream `detail`

    # Other work on lists of rows.
    SUM = auto()  # of each run of len(a) / len(y) rows
    MAX = auto()
    PICK = auto()  # y[t] = a[b[t]], or 0 where b[t] is negative
    UNPICK = auto()  # y[b[t]] += a[t]
    SPREAD = auto()  # y[t] = a[0]
    COLLECT = auto()  # y[0] += the sum of a
    INTEGER = auto()  # the operation `detail`, in `number` bits, on integers that are each `DIGITS` rows
    RESULT = auto()  # write a to the call's results
    RANGE = auto()  # widen the audit's range number `detail` by a, where b and c; without −∞ if `number`
    REPORT = auto()  # write a[0] as the step's figure number `detail`

    # Work on matrices. layers.py shows the operands of each.
    LINEAR = auto()  # y = a · b + c; or with the transpose of the weights a, if `detail`
    WEIGHT_GRADIENT = auto()
    BIAS_GRADIENT = auto()
    LOOKUP = auto()  # each column of y is row b of the table a
    TABLE_GRADIENT = auto()
    STANDARDIZE = auto()  # layer norm if `detail`, or else RMS norm, with the epsilon `number`
    STANDARDIZE_BACKWARD = auto()
    CROSS_ENTROPY = auto()
    ATTEND = auto()  # one head of causal attention
    ATTEND_BACKWARD = auto()
    # In each window, these three compute the positions t of `span`. Their keys j start at the position `detail`.
    SCORE = auto()  # y[j, t] = Σ a[i, key j] · b[i, t]
    MIX = auto()  # y[i, t] = Σ a[i, key j] · b[j, t]
    FLIP = auto()  # y[j, t] = a[t, key j], counting the rows of a from the start of `span`

    @property
    def has_slope(self) -> bool:
        return self < Op.COPY

    @property
    def is_elementwise(self) -> bool:
        return self <= Op.DROP


class IntegerOp(IntEnum):
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()


DIGITS, DIGIT_BITS = 6, 12
"""A 64-bit integer is held as floats, in this many signed digits. Up to 4,096 of them add up exactly."""

MOST_OUTPUTS, MOST_INPUTS = 4, 9

# Instructions before `Op.LINEAR` use the first three fields, and the others the last.
OPERAND = record(
    addresses=pointer(INT),  # of its rows
    count=INT,
    mask=INT,  # column t is read at t & mask, so that a narrow row repeats
    matrix=MATRIX,
)

INSTRUCTION = record(
    op=INT,
    columns=INT,
    accumulate=INT,
    takes_turn=INT,  # whether groups add to a shared value here: see threads.py
    detail=INT,
    number=FLOAT,
    span=array(INT, 2),  # its first position, which is a multiple of 16, and its end
    outputs=array(OPERAND, MOST_OUTPUTS),
    inputs=array(OPERAND, MOST_INPUTS),
)

# The instructions of one phase of a step, which run once or for each group.
PHASE = record(first=INT, end=INT, is_per_group=INT)

MODEL = record(
    context=INT,
    pitch=INT,
    group_windows=INT,
    dropout=FLOAT,  # 1, or 0 to drop nothing
    dropout_seed=INT,
    dropout_steps=INT,
    phases=pointer(PHASE),
    query_blocks=pointer(QUERY_BLOCK),
    optimizer=OPTIMIZER,
    call=CALL,
)

# One thread's own memory. The fields that the GPT kernel's has too are described there.
WORKER = record(
    task=INT,
    group=INT,
    turn=INT,
    step=INT,
    first_window=INT,
    windows=INT,
    dropout_key=INT,
    instructions=pointer(INSTRUCTION),
    inputs=MATRIX,  # `Graph.inputs`
    variance=MATRIX,
    lane_sums=MATRIX,
    d_scores=MATRIX,
    dropped=MATRIX,
    powers_by_query=MATRIX,
    d_scores_by_query=MATRIX,
    lows=MATRIX,
    highs=MATRIX,
    muon=MUON_SCRATCH,
)
