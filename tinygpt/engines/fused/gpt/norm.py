"""The norms of the residual stream, with their scales and biases, forward and backward."""

import numpy as np

from tinygpt.engines.fused.float32.linear import add_token_sums
from tinygpt.engines.fused.float32.matrices import STRIP_TOKENS, Matrix, rows_of, strip_at
from tinygpt.engines.fused.float32.norm import standardize, standardize_backward
from tinygpt.engines.fused.gpt.audit import probe
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.vectors import fma


@compiled
def norm_output(worker: Reference, layer: Reference, tape: Reference) -> Matrix:
    """Apply the scale and the bias. The backward pass does this again, which is quicker than keeping the result."""
    unit, scale, bias, y = tape.unit, layer.weight.value, layer.bias.value, worker.normed
    if not scale.rows:
        return unit
    for t in range(0, unit.columns, STRIP_TOKENS):
        for i in range(unit.rows):
            y[i, t] = fma(strip_at(unit, i, t), scale[0, i], bias[0, i] if bias.rows else np.float32(0))
    return y


@compiled
def norm(model: Reference, worker: Reference, layer: Reference, tape: Reference) -> Matrix:
    """The normalized residual stream."""
    standardize(worker.residual, tape.unit, worker.variance, tape.inverse_deviation, model.centered, model.norm_epsilon)
    y = norm_output(worker, layer, tape)
    probe(model, worker, worker.variance)
    probe(model, worker, y)
    return y


@compiled
def norm_backward(
    model: Reference, worker: Reference, layer: Reference, tape: Reference, d_y: Matrix, accumulate: bool
) -> None:
    """Take `d_y` to the residual stream's gradient."""
    add_token_sums(model, worker, layer.weight.gradient, d_y, tape.unit)
    add_token_sums(model, worker, layer.bias.gradient, d_y, rows_of(d_y, 0, 0))
    scale, d_x = layer.weight.value, worker.residual
    standardize_backward(d_y, scale, tape.unit, tape.inverse_deviation, model.centered, d_x, accumulate)
