"""The model on a group of eight windows, one to a lane: forward, and forward with backward.

A first pass makes every position's query, key and value. Then each tile of positions goes forward to its loss and
straight back to attention, so little is kept. A last pass takes the gradients on to the embeddings.
"""

from tinygpt.engines.fused.leanexe.attention import (
    SCORE_SCALE,
    attend,
    attend_backward,
    load_heads,
    needs_guard,
    store_heads,
)
from tinygpt.engines.fused.leanexe.head import cross_entropy, cross_entropy_backward
from tinygpt.engines.fused.leanexe.layers import (
    gelu,
    linear,
    linear_backward,
    rescale,
    rescale_backward,
    standardize,
    standardize_backward,
)
from tinygpt.engines.fused.leanexe.layout import LANES, TILE, WIDTH
from tinygpt.engines.fused.leanexe.moves import add_outer, gather, load, project, scatter_add, spread, store
from tinygpt.engines.fused.primitives import Pointer, Reference, Vectors, compiled, inlined
from tinygpt.engines.fused.vectors import absolute, at_least, filled, sum_lanes


@compiled
def read_windows(memory: Reference, tokens: Pointer, starts: Pointer, first: int, count: int, length: int) -> None:
    """Fill `tokens` from the group that begins at window `first`. Lanes past the last window repeat it."""
    for lane in range(LANES):
        start = starts[min(first + lane, count - 1)]
        for position in range(length):
            memory.tokens[position][lane] = tokens[start + position]


@compiled
def embed(memory: Reference) -> bool:
    """From the tokens to the queries, keys and values. Say whether their softmax must subtract its maximum."""
    w, attention = memory.weights, memory.attention
    largest_query = largest_key = filled(WIDTH, 0.0)
    for t in range(memory.context):
        embedding = gather(w.token, memory.tokens[t]) + spread(w.position[t])
        norm1 = rescale(standardize(embedding, memory.norm1[t]), w.norm1_scale, w.norm1_bias)
        query, key = project(norm1, w.query, 0.0), project(norm1, w.key, 0.0)
        store(memory.embedding[t], embedding)
        store(attention.query[t], query)
        store_heads(attention.key, t, key)
        store_heads(attention.value, t, project(norm1, w.value, 0.0))
        largest_query, largest_key = at_least(largest_query, absolute(query)), at_least(largest_key, absolute(key))
    return needs_guard(largest_query, largest_key)


@compiled
def embed_backward(memory: Reference) -> None:
    """Finish the backward pass, and clear `d_key` and `d_value` for the next group."""
    w, d, attention = memory.weights, memory.lane_gradients, memory.attention
    for t in range(memory.context):
        d_query, d_key = load(attention.d_query[t]) * SCORE_SCALE, load_heads(attention.d_key, t) * SCORE_SCALE
        d_value = load_heads(attention.d_value, t)
        store_heads(attention.d_key, t, filled(WIDTH, 0.0))
        store_heads(attention.d_value, t, filled(WIDTH, 0.0))
        unit = load(memory.norm1[t].unit)
        norm1 = rescale(unit, w.norm1_scale, w.norm1_bias)
        add_outer(d.query, norm1, d_query)
        add_outer(d.key, norm1, d_key)
        add_outer(d.value, norm1, d_value)
        d_norm1 = project(d_value, w.value.T, project(d_key, w.key.T, project(d_query, w.query.T, 0.0)))
        d_unit = rescale_backward(d_norm1, unit, w.norm1_scale, d.norm1_scale, d.norm1_bias)
        d_embedding = load(memory.d_embedding[t]) + standardize_backward(d_unit, memory.norm1[t])
        scatter_add(memory.gradients.token, memory.tokens[t], d_embedding)
        d_position = memory.gradients.position[t]
        d_position[0] += sum_lanes(d_embedding[0])
        d_position[1] += sum_lanes(d_embedding[1])
        d_position[2] += sum_lanes(d_embedding[2])
        d_position[3] += sum_lanes(d_embedding[3])


