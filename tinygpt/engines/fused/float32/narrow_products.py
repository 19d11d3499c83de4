"""Matrix products whose result is one vector wide, as in attention.

In the plain way each multiply-add would need a load of its own, and a core with AVX-512 can then load only half as
fast as it can multiply. So there, two neighbouring numbers are loaded at once and used twice.
"""

from typing import Any

from llvmlite import ir
from numba.core import types

from tinygpt.engines.fused.float32.matrices import VECTOR, Matrix, View, emit_load, emit_store, shuffle_quarters
from tinygpt.engines.fused.float32.products import advance, emit_loop, emit_products, emit_unrolled, variable
from tinygpt.engines.fused.primitives import Lowering, compiled, primitive, target_has
from tinygpt.engines.fused.references import OFFSET
from tinygpt.engines.fused.vectors import emit_fma, pack, splat, unpack

_LOADS_PAIRS = target_has("avx512f")
_TALLEST = 8 if _LOADS_PAIRS else 6

KEY_TILE = 16 if _LOADS_PAIRS else 4
"""The rows that `add_product` can keep in registers."""


def _repeated_pair(builder: Any, address: Any) -> Any:
    """The two numbers at an address, eight times over."""
    return builder.bitcast(splat(builder, emit_load(builder, address, ir.DoubleType())), VECTOR)


def _add_to(builder: Any, total: Any, a: Any, b: Any) -> None:
    builder.store(emit_fma(builder, a, b, builder.load(total)), total)


@primitive
def add_product(start: Any, a: Any, b: Any) -> Lowering:
    """start + a · b in registers, where `a` is a transposed view and `start` has a vector for each of its rows."""
    assert a.transposed and start.rows % 2 == 0

    def emit(builder: Any, starts: Any, a_value: Any, b_value: Any) -> Any:
        rows, left, right = unpack(builder, starts), View(builder, a, a_value), View(builder, b, b_value)
        if not _LOADS_PAIRS:
            return pack(builder, [total for (total,) in emit_products(builder, [[r] for r in rows], left, 0, right)])

        def regrouped(vectors: list[Any]) -> list[Any]:
            """Each two rows become their even columns, interleaved, and their odd ones. This is its own inverse."""
            pairs, patterns = zip(vectors[::2], vectors[1::2], strict=True), ((0, 16, 2, 18), (1, 17, 3, 19))
            return [shuffle_quarters(builder, *pair, *pattern) for pair in pairs for pattern in patterns]

        totals = [variable(builder, row) for row in regrouped(rows)]
        with emit_loop(builder, OFFSET(0), right.rows, OFFSET(1)) as (k, _):
            row, column = emit_load(builder, right.at(k, 0)), left.at(0, k)
            evens, odds = (
                shuffle_quarters(builder, row, row, 0, 0, 2, 2),
                shuffle_quarters(builder, row, row, 1, 1, 3, 3),
            )
            for i in range(0, len(rows), 2):
                pair = _repeated_pair(builder, left.at(i, 0, column))
                _add_to(builder, totals[i], pair, evens)
                _add_to(builder, totals[i + 1], pair, odds)
        return pack(builder, regrouped([builder.load(total) for total in totals]))

    return start, emit


def _sums_by_pairs(builder: Any, rows: int, first: Any, a: View, b: View) -> list[tuple[Any, Any]]:
    """Each row's sums over the even and over the odd inner indices, in one pass with the two in neighbouring lanes."""
    totals = [[variable(builder, VECTOR(None)) for _ in range(2)] for _ in range(rows)]
    lefts, right = [variable(builder, a.at(i, 0, a.at(first, 0))) for i in range(rows)], variable(builder, b.address)

    def emit_steps(count: int) -> None:
        for step in range(count):
            even, odd = (emit_load(builder, b.at(k, 0, builder.load(right))) for k in range(2))
            halves = (
                shuffle_quarters(builder, even, odd, 0, 16, 1, 17),
                shuffle_quarters(builder, even, odd, 2, 18, 3, 19),
            )
            for left, row in zip(lefts, totals, strict=True):
                pair = _repeated_pair(builder, a.at(0, 2 * step, builder.load(left)))
                for total, half in zip(row, halves, strict=True):
                    _add_to(builder, total, pair, half)
            advance(builder, right, b.at(2, 0, builder.load(right)))
        for left in lefts:
            advance(builder, left, a.at(0, 2 * count, builder.load(left)))

    emit_unrolled(builder, builder.lshr(b.rows, OFFSET(1)), 8, emit_steps)
    found = [(builder.load(low), builder.load(high)) for low, high in totals]
    return [
        (shuffle_quarters(builder, *it, 0, 2, 16, 18), shuffle_quarters(builder, *it, 1, 3, 17, 19)) for it in found
    ]


def _sums_in_two_passes(builder: Any, rows: int, first: Any, a: View, b: View) -> list[tuple[Any, Any]]:
    """The same sums as `_sums_by_pairs`, with half as many registers."""
    zeros = [[VECTOR(None)]] * rows
    even, odd = (emit_products(builder, zeros, a.every_other(1, k), first, b.every_other(0, k)) for k in range(2))
    return [(of_even, of_odd) for (of_even,), (of_odd,) in zip(even, odd, strict=True)]


@primitive
def _tile(count: Any, _first: Any, c: Any, a: Any, b: Any, _accumulate: Any) -> Lowering:
    """A constant number of rows of `multiply_narrow`."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(builder: Any, _: Any, first: Any, c_value: Any, a_value: Any, b_value: Any, accumulate: Any) -> None:
        result, left, right = View(builder, c, c_value), View(builder, a, a_value), View(builder, b, b_value)
        sums = (_sums_by_pairs if _LOADS_PAIRS else _sums_in_two_passes)(
            builder, count.literal_value, first, left, right
        )
        totals = [variable(builder, builder.fadd(even, odd)) for even, odd in sums]
        places = [result.at(i, 0, result.at(first, 0)) for i in range(len(totals))]
        with builder.if_then(accumulate):
            for total, place in zip(totals, places, strict=True):
                builder.store(builder.fadd(builder.load(total), emit_load(builder, place)), total)
        for total, place in zip(totals, places, strict=True):
            emit_store(builder, place, builder.load(total))

    return types.none, emit


@compiled
def multiply_narrow(c: Matrix, a: Matrix, b: Matrix, accumulate: bool) -> None:
    """c = a · b, plus the old c if `accumulate`. On every CPU, even and odd inner indices are summed apart.

    Their number must be even. The kernel's are tokens, which come in sixteens.
    """
    row = 0
    while row < c.rows:
        left = c.rows - row
        if left >= _TALLEST and (_TALLEST == 8 or left != 8):
            _tile(_TALLEST, row, c, a, b, accumulate)
            row += _TALLEST
        elif left >= 4:
            _tile(4, row, c, a, b, accumulate)
            row += 4
        else:
            _tile(1, row, c, a, b, accumulate)
            row += 1
