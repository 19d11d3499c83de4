"""Rules for the layers of networks: products, norms, attention and dropout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygpt.engines.fused.tracing import layers
from tinygpt.engines.fused.tracing.arithmetic import (
    add,
    multiply,
)
from tinygpt.engines.fused.tracing.layers import contract, einsum
from tinygpt.engines.fused.tracing.symbols import Symbol, constant


def _matmul(a: Symbol, b: Symbol) -> Symbol:
    rows, columns = "i" if a.ndim > 1 else "", "k" if b.ndim > 1 else ""  # A vector has neither.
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


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "einsum": lambda equation, operands, path=None: einsum(equation, operands),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    "dropout": lambda x, share, _training: layers.drop(x, share),
}