@compiled
def feed_forward(memory: Reference, first: int) -> None:
    """Take a tile from attention to the standardized input of the head, on the tape.

    Each stage has its own loop, so that the CPU overlaps one position's square root or division with the next's.
    """
    w, positions = memory.weights, min(TILE, memory.context - first)
    for i in range(positions):
        tape, attended = memory.tape[i], load(memory.attention.attended[i])
        residual1 = load(memory.embedding[first + i]) + linear(attended, w.attention, w.attention_bias)
        store(tape.residual1, residual1)
        standardize(residual1, tape.norm2)
    for i in range(positions):
        tape = memory.tape[i]
        norm2 = rescale(load(tape.norm2.unit), w.norm2_scale, w.norm2_bias)
        store(tape.gelu_input, linear(norm2, w.expand, w.expand_bias))
    for i in range(positions):
        tape = memory.tape[i]
        gelu_output, gelu_slope = gelu(load(tape.gelu_input))
        store(tape.gelu_output, gelu_output)
        store(tape.gelu_slope, gelu_slope)
    for i in range(positions):
        tape = memory.tape[i]
        store(tape.residual2, load(tape.residual1) + linear(load(tape.gelu_output), w.contract, w.contract_bias))
    for i in range(positions):
        standardize(load(memory.tape[i].residual2), memory.tape[i].norm_final)


@inlined
def feed_forward_backward(
    w: Reference, d: Reference, d_unit_final: Vectors, attended: Vectors, tape: Reference
) -> tuple[Vectors, Vectors]:
    """The gradients by `embedding`, through the residuals alone, and by `attended`."""
    d_residual2 = standardize_backward(d_unit_final, tape.norm_final)
    d_gelu_output = linear_backward(d_residual2, load(tape.gelu_output), w.contract, d.contract, d.contract_bias)
    unit = load(tape.norm2.unit)
    norm2 = rescale(unit, w.norm2_scale, w.norm2_bias)
    d_norm2 = linear_backward(d_gelu_output * load(tape.gelu_slope), norm2, w.expand, d.expand, d.expand_bias)
    d_unit = rescale_backward(d_norm2, unit, w.norm2_scale, d.norm2_scale, d.norm2_bias)
    d_residual1 = d_residual2 + standardize_backward(d_unit, tape.norm2)
    return d_residual1, linear_backward(d_residual1, attended, w.attention, d.attention, d.attention_bias)


@compiled
def forward(memory: Reference, guard_head: bool) -> None:
    """The forward pass, which fills `losses`."""
    guard_attention = embed(memory)
    for first in range(0, memory.context, TILE):
        attend(memory.attention, first, guard_attention)
        feed_forward(memory, first)
        for t in range(first, min(first + TILE, memory.context)):
            unit = load(memory.tape[t - first].norm_final.unit)
            store(memory.losses[t], cross_entropy(memory.head, unit, memory.tokens[t + 1], guard_head))


@compiled
def forward_backward(memory: Reference, guard_head: bool, d_loss: Vectors) -> None:
    """Both passes: fill `losses`, and add the gradients of the losses, weighted by `d_loss`."""
    w, d, attention = memory.weights, memory.lane_gradients, memory.attention
    guard_attention = embed(memory)
    for first in range(0, memory.context, TILE):
        attend(memory.attention, first, guard_attention)
        feed_forward(memory, first)
        for i in range(TILE):
            t, tape = first + i, memory.tape[i]
            if t >= memory.context:
                store(attention.d_attended[i], 0.0)
                continue
            unit, targets = load(tape.norm_final.unit), memory.tokens[t + 1]
            store(memory.losses[t], cross_entropy(memory.head, unit, targets, guard_head))
            d_unit = cross_entropy_backward(memory.head, unit, targets, d_loss)
            d_embedding, d_attended = feed_forward_backward(w, d, d_unit, load(attention.attended[i]), tape)
            store(memory.d_embedding[t], d_embedding)
            store(attention.d_attended[i], d_attended)
        attend_backward(attention, first)
    embed_backward(memory)
