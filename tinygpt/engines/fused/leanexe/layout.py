"""The model's sizes, and the one block of memory that the engine and the kernel share.

Each layout is a NumPy record. Python reads it as `memory["weights"]["query"]` and the kernel as
`memory.weights.query`. A last axis of LANES holds one value for each of the eight windows that are worked on at once.
Axes over positions have room for the longest context, so every offset is a constant; what a run does not touch
stays zero and costs no memory.
"""

import numpy as np

from tinygpt.engines.fused.records import Shape, array, record

VOCABULARY = 256
WIDTH = 4
HEADS = 2
HIDDEN = 8
MAX_CONTEXT = 1024

LANES = 8
TILE = 4  # positions that attend together, sharing each load of a key and a value

# In the audit's order.
ACTIVATIONS = (
    "embedding",
    "norm1_variance",
    "norm1",
    "query",
    "key",
    "value",
    "scores",
    "attended",
    "residual1",
    "norm2_variance",
    "norm2",
    "gelu_input",
    "gelu_output",
    "residual2",
    "norm_final_variance",
    "norm_final",
    "logits",
)


def weight_shapes(context: int) -> dict[str, Shape]:
    """The model's tensors, in the checkpoint's order, which is also the order in which the matrices are drawn."""
    return {
        "token": (VOCABULARY, WIDTH),
        "position": (context, WIDTH),
        "query": (WIDTH, WIDTH),
        "key": (WIDTH, WIDTH),
        "value": (WIDTH, WIDTH),
        "attention": (WIDTH, WIDTH),
        "expand": (WIDTH, HIDDEN),
        "contract": (HIDDEN, WIDTH),
        "head": (WIDTH, VOCABULARY),
        "attention_bias": (WIDTH,),
        "expand_bias": (HIDDEN,),
        "contract_bias": (WIDTH,),
        "head_bias": (VOCABULARY,),
        "norm1_scale": (WIDTH,),
        "norm1_bias": (WIDTH,),
        "norm2_scale": (WIDTH,),
        "norm2_bias": (WIDTH,),
        "norm_final_scale": (WIDTH,),
        "norm_final_bias": (WIDTH,),
    }


_SHAPES = weight_shapes(MAX_CONTEXT)
_OUTSIDE_BLOCK = ("norm_final_scale", "norm_final_bias", "head", "head_bias", "token", "position")
_BLOCK = [name for name in _SHAPES if name not in _OUTSIDE_BLOCK]

# The block's weights lead, in step with LANE_GRADIENTS. `position` is last, so the part in use has no gaps.
PARAMETERS = record(**{name: _SHAPES[name] for name in (*_BLOCK, *_OUTSIDE_BLOCK)})
LANE_GRADIENTS = record(**{name: (*_SHAPES[name], LANES) for name in _BLOCK})
PARAMETERS_BESIDE_POSITION = PARAMETERS.itemsize // 8 - MAX_CONTEXT * WIDTH

FEATURES = (WIDTH, LANES)

# What a normalization keeps for its backward pass. `unit` is its output before the scale and the bias.
NORM = record(unit=FEATURES, inverse_deviation=(LANES,))

# What the layers after attention keep of one position, for their backward pass and the audit.
TAPE = record(
    residual1=FEATURES,
    norm2=NORM,
    gelu_input=(HIDDEN, LANES),
    gelu_output=(HIDDEN, LANES),
    gelu_slope=(HIDDEN, LANES),
    residual2=FEATURES,
    norm_final=NORM,
)

# Attention streams through several arrays at once. Spare positions let it read one ahead, and keep the streams from
# falling in the same sets of the cache.
STAGGERED = MAX_CONTEXT + 5
BY_HEAD = (HEADS, STAGGERED, WIDTH // HEADS, LANES)

ATTENTION = record(
    causal_mask=(TILE, TILE),  # by key, then query: 1 where the query sees the key
    # Of every position of the eight windows:
    query=(MAX_CONTEXT, *FEATURES),
    key=BY_HEAD,
    value=BY_HEAD,
    d_query=(MAX_CONTEXT, *FEATURES),
    d_key=BY_HEAD,
    d_value=BY_HEAD,
    # Of the current tile. A softmax weight is its `power` times `inverse_total`.
    powers=(HEADS, TILE, STAGGERED, LANES),
    inverse_total=(HEADS, TILE, LANES),
    attended=(TILE, *FEATURES),
    d_attended=(TILE, *FEATURES),
)

HEAD = record(
    # Of the step: the final normalization's scale and bias, the head and its bias as one matrix, and its gradient.
    folded=(WIDTH, VOCABULARY),
    d_folded=(WIDTH, VOCABULARY),
    # Of the current position, by window:
    powers=(LANES, VOCABULARY),
    partial_sums=(LANES, WIDTH, LANES),
    inputs=FEATURES,
    shift=(LANES,),
    factors=FEATURES,
    original=array(np.int64, LANES),  # the first of the neighbouring windows with the same input
    distinct=array(np.int64, LANES),
)

MEMORY = record(
    weights=PARAMETERS,
    gradients=PARAMETERS,
    first_moment=PARAMETERS,
    second_moment=PARAMETERS,
    decay=PARAMETERS,  # each weight's weight decay
    lane_gradients=LANE_GRADIENTS,
    head=HEAD,
    attention=ATTENTION,
    tape=array(TAPE, TILE),
    # Of every position of the eight windows:
    tokens=array(np.uint8, MAX_CONTEXT + LANES, LANES),
    embedding=(MAX_CONTEXT, *FEATURES),
    d_embedding=(MAX_CONTEXT, *FEATURES),
    norm1=array(NORM, MAX_CONTEXT),
    losses=(MAX_CONTEXT, LANES),
    ranges=record(**{name: record(low=FEATURES, high=FEATURES) for name in ACTIVATIONS}),
    token_counts=array(np.int64, VOCABULARY),
    lane_numbers=(LANES,),
    adam=record(beta1=(), beta2=(), epsilon=(), clip=(), decays=np.int64, decoupled=np.int64),  # clip 0: none
    beta_powers=(2,),  # each beta to the number of steps taken
    context=np.int64,
)
