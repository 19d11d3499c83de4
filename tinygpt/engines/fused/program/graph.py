"""A model as instructions over values, before anything has a place in memory.

A value is a matrix. In an *activation* a column is a token of the group, and each thread has its own. All other values
are shared: parameters, constants, what is computed from those once in a step, and totals over the batch.

An operand is a list of rows, which may come from any values, in any order and with repeats. So slicing, transposing,
joining and broadcasting features take no instruction. Rows are named by addresses in a virtual space, in which each
value has a range of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.arena import padded_stride
from tinygpt.engines.fused.float32.grouping import Grouping, round_up
from tinygpt.engines.fused.float32.layout import LANES, TOKEN_MULTIPLE
from tinygpt.engines.fused.program.layout import Op

Addresses = NDArray[np.int64]

NARROW = TOKEN_MULTIPLE
"""The width of a row that stands for itself repeated, as one that holds a single weight in every lane."""
ACTIVATION = 1 << 62
"""The bit that marks an activation's addresses."""
_RANGE_BITS = 34
_MOST_WASTE, _FREE_ROWS = 4, 2000
"""A model may compute so many times the columns that it uses, and so many further rows."""


class Untraceable(Exception):
    """The kernel cannot do what the model does. The message says what that is, and begins with a verb."""


class Kind(Enum):
    ACTIVATION = auto()
    SHARED = auto()
    CONSTANT = auto()
    PARAMETER = auto()
    """A parameter or its gradient. The engine owns their memory."""


def numbers_of(addresses: Any) -> Any:
    """The `Value.number` of each of these addresses."""
    return (addresses & (ACTIVATION - 1)) >> _RANGE_BITS


def offsets_of(addresses: Any) -> Any:
    """How many floats each lies after its value's start. A shifted row may begin before it."""
    return (addresses & (2**_RANGE_BITS - 1)) - 2 ** (_RANGE_BITS - 1)


@dataclass(eq=False)
class Value:
    number: int
    kind: Kind
    rows: int
    columns: int
    stride: int
    has_gradient: bool = False
    data: NDArray[Any] | None = None
    """A constant's."""
    name: tuple[str, str] | None = None
    """A parameter's, and "value" or "gradient"."""

    @cached_property
    def addresses(self) -> Addresses:
        """Of its rows."""
        middle = (2 * self.number + 1) << (_RANGE_BITS - 1)  # of its range, to leave room for shifted rows
        start = middle + (ACTIVATION if self.kind is Kind.ACTIVATION else 0)
        return start + self.stride * np.arange(self.rows)

    @cached_property
    def whole(self) -> "Operand":
        return Operand(self.addresses, self.columns)


@dataclass(frozen=True, eq=False)
class Operand:
    """Rows of one width. Either all of them belong to activations or none does."""

    addresses: Addresses
    columns: int

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, rows: Any) -> "Operand":
        return Operand(self.addresses[rows], self.columns)

    @cached_property
    def numbers(self) -> list[int]:
        return sorted(set(numbers_of(self.addresses).tolist()))

    @property
    def is_activation(self) -> bool:
        return bool(self.addresses[0] & ACTIVATION)

    def same_as(self, other: "Operand | None") -> bool:
        return other is not None and len(self) == len(other) and bool((self.addresses == other.addresses).all())


@dataclass(eq=False)
class Instruction:
    """`layout.Op` says what each operation makes of these fields. An optional operand may be None."""

    op: Op
    outputs: list[Any]
    inputs: list[Any]
    detail: int = 0
    number: float = 0.0
    span: tuple[int, int] = (0, 0)
    accumulate: bool = False
    """Whether it adds to its outputs."""

    @property
    def operands(self) -> list[Operand]:
        return [it for it in (*self.outputs, *self.inputs) if it is not None]

    @cached_property
    def is_per_group(self) -> bool:
        """Whether it runs for each group of windows. Otherwise it runs once in a step."""
        return any(it.is_activation for it in self.operands)


