"""What the kernel does on whole matrices, on symbols: products, look-ups, norms, attention and the loss."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.grouping import round_up
from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.program.graph import Addresses, Kind, Operand, Untraceable
from tinygpt.engines.fused.program.layout import Op
from tinygpt.engines.fused.tracing.arithmetic import add, apply, multiply, softmax, subtract, total, where
from tinygpt.engines.fused.tracing.frames import PAST_THE_END, Frame, Rows, align, along, frame_of, time_of
from tinygpt.engines.fused.tracing.symbols import Shape, Symbol, constant, varies

_HIDDEN = -1e8
"""A bias below this is taken for a mask."""


def _batched(array: NDArray[Any], shape: Shape, batch: Sequence[int], *groups: Sequence[int]) -> NDArray[Any]:
    """The array with one axis for the `batch` axes, and one for each further group. It varies along no others."""
    order = [axis for axes in (batch, *groups) for axis in axes]
    whole = np.broadcast_to(array, [length if axis in order else 1 for axis, length in enumerate(shape)])
    lengths = [math.prod(shape[axis] for axis in axes) for axes in (batch, *groups)]
    return np.moveaxis(whole, order, range(len(order))).reshape(lengths)


def _unbatched(y: Operand, shape: Shape, *groups: Sequence[int]) -> Addresses:
    """The inverse of `_batched`."""
    order = [axis for axes in groups for axis in axes]
    stacked = y.addresses.reshape([shape[axis] for axis in order] + [1] * (len(shape) - len(order)))
    return np.moveaxis(stacked, range(len(order)), order)


def _matrices(frame: Frame, rows: Rows, batch: Sequence[int], axes: Sequence[int], shape: Shape) -> Iterator[Operand]:
    """For each entry of the batch axes, the matrix whose rows run along `axes`. Repeated ones are copied once."""
    table = _batched(rows.addresses, shape, batch, axes)
    distinct = {it.tobytes(): Operand(it, rows.columns) for it in table}
    if not all(map(frame.is_matrix, distinct.values())):
        copy = frame.copy(Operand(np.concatenate([it.addresses for it in distinct.values()]), rows.columns))
        distinct = {key: copy[i * table.shape[1] : (i + 1) * table.shape[1]] for i, key in enumerate(distinct)}
    return (distinct[it.tobytes()] for it in table)


def _weights(x: Symbol, may_turn: bool = True) -> tuple[Operand, bool]:
    """A shared symbol of two axes as a matrix, in place if it can be, and whether that is its transpose."""
    is_turned = may_turn and varies(x.columns) == {0} and x.shape[1] > 1
    x = x.permute([1, 0]) if is_turned else x
    rows, columns = x.shape
    if x.rows.shape[1] == 1 and np.array_equal(x.columns - x.columns.min(), np.arange(columns)[None]):
        operand = Operand(np.broadcast_to(x.rows[:, 0] + x.columns.min(), rows), columns)
        if x.graph.is_matrix(operand):
            return operand, is_turned
    frame = Frame(x, None, along(1, x.shape))
    return Operand(frame.matrix(frame.place(x).flat((rows, 1))).addresses, columns), is_turned


def contract(a: Symbol, b: Symbol, axes: Sequence[int], bias: Symbol | None = None) -> Symbol:
    """The sum of a · b over some axes, which keep a length of 1. Every matrix product comes to this.

    A `bias`, which is a shared vector, is added along the last axis but one.
    """
    aligned = align([b, a] if b.is_activation and not a.is_activation else [a, b])
    (a, b), window_axis, result = aligned.symbols, aligned.window_axis, None
    summed = {axis for axis in aligned.parts_of(axes) if a.shape[axis] > 1}
    if window_axis is None:  # weights with weights
        if free := a.axes - b.axes - summed:
            result = _linear(Frame(a, None, along(max(free), a.shape)), a, b, summed)
    elif window_axis not in summed:
        times = [varies(time_of(it, window_axis)[0]) if it.is_activation else set() for it in (a, b)]
        is_summed = [bool(time & summed) for time in times]
        if is_summed[0] != is_summed[1]:  # a sum over one operand's time
            values, weights = (a, b) if is_summed[0] else (b, a)
            result = _mix(values, weights, summed, window_axis)
        elif not b.is_activation:  # features with weights
            takes_bias = bias is not None and b.axes - summed == {a.ndim - 2} and bias.shape == a.shape[-2:-1]
            result = _linear(frame_of(aligned), a, b, summed, bias if takes_bias else None)
            bias = None if result and takes_bias else bias
        elif len(times[0]) == len(times[1]) == 1 and not is_summed[0]:  # tokens with tokens
            queries, keys = (a, b) if min(times[0]) < min(times[1]) else (b, a)
            result = _score(queries, keys, summed, window_axis)
    result = result or total(multiply(a, b), sorted(summed))  # This always works, but slowly.
    result = result.reshape(_without(aligned.shape, set(axes)))
    return add(result, bias.unsqueeze(-1)) if bias else result


def _size(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def _without(shape: Shape, axes: set[int]) -> Shape:
    """With length 1 along these axes."""
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def _linear(frame: Frame, x: Symbol, weights: Symbol, summed: set[int], bias: Symbol | None = None) -> Symbol | None:
    """Weights times each token's features. None if that is not what this product is."""
    outputs, inputs = sorted(weights.axes - x.axes - summed), sorted(summed)
    if weights.axes & frame.axes or not outputs or not inputs:
        return None
    graph, shape, rows = frame.graph, x.shape, frame.place(x)
    batch = sorted(x.axes - frame.axes - summed)
    count = _size(shape, outputs)
    vector = _weights(bias.reshape((1, count)), may_turn=False)[0] if bias else None
    # The weights become a stack [batch, outputs, inputs], of one matrix unless each head or expert has its own.
    own_batch = batch if weights.axes & set(batch) else []
    order = [*own_batch, *outputs, *inputs]
    stack = replace(weights, shape=_without(shape, set(range(len(shape))) - set(order)))
    stack = stack.permute([*order, *(axis for axis in range(len(shape)) if axis not in order)])
    stack = stack.reshape((_size(shape, own_batch), count, _size(shape, inputs)))
    y = frame.new(_size(shape, batch) * count)
    for index, matrix in enumerate(_matrices(frame, rows, batch, inputs, shape)):
        if index < stack.shape[0]:
            weight, is_turned = _weights(stack.take(0, [index]).reshape(stack.shape[1:]))
        if not frame.is_per_group:  # The weights' gradient sums over all columns, so the idle ones must hold zeros.
            matrix = graph.add(Op.MASK, [frame.new(len(matrix))], frame.in_use(len(matrix)), matrix)
        graph.add(Op.LINEAR, [y[index * count : (index + 1) * count]], weight, matrix, vector, detail=is_turned)
    if not frame.is_per_group:
        y = graph.add(Op.MASK, [frame.new(len(y))], frame.in_use(len(y)), y)
    return frame.symbol(_unbatched(y, shape, batch, outputs), _without(shape, summed))


