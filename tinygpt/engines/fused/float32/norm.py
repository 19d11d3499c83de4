"""Layer norm and RMS norm, forward and backward. A lane is a token, so their sums run down the rows."""

import numpy as np

from tinygpt.engines.fused.float32.matrices import STRIP, STRIP_TOKENS, Matrix, strip_at
from tinygpt.engines.fused.primitives import compiled
from tinygpt.engines.fused.vectors import filled, fma, sqrt


@compiled
def standardize(
    x: Matrix, unit: Matrix, variances: Matrix, inverse_deviations: Matrix, centered: int, epsilon: float
) -> None:
    """Scale each token to a mean square of 1, after subtracting its mean if `centered`. `unit` may be `x`."""
    for t in range(0, x.columns, STRIP_TOKENS):
        mean = squares = filled(STRIP, np.float32(0))
        if centered:
            for i in range(x.rows):
                mean += strip_at(x, i, t)
            mean *= 1 / x.rows
        for i in range(x.rows):
            deviation = strip_at(x, i, t) - mean
            squares = fma(deviation, deviation, squares)
        variance = squares * (1 / x.rows)
        inverse_deviation = 1.0 / sqrt(variance + epsilon)
        variances[0, t], inverse_deviations[0, t] = variance, inverse_deviation
        for i in range(x.rows):
            unit[i, t] = (strip_at(x, i, t) - mean) * inverse_deviation


@compiled
def standardize_backward(
    d_y: Matrix, scale: Matrix, unit: Matrix, inverse_deviations: Matrix, centered: int, d_x: Matrix, accumulate: bool
) -> None:
    """The gradient by x of y = scale · unit, added to `d_x` if `accumulate`. `d_x` may be `d_y`."""
    zero = filled(STRIP, np.float32(0))
    for t in range(0, unit.columns, STRIP_TOKENS):
        # Take out the parts of the gradient that would only change the token's mean or its length.
        along_mean = along_unit = zero
        for i in range(unit.rows):
            d_unit = strip_at(d_y, i, t) * (scale[0, i] if scale.rows else np.float32(1))
            along_mean += d_unit
            along_unit = fma(d_unit, strip_at(unit, i, t), along_unit)
        along_mean = along_mean * (-1 / unit.rows) if centered else zero
        along_unit *= -1 / unit.rows
        inverse_deviation = strip_at(inverse_deviations, 0, t)
        for i in range(unit.rows):
            rest = fma(strip_at(d_y, i, t), scale[0, i] if scale.rows else np.float32(1), along_mean)
            rest = fma(strip_at(unit, i, t), along_unit, rest)
            d_x[i, t] = fma(rest, inverse_deviation, strip_at(d_x, i, t) if accumulate else zero)
