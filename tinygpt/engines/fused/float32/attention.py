"""One head of causal self-attention, forward and backward.

It takes sixteen queries at a time. Scores are [key, query], so a softmax runs down the rows. A mask hides the future,
and the other windows of the group.
"""

import math

import numpy as np

from tinygpt.engines.fused.float32.dropout import dropout_factors
from tinygpt.engines.fused.float32.elementary import LOG2_E, exp2
from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.matrices import (
    STRIP,
    Matrix,
    columns_of,
    load_down,
    rows_of,
    store_down,
    transpose_square,
    vector_at,
)
from tinygpt.engines.fused.float32.narrow_products import KEY_TILE, add_product, multiply_narrow
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import at_least, filled, fma, max_rows, stack, sum_rows


@compiled
def attend_head(
    model: Reference,
    worker: Reference,
    head: tuple[Matrix, Matrix, Matrix],
    results: tuple[Matrix, Matrix, Matrix],
    mask: Matrix,
    divisor: float,
    dropout: tuple[int, float],
) -> None:
    """From a `head`'s queries, keys and values to `results`: the attended values, and what the backward pass needs.

    A softmax weight is its entry in the second result times the query's entry in the third. `mask` is added to the
    scores before `divisor` divides them. `dropout` is a key and a share.
    """
    (queries, keys, values), (attended, all_powers, inverse_totals), (dropout_key, share) = head, results, dropout
    scale = LOG2_E / divisor
    for t in range(0, queries.columns, LANES):
        block = model.query_blocks[t // LANES]
        first, count, offset = block.first_key, block.keys, block.offset
        powers = rows_of(all_powers, offset, count)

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
        inverse_totals[0, t] = inverse_total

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
def attend_head_backward(
    model: Reference,
    worker: Reference,
    head: tuple[Matrix, Matrix, Matrix],
    results: tuple[Matrix, Matrix, Matrix],
    divisor: float,
    dropout: tuple[int, float],
    d_attended: Matrix,
    d_sums: Matrix,
    d_head: tuple[Matrix, Matrix, Matrix],
) -> None:
    """Fill `d_head`. `d_sums` is scratch space, and may be `d_attended`."""
    (queries, keys, values), (attended, all_powers, inverse_totals), (dropout_key, share) = head, results, dropout
    d_queries, d_keys, d_values = d_head
    powers_by_query, d_scores_by_query = worker.powers_by_query, worker.d_scores_by_query
    scale = 1 / divisor

    for t in range(0, queries.columns, LANES):
        block = model.query_blocks[t // LANES]
        first, count, offset = block.first_key, block.keys, block.offset
        powers = rows_of(all_powers, offset, count)
        d_scores = rows_of(worker.d_scores, 0, count)

        # A softmax's backward pass subtracts the weighted mean of its weights' gradients, which is this dot product.
        inverse_total, mean = vector_at(inverse_totals, 0, t), filled(1, np.float32(0))
        for i in range(values.rows):
            d_sum = vector_at(d_attended, i, t) * inverse_total
            d_sums[i, t] = d_sum
            mean = fma(d_sum, vector_at(attended, i, t), mean)
        shift = mean * -scale

        for k in range(0, count, KEY_TILE):
            tile_values = columns_of(values, first + k, KEY_TILE).T
            d_powers = add_product(filled(KEY_TILE, np.float32(0)), tile_values, columns_of(d_sums, t, LANES))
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
        multiply_narrow(columns_of(d_values, t, LANES), columns_of(d_sums, t, count), powers, False)
