"""Products with a weight matrix, and the gradients of weights."""

import numpy as np

from tinygpt.engines.fused.float32.layout import LANES, TOKEN_MULTIPLE
from tinygpt.engines.fused.float32.matrices import (
    Matrix,
    columns_of,
    load_across,
    load_down,
    rows_of,
    vector_at,
)
from tinygpt.engines.fused.float32.narrow_products import multiply_narrow
from tinygpt.engines.fused.float32.products import WEIGHT_BLOCK, multiply
from tinygpt.engines.fused.float32.threads import begin_turn, end_turn
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import dot, filled, sum_each_row, sum_rows

_VECTORS = TOKEN_MULTIPLE // LANES


@compiled
def multiply_by_weight(y: Matrix, weight: Matrix, x: Matrix, bias: Matrix, accumulate: bool) -> None:
    """y = weight · x + bias, plus the old y if `accumulate`."""
    for row in range(0, weight.rows, WEIGHT_BLOCK):
        count = min(WEIGHT_BLOCK, weight.rows - row)
        block, upcoming = rows_of(weight, row, count), rows_of(weight, row + count, count)
        multiply(rows_of(y, row, count), block, x, columns_of(bias, row, count), accumulate, upcoming)


@compiled
def multiply_by_transpose(y: Matrix, weight: Matrix, x: Matrix, bias: Matrix, accumulate: bool) -> None:
    """y = weightᵀ · x + bias, plus the old y if `accumulate`."""
    for row in range(0, weight.rows, WEIGHT_BLOCK):
        count = min(WEIGHT_BLOCK, weight.rows - row)
        block, upcoming = rows_of(weight, row, count), rows_of(weight, row + count, count)
        multiply(y, block.T, rows_of(x, row, count), bias, accumulate, upcoming)
        bias, accumulate = rows_of(bias, 0, 0), True


@compiled
def add_weight_gradient(model: Reference, worker: Reference, gradient: Matrix, tall: Matrix, by_token: Matrix) -> None:
    """gradient += tall · by_token, from [rows, token] and [token, columns]."""
    nothing = rows_of(gradient, 0, 0)
    for row in range(0, gradient.rows, WEIGHT_BLOCK):
        count = min(WEIGHT_BLOCK, gradient.rows - row)
        block, upcoming = rows_of(gradient, row, count), rows_of(gradient, row + count, count)
        begin_turn(model, worker)
        if gradient.columns <= LANES:
            multiply_narrow(block, rows_of(tall, row, count), by_token, True)
        else:
            multiply(block, rows_of(tall, row, count), by_token, nothing, True, upcoming)
        end_turn(model, worker)


@compiled
def add_token_sums(model: Reference, worker: Reference, gradient: Matrix, x: Matrix, factors: Matrix) -> None:
    """Add the sum over tokens of each row of `x` to a vector's gradient, if the model has that vector.

    `factors` weigh the terms. They have a row for each of x, or one row for all, or none.
    """
    if not gradient.rows:
        return
    sums = worker.lane_sums
    for t in range(0, x.columns, TOKEN_MULTIPLE):
        for i in range(x.rows):
            terms = load_across(x, i, t, _VECTORS)
            if factors.rows:
                total = dot(terms, load_across(factors, min(i, factors.rows - 1), t, _VECTORS), 0.0)
            else:
                total = sum_rows(terms)
            sums[i, 0] = vector_at(sums, i, 0) + total if t else total
    add_lane_sums(model, worker, gradient, x.rows)


@compiled
def add_lane_sums(model: Reference, worker: Reference, gradient: Matrix, count: int) -> None:
    """Add the sum of each of the first rows of `lane_sums` to a vector's gradient."""
    sums = worker.lane_sums
    for i in range(count, (count + LANES - 1) & -LANES):  # so that the gradient's padding stays zero
        sums[i, 0] = filled(1, np.float32(0))
    begin_turn(model, worker)
    for i in range(0, count, LANES):
        gradient[0, i] = vector_at(gradient, 0, i) + sum_each_row(load_down(sums, i, 0, LANES))
    end_turn(model, worker)
