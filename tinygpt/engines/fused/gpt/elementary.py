"""exp and log of float32 vectors, from basic operations alone. The system's versions differ between machines."""

import numpy as np

from tinygpt.engines.fused.primitives import Vectors, inlined
from tinygpt.engines.fused.vectors import add_bits, fma, where_less

LN_2 = 0.6931471805599453
LOG2_E = 1.4426950408889634

# Smaller powers of two become exactly zero. They are lost in any float32 sum with 1, and would breed subnormal
# numbers, on which many CPUs are a hundred times slower.
SMALLEST_EXPONENT = -40.0

_ROUNDER = 1.5 * 2.0**23  # adding this rounds to a whole number, and leaves that number in the low bits
# A minimax fit of (2^r − 1) / r for |r| ≤ 1/2, lowest power first.
_EXP = (0.693146978, 0.24022242, 0.0555073377, 0.00967151754, 0.00132647352)
_ONE, _ROOT_HALF = (int(np.float32(value).view(np.int32)) for value in (1.0, 0.70710678))


@inlined
def exp2(x: Vectors, scale: float) -> Vectors:
    """2^(scale · x), within 3e-7 of itself, for a positive scale and exponents up to 126. NaN gives NaN."""
    rounded = fma(x, scale, _ROUNDER)
    r = fma(x, scale, _ROUNDER - rounded)
    power = fma(fma(fma(fma(fma(r, _EXP[4], _EXP[3]), r, _EXP[2]), r, _EXP[1]), r, _EXP[0]), r, 1.0)
    return where_less(rounded, _ROUNDER + SMALLEST_EXPONENT, 0.0, add_bits(power, rounded << 23))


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
