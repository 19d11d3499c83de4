"""Arithmetic on symbols: each function appends instructions to the graph, and gives the symbol of their result."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tinygpt.engines.fused.program.graph import Kind, Operand, Untraceable
from tinygpt.engines.fused.program.layout import DIGIT_BITS, DIGITS, IntegerOp, Op
from tinygpt.engines.fused.tracing.frames import PAST_THE_END, Frame, align, along, frame_of
from tinygpt.engines.fused.tracing.symbols import Symbol, constant, joined

Number = Symbol | float
Digits = Sequence[Symbol]
"""An integer of any size, lowest digit first. A single symbol is an integer that float32 holds exactly."""

_CAN_OVERFLOW = {Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.RSQRT}


def symbols(*operands: Number) -> list[Symbol]:
    graph = next(it.graph for it in operands if isinstance(it, Symbol))
    return [it if isinstance(it, Symbol) else constant(graph, it) for it in operands]


def apply(op: Op, *operands: Number, **fields: Any) -> Symbol:
    """An elementwise operation. What is only broadcast along an axis is computed once."""
    aligned = align(symbols(*operands))
    frame = frame_of(aligned)
    placed = [frame.place(it) for it in aligned.symbols]
    shape = np.broadcast_shapes(*(it.addresses.shape for it in placed))
    if op == Op.DROP:  # Each number has a draw of its own.
        shape = tuple(1 if axis in frame.axes else length for axis, length in enumerate(frame.shape))
        if not frame.is_per_group:
            raise Untraceable("applies dropout to what does not depend on the tokens")
    inputs = [it.flat(shape) for it in placed]
    if op in _CAN_OVERFLOW or op == Op.DIVIDE:
        inputs[-1] = frame.guarded(inputs[-1])
    outputs = [frame.new(math.prod(shape)) for _ in range(2 if op.has_slope else 1)]
    y = frame.graph.add(op, outputs, *inputs, **fields)
    return frame.symbol(y.addresses.reshape(shape)).reshape(aligned.shape)


def add(a: Number, b: Number) -> Symbol:
    return apply(Op.ADD, a, b)


def subtract(a: Number, b: Number) -> Symbol:
    return apply(Op.SUBTRACT, a, b)


def multiply(a: Number, b: Number) -> Symbol:
    return a if isinstance(a, Symbol) and b == 1 else apply(Op.MULTIPLY, a, b)


def divide(a: Number, b: Number) -> Symbol:
    return apply(Op.DIVIDE, a, b)


exp, log, log1p, square = (partial(apply, op) for op in (Op.EXP, Op.LOG, Op.LOG1P, Op.SQUARE))
absolute, negate = (partial(apply, op) for op in (Op.ABS, Op.NEGATE))


def less(a: Number, b: Number) -> Symbol:
    return apply(Op.LESS, a, b)


def equal(a: Number, b: Number) -> Symbol:
    return apply(Op.EQUAL, a, b)


def where(condition: Symbol, a: Number, b: Number) -> Symbol:
    return apply(Op.WHERE, condition, a, b)


def detach(x: Symbol) -> Symbol:
    return apply(Op.DETACH, x) if x.has_gradient else x


def maximum(a: Number, b: Number) -> Symbol:
    """As in PyTorch, equal operands share the gradient."""
    return where(less(a, b), b, where(less(b, a), a, multiply(add(a, b), 0.5)))


def integer(op: IntegerOp, a: Digits, b: Digits, bits: int) -> list[Symbol]:
    """The digits of an exact operation on integers, which wraps around at so many bits."""
    aligned = align(symbols(*a, *[0.0] * (DIGITS - len(a)), *b, *[0.0] * (DIGITS - len(b))))
    frame = frame_of(aligned)
    placed = [frame.place(it) for it in aligned.symbols]
    shape = np.broadcast_shapes(*(it.addresses.shape for it in placed))
    digits = np.stack([frame.matrix(it.flat(shape)).addresses for it in placed], 1)
    inputs = (Operand(it.ravel(), frame.columns) for it in (digits[:, :DIGITS], digits[:, DIGITS:]))
    y = frame.graph.add(Op.INTEGER, [frame.new(len(digits) * DIGITS)], *inputs, detail=op, number=bits)
    return [frame.symbol(y.addresses[it::DIGITS].reshape(shape)).reshape(aligned.shape) for it in range(DIGITS)]


def as_float(digits: Digits) -> Symbol:
    return digits[0] if len(digits) == 1 else add(multiply(as_float(digits[1:]), 2.0**DIGIT_BITS), digits[0])


def scan(combine: Any, x: Symbol, axis: int, neutral: float) -> Symbol:
    """A cumulative sum or the like, in which each round doubles how far back an entry reaches."""
    length, distance = x.shape[axis], 1
    while distance < length:
        filling = constant(x.graph, neutral).expand(x.shape).take(axis, range(distance))
        x, distance = combine(x, joined([filling, x.take(axis, range(length - distance))], axis)), 2 * distance
    return x


def total(x: Symbol, axes: Sequence[int], op: Op = Op.SUM, *, is_mean: bool = False) -> Symbol:
    """The sum, the mean or the maximum over some axes, which keep a length of 1. A maximum has no gradient."""
    axes = [axis % x.ndim for axis in axes] if x.ndim else []
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    aligned, count = align([x]), math.prod(x.shape) / math.prod(shape)
    [x] = aligned.symbols
    left = {axis for axis in aligned.parts_of(axes) if x.shape[axis] > 1}
    while left:  # Features go first, then the batch, and then time.
        # Shared values are reduced down their rows first, and then along the one row that remains.
        frame = frame_of(aligned._replace(symbols=[x]), left if len(left) == 1 or x.axes - left else set())
        if frame.is_cut and left & frame.axes:
            raise Untraceable(PAST_THE_END)
        if features := sorted(left - frame.axes):
            x, left = _total_of_rows(frame, x, features, op), left & frame.axes
        elif frame.window_axis in left:
            x = _over_groups(frame, x, op, is_mean)
            aligned = aligned._replace(window_axis=None)
            count /= x.graph.traced_windows * x.graph.context  # The shares have divided by that.
        else:
            combine, neutral = (add, 0.0) if op == Op.SUM else (maximum, -math.inf)
            axis = left.pop()
            x = scan(combine, x if op == Op.SUM else detach(x), axis, neutral).take(axis, [-1])
    return multiply(x, 1 / count if is_mean else 1).reshape(shape)


def _total_of_rows(frame: Frame, x: Symbol, axes: list[int], op: Op) -> Symbol:
    rows = frame.place(x)
    terms = np.broadcast_to(
        rows.addresses, [x.shape[i] if i in axes else n for i, n in enumerate(rows.addresses.shape)]
    )
    kept = [1 if axis in axes else length for axis, length in enumerate(terms.shape)]
    operand = Operand(np.moveaxis(terms, axes, range(-len(axes), 0)).ravel(), rows.columns)
    y = frame.graph.add(op, [frame.new(math.prod(kept))], operand)
    return frame.symbol(y.addresses.reshape(kept), tuple(1 if i in axes else n for i, n in enumerate(x.shape)))


def _over_groups(frame: Frame, x: Symbol, op: Op, is_mean: bool) -> Symbol:
    """Reduce x over the groups of a batch, into a shared value with a window for each that a group has.

    For a mean, each token counts by its share of the batch, so one program serves batches of any size.
    """
    graph, rows = frame.graph, frame.place(x)
    terms, totals = rows.flat(), graph.value(Kind.SHARED, rows.addresses.size, graph.tokens).whole
    shares, neutral = graph.shares[np.zeros(len(terms), int)], 0.0 if op == Op.SUM else -math.inf
    graph.add(Op.COPY, [totals], graph.filled(neutral, len(terms)))
    if is_mean:
        terms = graph.add(Op.MULTIPLY, [frame.new(len(terms))], terms, shares)
    if op == Op.SUM:
        graph.add(Op.MASK, [totals], shares, terms, accumulate=True)
    else:
        terms = graph.add(Op.WHERE, [frame.new(len(terms))], shares, terms, graph.filled(neutral, len(terms)))
        graph.add(Op.RAISE, [totals], terms, accumulate=True)
    shape = tuple(graph.grouping.windows if axis == frame.window_axis else n for axis, n in enumerate(x.shape))
    assert frame.window_axis is not None
    columns = frame.positions + graph.pitch * along(frame.window_axis, shape)
    return Symbol(graph, shape, totals.addresses.reshape(rows.addresses.shape), columns)


def greatest(x: Symbol, axes: Sequence[int]) -> Symbol:
    """As `torch.amax`, whose gradient is shared among equal entries."""
    largest = total(x, axes, Op.MAX)
    if not (x.has_gradient and x.graph.records_gradients):
        return largest
    is_largest = equal(x, largest)
    return divide(total(where(is_largest, x, 0.0), axes), total(is_largest, axes))


def indices(x: Symbol, axis: int) -> Symbol:
    """0, 1, 2, … along one of x's axes."""
    return constant(x.graph, along(axis % x.ndim, x.shape))


