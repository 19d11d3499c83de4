"""Operations that are written with others, on real tensors. Each returns NotImplemented where it does not apply."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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
    if transposed or x.ndim != 3:
        return NotImplemented
    reach = dilation[0] * (weight.shape[2] - 1) + 1
    taps = F.pad(x, 2 * padding).unfold(2, reach, stride[0])[..., :: dilation[0]]
    by_group = torch.unflatten(taps, 1, (groups, -1)), torch.unflatten(weight, 0, (groups, -1))
    # The letters are the batch, the group, its input and output channels, time, and the tap.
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
