"""The instructions that work on lists of rows. `it` is a `layout.INSTRUCTION`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygpt.engines.fused.float32.dropout import dropout_factors, subkey
from tinygpt.engines.fused.float32.layout import LANES, TOKEN_MULTIPLE
from tinygpt.engines.fused.float32.matrices import STRIP, STRIP_TOKENS, load_across, row_at, strip_at, vector_at
from tinygpt.engines.fused.float32.softmax import TERMS_PER_SUM
from tinygpt.engines.fused.primitives import Reference, compiled, inlined
from tinygpt.engines.fused.program.functions import ACCUMULATING, WITH_SLOPES
from tinygpt.engines.fused.program.layout import DIGIT_BITS, DIGITS, IntegerOp, Op
from tinygpt.engines.fused.vectors import (
    at_least,
    at_most,
    filled,
    fma,
    or_nan,
    sum_lanes,
    sum_rows,
    where_equal,
    where_less,
)

Routine = Callable[[Reference, Reference, Reference], None]
"""Runs an instruction, given the model, the worker and that instruction."""

_NARROW_VECTORS = TOKEN_MULTIPLE // LANES


def _with_slope(function: Any) -> Routine:
    @compiled
    def run(_model: Reference, _worker: Reference, it: Reference) -> None:
        ys, slopes, xs = it.outputs[0].addresses, it.outputs[1].addresses, it.inputs[0].addresses
        columns, mask, keeps_slope = it.columns, it.inputs[0].mask, it.outputs[1].count > 0
        for i in range(it.outputs[0].count):
            y, x = row_at(ys[i]), row_at(xs[i])
            slope = row_at(slopes[i]) if keeps_slope else y  # It is then written over.
            for t in range(0, columns, STRIP_TOKENS):
                value, slope[0, t] = function(strip_at(x, 0, t & mask))
                y[0, t] = value

    return run


def _elementwise(definition: Any) -> Routine:
    function = inlined(definition)

    @inlined
    def loop(it: Reference, accumulate: bool) -> None:
        y, a, b, c, d = it.outputs[0], it.inputs[0], it.inputs[1], it.inputs[2], it.inputs[3]
        ys, as_, bs, cs, ds = y.addresses, a.addresses, b.addresses, c.addresses, d.addresses
        columns, y_mask, a_mask, b_mask, c_mask, d_mask = it.columns, y.mask, a.mask, b.mask, c.mask, d.mask
        for i in range(y.count):
            y_row, a_row, b_row = row_at(ys[i]), row_at(as_[i]), row_at(bs[i])
            c_row, d_row = row_at(cs[i]), row_at(ds[i])
            for t in range(0, columns, STRIP_TOKENS):
                y_row[0, t & y_mask] = function(
                    strip_at(y_row, 0, t & y_mask) if accumulate else filled(STRIP, np.float32(-0.0)),
                    strip_at(a_row, 0, t & a_mask),
                    strip_at(b_row, 0, t & b_mask),
                    strip_at(c_row, 0, t & c_mask),
                    strip_at(d_row, 0, t & d_mask),
                )

    @compiled
    def run(_model: Reference, _worker: Reference, it: Reference) -> None:
        if it.accumulate:
            loop(it, True)
        else:
            loop(it, False)

    return run


@compiled
def _drop(model: Reference, worker: Reference, it: Reference) -> None:
    key, share, columns = subkey(worker.dropout_key, it.detail), it.number * model.dropout, it.columns
    mask, accumulate = it.inputs[0].mask, it.accumulate
    for i in range(it.outputs[0].count):
        y, x = row_at(it.outputs[0].addresses[i]), row_at(it.inputs[0].addresses[i])
        for t in range(0, columns, LANES):
            factors, value = dropout_factors(key, i * columns + t, share), vector_at(x, 0, t & mask)
            y[0, t] = fma(value, factors, vector_at(y, 0, t)) if accumulate else value * factors


@compiled
def _sum(_model: Reference, _worker: Reference, it: Reference) -> None:
    xs, mask, terms = it.inputs[0].addresses, it.inputs[0].mask, it.inputs[0].count // it.outputs[0].count
    for i in range(it.outputs[0].count):
        for t in range(0, it.columns, TOKEN_MULTIPLE):
            total = filled(_NARROW_VECTORS, np.float32(0))
            for first in range(i * terms, (i + 1) * terms, TERMS_PER_SUM):
                part = filled(_NARROW_VECTORS, np.float32(0))
                for k in range(first, min(first + TERMS_PER_SUM, (i + 1) * terms)):
                    part += load_across(row_at(xs[k]), 0, t & mask, _NARROW_VECTORS)
                total += part
            row_at(it.outputs[0].addresses[i])[0, t] = total


@compiled
def _max(_model: Reference, _worker: Reference, it: Reference) -> None:
    xs, mask, terms = it.inputs[0].addresses, it.inputs[0].mask, it.inputs[0].count // it.outputs[0].count
    for i in range(it.outputs[0].count):
        for t in range(0, it.columns, STRIP_TOKENS):
            largest = filled(STRIP, np.float32(-math.inf))
            for k in range(i * terms, (i + 1) * terms):
                x = strip_at(row_at(xs[k]), 0, t & mask)
                largest = or_nan(at_least(largest, x), x)
            row_at(it.outputs[0].addresses[i])[0, t] = largest


@compiled
def _pick(_model: Reference, _worker: Reference, it: Reference) -> None:
    columns = it.columns
    for i in range(it.outputs[0].count):
        y, x = row_at(it.outputs[0].addresses[i]), row_at(it.inputs[0].addresses[i])
        pattern = row_at(it.inputs[1].addresses[i])
        for t in range(columns):
            place = np.float32(pattern[0, t]).view(np.int32)
            y[0, t] = x[0, np.int64(place)] if place >= 0 else np.float32(0)


@compiled
def _unpick(_model: Reference, _worker: Reference, it: Reference) -> None:
    columns = it.columns
    for i in range(it.outputs[0].count):
        y, x = row_at(it.outputs[0].addresses[i]), row_at(it.inputs[0].addresses[i])
        pattern = row_at(it.inputs[1].addresses[i])
        for t in range(columns):
            place = np.int64(np.float32(pattern[0, t]).view(np.int32))
            if place >= 0:
                y[0, place] += x[0, t]


@compiled
def _spread(_model: Reference, _worker: Reference, it: Reference) -> None:
    for i in range(it.outputs[0].count):
        row_at(it.outputs[0].addresses[i])[0, 0] = filled(_NARROW_VECTORS, row_at(it.inputs[0].addresses[i])[0, 0])


@compiled
def _collect(_model: Reference, _worker: Reference, it: Reference) -> None:
    for i in range(it.outputs[0].count):
        terms = load_across(row_at(it.inputs[0].addresses[i]), 0, 0, _NARROW_VECTORS)
        row_at(it.outputs[0].addresses[i])[0, 0] += np.float32(sum_lanes(sum_rows(terms)))


@inlined
def _whole_number(operand: Reference, first: int, t: int) -> int:
    number: Any = 0
    for digit in range(DIGITS):
        value = row_at(operand.addresses[first + digit])[0, t & operand.mask]
        number += (np.int64(value) if abs(value) < 2.0**62 else 0) << (DIGIT_BITS * digit)
    return int(number)


@inlined
def _integer_result(op: int, a: int, b: int) -> int:
    if op == IntegerOp.ADD or op == IntegerOp.SUBTRACT:
        return a + b if op == IntegerOp.ADD else a - b
    if op == IntegerOp.MULTIPLY:
        return a * b
    if op == IntegerOp.FLOOR_DIVIDE or op == IntegerOp.REMAINDER:
        return a // b if op == IntegerOp.FLOOR_DIVIDE else a % b
    if op == IntegerOp.SHIFT_LEFT or op == IntegerOp.SHIFT_RIGHT:
        return a << (b & 63) if op == IntegerOp.SHIFT_LEFT else a >> (b & 63)
    return a & b if op == IntegerOp.AND else a | b if op == IntegerOp.OR else a ^ b


@compiled
def _integer(_model: Reference, _worker: Reference, it: Reference) -> None:
    op, spare_bits = it.detail, 64 - np.int64(it.number)
    for first in range(0, it.outputs[0].count, DIGITS):
        for t in range(it.columns):
            result = _integer_result(op, _whole_number(it.inputs[0], first, t), _whole_number(it.inputs[1], first, t))
            result = int(result << spare_bits >> spare_bits)
            sign, size = (-1, -result) if result < 0 else (1, result)
            for digit in range(DIGITS):
                value = sign * (size >> (DIGIT_BITS * digit) & (2**DIGIT_BITS - 1))
                row_at(it.outputs[0].addresses[first + digit])[0, t] = np.float32(value)


@compiled
def _result(model: Reference, worker: Reference, it: Reference) -> None:
    call, x = model.call, it.inputs[0]
    results, rows, count = call.results, x.addresses, x.count
    for window in range(worker.windows):
        for position in range(call.positions):
            start = ((worker.first_window + window) * call.positions + position) * count
            t = (window * model.pitch + call.first_position + position) & x.mask
            for i in range(count):
                results[start + i] = row_at(rows[i])[0, t]


@compiled
def _range(_model: Reference, worker: Reference, it: Reference) -> None:
    """A NaN stays in `highs`."""
    x, first, second = it.inputs[0], row_at(it.inputs[1].addresses[0]), row_at(it.inputs[2].addresses[0])
    lows, highs, skipped = vector_at(worker.lows, it.detail, 0), vector_at(worker.highs, it.detail, 0), it.number
    for t in range(0, it.columns, LANES):
        low, high = lows, highs
        for i in range(x.count):
            value = vector_at(row_at(x.addresses[i]), 0, t & x.mask)
            low = at_most(low, where_equal(value, -math.inf, math.inf, value) if skipped else value)
            high = or_nan(at_least(high, value), value)
        in_use = vector_at(first, 0, t) * vector_at(second, 0, t)
        lows, highs = where_less(0.0, in_use, low, lows), where_less(0.0, in_use, high, highs)
    worker.lows[it.detail, 0], worker.highs[it.detail, 0] = lows, highs


@compiled
def _report(model: Reference, worker: Reference, it: Reference) -> None:
    model.call.losses[it.detail * model.call.steps + worker.step] = np.float64(row_at(it.inputs[0].addresses[0])[0, 0])


ROUTINES: dict[Op, Routine] = {
    **{op: _with_slope(function) for op, function in WITH_SLOPES.items()},
    **{op: _elementwise(function) for op, function in ACCUMULATING.items()},
    Op.DROP: _drop,
    Op.SUM: _sum,
    Op.MAX: _max,
    Op.PICK: _pick,
    Op.UNPICK: _unpick,
    Op.SPREAD: _spread,
    Op.COLLECT: _collect,
    Op.INTEGER: _integer,
    Op.RESULT: _result,
    Op.RANGE: _range,
    Op.REPORT: _report,
}