def _by_key(x: Symbol, window_axis: int, axis: int) -> tuple[Frame, Rows, int]:
    """x with the entries of an axis at consecutive positions, and the first of those, which starts a vector."""
    own, first = time_of(x, window_axis)[0], 0
    if np.array_equal(own - own.min(), along(axis, x.shape)) and own.min() % LANES == 0:
        first = int(own.min())
    frame = Frame(x, window_axis, first + along(axis, x.shape))
    if frame.is_cut:
        raise Untraceable(PAST_THE_END)
    return frame, frame.place(x), first


def _span(frame: Frame) -> tuple[int, int]:
    """The positions that it uses, from the start of a vector."""
    return int(frame.positions.min()) // LANES * LANES, int(frame.positions.max()) + 1


def _score(queries: Symbol, keys: Symbol, summed: set[int], window_axis: int) -> Symbol | None:
    """Products of each token's features with those of every token of its window, with a row for each of those."""
    frame = Frame(queries, window_axis, time_of(queries, window_axis)[0])
    [key_axis] = varies(time_of(keys, window_axis)[0])
    if key_axis in queries.axes or keys.axes & set(frame.time_axes):
        return None
    shape, features = queries.shape, sorted(summed)
    rows, (key_frame, key_rows, first) = frame.place(queries), _by_key(keys, window_axis, key_axis)
    batch = sorted((varies(rows.addresses) | varies(key_rows.addresses)) - summed)
    y = frame.new(_size(shape, batch) * shape[key_axis])
    operands = _matrices(key_frame, key_rows, batch, features, shape), _matrices(frame, rows, batch, features, shape)
    for part, key, query in zip(y.addresses.reshape(-1, shape[key_axis]), *operands, strict=True):
        frame.graph.add(Op.SCORE, [Operand(part, y.columns)], key, query, detail=first, span=_span(frame))
    return frame.symbol(_unbatched(y, shape, batch, [key_axis]), _without(shape, summed))


