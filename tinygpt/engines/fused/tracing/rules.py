"""What each of PyTorch's operations computes, by its name in ATen.

A rule takes the operation's arguments, with symbols for its tensors. Its result is given the shape of the real one, so
no rule deals with `keepdim`. An operation without a rule is split into others, here or by PyTorch's own definitions.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tinygpt.engines.fused.program.graph import Untraceable, numbers_of
from tinygpt.engines.fused.program.layout import Op
from tinygpt.engines.fused.tracing import layers
from tinygpt.engines.fused.tracing.arithmetic import (
    Number,
    add,
    apply,
    detach,
    divide,
    equal,
    greatest,
    indices,
    largest_first,
    less,
    log_sum_exp,
    maximum,
    multiply,
    scan,
    select,
    softmax,
    subtract,
    total,
    where,
)
from tinygpt.engines.fused.tracing.layers import contract, einsum, lookup
from tinygpt.engines.fused.tracing.symbols import Symbol, constant, joined

Axes = Sequence[int] | int | None

_MEAN, _SUM = 1, 2  # how PyTorch names a loss's reduction
_MOST_SORTED = 64

exp, log, log1p, sqrt, square = (partial(apply, op) for op in (Op.EXP, Op.LOG, Op.LOG1P, Op.SQRT, Op.SQUARE))
absolute, negate, relu = (partial(apply, op) for op in (Op.ABS, Op.NEGATE, Op.RELU))


# Elementwise functions


def _scaled(x: Number, factor: float) -> Number:
    return multiply(x, factor) if isinstance(x, Symbol) else x * factor


def _not(x: Symbol) -> Symbol:
    return equal(x, 0.0)


def _either(a: Number, b: Number) -> Symbol:
    return less(0.0, add(*(absolute(it) if isinstance(it, Symbol) else abs(it) for it in (a, b))))


def _floor(x: Symbol) -> Symbol:
    nearest = apply(Op.ROUND, x)
    return subtract(nearest, less(x, nearest))


def _sign(x: Symbol) -> Symbol:
    return subtract(less(0.0, x), less(x, 0.0))


def _truncate(x: Symbol) -> Symbol:
    return multiply(_floor(absolute(x)), _sign(x))


def _divide(a: Number, b: Number, rounding_mode: str | None = None) -> Symbol:
    quotient = divide(a, b)
    return quotient if rounding_mode is None else _floor(quotient) if rounding_mode == "floor" else _truncate(quotient)


def _clamp(x: Symbol, min: Number | None = None, max: Number | None = None) -> Symbol:
    x = x if min is None else where(less(x, min), min, x)
    return x if max is None else where(less(max, x), max, x)


def _power(x: Number, exponent: Number) -> Symbol:
    if not isinstance(x, Symbol):
        return exp(multiply(exponent, math.log(x)))
    if not isinstance(exponent, Symbol):
        if exponent in (simple := {2: Op.SQUARE, 0.5: Op.SQRT, -0.5: Op.RSQRT}):
            return apply(simple[exponent], x)
        if exponent < 0:
            return divide(1.0, _power(x, -exponent))
        if exponent == int(exponent):
            half = _power(square(x), exponent // 2) if exponent > 1 else constant(x.graph, 1.0)
            return multiply(x, half) if exponent % 2 else half.expand(x.shape)
    is_zero = equal(x, 0.0)
    at_zero = equal(exponent, 0.0) if isinstance(exponent, Symbol) else 0.0
    return where(is_zero, at_zero, exp(multiply(log(where(is_zero, 1.0, x)), exponent)))


def _log_add_exp(a: Number, b: Number) -> Symbol:
    return add(maximum(a, b), log1p(exp(negate(absolute(subtract(a, b))))))


def _softplus(x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    is_linear = less(threshold, scaled := multiply(x, beta))
    return where(is_linear, x, multiply(log1p(exp(where(is_linear, 0.0, scaled))), 1 / beta))


def _elu(x: Symbol, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Symbol:
    is_positive = less(0.0, x)
    below = multiply(apply(Op.EXPM1, multiply(where(is_positive, 0.0, x), input_scale)), alpha)
    return multiply(where(is_positive, x, below), scale)


# Reductions


def _axes(x: Symbol, dim: Axes) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(x.ndim)


def _sum(x: Symbol, dim: Axes = None, *_: Any, is_mean: bool = False, **__: Any) -> Symbol:
    return total(x, _axes(x, dim), is_mean=is_mean)


def _variance(x: Symbol, dim: Any = None, unbiased: bool = True, *_: Any, correction: Any = None, **__: Any) -> Symbol:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axes = _axes(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    mean_square = total(square(subtract(x, total(x, axes, is_mean=True))), axes, is_mean=True)
    return multiply(mean_square, count / (count - (unbiased if correction is None else correction)))


def _root(x: Symbol, degree: float = 2) -> Symbol:
    """As in PyTorch's norms, its slope at 0 is 0."""
    is_zero = equal(x, 0.0)
    return where(is_zero, 0.0, _power(where(is_zero, 1.0, x), 1 / degree))


