"""log, exp, cos and sin of float64 arrays, from correctly rounded operations alone, and so the same on every machine.

NumPy's and the C library's versions differ in their last bits from CPU to CPU. These are within about 1e-15.
"""

import math
from collections.abc import Sequence

import numpy as np

from tinygpt.engines.interface import Floats

_LN_2 = 0.6931471805599453

# Taylor series, lowest power first.
_ATANH = [2 / (2 * n + 1) for n in range(10)]
_EXP = [1 / math.factorial(n) for n in range(14)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]


def _polynomial(coefficients: Sequence[float], x: Floats) -> Floats:
    total = np.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total *= x
        total += coefficient
    return total


def log(x: Floats) -> Floats:
    _, exponent = np.frexp(x * 0.7071067811865476)
    mantissa = np.ldexp(x, -exponent)  # between √½ and √2
    s = (mantissa - 1) / (mantissa + 1)
    result: Floats = exponent * _LN_2 + s * _polynomial(_ATANH, s * s)
    return result


def exp(x: Floats) -> Floats:
    exponent = np.rint(x / _LN_2)
    result: Floats = np.ldexp(_polynomial(_EXP, x - exponent * _LN_2), exponent.astype(np.int32))
    return result


def cos_and_sin(turns: Floats) -> tuple[Floats, Floats]:
    """Of angles given in whole turns, that is in units of 2π."""
    quarters = np.rint(4 * turns)
    angle = (turns - quarters / 4) * math.tau
    square = angle * angle
    cos, sin = _polynomial(_COS, square), angle * _polynomial(_SIN, square)
    # Turn on by the whole quarters, whose cosine and sine are each 0, 1 or −1.
    quadrant = quarters.astype(np.int64) & 3
    along, across = np.array([1.0, 0.0, -1.0, 0.0])[quadrant], np.array([0.0, 1.0, 0.0, -1.0])[quadrant]
    return cos * along - sin * across, sin * along + cos * across
