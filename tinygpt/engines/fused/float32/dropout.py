"""Dropout. A mask is a hash of the seed, the step and the place, so the backward pass makes it again."""

from typing import Any

from numba.core import types

from tinygpt.engines.fused.float32.layout import LANES
from tinygpt.engines.fused.float32.matrices import VECTOR, Matrix, vector_at
from tinygpt.engines.fused.primitives import Lowering, Vectors, compiled, inlined, primitive
from tinygpt.engines.fused.references import OFFSET
from tinygpt.engines.fused.vectors import BITS, VectorsType, fma, pack, splat, where_less

_WORDS = BITS[LANES]


@primitive
def subkey(_key: Any, _index: Any) -> Lowering:
    """The key of the `index`-th random stream within another: that output of SplitMix64 seeded with `key`."""

    def emit(builder: Any, key: Any, index: Any) -> Any:
        x = builder.add(key, builder.mul(builder.add(index, OFFSET(1)), OFFSET(0x9E3779B97F4A7C15)))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = builder.mul(builder.xor(x, builder.lshr(x, OFFSET(shift))), OFFSET(factor))
        return builder.xor(x, builder.lshr(x, OFFSET(31)))

    return types.int64, emit


@primitive
def _uniform(_key: Any) -> Lowering:
    """Sixteen random numbers in [1, 2), from MurmurHash3's 32-bit mixing of the key and each lane's number."""

    def emit(builder: Any, key: Any) -> Any:
        def words(value: int) -> Any:
            return _WORDS([value] * LANES)

        x = builder.add(splat(builder, key, LANES), _WORDS([lane * 0x9E3779B9 % 2**32 for lane in range(LANES)]))
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = builder.mul(builder.xor(x, builder.lshr(x, words(shift))), words(factor))
        # The top 23 bits become the mantissa of a float whose exponent is 0.
        return pack(builder, [builder.bitcast(builder.or_(builder.lshr(x, words(9)), words(127 << 23)), VECTOR)])

    return VectorsType(1, LANES), emit


@inlined
def dropout_factors(key: int, index: int, share: float) -> Vectors:
    """A mask's `index`-th vector: 0 with probability `share`, and otherwise the factor that keeps the mean at 1."""
    return where_less(_uniform(subkey(key, index)), 1 + share, 0.0, 1 / (1 - share))


@compiled
def drop(y: Matrix, x: Matrix, key: int, share: float, accumulate: bool) -> None:
    """y = dropout(x), plus the old y if `accumulate`. With the same key, this is its own backward pass."""
    for i in range(x.rows):
        for t in range(0, x.columns, LANES):
            factors, value = dropout_factors(key, i * x.columns + t, share), vector_at(x, i, t)
            y[i, t] = fma(value, factors, vector_at(y, i, t)) if accumulate else value * factors
