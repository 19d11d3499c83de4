"""Operations that are written with others, on real tensors. Each returns NotImplemented where it does not apply."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MANY_TAPS = 16


def _pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.ndim - 1 - axis
        left, right = (x.new_full((*x.shape[:axis], max(it, 0), *x.shape[axis + 1 :]), value) for it in (before, after))
        kept = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))  # A negative width cuts.
        x = torch.cat([left, kept, right], axis)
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
    if transposed or x.ndim > 4:
        return NotImplemented
    x = F.pad(x, [width for it in reversed(padding) for width in (it, it)])
    x, weight = torch.unflatten(x, 1, (groups, -1)), torch.unflatten(weight, 0, (groups, -1))
    if [*stride, *dilation] == [1, 1] and weight.shape[-1] > _MANY_TAPS:
        y = _long_convolution(x, weight)
    else:
        for axis, (size, step, gap) in enumerate(zip(weight.shape[3:], stride, dilation, strict=True), 3):
            x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
        # The letters are the batch, the group, its input and output channels, positions (t, u), and taps (k, l).
        y = torch.einsum("bgitk,goik->bgot" if weight.ndim == 4 else "bgitukl,goikl->bgotu", x, weight)
    return y.flatten(1, 2) if bias is None else y.flatten(1, 2) + bias.view(-1, *[1] * len(stride))


def _long_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """Each tap costs a shifted copy of x. In two stages, K taps need only 2√K copies, and the rest is a product.

    Tap k · stride + r is split into a shift of x by k strides, and a shift of the product by r.
    """
    length, stride = x.shape[-1] - weight.shape[-1] + 1, math.isqrt(weight.shape[-1])
    x, weight = (F.pad(it, (-weight.shape[-1] % stride, 0)) for it in (x, weight))
    taps = x.unfold(3, weight.shape[-1] - stride + 1, 1)[..., ::stride]
    weight = torch.unflatten(weight, 3, (-1, stride))
    # There are more positions than a window holds, so the first, which in a causal model see only padding, go apart.
    parts = [torch.einsum("bgitk,goikr->rbgot", it, weight) for it in torch.split(taps, [stride - 1, length], 3)]
    shifted: list[Tensor] = [it[..., r : r + length] for r, it in enumerate(torch.cat(parts, -1))]
    return reduce(Tensor.add, shifted)


def _average_pool(x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), *options: bool) -> Any:
    if options:
        return NotImplemented
    return F.pad(x, 2 * [*padding]).unfold(-1, size[0], (stride or size)[0]).mean(-1)


def _cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        norm: Tensor = x.norm(dim=dim, keepdim=True)
        return x / (norm + (eps - norm).relu().detach())  # As in PyTorch, the gradient ignores the lower bound.

    a, b = map(unit, torch.broadcast_tensors(a, b))  # type: ignore[no-untyped-call]
    return (a * b).sum(dim)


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
    """`x[mask] = number`. An assignment at constant indices only moves numbers, and needs no rule."""
    if len(given) == 1 and given[0].dtype == torch.bool and values.numel() == 1:
        mask = given[0].reshape(*given[0].shape, *[1] * (x.ndim - given[0].ndim))
        return torch.where(mask, x + values.reshape(()) if accumulate else values.reshape(()).to(x.dtype), x)
    return NotImplemented


def _triangle(keep: Any, x: Tensor, diagonal: int = 0) -> Tensor:
    return torch.where(keep(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal), x, x.new_zeros(()))


COMPOSITIONS: dict[str, Callable[..., Any]] = {
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "avg_pool1d": _average_pool,
    "cosine_similarity": _cosine_similarity,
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
