"""exp2 and log2 of vectors, from basic operations alone. The system's versions differ between machines."""

from decimal import Context, Decimal
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import config

from tinygpt.fused.layout import LANES
from tinygpt.fused.primitives import Definition, Vectors, inlined, primitive
from tinygpt.fused.vectors import BITS, INDEX, ROW, add_bits, call, elementwise, fma

LN_2 = 0.6931471805599453
LOG2_E = 1.4426950408889634

# Powers of two up to this exponent can be summed, divided and multiplied without overflow or subnormals.
SAFE_EXPONENT = 400.0


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


# Adding this rounds to a sixteenth, and leaves the number of sixteenths in the low bits.
_ROUNDER = 1.5 * 2.0**48
# The bits of 2^(j/16), less the j that exp2 adds to them along with the whole part of the exponent.
_TABLE = [_bits(float(Context(prec=40).power(2, Decimal(j / 16)))) - (j << 48) for j in range(16)]
# A Chebyshev fit of (2^r − 1) / r for |r| ≤ 1/32, lowest power first. It leaves 1e-17 in 2^r.
_EXP = (
    0.6931471805599457,
    0.24022650695910075,
    0.0555041086566393,
    0.009618129106919537,
    0.0013333781576784268,
    0.00015403723980749256,
)
# A Chebyshev fit of log2((1 + s) / (1 − s)) / s in s², for s² ≤ 0.0295, lowest power first. It leaves 4e-18.
_LOG = (
    2.8853900817779268,
    0.96179669392599,
    0.5770780163453885,
    0.4121985858707324,
    0.32059853172966174,
    0.262334525518217,
    0.22090845571959944,
    0.21370730974693702,
)
_ONE, _ROOT_HALF, _MANTISSA = _bits(1.0), _bits(0.7071067811865476), 2**52 - 1


def _look_up_by_permutation(builder: Any, row: Any) -> Any:
    low, high = (ir.Constant(BITS, half) for half in (_TABLE[:LANES], _TABLE[LANES:]))
    found = call(builder, "llvm.x86.avx512.vpermi2var.q.512", BITS, low, builder.bitcast(row, BITS), high)
    return builder.bitcast(found, ROW)


def _look_up_in_memory(builder: Any, row: Any) -> Any:
    table = builder.module.globals.get("exp2_table")
    if table is None:
        table = ir.GlobalVariable(builder.module, ir.ArrayType(BITS.element, len(_TABLE)), "exp2_table")
        table.initializer, table.global_constant, table.linkage = table.value_type(_TABLE), True, "internal"
    indices, found = builder.and_(builder.bitcast(row, BITS), BITS([15] * LANES)), BITS(ir.Undefined)
    for lane in map(INDEX, range(LANES)):
        entry = builder.gep(table, [INDEX(0), builder.extract_element(indices, lane)])
        found = builder.insert_element(found, builder.load(entry), lane)
    return builder.bitcast(found, ROW)


@primitive
def _look_up(x: Any) -> Definition:
    """The table's entry for the low four bits of each lane, by the target's quickest means."""
    features = (getattr(config, "CPU_FEATURES", None) or "").split(",")
    return elementwise(_look_up_by_permutation if "+avx512f" in features else _look_up_in_memory, x)


@inlined
def exp2(x: Vectors) -> Vectors:
    """2^x to about one ulp, for |x| ≤ 1000. NaN gives NaN."""
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    coarse = add_bits(_look_up(rounded), rounded << 48)
    series = fma(fma(fma(fma(fma(r, _EXP[5], _EXP[4]), r, _EXP[3]), r, _EXP[2]), r, _EXP[1]), r, _EXP[0])
    return fma(coarse * r, series, coarse)


@inlined
def log2(x: Vectors) -> Vectors:
    """The logarithm of a positive normal number, to a few ulp. NaN and infinity give NaN."""
    # x = 2^exponent · mantissa, with the mantissa between √½ and √2.
    moved = add_bits(x, _ONE - _ROOT_HALF)
    exponent = ((moved >> 52) | 2.0**52) - (2.0**52 + 1023)
    mantissa = add_bits(moved & _MANTISSA, _ROOT_HALF)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    series = fma(fma(fma(square, _LOG[7], _LOG[6]), square, _LOG[5]), square, _LOG[4])
    series = fma(fma(fma(fma(series, square, _LOG[3]), square, _LOG[2]), square, _LOG[1]), square, _LOG[0])
    return fma(s, series, exponent) + (x - x)
