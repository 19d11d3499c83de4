"""The instructions that work on whole matrices, each beside its backward pass. Most call the GPT kernel's routines."""

import math

import numpy as np

from tinygpt.engines.fused.float32.attention import attend_head, attend_head_backward
from tinygpt.engines.fused.float32.dropout import subkey
from tinygpt.engines.fused.float32.elementary import log
from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.linear import (
    add_token_sums,
    add_weight_gradient,
    multiply_by_transpose,
    multiply_by_weight,
)
from tinygpt.engines.fused.float32.matrices import (
    STRIP,
    STRIP_TOKENS,
    Matrix,
    columns_of,
    rows_of,
    strip_at,
    transpose,
    vector_at,
)
from tinygpt.engines.fused.float32.norm import standardize, standardize_backward
from tinygpt.engines.fused.float32.products import multiply
from tinygpt.engines.fused.float32.softmax import exponentiate, take_largest
from tinygpt.engines.fused.float32.threads import begin_turn, end_turn
from tinygpt.engines.fused.primitives import Reference, compiled, inlined
from tinygpt.engines.fused.program.layout import Op
from tinygpt.engines.fused.program.rows import Routine
from tinygpt.engines.fused.vectors import filled


@inlined
def _three(operands: Reference, first: int) -> tuple[Matrix, Matrix, Matrix]:
    return operands[first].matrix, operands[first + 1].matrix, operands[first + 2].matrix


@compiled
def _transpose_padded(target: Matrix, source: Matrix) -> None:
    """Transpose, with zeros in the last vector in place of whatever lies below the source."""
    transpose(target, source)
    for t in range(source.rows, (source.rows + LANES - 1) & -LANES):
        for i in range(source.columns):
            target[i, t] = np.float32(0)


@compiled
def _linear(_model: Reference, _worker: Reference, it: Reference) -> None:
    weight, x, bias = _three(it.inputs, 0)
    if it.detail:
        multiply_by_transpose(it.outputs[0].matrix, weight, x, bias, it.accumulate > 0)
    else:
        multiply_by_weight(it.outputs[0].matrix, weight, x, bias, it.accumulate > 0)


@compiled
def _weight_gradient(model: Reference, worker: Reference, it: Reference) -> None:
    (tall, narrow, _), (gradient, by_token, _) = _three(it.inputs, 0), _three(it.outputs, 0)
    _transpose_padded(by_token, narrow)
    add_weight_gradient(model, worker, gradient, tall, by_token)


@compiled
def _bias_gradient(model: Reference, worker: Reference, it: Reference) -> None:
    d_y = it.inputs[0].matrix
    add_token_sums(model, worker, it.outputs[0].matrix, d_y, rows_of(d_y, 0, 0))


@inlined
def _index(indices: Matrix, t: int, count: int) -> int:
    """Counted from the end if it is negative, and −1 if it is out of range."""
    index = indices[0, t]
    return -1 if not -count <= index < count else int(np.int64(index)) + (count if index < 0 else 0)


@compiled
def _lookup(_model: Reference, _worker: Reference, it: Reference) -> None:
    (table, indices, _), (y, by_token, _) = _three(it.inputs, 0), _three(it.outputs, 0)
    for t in range(y.columns):
        row = _index(indices, t, table.rows)
        for i in range(0, table.columns, LANES):  # PyTorch would raise an error. Here the run diverges.
            by_token[t, i] = vector_at(table, row, i) if row >= 0 else filled(1, np.float32(math.nan))
    transpose(y, by_token)


@compiled
def _table_gradient(model: Reference, worker: Reference, it: Reference) -> None:
    (d_y, indices, _), (gradient, by_token, _) = _three(it.inputs, 0), _three(it.outputs, 0)
    _transpose_padded(by_token, d_y)
    begin_turn(model, worker)
    for t in range(d_y.columns):
        row = max(0, _index(indices, t, gradient.rows))
        for i in range(0, gradient.columns, LANES):
            gradient[row, i] = vector_at(gradient, row, i) + vector_at(by_token, t, i)
    end_turn(model, worker)


@compiled
def _standardize(_model: Reference, worker: Reference, it: Reference) -> None:
    unit, inverse_deviations, _ = _three(it.outputs, 0)
    standardize(it.inputs[0].matrix, unit, worker.variance, inverse_deviations, it.detail, it.number)


@compiled
def _standardize_backward(_model: Reference, _worker: Reference, it: Reference) -> None:
    (d_y, unit, inverse_deviations), d_x = _three(it.inputs, 0), it.outputs[0].matrix
    standardize_backward(d_y, rows_of(d_y, 0, 0), unit, inverse_deviations, it.detail, d_x, it.accumulate > 0)


