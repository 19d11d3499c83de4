"""Causal self-attention, forward and backward, from a layer's queries, keys and values.

It takes one head and sixteen queries at a time. Scores are [key, query], so a softmax runs down the rows. A mask hides
the future, and the other windows of the group.
"""

import math

import numpy as np

from tinygpt.engines.fused.gpt.audit import probe, widen
from tinygpt.engines.fused.gpt.dropout import dropout_factors, subkey
from tinygpt.engines.fused.gpt.elementary import LOG2_E, exp2
from tinygpt.engines.fused.gpt.layout import LANES
from tinygpt.engines.fused.gpt.matrices import (
    STRIP,
    STRIP_TOKENS,
    Matrix,
    columns_of,
    load_down,
    rows_of,
    store_down,
    strip_at,
    transpose_square,
    vector_at,
)
from tinygpt.engines.fused.gpt.narrow_products import KEY_TILE, add_product, multiply_narrow
from tinygpt.engines.fused.gpt.norm import standardize, standardize_backward
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import at_least, filled, fma, max_rows, sqrt, stack, sum_rows

QUERY, KEY, VALUE = range(3)


@compiled
def _head(model: Reference, qkv: Matrix, part: int, head: int) -> Matrix:
    """One head's queries, keys or values, as [feature, token]."""
    size = qkv.rows // (3 * model.heads)
    return rows_of(qkv, (part * model.heads + head) * size, size)


@compiled
def _rotate(model: Reference, x: Matrix, direction: float) -> None:
    """Rotary positions: turn each pair of features of the queries and keys by its angle; back if `direction` is −1."""
    cosines, sines = model.cosines, model.sines
    for pair in range(cosines.rows):
        for t in range(0, x.columns, STRIP_TOKENS):
            cosine, sine = strip_at(cosines, pair, t), strip_at(sines, pair, t) * direction
            for head in range(2 * model.heads):
                i = 2 * (head * cosines.rows + pair)
                first, second = strip_at(x, i, t), strip_at(x, i + 1, t)
                x[i, t], x[i + 1, t] = fma(-second, sine, first * cosine), fma(first, sine, second * cosine)


