"""The records through which the engine describes a GPT and its buffers to the kernel. memory.py fills them in.

Every weight matrix is stored [rows, width].
"""

from tinygpt.engines.fused.float32.layout import CALL, FLOAT, INT, MATRIX, MUON_SCRATCH, OPTIMIZER, QUERY_BLOCK
from tinygpt.engines.fused.records import pointer, record

FEEDFORWARDS = ("linear", "gelu-tanh", "gelu", "relu", "relu-squared", "swiglu")
LINEAR, GELU_TANH, GELU, RELU, RELU_SQUARED, SWIGLU = range(len(FEEDFORWARDS))

# The weights, which all threads share. A vector is a matrix of one row.
PARAMETER = record(value=MATRIX, gradient=MATRIX)
AFFINE = record(weight=PARAMETER, bias=PARAMETER)
LAYER = record(
    **dict.fromkeys(("norm1", "convolution1", "qkv", "attention"), AFFINE),
    **dict.fromkeys(("norm2", "convolution2", "expand", "gate", "contract"), AFFINE),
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
    score_divisor=FLOAT,
    head_scale=FLOAT,  # of the head's input, under muP
    attention_dropout=FLOAT,
    residual_dropout=FLOAT,
    dropout_seed=INT,
    dropout_steps=INT,  # taken before this call
    token=PARAMETER,
    previous=PARAMETER,
    pairs=PARAMETER,
    position=PARAMETER,
    layers=pointer(LAYER),
    norm_final=AFFINE,
    head=AFFINE,
    cosines=MATRIX,  # rotary positions: [pair, token]
    sines=MATRIX,
    query_blocks=pointer(QUERY_BLOCK),
    mask=MATRIX,  # [key, query] for each query block: 0 where the query sees the key, and −∞ elsewhere
    columns=MATRIX,  # 0, 1, 2, … along the token axis
    neighbours=MATRIX,  # how many tokens of its window stand before each token, and in a second row how many after
    optimizer=OPTIMIZER,
    call=CALL,
)

# What the forward pass keeps for the backward pass.
NORM_TAPE = record(
    unit=MATRIX,  # the output before the scale and the bias
    inverse_deviation=MATRIX,
    convolved=MATRIX,
)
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

# One thread's own memory. `d_x` is the gradient of the loss by `x`.
WORKER = record(
    task=INT,
    group=INT,
    turn=INT,  # how many turns this group has taken
    used=INT,  # the group's tokens, without padding
    has_unscored=INT,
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
    scored=MATRIX,  # 1 for a target that is scored; 0 for one that is not, and for padding
    losses=MATRIX,
    shifts=MATRIX,  # what the softmax subtracts from the logits
    loss_factors=MATRIX,
    lows=MATRIX,  # [audited activation, lane]
    highs=MATRIX,
    muon=MUON_SCRATCH,
)