def _mix(values: Symbol, weights: Symbol, summed: set[int], window_axis: int) -> Symbol | None:
    """For each token, a weighted sum of the values of its window's tokens."""
    shape, free = values.shape, weights.axes - values.axes - summed
    if weights.is_activation:
        positions = time_of(weights, window_axis)[0]
    elif free and shape[axis := max(free, key=shape.__getitem__)] <= values.graph.context:
        positions = along(axis, shape)
    else:
        return None
    if len(summed) != 1 or varies(positions) & values.axes:
        return None
    frame, [key_axis] = Frame(weights, window_axis, positions), summed
    rows, (key_frame, key_rows, first) = frame.place(weights), _by_key(values, window_axis, key_axis)
    batch = sorted(varies(rows.addresses) - summed)
    features = sorted(varies(key_rows.addresses) - set(batch))
    count = _size(shape, features)
    y = frame.new(_size(shape, batch) * count)
    operands = _matrices(key_frame, key_rows, batch, features, shape), _matrices(frame, rows, batch, [key_axis], shape)
    for part, value, weight in zip(y.addresses.reshape(-1, count), *operands, strict=True):
        frame.graph.add(Op.MIX, [Operand(part, y.columns)], value, weight, detail=first, span=_span(frame))
    return frame.symbol(_unbatched(y, shape, batch, features), _without(shape, summed))


