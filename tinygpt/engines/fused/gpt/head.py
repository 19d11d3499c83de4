"""The cross-entropy of the logits, and the backward pass of it and of the output head."""

import math

import numpy as np

from tinygpt.engines.fused.gpt.elementary import LOG2_E, exp2, log
from tinygpt.engines.fused.gpt.linear import add_token_sums, add_weight_gradient, multiply_by_transpose
from tinygpt.engines.fused.gpt.matrices import STRIP, STRIP_TOKENS, Matrix, rows_of, strip_at
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import at_least, filled, where_less

_TERMS_PER_SUM = 256  # a large vocabulary is summed in parts, or float32 would lose its many small terms


@compiled
def cross_entropy(worker: Reference) -> None:
    """Fill `losses`. Replace the logits by their softmax's numerators, and put its denominators in `loss_factors`."""
    logits, losses = worker.logits, worker.losses
    for t in range(logits.columns):
        losses[0, t] = logits[worker.targets[t], t]
    for t in range(0, logits.columns, STRIP_TOKENS):
        largest = filled(STRIP, np.float32(-math.inf))
        for i in range(logits.rows):
            largest = at_least(largest, strip_at(logits, i, t))
        total = filled(STRIP, np.float32(0))
        for first in range(0, logits.rows, _TERMS_PER_SUM):
            part = filled(STRIP, np.float32(0))
            for i in range(first, min(first + _TERMS_PER_SUM, logits.rows)):
                power = exp2(strip_at(logits, i, t) - largest, LOG2_E)
                logits[i, t] = power
                part += power
            total += part
        losses[0, t] = log(total) + (largest - strip_at(losses, 0, t))
        worker.loss_factors[0, t] = total


@compiled
def _scale_tokens(y: Matrix, x: Matrix, factors: Matrix) -> None:
    for t in range(0, x.columns, STRIP_TOKENS):
        factor = strip_at(factors, 0, t)
        for i in range(x.rows):
            y[i, t] = strip_at(x, i, t) * factor


@compiled
def head_backward(model: Reference, worker: Reference, x: Matrix, d_loss: float, d_x: Matrix) -> None:
    """After `cross_entropy`, the gradients of each token's loss times `d_loss`, where the head's input was `x`.

    The logits' gradient is (numerators − denominator at the target) · d_loss / denominator. That last factor is
    applied to x and d_x instead, which have far fewer rows than a large vocabulary.
    """
    d_logits, factors = worker.logits, worker.loss_factors
    for t in range(worker.used):
        d_logits[worker.targets[t], t] -= factors[0, t]
    for t in range(0, factors.columns, STRIP_TOKENS):  # padding gets a factor of 0
        factors[0, t] = where_less(
            strip_at(model.columns, 0, t), float(worker.used), d_loss / strip_at(factors, 0, t), 0.0
        )
    add_token_sums(model, worker, model.head.bias.gradient, d_logits, factors)
    _scale_tokens(worker.normed, x, factors)
    add_weight_gradient(model, worker, model.head.weight.gradient, d_logits, worker.normed)
    multiply_by_transpose(d_x, model.head.weight.value, d_logits, rows_of(x, 0, 0), False)
    _scale_tokens(d_x, d_x, factors)
