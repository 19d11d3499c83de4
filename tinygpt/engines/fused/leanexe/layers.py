"""The layers that act on one position, each forward beside its backward. Rows are features and lanes are windows.

`d_x` is the gradient of the loss by `x`. Weights' gradients accumulate lane by lane.
"""

from tinygpt.engines.fused.leanexe.elementary import LOG2_E, SAFE_EXPONENT, exp2
from tinygpt.engines.fused.leanexe.layout import WIDTH
from tinygpt.engines.fused.leanexe.moves import add_outer, load, project, spread, store
from tinygpt.engines.fused.primitives import Reference, Vectors, inlined
from tinygpt.engines.fused.vectors import at_least, at_most, dot, fma, sqrt, sum_rows

NORM_EPSILON = 1e-5

# GELU's tanh approximation is x · sigmoid(GELU_LINEAR · x + GELU_CUBIC · x³).
GELU_LINEAR = 1.5957691216057308  # 2 √(2/π)
GELU_CUBIC = GELU_LINEAR * 0.044715


@inlined
def accumulate(target: Reference, x: Vectors) -> None:
    store(target, load(target) + x)


@inlined
def center(x: Vectors) -> tuple[Vectors, Vectors]:
    """`x` less its mean, and its variance."""
    centered = fma(sum_rows(x), -1 / WIDTH, x)
    return centered, dot(centered, centered, 0.0) * (1 / WIDTH)


@inlined
def standardize(x: Vectors, kept: Reference) -> Vectors:
    """A layer normalization without its scale and bias."""
    centered, variance = center(x)
    inverse_deviation = 1.0 / sqrt(variance + NORM_EPSILON)
    unit = centered * inverse_deviation
    store(kept.unit, unit)
    store(kept.inverse_deviation, inverse_deviation)
    return unit


@inlined
def standardize_backward(d_unit: Vectors, kept: Reference) -> Vectors:
    unit = load(kept.unit)
    d_centered = fma(sum_rows(d_unit), -1 / WIDTH, d_unit)
    return fma(dot(d_unit, unit, 0.0) * (-1 / WIDTH), unit, d_centered) * load(kept.inverse_deviation)


@inlined
def rescale(unit: Vectors, scale: Reference, bias: Reference) -> Vectors:
    """Apply a layer normalization's scale and bias."""
    return fma(unit, spread(scale), spread(bias))


@inlined
def rescale_backward(d_y: Vectors, unit: Vectors, scale: Reference, d_scale: Reference, d_bias: Reference) -> Vectors:
    store(d_scale, fma(d_y, unit, load(d_scale)))
    accumulate(d_bias, d_y)
    return d_y * spread(scale)


@inlined
def linear(x: Vectors, matrix: Reference, bias: Reference) -> Vectors:
    return project(x, matrix, spread(bias))


@inlined
def linear_backward(d_y: Vectors, x: Vectors, matrix: Reference, d_matrix: Reference, d_bias: Reference) -> Vectors:
    add_outer(d_matrix, x, d_y)
    accumulate(d_bias, d_y)
    return project(d_y, matrix.T, 0.0)


@inlined
def gelu(x: Vectors) -> tuple[Vectors, Vectors]:
    """GELU's value and its slope, which is all that the backward pass needs."""
    square = x * x
    exponent = x * fma(square, -LOG2_E * GELU_CUBIC, -LOG2_E * GELU_LINEAR)
    odds_against = exp2(at_most(at_least(exponent, -SAFE_EXPONENT), SAFE_EXPONENT))
    sigmoid = 1.0 / (odds_against + 1.0)
    value = x * sigmoid
    return value, fma(value * (odds_against * sigmoid), fma(square, 3 * GELU_CUBIC, GELU_LINEAR), sigmoid)
