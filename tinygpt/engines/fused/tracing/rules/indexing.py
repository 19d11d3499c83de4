"""Rules for choosing and joining entries, by indices or masks that may depend on the tokens."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinygpt.engines.fused.program.graph import Untraceable
from tinygpt.engines.fused.tracing.arithmetic import (
    Number,
    add,
    detach,
    equal,
    indices,
    less,
    multiply,
    select,
    total,
    where,
)
from tinygpt.engines.fused.tracing.layers import lookup
from tinygpt.engines.fused.tracing.symbols import Symbol, constant, joined

VARIABLE_SHAPE = "makes a tensor whose shape depends on the tokens"


def _known(index: Symbol) -> Any:
    """The numbers of a constant index, or None."""
    numbers = index.constant()
    return None if numbers is None else np.broadcast_to(numbers, index.shape).astype(np.int64)


def indexed(x: Symbol, given: Sequence[Symbol | None]) -> Symbol:
    """`x[given]`, where None stands for a whole axis."""
    by_axis = {axis: it for axis, it in enumerate(given) if it is not None}
    axes = list(by_axis)
    x = x.permute([*axes, *(axis for axis in range(x.ndim) if axis not in by_axis)])
    found = _index_first_axes(x, list(by_axis.values()))
    # As in NumPy, the indices' axes stay in place if they are neighbours, and else come first.
    before = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0
    count = max(it.ndim for it in by_axis.values())
    return found.permute([*range(count, count + before), *range(count), *range(count + before, found.ndim)])


def _index_first_axes(x: Symbol, given: list[Symbol]) -> Symbol:
    shape, rest = np.broadcast_shapes(*(it.shape for it in given)), x.shape[len(given) :]
    known = [_known(it) for it in given]
    if all(it is not None for it in known):
        return x.moved((*shape, *rest), lambda array: _fancy(array, known, len(shape)))
    if not x.is_activation and any(it.is_activation for it in given):  # x is a table, with a row for each combination.
        row = given[0]
        for it, length in zip(given[1:], x.shape[1:], strict=False):
            row = add(multiply(row, length), _checked(it := _from_start(it, length), it, length))
        table = x.reshape((math.prod(x.shape[: len(given)]), math.prod(rest)))
        return lookup(table, row).reshape((*shape, *rest))
    # Take every entry that the one unknown index could name, and then select among them.
    [unknown] = (place for place, it in enumerate(known) if it is None)
    length = x.shape[unknown]
    widened = [np.arange(length) if it is None else it[..., None] for it in known]
    every = x.moved((*shape, length, *rest), lambda array: _fancy(array, widened, len(shape) + 1))
    index = _from_start(given[unknown], length).expand(shape).reshape((*shape, 1, *[1] * len(rest)))
    return _checked(select(every, len(shape), index), index, length).reshape((*shape, *rest))


def _checked(x: Symbol, index: Symbol, length: int) -> Symbol:
    """NaN where the index is out of range, as in the kernel's look-up. The engine then has PyTorch raise the error."""
    return where(multiply(less(-1.0, index), less(index, length)), x, math.nan)


def _from_start(index: Symbol, length: int) -> Symbol:
    """A negative index counts from the end."""
    return where(less(index, 0.0), add(index, length), index)


def _fancy(array: Any, known: Sequence[Any], axes: int) -> Any:
    """Index the first axes of a compressed array by indices that broadcast to so many axes."""
    places = (it if length > 1 else np.zeros((), int) for it, length in zip(known, array.shape, strict=False))
    return array[tuple(it.reshape((1,) * (axes - it.ndim) + it.shape) for it in places)]


def _embedding(table: Symbol, index: Symbol, padding: int = -1, by_frequency: bool = False, *_: Any) -> Symbol:
    if by_frequency:
        raise Untraceable("uses scale_grad_by_freq")
    found = indexed(table, [_checked(index, index, table.shape[0]) if index.is_activation else index])
    return found if padding < 0 else where(equal(index.unsqueeze(-1), padding), detach(found), found)


def _gather(x: Symbol, dim: int, index: Symbol, sparse_grad: bool = False) -> Symbol:
    if (known := _known(index)) is not None:
        return x.moved(index.shape, lambda it: np.take_along_axis(np.broadcast_to(it, x.shape), known, dim))
    found = joined([select(x, dim, index.take(dim, [k])) for k in range(index.shape[dim])], dim)
    return _checked(found, index, x.shape[dim])


def _scatter(adds: bool, x: Symbol, dim: int, index: Symbol, source: Number) -> Symbol:
    for k in range(index.shape[dim]):
        is_here = equal(place := index.take(dim, [k]), indices(x, dim))
        value = source.take(dim, [k]) if isinstance(source, Symbol) else source
        x = _checked(add(x, where(is_here, value, 0.0)) if adds else where(is_here, value, x), place, x.shape[dim])
    return x


def one_hot(index: Symbol, classes: int = -1) -> Symbol:
    if classes <= 0:
        raise Untraceable(VARIABLE_SHAPE)
    index = index.unsqueeze(-1)
    return _checked(equal(index, constant(index.graph, np.arange(classes))), index, classes)


RULES: dict[str, Callable[..., Any]] = {
    "one_hot": one_hot,
    "bincount": lambda x, weights=None, minlength=0: total(
        multiply(one_hot(x, minlength), weights.unsqueeze(-1) if weights else 1), [0]
    ),
    "scatter_add": partial(_scatter, True),
    "scatter": partial(_scatter, False),
}

LINEAR_RULES: dict[str, tuple[tuple[int, ...], Callable[..., Any]]] = {
    "where": ((1, 2), where),
    "cat": ((0,), lambda parts, dim=0: joined([it for it in parts if it], dim)),
    "index": ((0,), indexed),
    "index_select": ((0,), lambda x, dim, index: indexed(x, [*[None] * (dim % x.ndim), index])),
    "embedding": ((0,), _embedding),
    "gather": ((0,), _gather),
}