@compiled
def _attend_head(model: Reference, worker: Reference, tape: Reference, head: int, dropout_key: int) -> None:
    queries, keys = _head(model, tape.qkv, QUERY, head), _head(model, tape.qkv, KEY, head)
    values = _head(model, tape.qkv, VALUE, head)
    attended, mask = rows_of(tape.attended, head * values.rows, values.rows), model.mask
    scale = LOG2_E / sqrt(float(values.rows))
    share = model.attention_dropout if worker.training else 0.0
    for t in range(0, queries.columns, LANES):
        block = model.query_blocks[t // LANES]
        first, count, offset = block.first_key, block.keys, block.offset
        powers = rows_of(tape.powers, head * mask.rows + offset, count)

        largest = filled(1, np.float32(-math.inf))
        for k in range(0, count, KEY_TILE):
            tile_keys = columns_of(keys, first + k, KEY_TILE).T
            scores = add_product(load_down(mask, offset + k, 0, KEY_TILE), tile_keys, columns_of(queries, t, LANES))
            store_down(powers, k, 0, scores)
            largest = at_least(largest, max_rows(scores))

        total = filled(1, np.float32(0))
        for k in range(0, count, STRIP):
            power = exp2(load_down(powers, k, 0, STRIP) - largest, scale)
            store_down(powers, k, 0, power)
            total = sum_rows(stack(total, power))
        inverse_total = 1.0 / total
        tape.inverse_total[head, t] = inverse_total

        if share:
            dropped = rows_of(worker.dropped, 0, count)
            for k in range(count):
                dropped[k, 0] = vector_at(powers, k, 0) * dropout_factors(dropout_key, offset + k, share)
            powers = dropped
        # Dividing the output by the total is less work than dividing every power.
        multiply_narrow(columns_of(attended, t, LANES), columns_of(values, first, count), powers, False)
        for i in range(attended.rows):
            attended[i, t] = vector_at(attended, i, t) * inverse_total


@compiled
def _attend_head_backward(
    model: Reference, worker: Reference, tape: Reference, head: int, dropout_key: int, d_all: Matrix, d_qkv: Matrix
) -> None:
    queries, d_queries = _head(model, tape.qkv, QUERY, head), _head(model, d_qkv, QUERY, head)
    keys, d_keys = _head(model, tape.qkv, KEY, head), _head(model, d_qkv, KEY, head)
    values, d_values = _head(model, tape.qkv, VALUE, head), _head(model, d_qkv, VALUE, head)
    size, share = values.rows, model.attention_dropout
    attended, d_attended = rows_of(tape.attended, head * size, size), rows_of(d_all, head * size, size)
    powers_by_query, d_scores_by_query = worker.powers_by_query, worker.d_scores_by_query
    scale = 1 / sqrt(float(size))

    for t in range(0, queries.columns, LANES):
        block = model.query_blocks[t // LANES]
        first, count, offset = block.first_key, block.keys, block.offset
        powers = rows_of(tape.powers, head * model.mask.rows + offset, count)
        d_scores = rows_of(worker.d_scores, 0, count)

        # A softmax's backward pass subtracts the weighted mean of its weights' gradients, which is this dot product.
        inverse_total, mean = vector_at(tape.inverse_total, head, t), filled(1, np.float32(0))
        for i in range(size):
            d_sum = vector_at(d_attended, i, t) * inverse_total
            d_attended[i, t] = d_sum
            mean = fma(d_sum, vector_at(attended, i, t), mean)
        shift = mean * -scale

        for k in range(0, count, KEY_TILE):
            tile_values = columns_of(values, first + k, KEY_TILE).T
            d_powers = add_product(filled(KEY_TILE, np.float32(0)), tile_values, columns_of(d_attended, t, LANES))
            if share:
                store_down(d_scores, k, 0, d_powers)
            else:
                store_down(d_scores, k, 0, fma(d_powers, scale, shift) * load_down(powers, k, 0, KEY_TILE))
        if share:
            dropped = rows_of(worker.dropped, 0, count)
            for k in range(count):
                factors, power = dropout_factors(dropout_key, offset + k, share), vector_at(powers, k, 0)
                d_scores[k, 0] = fma(vector_at(d_scores, k, 0) * factors, scale, shift) * power
                dropped[k, 0] = power * factors
            powers = dropped

        multiply_narrow(columns_of(d_queries, t, LANES), columns_of(keys, first, count), d_scores, False)
        for k in range(0, count, LANES):
            row = model.query_blocks[(first + k) // LANES].query_offset + t - (first + k)
            transpose_square(powers_by_query, row, powers, k)
            transpose_square(d_scores_by_query, row, d_scores, k)

    # The gradients of keys and values are sums over queries, so here a lane is a key.
    for t in range(0, keys.columns, LANES):
        block = model.query_blocks[t // LANES]
        count, offset = block.queries, block.query_offset
        d_scores, powers = rows_of(d_scores_by_query, offset, count), rows_of(powers_by_query, offset, count)
        multiply_narrow(columns_of(d_keys, t, LANES), columns_of(queries, t, count), d_scores, False)
        multiply_narrow(columns_of(d_values, t, LANES), columns_of(d_attended, t, count), powers, False)


@compiled
def _audit(model: Reference, worker: Reference, qkv: Matrix) -> None:
    """Show the queries, keys and values, and then all scores within each window, masked or not."""
    width, context = qkv.rows // 3, model.context
    for part in range(3):
        probe(model, worker, rows_of(qkv, part * width, width))
    scores = worker.d_scores
    for head in range(model.heads):
        queries, keys = _head(model, qkv, QUERY, head), _head(model, qkv, KEY, head)
        for window in range(worker.used // context):
            first = window * context
            for t in range(first & -LANES, first + context, LANES):
                for k in range(first & -LANES, first + context, KEY_TILE):
                    tile_keys, zeros = columns_of(keys, k, KEY_TILE).T, filled(KEY_TILE, np.float32(0))
                    store_down(scores, k, 0, add_product(zeros, tile_keys, columns_of(queries, t, LANES)))
                own, factor = rows_of(scores, first, context), 1 / sqrt(float(keys.rows))
                widen(model, worker, own, max(first - t, 0), min(first + context - t, LANES), factor)
    worker.probe += 1


@compiled
def attend(model: Reference, worker: Reference, tape: Reference, dropout_key: int) -> None:
    """From `tape.qkv` to `tape.attended`."""
    if model.qk_norm:
        for head in range(2 * model.heads):  # the keys' heads follow the queries'
            x, kept = _head(model, tape.qkv, QUERY, head), rows_of(tape.qk_inverse_deviation, head, 1)
            standardize(x, x, worker.variance, kept, 0, model.norm_epsilon)
    _rotate(model, tape.qkv, 1.0)
    if worker.auditing:
        _audit(model, worker, tape.qkv)
    for head in range(model.heads):
        _attend_head(model, worker, tape, head, subkey(dropout_key, head))


@compiled
def attend_backward(
    model: Reference, worker: Reference, tape: Reference, dropout_key: int, d_attended: Matrix, d_qkv: Matrix
) -> None:
    """Fill `d_qkv`. This overwrites `d_attended`."""
    for head in range(model.heads):
        _attend_head_backward(model, worker, tape, head, subkey(dropout_key, head), d_attended, d_qkv)
    # A rotation keeps lengths and so commutes with the norm, whose backward pass can therefore use the rotated values.
    if model.qk_norm:
        for head in range(2 * model.heads):
            unit, d_x = _head(model, tape.qkv, QUERY, head), _head(model, d_qkv, QUERY, head)
            kept = rows_of(tape.qk_inverse_deviation, head, 1)
            standardize_backward(d_x, rows_of(d_x, 0, 0), unit, kept, 0, d_x, False)
    _rotate(model, d_qkv, -1.0)