def _norm(x: Symbol, ord: float | None = 2, dim: Axes = None, *_: Any, **__: Any) -> Symbol:
    if ord == math.inf:
        return greatest(absolute(x), _axes(x, dim))
    ord = 2 if ord is None else ord
    return _root(total(_power(x if ord == 2 else absolute(x), ord), _axes(x, dim)), ord)


def _top(x: Symbol, k: int, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Symbol, Symbol]:
    if k > _MOST_SORTED:
        raise Untraceable(f"sorts more than {_MOST_SORTED} values")
    values, places = largest_first(x if largest else negate(x), dim, k)
    return values if largest else negate(values), places


def _extreme(largest: bool, x: Symbol, dim: Axes = None, *_: Any) -> Symbol:
    return greatest(x, _axes(x, dim)) if largest else negate(greatest(negate(x), _axes(x, dim)))


def _max_or_min(largest: bool, x: Symbol, other: Symbol | int | None = None, *_: Any) -> Any:
    if isinstance(other, Symbol):
        return maximum(x, other) if largest else negate(maximum(negate(x), negate(other)))
    return _extreme(largest, x) if other is None else _top(x, 1, other, largest)


def _sort(x: Symbol, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Symbol, Symbol]:
    return _top(x, x.shape[dim], dim, descending)


# Indexing by what depends on the tokens


def _whole(index: Symbol) -> Any:
    """The numbers of a constant index, or None."""
    numbers = index.constant()
    return None if numbers is None else np.broadcast_to(numbers, index.shape).astype(np.int64)


def _index(x: Symbol, given: Sequence[Symbol | None]) -> Symbol:
    by_axis = {axis: it for axis, it in enumerate(given) if it is not None}
    first, axes = min(by_axis), list(by_axis)
    x = x.permute([*axes, *(axis for axis in range(x.ndim) if axis not in by_axis)])
    shape, rest = np.broadcast_shapes(*(it.shape for it in by_axis.values())), x.shape[len(axes) :]
    known = [_whole(it) for it in by_axis.values()]
    if all(it is not None for it in known):
        found = x.moved((*shape, *rest), lambda array: _fancy(array, known, len(shape)))
    elif not x.is_activation and any(it.is_activation for it in by_axis.values()):
        flat = by_axis[first]
        for it, length in zip(list(by_axis.values())[1:], x.shape[1:], strict=False):
            flat = add(multiply(flat, length), where(less(it, 0.0), add(it, length), it))
        found = lookup(x.reshape((math.prod(x.shape[: len(axes)]), math.prod(rest))), flat).reshape((*shape, *rest))
    else:  # Take every entry that the one unknown index could name, and then select among them.
        [unknown] = (place for place, it in enumerate(known) if it is None)
        length, index = x.shape[unknown], by_axis[axes[unknown]]
        widened = [np.arange(length) if it is None else it[..., None] for it in known]
        every = x.moved((*shape, length, *rest), lambda array: _fancy(array, widened, len(shape) + 1))
        index = where(less(index, 0.0), add(index, length), index).expand(shape).reshape((*shape, 1, *[1] * len(rest)))
        found = select(every, len(shape), index).reshape((*shape, *rest))
    # As in NumPy, the indices' axes stay in place if they are neighbours, and else come first.
    before = first if axes == list(range(first, first + len(axes))) else 0
    order = list(range(found.ndim))
    return found.permute(
        [*order[len(shape) : len(shape) + before], *order[: len(shape)], *order[len(shape) + before :]]
    )


