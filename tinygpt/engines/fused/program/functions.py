"""The elementwise functions of programs, on vectors. Those of one operand give their slope along with their value."""

import math

from tinygpt.engines.fused.float32.elementary import (
    LOG2_E,
    ROUNDER,
    exp2_from,
    gelu,
    gelu_tanh,
    log,
    normal_distribution,
    sigmoid_of_negated,
)
from tinygpt.engines.fused.primitives import Vectors, inlined
from tinygpt.engines.fused.program.layout import Op
from tinygpt.engines.fused.vectors import (
    absolute,
    add_bits,
    at_least,
    at_most,
    fma,
    or_nan,
    sqrt,
    where_equal,
    where_less,
)

Pair = tuple[Vectors, Vectors]

_LARGEST_EXPONENT = 88.0
_PI_HIGH, _PI_LOW = 3.1415927410125732, -8.742277657347586e-08
# Taylor series, highest power first.
_EXPM1 = tuple(1 / math.factorial(n) for n in range(7, 1, -1))
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(6, 0, -1))
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(6, 0, -1))


@inlined
def _series(x: Vectors, c: tuple[float, ...]) -> Vectors:
    """1 + c[5] · x + … + c[0] · x⁶."""
    return fma(fma(fma(fma(fma(fma(x, c[0], c[1]), x, c[2]), x, c[3]), x, c[4]), x, c[5]), x, 1.0)


@inlined
def _exp(x: Vectors) -> Pair:
    y = where_less(_LARGEST_EXPONENT, x, math.inf, exp2_from(x, LOG2_E, -125.0))
    return y, y


@inlined
def _expm1(x: Vectors) -> Pair:
    power = _exp(x)[0]
    return where_less(absolute(x), 0.35, x * _series(x, _EXPM1), power - 1.0), power


@inlined
def _log(x: Vectors) -> Pair:
    y = where_less(0.0, x, where_equal(x, math.inf, x, log(x)), where_equal(x, 0.0, -math.inf, math.nan))
    return y, 1.0 / x


@inlined
def _log1p(x: Vectors) -> Pair:
    rounded = x + 1.0
    y, slope = _log(rounded)
    return where_less(absolute(x), 0.5, fma(x - (rounded - 1.0), slope, y), y), slope


@inlined
def _sqrt(x: Vectors) -> Pair:
    y = sqrt(x)
    return y, 0.5 / y


@inlined
def _rsqrt(x: Vectors) -> Pair:
    y = 1.0 / sqrt(x)
    return y, y * y * y * -0.5


@inlined
def _square(x: Vectors) -> Pair:
    return x * x, x + x


@inlined
def _abs(x: Vectors) -> Pair:
    return absolute(x), where_less(0.0, x, 1.0, where_less(x, 0.0, -1.0, 0.0))


@inlined
def _round(x: Vectors) -> Pair:
    big = where_less(x, 0.0, -(2.0**23), 2.0**23)
    return where_less(absolute(x), 2.0**23, (x + big) - big, x), x


@inlined
def _sin(x: Vectors) -> Pair:
    rounded = fma(x, 1 / math.pi, ROUNDER)  # the nearest number of half turns, each of which flips both signs
    r = fma(ROUNDER - rounded, _PI_LOW, fma(ROUNDER - rounded, _PI_HIGH, x))
    return add_bits(r * _series(r * r, _SIN), rounded << 31), add_bits(_series(r * r, _COS), rounded << 31)


@inlined
def _cos(x: Vectors) -> Pair:
    sine, cosine = _sin(x)
    return cosine, -sine


@inlined
def _tanh(x: Vectors) -> Pair:
    above_one = _expm1(at_most(x + x, 30.0))[0]
    y = above_one / (above_one + 2.0)
    return y, fma(-y, y, 1.0)


@inlined
def _erf(x: Vectors) -> Pair:
    below, density = normal_distribution(x * 2.0**0.5)
    return fma(below, 2.0, -1.0), density * 8.0**0.5


@inlined
def _sigmoid(x: Vectors) -> Pair:
    y = 1.0 / (_exp(-x)[0] + 1.0)
    return y, fma(-y, y, y)


@inlined
def _silu(x: Vectors) -> Pair:
    sigmoid = sigmoid_of_negated(-x)
    y = x * sigmoid
    return y, fma(-y, sigmoid, y) + sigmoid


@inlined
def _relu(x: Vectors) -> Pair:
    return at_least(x, 0.0), where_less(0.0, x, 1.0, 0.0)


WITH_SLOPES = {
    Op.EXP: _exp,
    Op.EXPM1: _expm1,
    Op.LOG: _log,
    Op.LOG1P: _log1p,
    Op.SQRT: _sqrt,
    Op.RSQRT: _rsqrt,
    Op.SQUARE: _square,
    Op.ABS: _abs,
    Op.ROUND: _round,
    Op.SIN: _sin,
    Op.COS: _cos,
    Op.TANH: _tanh,
    Op.ERF: _erf,
    Op.SIGMOID: _sigmoid,
    Op.SILU: _silu,
    Op.GELU: gelu,
    Op.GELU_TANH: gelu_tanh,
    Op.RELU: _relu,
}

# Each gives the new y from the old one, which is −0.0 unless the instruction accumulates. Adding that costs nothing.
ACCUMULATING = {
    Op.COPY: lambda y, a, b, c, d: y + a,
    Op.DETACH: lambda y, a, b, c, d: y + a,
    Op.NEGATE: lambda y, a, b, c, d: y - a,
    Op.ADD: lambda y, a, b, c, d: y + (a + b),
    Op.SUBTRACT: lambda y, a, b, c, d: y + (a - b),
    Op.MULTIPLY: lambda y, a, b, c, d: fma(a, b, y),
    Op.MULTIPLY_NEGATED: lambda y, a, b, c, d: fma(-a, b, y),
    Op.MULTIPLY_ADD: lambda y, a, b, c, d: fma(a, b, y + c),
    Op.ADD_PRODUCTS: lambda y, a, b, c, d: fma(c, d, fma(a, b, y)),
    Op.SUBTRACT_PRODUCTS: lambda y, a, b, c, d: fma(-c, d, fma(a, b, y)),
    Op.DIVIDE: lambda y, a, b, c, d: y + a / b,
    Op.LESS: lambda y, a, b, c, d: where_less(a, b, 1.0, 0.0),
    Op.EQUAL: lambda y, a, b, c, d: where_equal(a, b, 1.0, 0.0),
    Op.WHERE: lambda y, a, b, c, d: where_less(0.0, a, b, c),
    Op.MASK: lambda y, a, b, c, d: where_less(0.0, a, y + b, y),
    Op.UNLESS: lambda y, a, b, c, d: where_less(0.0, a, y, y + b),
    Op.RAISE: lambda y, a, b, c, d: or_nan(at_least(y, a), a),
}