def einsum(equation: str, operands: Sequence[Symbol]) -> Symbol:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    # An ellipsis becomes as many digits as it stands for.
    spans = [it.ndim - len(term) + 3 if "..." in term else 0 for term, it in zip(terms, operands, strict=True)]
    terms = [term.replace("...", "0123456789"[10 - span :]) for term, span in zip(terms, spans, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise Untraceable("repeats a letter within one operand of einsum")
    if not arrow:
        wanted = "..." + "".join(sorted(it for it in given if it.isalpha() and given.count(it) == 1))
    wanted = wanted.replace("...", "0123456789"[10 - max(spans) :])
    letters = list(dict.fromkeys(wanted + "".join(terms)))

    def spread(x: Symbol, term: str) -> Symbol:
        ordered = x.permute([term.index(it) for it in letters if it in term])
        return ordered.reshape([x.shape[term.index(it)] if it in term else 1 for it in letters])

    result, *others = map(spread, operands, terms)
    for index, other in enumerate(others):
        later = wanted + "".join(terms[index + 2 :])
        result = contract(result, other, [axis for axis, it in enumerate(letters) if it not in later])
    result = total(result, range(len(wanted), len(letters)))
    return result.reshape(result.shape[: len(wanted)])


def lookup(table: Symbol, index: Symbol) -> Symbol:
    """The rows of a shared table [count, features] that an activation names, as [*index.shape, features]."""
    graph, aligned, features = table.graph, align([index.unsqueeze(-1)]), table.shape[1]
    frame, matrix = frame_of(aligned), _weights(table, may_turn=False)[0]
    rows = frame.place(aligned.symbols[0])
    found = []
    for address in rows.addresses.ravel():
        y = frame.new(round_up(features, 4))[:features]  # The kernel's transpose writes four rows at a time.
        by_token = graph.value(Kind.ACTIVATION, graph.tokens, features).whole
        indices = frame.matrix(Operand(np.array([address]), rows.columns))
        found.append(graph.add(Op.LOOKUP, [y, by_token], matrix, indices).addresses)
    addresses = np.reshape(found, (*rows.addresses.shape[:-1], features))
    return frame.symbol(addresses, (*frame.shape[:-1], features)).reshape((*index.shape, features))


def standardize(x: Symbol, count: int, epsilon: float, *, centered: bool) -> Symbol:
    """Layer norm or RMS norm over the last `count` axes, without a scale or a bias."""
    aligned, axes = align([x]), range(x.ndim - count, x.ndim)
    frame, features = frame_of(aligned), sorted(aligned.parts_of(axes))
    if not frame.is_per_group or frame.axes & set(features) or not epsilon:
        x = subtract(x, total(x, axes, is_mean=True)) if centered else x
        return multiply(x, apply(Op.RSQRT, add(total(apply(Op.SQUARE, x), axes, is_mean=True), epsilon)))
    rows = frame.place(aligned.symbols[0])
    batch = sorted(varies(rows.addresses) - set(features))
    y = frame.new(_size(frame.shape, batch + features))
    for index, it in enumerate(_matrices(frame, rows, batch, features, frame.shape)):
        outputs = [y[index * len(it) : (index + 1) * len(it)], frame.new(1)]
        frame.graph.add(Op.STANDARDIZE, outputs, it, detail=centered, number=epsilon)
    return frame.symbol(_unbatched(y, frame.shape, batch, features)).reshape(x.shape)


def cross_entropy(logits: Symbol, targets: Symbol) -> Symbol:
    """For each token, from logits [..., vocabulary] and targets [...]."""
    aligned = align([logits, targets.unsqueeze(-1)])
    frame, last = frame_of(aligned._replace(symbols=aligned.symbols[:1])), len(aligned.origins) - 1
    rows, indices = map(frame.place, aligned.symbols)
    batch = sorted((varies(rows.addresses) | varies(indices.addresses)) - {last})
    y, shape = frame.new(_size(frame.shape, batch)), (*frame.shape[:-1], 1)
    operands = _matrices(frame, rows, batch, [last], frame.shape), _matrices(frame, indices, batch, [], shape)
    for index, (matrix, target) in enumerate(zip(*operands, strict=True)):
        frame.graph.add(Op.CROSS_ENTROPY, [y[[index]], frame.new(len(matrix)), frame.new(1)], matrix, target)
    return frame.symbol(_unbatched(y, shape, batch), shape).reshape(targets.shape)


def attention(query: Symbol, key: Symbol, value: Symbol, bias: Symbol | None, scale: float, dropout: float) -> Symbol:
    """softmax(scale · query · keyᵀ + bias) · value, over the last two axes."""
    if result := _causal_attention(query, key, value, bias, scale, dropout):
        return result
    scores = multiply(einsum("...td,...sd->...ts", [query, key]), scale)
    weights = softmax(add(scores, bias) if bias else scores, -1)
    if bias and ((numbers := bias.constant()) is None or (numbers.max(-1) == -math.inf).any()):
        # As in PyTorch, a query that sees no key gives zeros.
        is_blind = apply(Op.EQUAL, total(bias, [-1], Op.MAX), -math.inf)
        weights = where(is_blind, 0.0, softmax(add(scores, where(is_blind, 0.0, bias)), -1))
    return einsum("...ts,...sd->...td", [drop(weights, dropout), value])


def _causal_attention(
    query: Symbol, key: Symbol, value: Symbol, bias: Symbol | None, scale: float, dropout: float
) -> Symbol | None:
    """The same by the GPT kernel's routine, which skips the future. It needs a constant bias that hides that."""
    graph, context, numbers = query.graph, query.graph.context, bias.constant() if bias else None
    parts = query, key, value
    if numbers is None or scale <= 0 or not all(it.is_activation and it.shape[-2] == context for it in parts):
        return None
    numbers = np.broadcast_to(numbers, np.broadcast_shapes(numbers.shape, (context, context)))
    is_seen = numbers > _HIDDEN
    if np.triu(is_seen, 1).any() or not is_seen.any(-1).all():
        return None
    # Each gets an axis of features of its own, and the bias an axis that numbers its matrices.
    which = constant(graph, np.arange(math.prod(numbers.shape[:-2])).reshape(*numbers.shape[:-2], 1, 1, 1, 1))
    spread = query.unsqueeze(-1).unsqueeze(-1), key.unsqueeze(-2).unsqueeze(-1), value.unsqueeze(-2).unsqueeze(-2)
    aligned = align([*spread, which])  # […, time, query's features, key's features, value's features]
    shape, time = aligned.symbols[0].shape, len(aligned.origins) - 4
    if aligned.window_axis is None or aligned.window_axis >= time or shape[time] != context:
        return None
    frame, masks = Frame(aligned.symbols[0], aligned.window_axis, along(time, shape)), aligned.symbols[3].constant()
    assert masks is not None
    if aligned.window_axis in varies(masks):
        return None
    placed, batch = list(map(frame.place, aligned.symbols[:3])), sorted(set(range(time)) - frame.axes)
    matrices = [_matrices(frame, rows, batch, [time + 1 + i], shape) for i, rows in enumerate(placed)]
    tables = np.where(is_seen, numbers / scale, -np.inf).reshape(-1, context, context)
    y = frame.new(_size(shape, batch) * shape[-1])
    heads = zip(y.addresses.reshape(-1, shape[-1]), _batched(masks, shape, batch), *matrices, strict=True)
    for part, mask, *inputs in heads:
        powers = graph.value(Kind.ACTIVATION, graph.grouping.score_rows, LANES).whole
        inputs += [graph.attention_mask(tables[int(mask)]), graph.filled(scale, 1)]
        outputs = [Operand(part, y.columns), powers, frame.new(1)]
        graph.add(Op.ATTEND, outputs, *inputs, detail=len(graph.instructions), number=dropout)
    result = frame.symbol(_unbatched(y, shape, batch, [time + 3]), _without(shape, {time + 1, time + 2}))
    return result.reshape((*aligned.shape[:-3], shape[-1]))


def drop(x: Symbol, share: float) -> Symbol:
    if share in (0, 1):
        return multiply(x, 1 - share)
    # The count of instructions gives each dropout a random stream of its own.
    return apply(Op.DROP, x, detail=len(x.graph.instructions), number=share)