def _fancy(array: Any, known: Sequence[Any], axes: int) -> Any:
    """Index the first axes of a compressed array by indices that broadcast to so many axes."""
    places = (it if length > 1 else np.zeros((), int) for it, length in zip(known, array.shape, strict=False))
    return array[tuple(it.reshape((1,) * (axes - it.ndim) + it.shape) for it in places)]


def _embedding(table: Symbol, index: Symbol, padding: int = -1, by_frequency: bool = False, *_: Any) -> Symbol:
    if by_frequency:
        raise Untraceable("uses scale_grad_by_freq")
    found = _index(table, [index])
    return found if padding < 0 else where(equal(index.unsqueeze(-1), padding), detach(found), found)


def _gather(x: Symbol, dim: int, index: Symbol, sparse_grad: bool = False) -> Symbol:
    if (known := _whole(index)) is not None:
        return x.moved(index.shape, lambda it: np.take_along_axis(np.broadcast_to(it, x.shape), known, dim))
    return joined([select(x, dim, index.take(dim, [k])) for k in range(index.shape[dim])], dim)


def _scatter(adds: bool, x: Symbol, dim: int, index: Symbol, source: Number) -> Symbol:
    for k in range(index.shape[dim]):
        is_here = equal(index.take(dim, [k]), indices(x, dim))
        value = source.take(dim, [k]) if isinstance(source, Symbol) else source
        x = add(x, where(is_here, value, 0.0)) if adds else where(is_here, value, x)
    return x


def _one_hot(index: Symbol, classes: int = -1) -> Symbol:
    if classes <= 0:
        raise Untraceable("makes a tensor whose shape depends on the tokens")
    return equal(index.unsqueeze(-1), constant(index.graph, np.arange(classes)))


# Layers


def _matmul(a: Symbol, b: Symbol) -> Symbol:
    rows, columns = "i"[: a.ndim > 1], "k"[: b.ndim > 1]
    return einsum(f"...{rows}j,...j{columns}->...{rows}{columns}", [a, b])


