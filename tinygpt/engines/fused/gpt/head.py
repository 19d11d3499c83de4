"""The cross-entropy of the logits, and the backward pass of it and of the output head."""

from tinygpt.engines.fused.float32.elementary import log
from tinygpt.engines.fused.float32.linear import add_token_sums, add_weight_gradient, multiply_by_transpose
from tinygpt.engines.fused.float32.matrices import STRIP_TOKENS, Matrix, rows_of, strip_at, transpose
from tinygpt.engines.fused.float32.softmax import exponentiate, take_largest
from tinygpt.engines.fused.gpt.linear import read_stream
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import where_less


@compiled
def cross_entropy(model: Reference, worker: Reference, x: Matrix) -> None:
    """Fill `losses`. Replace the logits by their softmax's numerators, and put its denominators in `loss_factors`.

    The softmax subtracts the target's logit, which spares a pass to find the largest. Only if some loss is too great
    for that are the logits made again from the head's input `x`, and their largest subtracted. That is usual
    where a target is not scored, so then the largest is subtracted at once.
    """
    logits, losses, shifts, totals = worker.logits, worker.losses, worker.shifts, worker.loss_factors
    for t in range(logits.columns):
        losses[0, t] = shifts[0, t] = logits[worker.targets[t], t]
    if worker.has_unscored:
        take_largest(shifts, logits)
    if not exponentiate(logits, logits, shifts, totals):
        read_stream(model.head, x, logits)
        take_largest(shifts, logits)
        exponentiate(logits, logits, shifts, totals)
    for t in range(0, logits.columns, STRIP_TOKENS):
        loss = log(strip_at(totals, 0, t)) + (strip_at(shifts, 0, t) - strip_at(losses, 0, t))
        losses[0, t] = where_less(strip_at(worker.scored, 0, t), 1.0, 0.0, loss)


@compiled
def scaled_for_head(model: Reference, y: Matrix, x: Matrix) -> Matrix:
    """x times `head_scale`: in y, which may be x, unless that scale is 1."""
    if model.head_scale == 1:
        return x
    for t in range(0, x.columns, STRIP_TOKENS):
        for i in range(x.rows):
            y[i, t] = strip_at(x, i, t) * model.head_scale
    return y


@compiled
def _scale_tokens(y: Matrix, x: Matrix, factors: Matrix) -> None:
    for t in range(0, x.columns, STRIP_TOKENS):
        factor = strip_at(factors, 0, t)
        for i in range(x.rows):
            y[i, t] = strip_at(x, i, t) * factor


@compiled
def head_backward(model: Reference, worker: Reference, x: Matrix, d_loss: float, d_x: Matrix) -> None:
    """After `cross_entropy`, the gradients of each scored loss times `d_loss`, where the head's input was `x`.

    The logits' gradient is (numerators − denominator at the target) · d_loss / denominator. That last factor is
    applied to x and d_x instead, which have far fewer rows than a large vocabulary.
    """
    d_logits, factors = worker.logits, worker.loss_factors
    for t in range(worker.used):
        d_logits[worker.targets[t], t] -= factors[0, t]
    for t in range(0, factors.columns, STRIP_TOKENS):
        factors[0, t] = where_less(strip_at(worker.scored, 0, t), 1.0, 0.0, d_loss / strip_at(factors, 0, t))
    add_token_sums(model, worker, model.head.bias.gradient, d_logits, factors)
    _scale_tokens(worker.normed, x, factors)
    transpose(worker.by_token, worker.normed)
    add_weight_gradient(model, worker, model.head.weight.gradient, d_logits, worker.by_token)
    multiply_by_transpose(d_x, model.head.weight.value, d_logits, rows_of(x, 0, 0), False)
    _scale_tokens(d_x, d_x, factors)
