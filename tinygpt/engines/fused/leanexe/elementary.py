"""exp2 and log2 of vectors, from basic operations alone. The system's versions differ between machines."""

from decimal import Context, Decimal
from typing import Any

import numpy as np
from llvmlite import ir

from tinygpt.engines.fused import vectors
from tinygpt.engines.fused.leanexe.layout import LANES
from tinygpt.engines.fused.primitives import Lowering, Vectors, inlined, primitive, target_has
from tinygpt.engines.fused.vectors import INDEX, add_bits, call, elementwise, fma, shuffle

ROW, BITS = vectors.ROW[LANES], vectors.BITS[LANES]

LN_2 = 0.6931471805599453
LOG2_E = 1.4426950408889634

# Powers of two up to this exponent can be summed, divided and multiplied without overflow or subnormals.
SAFE_EXPONENT = 400.0


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


# Adding this rounds to an eighth, and leaves the number of eighths in the low bits.
_ROUNDER = 1.5 * 2.0**49
# A Chebyshev fit of 2^r for |r| ≤ 1/16, lowest power first, divided by its leading coefficient to spare a product.
_EXP = (
    6491.63748390431,
    4499.660219186176,
    1559.4633972031538,
    360.312550997202,
    62.43740732556605,
    8.656339469616904,
)
# The bits of 2^(j/8) / _EXP[0], less the j that exp2 adds to them along with the whole part of the exponent.
_EXACT = Context(prec=40)
_TABLE = [_bits(float(_EXACT.divide(_EXACT.power(2, Decimal(j / 8)), Decimal(_EXP[0])))) - (j << 49) for j in range(8)]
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
    found = call(builder, "llvm.x86.avx512.permvar.di.512", BITS, BITS(_TABLE), builder.bitcast(row, BITS))
    return builder.bitcast(found, ROW)


def _look_up_by_halves(builder: Any, row: Any) -> Any:
    """AVX2 permutes 32-bit words, so the entries' low and high words are looked up apart."""
    words = ir.VectorType(INDEX, LANES)
    lanes = builder.bitcast(row, ir.VectorType(INDEX, 2 * LANES))
    indices = shuffle(builder, lanes, lanes, [0, 2, 8, 10, 4, 6, 12, 14])  # the order that takes one instruction
    tables = np.array(_TABLE).view(np.int32).reshape(LANES, 2).T.tolist()
    low, high = (call(builder, "llvm.x86.avx2.permd", words, words(table), indices) for table in tables)
    interleaved = [word for lane in (0, 1, 4, 5, 2, 3, 6, 7) for word in (lane, lane + LANES)]
    return builder.bitcast(shuffle(builder, low, high, interleaved), ROW)


def _look_up_in_memory(builder: Any, row: Any) -> Any:
    table = builder.module.globals.get("exp2_table")
    if table is None:
        table = ir.GlobalVariable(builder.module, ir.ArrayType(BITS.element, len(_TABLE)), "exp2_table")
        table.initializer, table.global_constant, table.linkage = table.value_type(_TABLE), True, "internal"
    indices, found = builder.and_(builder.bitcast(row, BITS), BITS([7] * LANES)), BITS(ir.Undefined)
    for lane in map(INDEX, range(LANES)):
        entry = builder.gep(table, [INDEX(0), builder.extract_element(indices, lane)])
        found = builder.insert_element(found, builder.load(entry), lane)
    return builder.bitcast(found, ROW)


@primitive
def _look_up(x: Any) -> Lowering:
    """The table's entry for the low three bits of each lane, by the target's quickest means."""
    if target_has("avx512f"):
        return elementwise(_look_up_by_permutation, x)
    return elementwise(_look_up_by_halves if target_has("avx2") else _look_up_in_memory, x)


@inlined
def exp2(x: Vectors) -> Vectors:
    """2^x for |x| ≤ 1000, within 1.3e-15 of itself: about what rounding a logit of 10 costs. NaN gives NaN."""
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    coarse = add_bits(_look_up(rounded), rounded << 49)
    return coarse * fma(fma(fma(fma(fma(r + _EXP[5], r, _EXP[4]), r, _EXP[3]), r, _EXP[2]), r, _EXP[1]), r, _EXP[0])


@inlined
def log2(x: Vectors) -> Vectors:
    """The logarithm of a positive normal number, within 5e-16 of itself. NaN and infinity give NaN."""
    # x = 2^exponent · mantissa, with the mantissa between √½ and √2.
    moved = add_bits(x, _ONE - _ROOT_HALF)
    exponent = ((moved >> 52) | 2.0**52) - (2.0**52 + 1023)
    mantissa = add_bits(moved & _MANTISSA, _ROOT_HALF)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    series = fma(fma(fma(square, _LOG[7], _LOG[6]), square, _LOG[5]), square, _LOG[4])
    series = fma(fma(fma(fma(series, square, _LOG[3]), square, _LOG[2]), square, _LOG[1]), square, _LOG[0])
    return fma(s, series, exponent) + (x - x)
