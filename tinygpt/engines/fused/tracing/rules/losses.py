"""Rules for PyTorch's losses over classes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tinygpt.data.windows import UNSCORED
from tinygpt.engines.fused.program.graph import Untraceable, numbers_of
from tinygpt.engines.fused.tracing import layers
from tinygpt.engines.fused.tracing.arithmetic import (
    add,
    divide,
    equal,
    log_sum_exp,
    multiply,
    negate,
    select,
    subtract,
    total,
    where,
)
from tinygpt.engines.fused.tracing.rules.indexing import indexed
from tinygpt.engines.fused.tracing.rules.reductions import log_softmax, reduce_sum
from tinygpt.engines.fused.tracing.symbols import Symbol

_MEAN, _SUM = 1, 2  # how PyTorch names a loss's reduction


def _classes_last(x: Symbol) -> Symbol:
    return x.permute([0, *range(2, x.ndim), 1])


def _reduced(losses: Symbol, reduction: int) -> Symbol:
    return reduce_sum(losses, is_mean=reduction == _MEAN) if reduction in (_MEAN, _SUM) else losses


def _are_the_targets(x: Symbol) -> bool:
    """Whether it holds each of the batch's targets once."""
    graph, columns = x.graph, np.sort(np.broadcast_to(x.columns, x.shape), axis=None)
    are_all = np.array_equal(columns, np.arange(graph.traced_windows * graph.context))
    return are_all and bool((x.rows == graph.inputs.addresses[1]).all())


def _weighted(losses: Symbol, targets: Symbol, weight: Symbol | None, reduction: int, ignored: int) -> Symbol:
    """Reduce the losses, each of which counts by its class's weight, or not at all if its target is ignored."""
    graph = targets.graph
    if graph.has_unscored and (weight, reduction, ignored) == (None, _MEAN, UNSCORED) and _are_the_targets(targets):
        # The kernel knows their number beforehand, which saves a pass over the batch.
        shares = replace(targets, rows=np.full_like(targets.rows, graph.inputs.addresses[3]))
        return reduce_sum(multiply(losses, shares))
    counts = indexed(weight, [where(equal(targets, ignored), 0.0, targets)]) if weight else None
    are_tokens = (numbers_of(targets.rows) == graph.inputs.number).all() and not graph.has_unscored
    if ignored >= 0 or not are_tokens:  # No token is negative.
        counts = where(equal(targets, ignored), 0.0, counts or 1.0)
    losses = multiply(losses, counts or 1)
    if reduction == _MEAN and counts:
        return divide(reduce_sum(losses), reduce_sum(counts))
    return _reduced(losses, reduction)


def _cross_entropy(
    x: Symbol, targets: Symbol, weight: Any = None, reduction: int = _MEAN, ignored: int = -100, smoothing: float = 0.0
) -> Symbol:
    logits, is_soft = _classes_last(x), targets.shape == x.shape
    if weight and (smoothing or is_soft):
        raise Untraceable("weighs classes whose targets are smoothed")
    if is_soft:
        losses = negate(total(multiply(log_softmax(logits, -1), _classes_last(targets)), [-1]))
        losses = losses.reshape(logits.shape[:-1])
    else:
        losses = layers.cross_entropy(logits, targets)
    if smoothing:
        uniform = subtract(log_sum_exp(logits, [-1]), total(logits, [-1], is_mean=True)).reshape(losses.shape)
        losses = add(multiply(losses, 1 - smoothing), multiply(uniform, smoothing))
    if is_soft:
        return _reduced(losses, reduction)
    return _weighted(losses, targets, weight, reduction, ignored)


def _nll_loss(x: Symbol, targets: Symbol, weight: Any = None, reduction: int = _MEAN, ignored: int = -100) -> Symbol:
    losses = negate(select(_classes_last(x), -1, targets.unsqueeze(-1))).reshape(targets.shape)
    return _weighted(losses, targets, weight, reduction, ignored)


RULES: dict[str, Callable[..., Any]] = {
    "cross_entropy_loss": _cross_entropy,
    "nll_loss_nd": _nll_loss,
}
