"""The cross-entropy of the logits, and the backward pass of it and of the output head."""

import numpy as np

from tinygpt.engines.fused.gpt.elementary import LOG2_E, exp2, log
from tinygpt.engines.fused.gpt.linear import add_token_sums, add_weight_gradient, multiply_by_transpose, read_stream
from tinygpt.engines.fused.gpt.matrices import STRIP, STRIP_TOKENS, Matrix, rows_of, strip_at
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import at_least, at_most, filled, where_less

_TERMS_PER_SUM = 256  # a large vocabulary is summed in parts, or float32 would lose its many small terms
# How far a logit may lie above the softmax's shift. A power that is cut off there is more than `_LARGEST_TOTAL`.
_HEADROOM, _LARGEST_TOTAL = 21.0, 2.0**30


@compiled
def _exponentiate(logits: Matrix, shifts: Matrix, totals: Matrix) -> bool:
    """Replace each logit by exp(logit − shift), and sum those. Say whether all logits were within the headroom."""
    for t in range(0, logits.columns, STRIP_TOKENS):
        shift, total = strip_at(shifts, 0, t), filled(STRIP, np.float32(0))
        for first in range(0, logits.rows, _TERMS_PER_SUM):
            part = filled(STRIP, np.float32(0))
            for i in range(first, min(first + _TERMS_PER_SUM, logits.rows)):
                power = exp2(at_most(strip_at(logits, i, t) - shift, _HEADROOM), LOG2_E)
                logits[i, t] = power
                part += power
            total += part
        totals[0, t] = total
    fits = True
    for t in range(logits.columns):
        fits &= totals[0, t] < _LARGEST_TOTAL
    return fits


@compiled
def cross_entropy(model: Reference, worker: Reference, x: Matrix) -> None:
    """Fill `losses`. Replace the logits by their softmax's numerators, and put its denominators in `loss_factors`.

    The softmax subtracts the target's logit, which spares a pass to find the largest. Only if some loss is too great
    for that are the logits made again from the head's input `x`, and their largest subtracted.
    """
    logits, losses, shifts, totals = worker.logits, worker.losses, worker.shifts, worker.loss_factors
    for t in range(logits.columns):
        losses[0, t] = shifts[0, t] = logits[worker.targets[t], t]
    if not _exponentiate(logits, shifts, totals):
        read_stream(model.head, x, logits)
        for t in range(0, logits.columns, STRIP_TOKENS):
            largest = strip_at(shifts, 0, t)
            for i in range(logits.rows):
                largest = at_least(largest, strip_at(logits, i, t))
            shifts[0, t] = largest
        _exponentiate(logits, shifts, totals)
    for t in range(0, logits.columns, STRIP_TOKENS):
        losses[0, t] = log(strip_at(totals, 0, t)) + (strip_at(shifts, 0, t) - strip_at(losses, 0, t))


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