@compiled
def _cross_entropy(_model: Reference, worker: Reference, it: Reference) -> None:
    """The second output over the third is the loss's gradient by the logits."""
    (logits, targets, _), (losses, powers, totals) = _three(it.inputs, 0), _three(it.outputs, 0)
    shifts = worker.variance  # a spare row
    for t in range(logits.columns):
        losses[0, t] = logits[max(0, _index(targets, t, logits.rows)), t]
    for t in range(0, logits.columns, STRIP_TOKENS):
        shifts[0, t] = filled(STRIP, np.float32(-math.inf))
    take_largest(shifts, logits)
    exponentiate(powers, logits, shifts, totals)
    for t in range(0, logits.columns, STRIP_TOKENS):
        losses[0, t] = log(strip_at(totals, 0, t)) + (strip_at(shifts, 0, t) - strip_at(losses, 0, t))
    for t in range(logits.columns):
        powers[max(0, _index(targets, t, logits.rows)), t] -= totals[0, t]


@inlined
def _divisor_and_dropout(model: Reference, worker: Reference, it: Reference) -> tuple[float, tuple[int, float]]:
    return 1 / float(it.inputs[4].matrix[0, 0]), (subkey(worker.dropout_key, it.detail), it.number * model.dropout)


@compiled
def _attend(model: Reference, worker: Reference, it: Reference) -> None:
    """The inputs are the queries, keys and values, the mask, and the scale."""
    divisor, dropout = _divisor_and_dropout(model, worker, it)
    attend_head(model, worker, _three(it.inputs, 0), _three(it.outputs, 0), it.inputs[3].matrix, divisor, dropout)


@compiled
def _attend_backward(model: Reference, worker: Reference, it: Reference) -> None:
    """The inputs are those of `_attend`, its outputs, and the gradient by the first of those."""
    divisor, dropout = _divisor_and_dropout(model, worker, it)
    head, results = _three(it.inputs, 0), _three(it.inputs, 5)
    d_y, scratch = it.inputs[8].matrix, it.outputs[3].matrix
    attend_head_backward(model, worker, head, results, divisor, dropout, d_y, scratch, _three(it.outputs, 0))


@inlined
def _in_span(model: Reference, it: Reference, x: Matrix, window: int) -> Matrix:
    return columns_of(x, window * model.pitch + it.span[0], it.span[1] - it.span[0])


@compiled
def _clear_around_span(model: Reference, it: Reference) -> None:
    """Idle columns must hold finite numbers, and no gradient."""
    y = it.outputs[0].matrix
    for t in range(0, 0 if it.accumulate else y.columns, LANES):
        if not (it.span[0] <= t % model.pitch < it.span[1] and t < model.group_windows * model.pitch):
            for i in range(y.rows):
                y[i, t] = filled(1, np.float32(0))


@compiled
def _score(model: Reference, _worker: Reference, it: Reference) -> None:
    (keys, queries, nothing), y = _three(it.inputs, 0), it.outputs[0].matrix
    _clear_around_span(model, it)
    for window in range(model.group_windows):
        own = columns_of(keys, window * model.pitch + it.detail, y.rows).T
        result, factor = _in_span(model, it, y, window), _in_span(model, it, queries, window)
        multiply(result, own, factor, nothing, it.accumulate > 0, nothing)


@compiled
def _mix(model: Reference, _worker: Reference, it: Reference) -> None:
    (values, weights, nothing), y = _three(it.inputs, 0), it.outputs[0].matrix
    _clear_around_span(model, it)
    for window in range(model.group_windows):
        own = columns_of(values, window * model.pitch + it.detail, weights.rows)
        result, factor = _in_span(model, it, y, window), _in_span(model, it, weights, window)
        multiply(result, own, factor, nothing, it.accumulate > 0, nothing)


@compiled
def _flip(model: Reference, _worker: Reference, it: Reference) -> None:
    x, y = it.inputs[0].matrix, it.outputs[0].matrix
    for window in range(model.group_windows):
        _transpose_padded(_in_span(model, it, y, window), columns_of(x, window * model.pitch + it.detail, y.rows))


ROUTINES: dict[Op, Routine] = {
    Op.LINEAR: _linear,
    Op.WEIGHT_GRADIENT: _weight_gradient,
    Op.BIAS_GRADIENT: _bias_gradient,
    Op.LOOKUP: _lookup,
    Op.TABLE_GRADIENT: _table_gradient,
    Op.STANDARDIZE: _standardize,
    Op.STANDARDIZE_BACKWARD: _standardize_backward,
    Op.CROSS_ENTROPY: _cross_entropy,
    Op.ATTEND: _attend,
    Op.ATTEND_BACKWARD: _attend_backward,
    Op.SCORE: _score,
    Op.MIX: _mix,
    Op.FLIP: _flip,
}
