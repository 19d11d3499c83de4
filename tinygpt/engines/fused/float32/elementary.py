"""exp, log and activations of float32 vectors, from basic operations alone. The system's differ between machines."""

import numpy as np

from tinygpt.engines.fused.primitives import Vectors, inlined
from tinygpt.engines.fused.vectors import absolute, add_bits, fma, where_less

LN_2 = 0.6931471805599453
LOG2_E = 1.4426950408889634

# Smaller powers of two become exactly zero. They are lost in any float32 sum with 1, and would breed subnormal
# numbers, on which many CPUs are a hundred times slower.
SMALLEST_EXPONENT = -40.0

ROUNDER = 1.5 * 2.0**23  # adding this rounds to a whole number, and leaves that number in the low bits
# A minimax fit of (2^r − 1) / r for |r| ≤ 1/2, lowest power first.
_EXP = (0.693146978, 0.24022242, 0.0555073377, 0.00967151754, 0.00132647352)
_ONE, _ROOT_HALF = (int(np.float32(value).view(np.int32)) for value in (1.0, 0.70710678))

# GELU's tanh approximation is x · sigmoid(_LINEAR · x + _CUBIC · x³).
_LINEAR = 1.5957691216057308  # 2 √(2/π)
_CUBIC = _LINEAR * 0.044715

# The normal distribution's tail is its density times a polynomial in 1 / (1 + _TAIL_SCALE · x), within 7.5e-8:
# formula 26.2.17 of Abramowitz and Stegun.
_TAIL_SCALE = 0.2316419
_TAIL = (0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
_DENSITY_AT_ZERO = 0.3989422804014327


@inlined
def exp2(x: Vectors, scale: float) -> Vectors:
    return exp2_from(x, scale, SMALLEST_EXPONENT)


@inlined
def exp2_from(x: Vectors, scale: float, smallest: float) -> Vectors:
    """2^(scale · x), within 3e-7 of itself, for a positive scale and exponents up to 127. NaN gives NaN."""
    rounded = fma(x, scale, ROUNDER)
    r = fma(x, scale, ROUNDER - rounded)
    power = fma(fma(fma(fma(fma(r, _EXP[4], _EXP[3]), r, _EXP[2]), r, _EXP[1]), r, _EXP[0]), r, 1.0)
    return where_less(rounded, ROUNDER + smallest, 0.0, add_bits(power, rounded << 23))


@inlined
def log(x: Vectors) -> Vectors:
    """The natural logarithm of a positive normal number. NaN and infinity give NaN."""
    # x = 2^exponent · mantissa, with the mantissa between √½ and √2.
    moved = add_bits(x, _ONE - _ROOT_HALF)
    exponent = ((moved >> 23) | 2.0**23) - (2.0**23 + 127)
    mantissa = add_bits(moved & (2**23 - 1), _ROOT_HALF)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    series = fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)
    return fma(exponent, LN_2, s * series) + (x - x)


@inlined
def sigmoid_of_negated(x: Vectors) -> Vectors:
    """1 / (1 + eˣ). Where that is under about 1e-12 it is zero, like the powers that `exp2` drops."""
    return where_less(28.0, x, 0.0, 1.0 / (exp2(x, LOG2_E) + 1.0))


@inlined
def gelu_tanh(x: Vectors) -> tuple[Vectors, Vectors]:
    """The value and the slope."""
    square = x * x
    sigmoid = sigmoid_of_negated(x * fma(square, -_CUBIC, -_LINEAR))
    value = x * sigmoid
    return value, fma(fma(-value, sigmoid, value), fma(square, 3 * _CUBIC, _LINEAR), sigmoid)


@inlined
def normal_distribution(x: Vectors) -> tuple[Vectors, Vectors]:
    """The share that lies below x, and the density at x."""
    density = exp2(-x * x, LOG2_E / 2) * _DENSITY_AT_ZERO
    t = 1.0 / fma(absolute(x), _TAIL_SCALE, 1.0)
    tail = density * t * fma(fma(fma(fma(t, _TAIL[4], _TAIL[3]), t, _TAIL[2]), t, _TAIL[1]), t, _TAIL[0])
    return where_less(x, 0.0, tail, 1.0 - tail), density


@inlined
def gelu(x: Vectors) -> tuple[Vectors, Vectors]:
    below, density = normal_distribution(x)
    return x * below, fma(x, density, below)