def select(x: Symbol, axis: int, index: Symbol) -> Symbol:
    """The entry of x that `index`, which has length 1 along the axis, names."""
    return total(where(equal(index, indices(x, axis)), x, 0.0), [axis])


def largest_first(x: Symbol, axis: int, count: int) -> tuple[Symbol, Symbol]:
    """The `count` largest entries along an axis, and their indices. Of equal ones the first wins."""
    numbers, left, taken, found = indices(x, axis), detach(x), constant(x.graph, 0.0), []
    for _ in range(count):
        is_candidate = where(taken, 0.0, equal(left, total(left, [axis], Op.MAX)))
        negated = where(is_candidate, subtract(0.0, numbers), -math.inf)  # The kernel has no minimum.
        found.append(subtract(0.0, total(negated, [axis], Op.MAX)))
        taken = add(taken, equal(numbers, found[-1]))
        left = where(taken, -math.inf, left)
    return joined([select(x, axis, index) for index in found], axis), joined(found, axis)


def softmax(x: Symbol, axis: int) -> Symbol:
    powers = exp(subtract(x, total(x, [axis], Op.MAX)))
    return multiply(powers, divide(1.0, total(powers, [axis])))


def log_sum_exp(x: Symbol, axes: Sequence[int]) -> Symbol:
    largest = total(x, axes, Op.MAX)
    largest = where(equal(absolute(largest), math.inf), 0.0, largest)
    return add(log(total(exp(subtract(x, largest)), axes)), largest)