def _linear(x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    if weight.ndim == 2 and (bias is None or (bias.ndim == 1 and not bias.is_activation)):
        return contract(x.unsqueeze(-2), weight, [x.ndim], bias)
    product = _matmul(x, weight.permute(range(weight.ndim)[::-1]))
    return add(product, bias) if bias else product


def _add_product(bias: Symbol, a: Symbol, b: Symbol, beta: float = 1, alpha: float = 1) -> Symbol:
    if b.ndim == 2 and beta == alpha == 1:
        return _linear(a, b.permute([1, 0]), bias)
    product = multiply(_matmul(a, b), alpha)
    return add(product, multiply(bias, beta)) if beta else product


def _layer_norm(x: Symbol, shape: list[int], scale: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Symbol:
    y = multiply(layers.standardize(x, len(shape), eps, centered=True), scale or 1)
    return add(y, bias) if bias else y


def _rms_norm(x: Symbol, shape: list[int], scale: Any = None, eps: float | None = None) -> Symbol:
    return multiply(layers.standardize(x, len(shape), 2.0**-23 if eps is None else eps, centered=False), scale or 1)


def _attention(
    query: Symbol,
    key: Symbol,
    value: Symbol,
    bias: Symbol | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Symbol:
    if enable_gqa:
        heads = np.arange(query.shape[-3])
        key, value = (it.take(-3, heads // (len(heads) // it.shape[-3])) for it in (key, value))
    if is_causal:
        causal = constant(query.graph, np.where(np.tri(query.shape[-2], key.shape[-2]), 0, -np.inf))
        bias = add(bias, causal) if bias else causal
    return layers.attention(query, key, value, bias, query.shape[-1] ** -0.5 if scale is None else scale, dropout)


def _log_softmax(x: Symbol, dim: int, *_: Any) -> Symbol:
    return subtract(x, log_sum_exp(x, [dim]))


def _classes_last(x: Symbol) -> Symbol:
    return x.permute([0, *range(2, x.ndim), 1])


def _reduced(losses: Symbol, targets: Symbol, weight: Symbol | None, reduction: int, ignored: int) -> Symbol:
    counts = _index(weight, [where(equal(targets, ignored), 0.0, targets)]) if weight else None
    if ignored >= 0 or (numbers_of(targets.rows) != targets.graph.inputs.number).any():  # No token is negative.
        counts = where(equal(targets, ignored), 0.0, counts or 1.0)
    losses = multiply(losses, counts or 1)
    if reduction == _MEAN and counts:
        return divide(_sum(losses), _sum(counts))
    return _sum(losses, is_mean=reduction == _MEAN) if reduction in (_MEAN, _SUM) else losses


def _cross_entropy(
    x: Symbol, targets: Symbol, weight: Any = None, reduction: int = _MEAN, ignored: int = -100, smoothing: float = 0.0
) -> Symbol:
    logits, is_soft = _classes_last(x), targets.shape == x.shape
    if weight and (smoothing or is_soft):
        raise Untraceable("weighs classes whose targets are smoothed")
    if is_soft:
        losses = negate(total(multiply(_log_softmax(logits, -1), _classes_last(targets)), [-1]))
        losses = losses.reshape(logits.shape[:-1])
    else:
        losses = layers.cross_entropy(logits, targets)
    if smoothing:
        uniform = subtract(log_sum_exp(logits, [-1]), total(logits, [-1], is_mean=True)).reshape(losses.shape)
        losses = add(multiply(losses, 1 - smoothing), multiply(uniform, smoothing))
    if is_soft:
        return _sum(losses, is_mean=reduction == _MEAN) if reduction in (_MEAN, _SUM) else losses
    return _reduced(losses, targets, weight, reduction, ignored)


def _nll_loss(x: Symbol, targets: Symbol, weight: Any = None, reduction: int = _MEAN, ignored: int = -100) -> Symbol:
    losses = negate(select(_classes_last(x), -1, targets.unsqueeze(-1))).reshape(targets.shape)
    return _reduced(losses, targets, weight, reduction, ignored)


_ONE_INSTRUCTION = "exp expm1 log log1p sqrt rsqrt square abs round sin cos tanh erf sigmoid silu relu"

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, Op[name.upper()]) for name in _ONE_INSTRUCTION.split()},
    "gelu": lambda x, approximate="none": apply(Op.GELU_TANH if approximate == "tanh" else Op.GELU, x),
    "neg": negate,
    "reciprocal": lambda x: divide(1.0, x),
    "exp2": lambda x: _power(2.0, x),
    "log2": lambda x: multiply(log(x), 1 / math.log(2)),
    "log10": lambda x: multiply(log(x), 1 / math.log(10)),
    "tan": lambda x: divide(apply(Op.SIN, x), apply(Op.COS, x)),
    "sinh": lambda x: multiply(subtract(apply(Op.EXPM1, x), apply(Op.EXPM1, negate(x))), 0.5),
    "cosh": lambda x: multiply(add(exp(x), exp(negate(x))), 0.5),
    "floor": _floor,
    "ceil": lambda x: negate(_floor(negate(x))),
    "trunc": _truncate,
    "sign": _sign,
    "sgn": _sign,
    "softplus": _softplus,
    "log_sigmoid": lambda x: negate(_log_add_exp(negate(x), 0.0)),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, bound: _clamp(x, max=bound),
    "add": lambda a, b, alpha=1: add(a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: subtract(a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: subtract(b, _scaled(a, alpha)),
    "mul": multiply,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": lambda a, b: subtract(a, multiply(_divide(a, b, "floor"), b)),
    "pow": _power,
    "logaddexp": _log_add_exp,
    "maximum": partial(_max_or_min, True),
    "minimum": partial(_max_or_min, False),
    "detach": detach,
    "lt": less,
    "gt": lambda a, b: less(b, a),
    "le": lambda a, b: add(less(a, b), equal(a, b)),
    "ge": lambda a, b: add(less(b, a), equal(a, b)),
    "eq": equal,
    "ne": lambda a, b: _not(equal(a, b)),
    "isnan": lambda x: _not(equal(x, x)),
    "isinf": lambda x: equal(absolute(x), math.inf),
    **dict.fromkeys(("logical_not", "bitwise_not"), _not),
    **dict.fromkeys(("logical_or", "bitwise_or"), _either),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: less(0.0, absolute(multiply(a, b)))),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: _not(equal(_not(a), equal(b, 0.0)))),
    "mean": partial(_sum, is_mean=True),
    "any": lambda x, dim=None, *_: less(0.0, _sum(absolute(x), dim)),
    "all": lambda x, dim=None, *_: _not(_sum(_not(x), dim)),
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
    "log_softmax": _log_softmax,
    "cumprod": lambda x, dim, dtype=None: scan(multiply, x, dim, 1.0),
    "logcumsumexp": lambda x, dim: scan(_log_add_exp, x, dim, -math.inf),
    "cummax": lambda x, dim: (scan(lambda a, b: where(less(a, b), b, a), x, dim, -math.inf), None),
    "one_hot": _one_hot,
    "bincount": lambda x, weights=None, minlength=0: total(
        multiply(_one_hot(x, minlength), weights.unsqueeze(-1) if weights else 1), [0]
    ),
    "scatter_add": partial(_scatter, True),
    "scatter": partial(_scatter, False),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "einsum": lambda equation, operands, path=None: einsum(equation, operands),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    "dropout": lambda x, share, training: layers.drop(x, share * training),
    "cross_entropy_loss": _cross_entropy,
    "nll_loss_nd": _nll_loss,
}

LINEAR_RULES: dict[str, tuple[tuple[int, ...], Callable[..., Any]]] = {
    "sum": ((0,), _sum),
    "cumsum": ((0,), lambda x, dim, dtype=None: scan(add, x, dim, 0.0)),
    "where": ((1, 2), where),
    "cat": ((0,), lambda parts, dim=0: joined([it for it in parts if it], dim)),
    "index": ((0,), _index),
    "index_select": ((0,), lambda x, dim, index: _index(x, [*[None] * (dim % x.ndim), index])),
    "embedding": ((0,), _embedding),
    "gather": ((0,), _gather),
}
"""These are linear in the arguments at the given places. So they apply to each part of a large or complex number."""


# Operations that are written with others, on real tensors. Each returns NotImplemented where it does not apply.


def _pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.ndim - 1 - axis
        ends = (x.new_full((*x.shape[:axis], max(it, 0), *x.shape[axis + 1 :]), value) for it in (before, after))
        kept = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        x = torch.cat([next(ends), kept, next(ends)], axis)
    return x


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Any:
    if transposed or x.ndim != 3:
        return NotImplemented
    reach = dilation[0] * (weight.shape[2] - 1) + 1
    taps = F.pad(x, 2 * padding).unfold(2, reach, stride[0])[..., :: dilation[0]]
    by_group = torch.unflatten(taps, 1, (groups, -1)), torch.unflatten(weight, 0, (groups, -1))
    y = torch.einsum("bgitk,goik->bgot", *by_group).flatten(1, 2)
    return y if bias is None else y + bias[:, None]


def _group_norm(x: Tensor, groups: int, scale: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    grouped, by_channel = x.reshape(len(x), groups, -1), [-1, *[1] * (x.ndim - 2)]
    y = F.layer_norm(grouped, grouped.shape[-1:], eps=eps).view(x.shape)
    y = y if scale is None else y * scale.view(by_channel)
    return y if bias is None else y + bias.view(by_channel)


def _attention_with_bias(query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *rest: Any, **named: Any) -> Any:
    if mask is None or mask.dtype != torch.bool:
        return NotImplemented
    bias = torch.where(mask, 0.0, -math.inf)
    return torch.ops.aten.scaled_dot_product_attention(query, key, value, bias, *rest, **named)


def _index_put(x: Tensor, given: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number`, or an assignment at constant indices."""
    if len(given) == 1 and given[0].dtype == torch.bool and values.numel() == 1:
        mask = given[0].reshape(*given[0].shape, *[1] * (x.ndim - given[0].ndim))
        return torch.where(mask, x + values.reshape(()) if accumulate else values.reshape(()).to(x.dtype), x)
    return NotImplemented


def _triangle(keep: Any, x: Tensor, diagonal: int = 0) -> Tensor:
    return torch.where(keep(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal), x, x.new_zeros(()))


COMPOSITIONS: dict[str, Callable[..., Any]] = {
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "group_norm": _group_norm,
    "scaled_dot_product_attention": _attention_with_bias,
    "index_put": _index_put,
    "tril": partial(_triangle, torch.tril),
    "triu": partial(_triangle, torch.triu),
    "stack": lambda parts, dim=0: torch.cat([it.unsqueeze(dim) for it in parts], dim),
    "masked_fill": lambda x, mask, value: torch.where(mask, torch.as_tensor(value).to(x.dtype), x),
    "fill": lambda x, value: torch.as_tensor(value).to(x.dtype).expand(x.shape),
    "zero": torch.zeros_like,
    "prod": lambda x, dim, keepdim=False: reduce(torch.mul, x.split(1, dim) if keepdim else x.unbind(dim)),
}
