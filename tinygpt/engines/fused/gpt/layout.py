"""The records through which the engine describes a model, its buffers and a call to the kernel.

Every size is a run-time value, so one compilation serves all shapes. memory.py fills these in.

Activations are [feature, token], so a lane of a vector is a token. The kernel works on a *group* of whole windows at
a time, side by side along the token axis. Every weight matrix is stored [rows, width].
"""

import numpy as np

from tinygpt.engines.fused.records import array, pointer, record

LANES = 16
TOKEN_MULTIPLE = 64
"""A group's token axis is padded to a multiple of this."""
LEAST_WEIGHT_BLOCK = 48
"""On any CPU, the kernel works on at least this many rows of a weight matrix at once."""

FEEDFORWARDS = ("linear", "gelu-tanh", "gelu", "relu", "relu-squared", "swiglu")
LINEAR, GELU_TANH, GELU, RELU, RELU_SQUARED, SWIGLU = range(len(FEEDFORWARDS))

# What a call does with its windows.
TRAIN, DIFFERENTIATE, EVALUATE, PREDICT, AUDIT = range(5)

INT, FLOAT = np.int64, np.float64

# A view of float32 values: see matrices.py. What a model lacks, such as a bias, has no rows.
MATRIX = record(address=np.uint64, stride=INT, rows=INT, columns=INT)

# The weights, which all threads share. A vector is a matrix of one row.
PARAMETER = record(value=MATRIX, gradient=MATRIX)
AFFINE = record(weight=PARAMETER, bias=PARAMETER)
LAYER = record(norm1=AFFINE, qkv=AFFINE, attention=AFFINE, norm2=AFFINE, expand=AFFINE, gate=AFFINE, contract=AFFINE)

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
    windows=pointer(np.int32),  # [window, context + 1] tokens
    steps=INT,
    batch_starts=pointer(INT),  # each step's first window, and then the end of the last step's
    groups=INT,  # in the largest batch
    rates=pointer(FLOAT),
    losses=pointer(FLOAT),  # each step's mean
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

MODEL = record(
    context=INT,
    group_windows=INT,
    heads=INT,
    layer_count=INT,
    feedforward=INT,
    centered=INT,  # layer norm, or else RMS norm
    qk_norm=INT,
    norm_epsilon=FLOAT,
    attention_dropout=FLOAT,
    residual_dropout=FLOAT,
    dropout_seed=INT,
    dropout_steps=INT,  # taken before this call
    token=PARAMETER,
    position=PARAMETER,
    layers=pointer(LAYER),
    norm_final=AFFINE,
    head=AFFINE,
    cosines=MATRIX,  # rotary positions: [pair, token]
    sines=MATRIX,
    query_blocks=pointer(QUERY_BLOCK),
    mask=MATRIX,  # [key, query] for each query block: 0 where the query sees the key, and −∞ elsewhere
    columns=MATRIX,  # 0, 1, 2, … along the token axis
    optimizer=OPTIMIZER,
    call=CALL,
)

# What the forward pass keeps for the backward pass.
NORM_TAPE = record(unit=MATRIX, inverse_deviation=MATRIX)  # `unit` is the output before the scale and the bias
LAYER_TAPE = record(
    norm1=NORM_TAPE,
    qkv=MATRIX,  # after their norm and rotation
    qk_inverse_deviation=MATRIX,  # [2 × heads, token]
    powers=MATRIX,  # like `mask`, for each head: a softmax weight is its power times the query's `inverse_total`
    inverse_total=MATRIX,  # [head, token]
    attended=MATRIX,
    norm2=NORM_TAPE,
    hidden=MATRIX,
    slope=MATRIX,  # of `hidden` by the output of `expand`
    gate_slope=MATRIX,
)

MUON_SCRATCH = record(update=MATRIX, spare=MATRIX, gram=MATRIX, factor=MATRIX, product=MATRIX, temporary=MATRIX)

# One thread's own memory. `d_x` is the gradient of the loss by `x`.
WORKER = record(
    task=INT,
    group=INT,
    turn=INT,  # how many turns this group has taken
    used=INT,  # the group's tokens, without padding
    training=INT,
    auditing=INT,
    probe=INT,  # the audited activation that comes next
    dropout_key=INT,
    inputs=pointer(INT),
    targets=pointer(INT),
    tape=pointer(LAYER_TAPE),
    norm_final=NORM_TAPE,
    residual=MATRIX,  # in the backward pass, its gradient
    normed=MATRIX,
    branch=MATRIX,  # what a layer adds to the residual, under dropout; or its gradient
    d_narrow=MATRIX,  # [width, token]
    d_wide=MATRIX,  # the gradient of `qkv` or of `hidden`
    by_token=MATRIX,  # [token, width]
    variance=MATRIX,
    lane_sums=MATRIX,  # [feature, lane]
    d_scores=MATRIX,  # [key, query] of one query block
    dropped=MATRIX,  # that block's powers after dropout
    powers_by_query=MATRIX,  # [query, key] for each block of keys, of one head
    d_scores_by_query=MATRIX,
    logits=MATRIX,
    losses=MATRIX,
    shifts=MATRIX,  # what the softmax subtracts from the logits
    loss_factors=MATRIX,
    lows=MATRIX,  # [audited activation, lane]
    highs=MATRIX,
    muon=MUON_SCRATCH,
)
