"""The records through which an engine describes a call and the optimizer to a float32 kernel.

Activations are [feature, token], so a lane of a vector is a token. A kernel works on a *group* of whole windows at a
time, side by side along the token axis. Every size is a run-time value, so one compilation serves all shapes.
"""

import numpy as np

from tinygpt.engines.fused.records import array, pointer, record

LANES = 16
TOKEN_MULTIPLE = 64
"""A group's token axis is padded to a multiple of this."""
LEAST_WEIGHT_BLOCK = 48
"""On any CPU, the kernel works on at least this many rows of a weight matrix at once."""

# What a call does with its windows. MEASURE takes a model's own metrics.
TRAIN, DIFFERENTIATE, EVALUATE, PREDICT, AUDIT, MEASURE = range(6)

INT, FLOAT = np.int64, np.float64

# A view of float32 values: see matrices.py. What a model lacks, such as a bias, has no rows.
MATRIX = record(address=np.uint64, stride=INT, rows=INT, columns=INT)

# Attention takes sixteen queries at a time. Their keys run from `first_key` to their own last token.
QUERY_BLOCK = record(
    first_key=INT,
    keys=INT,
    offset=INT,  # of its rows in `mask`, and in one head's `powers`
    # The backward pass also takes the same sixteen tokens as keys:
    queries=INT,  # how many queries read them, from the block's first token on
    query_offset=INT,  # of those queries' rows in `powers_by_query` and `d_scores_by_query`
)

# A part of a tensor that one thread updates. Under Muon it is a whole matrix, and `first_moment` is its momentum.
SHARD = record(
    value=MATRIX,
    gradient=MATRIX,
    tied_gradient=MATRIX,  # the share of the gradient that comes through a tied head
    first_moment=MATRIX,
    second_moment=MATRIX,
    rate=FLOAT,  # as a multiple of the step's
    decay=FLOAT,
    muon_scale=FLOAT,  # Muon's step size over its learning rate; 0 under Adam
)

OPTIMIZER = record(
    shards=pointer(SHARD),
    shard_count=INT,
    steps=INT,  # taken before this call
    beta1=FLOAT,
    beta2=FLOAT,
    epsilon=FLOAT,
    decoupled=INT,  # whether decay shrinks the weights, as in AdamW, or is added to the gradient
    clip=FLOAT,  # 0: none
    muon_momentum=FLOAT,
)

# A number that threads wait on, alone in its cache line.
COUNTER = record(value=INT, padding=array(INT, 7))

CALL = record(
    mode=INT,
    windows=pointer(np.int32),  # [window, 2, context] inputs and targets; a negative target is not scored
    steps=INT,
    batch_starts=pointer(INT),  # each step's first window, and then the end of the last step's
    scored=pointer(INT),  # how many targets each step scores
    tasks=INT,  # in a step, before its update
    phases=pointer(INT),  # each task's
    phase_starts=pointer(INT),  # for each task, the first of its phase
    rates=pointer(FLOAT),
    losses=pointer(FLOAT),  # each step's mean; a program adds a row of the same length for each further figure
    squares=pointer(FLOAT),  # TRAIN: [step, shard] sums of the gradient's squares
    results=pointer(np.float32),  # EVALUATE: [window, context] losses. PREDICT: [window, position, token] logits.
    first_position=INT,  # PREDICT: the positions wanted
    positions=INT,
    diverged=INT,
    threads=INT,
    claimed=pointer(COUNTER),  # tasks
    finished=pointer(COUNTER),
    turns=pointer(COUNTER),  # see threads.py
    yield_core=INT,  # the addresses of the C library's `sched_yield` and `usleep`
    sleep=INT,
)

MUON_SCRATCH = record(update=MATRIX, spare=MATRIX, gram=MATRIX, factor=MATRIX, product=MATRIX, temporary=MATRIX)