@dataclass
class Graph:
    """Windows lie side by side, each `pitch` columns after the last, so that no vector holds tokens of two."""

    context: int
    grouping: Grouping
    traced_windows: int
    has_unscored: bool = False
    """Whether some targets may be `UNSCORED`."""
    values: list[Value] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    records_gradients: bool = True
    """Off where PyTorch's autograd is."""

    def __post_init__(self) -> None:
        self.pitch, self.tokens = self.grouping.context, self.grouping.tokens
        column = np.arange(self.tokens)
        self.window_starts = column - column % self.pitch
        is_token = (column % self.pitch < self.context) & (column < self.grouping.windows * self.pitch)
        self.positions = np.where(is_token, column % self.pitch, -1)
        """Each column's position in its window, and −1 for padding."""
        self.inputs = self.value(Kind.ACTIVATION, 4, self.tokens)
        """The kernel fills these rows: the tokens, their targets, each one's share of the batch, and its share of the
        scored targets. Padding has no share."""
        self.shares = self.inputs.whole[[2]]
        self._constants: dict[bytes, int] = {}
        self._masks: dict[bytes, Operand] = {}
        self._columns_computed = self._columns_used = 0

    def value(self, kind: Kind, rows: int, columns: int, stride: int = 0, **fields: Any) -> Value:
        stride = stride or padded_stride(columns)
        self.values.append(Value(len(self.values), kind, rows, columns, stride, **fields))
        return self.values[-1]

    def like(self, operand: Operand, rows: int | None = None) -> Operand:
        """A new value with rows of the same sort."""
        kind = Kind.ACTIVATION if operand.is_activation else Kind.SHARED
        return self.value(kind, rows or len(operand), round_up(operand.columns, NARROW)).whole

    def constant(self, rows: NDArray[Any]) -> Operand:
        """Rows of numbers, or of int32 places. Each is stored once, so that layers share their tables in the cache."""
        rows = np.ascontiguousarray(rows, None if rows.dtype == np.int32 else np.float32)
        keys = [row.tobytes() for row in rows]
        if new := {key: index for index, key in enumerate(keys) if key not in self._constants}:
            value = self.value(Kind.CONSTANT, len(new), rows.shape[1], data=rows[list(new.values())].view(np.float32))
            self._constants.update(zip(new, value.addresses.tolist(), strict=True))
        return Operand(np.array([self._constants[key] for key in keys]), rows.shape[1])

    def filled(self, number: float, rows: int) -> Operand:
        return self.constant(np.full((1, NARROW), number, np.float32))[np.zeros(rows, int)]

    def attention_mask(self, bias: NDArray[Any]) -> Operand:
        """A bias [query, key] as `Op.ATTEND` takes it."""
        if (key := bias.tobytes()) not in self._masks:
            mask = self.grouping.mask(np.pad(bias, (0, self.pitch - self.context)))
            self._masks[key] = self.value(Kind.CONSTANT, *mask.shape, data=mask).whole
        return self._masks[key]

    def count_work(self, rows: int, positions: int) -> None:
        """Refuse a model that would leave most lanes idle, since PyTorch is then the quicker."""
        self._columns_computed += rows * self.context
        self._columns_used += rows * positions
        if self._columns_computed > _MOST_WASTE * self._columns_used + _FREE_ROWS * self.context:
            raise Untraceable("works on a few positions at a time, as a loop over time does")

    def has_gradient(self, operand: Operand | None) -> bool:
        return operand is not None and any(self.values[number].has_gradient for number in operand.numbers)

    def add(self, op: Op, outputs: Sequence[Operand | None], *inputs: Operand | None, **fields: Any) -> Operand:
        """Append an instruction, and return its first output."""
        self.instructions.append(instruction := Instruction(op, list(outputs), list(inputs), **fields))
        if self.records_gradients and op not in _WITHOUT_GRADIENT and any(map(self.has_gradient, inputs)):
            self.values[instruction.outputs[0].numbers[0]].has_gradient = True
        first: Operand = instruction.outputs[0]
        return first

    def is_matrix(self, operand: Operand) -> bool:
        """Whether its rows are evenly spaced rows of one value, whose vectors hold nothing of other rows."""
        value, steps = self.values[operand.numbers[0]], np.diff(operand.addresses)
        if len(operand.numbers) > 1 or (steps != steps[:1]).any() or (steps <= 0).any() or (steps % value.stride).any():
            return False
        end = offsets_of(operand.addresses[0]) % value.stride + operand.columns
        is_padded = end == value.columns and end - operand.columns + round_up(operand.columns, LANES) <= value.stride
        return bool(end <= value.columns and (operand.columns % LANES == 0 or is_padded))


_WITHOUT_GRADIENT = {Op.DETACH, Op.LESS, Op.EQUAL, Op.ROUND, Op.MAX, Op.RAISE, Op.INTEGER}
