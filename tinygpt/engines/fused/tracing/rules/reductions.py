"""Rules for what combines the entries along some axes: sums, norms, extremes, sorting and running totals."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tinygpt.engines.fused.program.graph import Untraceable
from tinygpt.engines.fused.tracing.arithmetic import (
    absolute,
    add,
    equal,
    greatest,
    largest_first,
    less,
    log_sum_exp,
    maximum,
    multiply,
    negate,
    scan,
    softmax,
    square,
    subtract,
    total,
    where,
)
from tinygpt.engines.fused.tracing.rules.elementwise import log_add_exp, logical_not, minimum, power
from tinygpt.engines.fused.tracing.symbols import Symbol

Axes = Sequence[int] | int | None

_MOST_SORTED = 64


def _axes(x: Symbol, dim: Axes) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(x.ndim)


def reduce_sum(x: Symbol, dim: Axes = None, *_: Any, is_mean: bool = False, **__: Any) -> Symbol:
    return total(x, _axes(x, dim), is_mean=is_mean)


def _variance(x: Symbol, dim: Any = None, unbiased: bool = True, *_: Any, correction: Any = None, **__: Any) -> Symbol:
    if isinstance(dim, bool):  # as in `x.var(False)`
        dim, unbiased = None, dim
    axes = _axes(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    mean_square = total(square(subtract(x, total(x, axes, is_mean=True))), axes, is_mean=True)
    return multiply(mean_square, count / (count - (unbiased if correction is None else correction)))


def _root(x: Symbol, degree: float = 2) -> Symbol:
    """As in PyTorch's norms, its slope at 0 is 0."""
    is_zero = equal(x, 0.0)
    return where(is_zero, 0.0, power(where(is_zero, 1.0, x), 1 / degree))


def _norm(x: Symbol, ord: float | None = 2, dim: Axes = None, *_: Any, **__: Any) -> Symbol:
    if ord == math.inf:
        return greatest(absolute(x), _axes(x, dim))
    ord = 2 if ord is None else ord
    return _root(total(power(x if ord == 2 else absolute(x), ord), _axes(x, dim)), ord)


def _top(x: Symbol, k: int, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Symbol, Symbol]:
    if k > _MOST_SORTED:
        raise Untraceable(f"sorts more than {_MOST_SORTED} values")
    values, places = largest_first(x if largest else negate(x), dim, k)
    return values if largest else negate(values), places


def _extreme(largest: bool, x: Symbol, dim: Axes = None, *_: Any) -> Symbol:
    return greatest(x, _axes(x, dim)) if largest else negate(greatest(negate(x), _axes(x, dim)))


def _max_or_min(largest: bool, x: Symbol, other: Symbol | int | None = None, *_: Any) -> Any:
    """`other` is a second tensor, an axis, or nothing."""
    if isinstance(other, Symbol):
        return maximum(x, other) if largest else minimum(x, other)
    return _extreme(largest, x) if other is None else _top(x, 1, other, largest)


def log_softmax(x: Symbol, dim: int, *_: Any) -> Symbol:
    return subtract(x, log_sum_exp(x, [dim]))


def _sort(x: Symbol, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Symbol, Symbol]:
    return _top(x, x.shape[dim], dim, descending)


RULES: dict[str, Callable[..., Any]] = {
    "mean": partial(reduce_sum, is_mean=True),
    "any": lambda x, dim=None, *_: less(0.0, reduce_sum(absolute(x), dim)),
    "all": lambda x, dim=None, *_: logical_not(reduce_sum(logical_not(x), dim)),
    "var": _variance,
    "std": lambda *arguments, **keywords: _root(_variance(*arguments, **keywords)),
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "logsumexp": lambda x, dim, *_: log_sum_exp(x, _axes(x, dim)),
    "amax": partial(_extreme, True),
    "amin": partial(_extreme, False),
    "max": partial(_max_or_min, True),
    "min": partial(_max_or_min, False),
    "argmax": lambda x, dim, *_: _top(x, 1, dim)[1],
    "argmin": lambda x, dim, *_: _top(x, 1, dim, False)[1],
    "topk": _top,
    "sort": _sort,
    "softmax": lambda x, dim, *_: softmax(x, dim),
    "log_softmax": log_softmax,
    "cumprod": lambda x, dim, dtype=None: scan(multiply, x, dim, 1.0),
    "logcumsumexp": lambda x, dim: scan(log_add_exp, x, dim, -math.inf),
    # The kernel lacks its indices.
    "cummax": lambda x, dim: (scan(lambda a, b: where(less(a, b), b, a), x, dim, -math.inf), None),
}

LINEAR_RULES: dict[str, tuple[tuple[int, ...], Callable[..., Any]]] = {
    "sum": ((0,), reduce_sum),
    "cumsum": ((0,), lambda x, dim, dtype=None: scan(add, x, dim, 0.0)),
}
