"""Matrix multiplication, where the kernel spends most of its time.

The result is computed in tiles that fit the CPU's registers. Each entry is one chain of fused multiply-adds in the
order of the inner index, so the size of tiles and blocks can differ by CPU without moving a bit.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from tinygpt.engines.fused.float32.layout import LANES, LEAST_WEIGHT_BLOCK
from tinygpt.engines.fused.float32.matrices import (
    FLOAT,
    VECTOR,
    Matrix,
    View,
    columns_of,
    emit_load,
    emit_store,
    rows_of,
)
from tinygpt.engines.fused.primitives import Lowering, compiled, primitive, target_has
from tinygpt.engines.fused.references import BYTE, OFFSET
from tinygpt.engines.fused.vectors import INDEX, call, emit_fma, splat

_HAS_WIDE_REGISTERS = target_has("avx512f")
_WIDEST = 4 if _HAS_WIDE_REGISTERS else 1  # vectors in a tile's row
_DEPTH = 384 if _HAS_WIDE_REGISTERS else 128  # of the inner index at once, so that b's columns stay in the cache

WEIGHT_BLOCK = 72 if _HAS_WIDE_REGISTERS else LEAST_WEIGHT_BLOCK
"""The rows of a weight matrix that a layer works on at once, while it prefetches the next ones."""

variable: Any = cgutils.alloca_once_value
emit_loop: Any = cgutils.for_range_slice


def advance(builder: Any, pointer: Any, address: Any) -> None:
    """Move a loop's pointer on to an address.

    An empty piece of assembly hides the address from LLVM, which would otherwise trade the pointers for indexed
    addressing and chains of additions.
    """
    builder.store(builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False), pointer)


def emit_unrolled(builder: Any, count: Any, at_once: int, emit_steps: Callable[[int], None]) -> None:
    """Emit a loop of `count` steps: `at_once` at a time, which is a power of two, and then the rest one by one."""
    whole = builder.and_(count, OFFSET(-at_once))
    for start, stop, steps in [(OFFSET(0), whole, at_once), (whole, count, 1)]:
        with emit_loop(builder, start, stop, OFFSET(steps)):
            emit_steps(steps)


def emit_products(
    builder: Any, totals: list[list[Any]], a: View, first_row: Any, b: View, prefetch: tuple[Any, Any] | None = None
) -> list[list[Any]]:
    """Emit the loop that adds a · b to a tile of `totals` [row][vector].

    With `prefetch`, an address and a step in bytes, it also pulls memory into the L2 cache as it goes.
    """
    rows, vectors = len(totals), len(totals[0])
    slots = [[variable(builder, total) for total in row] for row in totals]
    # The loop moves a pointer along each row of `a`, or a single one if those rows lie side by side, and one down `b`.
    lefts = [variable(builder, a.at(i, 0, a.at(first_row, 0))) for i in range(1 if a.transposed else rows)]
    right, ahead = variable(builder, b.address), prefetch and variable(builder, prefetch[0])

    def emit_steps(count: int) -> None:
        for k in range(count):
            row_of_b = [emit_load(builder, b.at(0, j * LANES, builder.load(right))) for j in range(vectors)]
            for i in range(rows):
                entry = a.at(i, 0, builder.load(lefts[0])) if a.transposed else a.at(0, k, builder.load(lefts[i]))
                factor = splat(builder, emit_load(builder, entry, FLOAT), LANES)
                for slot, vector in zip(slots[i], row_of_b, strict=True):
                    builder.store(emit_fma(builder, factor, vector, builder.load(slot)), slot)
            advance(builder, right, b.at(1, 0, builder.load(right)))
            if a.transposed:
                advance(builder, lefts[0], a.at(0, 1, builder.load(lefts[0])))
            if prefetch and k % 2 == 0:
                call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.load(ahead), INDEX(0), INDEX(2), INDEX(1))
                advance(
                    builder, ahead, builder.gep(builder.load(ahead), [builder.mul(prefetch[1], OFFSET(min(2, count)))])
                )
        for left in [] if a.transposed else lefts:
            advance(builder, left, a.at(0, count, builder.load(left)))

    emit_unrolled(builder, b.rows, 4, emit_steps)
    return [[builder.load(slot) for slot in row] for row in slots]


@primitive
def _tile(*kinds: Any) -> Lowering:
    """One tile of `multiply`: (rows, vectors, first row, c, a, b, bias, accumulate, upcoming, prefetch step)."""
    if not all(isinstance(kind, types.IntegerLiteral) for kind in kinds[:2]):
        return None
    rows, vectors = (kind.literal_value for kind in kinds[:2])

    def emit(builder: Any, *values: Any) -> None:
        first, accumulate, step = values[2], values[7], values[9]
        c, a, b, bias, upcoming = (View(builder, kinds[i], values[i]) for i in (3, 4, 5, 6, 8))
        origin = c.at(first, 0)
        places = [(i, c.at(i, j * LANES, origin)) for i in range(rows) for j in range(vectors)]
        # The sums start from zero, the bias, the old c, or the sum of those two.
        slots = [variable(builder, VECTOR(None)) for _ in places]
        with builder.if_else(builder.icmp_signed("!=", bias.rows, OFFSET(0))) as (biased, unbiased):
            with biased:
                for slot, (i, _) in zip(slots, places, strict=True):
                    entry = emit_load(builder, bias.at(0, i, bias.at(0, first)), FLOAT)
                    builder.store(splat(builder, entry, LANES), slot)
                with builder.if_then(accumulate):
                    for slot, (_, place) in zip(slots, places, strict=True):
                        builder.store(builder.fadd(builder.load(slot), emit_load(builder, place)), slot)
            with unbiased, builder.if_then(accumulate):
                for slot, (_, place) in zip(slots, places, strict=True):
                    builder.store(emit_load(builder, place), slot)

        # Each tile prefetches its own stretch of `upcoming`, `step` bytes for each of its rows and inner indices.
        skipped = builder.mul(builder.mul(first, b.rows), step)
        stretch = builder.gep(builder.bitcast(upcoming.address, BYTE.as_pointer()), [skipped])
        prefetch = (stretch, builder.mul(step, OFFSET(rows))) if vectors == _WIDEST else None
        totals = [[builder.load(slot) for slot in slots[i * vectors : (i + 1) * vectors]] for i in range(rows)]
        totals = emit_products(builder, totals, a, first, b, prefetch)
        for (_, place), total in zip(places, (total for row in totals for total in row), strict=True):
            emit_store(builder, place, total)

    return types.none, emit


def _column_multiplier(vectors: int, tall: int) -> Callable[..., None]:
    """`multiply` for a result that is a constant number of vectors wide, in tiles of up to `tall` rows."""

    @compiled
    def multiply_columns(
        c: Matrix, a: Matrix, b: Matrix, bias: Matrix, accumulate: bool, upcoming: Matrix, step: int
    ) -> None:
        row = 0
        while row < c.rows:
            left = c.rows - row
            if left >= tall and (tall != 6 or left != 8):  # eight rows go quicker as 4 + 4 than as 6 + 1 + 1
                _tile(tall, vectors, row, c, a, b, bias, accumulate, upcoming, step)
                row += tall
            elif left >= 4:
                _tile(4, vectors, row, c, a, b, bias, accumulate, upcoming, step)
                row += 4
            else:
                _tile(1, vectors, row, c, a, b, bias, accumulate, upcoming, step)
                row += 1

    return multiply_columns


# AVX-512's registers hold 32 vectors. AVX2's 16 hold eight, and so do NEON's 32. Both use the narrowest tile alone: six
# vectors of sums, one of `b`, and the rest for entries of `a`.
_multiply_one_vector = _column_multiplier(1, 8 if _HAS_WIDE_REGISTERS else 6)
_multiply_two_vectors = _column_multiplier(2, 12) if _HAS_WIDE_REGISTERS else _multiply_one_vector
_multiply_widest = _column_multiplier(_WIDEST, 6) if _HAS_WIDE_REGISTERS else _multiply_one_vector


@compiled
def multiply(c: Matrix, a: Matrix, b: Matrix, bias: Matrix, accumulate: bool, upcoming: Matrix) -> None:
    """c = a · b, plus `bias[0, i]` in row i, plus the old c if `accumulate`. Only `a` may be a transposed view.

    `upcoming` is what the caller will need next. It is prefetched little by little, behind the arithmetic.
    """
    # Spread the prefetching evenly over the widest tiles: `step` bytes for each of their rows and inner indices.
    work = c.rows * b.rows * (c.columns // (_WIDEST * LANES))
    step = (4 * upcoming.rows * upcoming.stride + work - 1) // work if work else 0
    for k in range(0, b.rows, _DEPTH):
        depth = min(_DEPTH, b.rows - k)
        left, right = columns_of(a, k, depth), rows_of(b, k, depth)
        column = 0
        while column < c.columns:
            result, factor = columns_of(c, column, 0), columns_of(right, column, 0)
            if c.columns - column > (_WIDEST - 1) * LANES:
                _multiply_widest(result, left, factor, bias, accumulate, upcoming, step)
                upcoming = columns_of(upcoming, c.rows * depth * step // 4, 0)
                column += _WIDEST * LANES
            elif c.columns - column > LANES:
                _multiply_two_vectors(result, left, factor, bias, accumulate, upcoming, step)
                column += 2 * LANES
            else:
                _multiply_one_vector(result, left, factor, bias, accumulate, upcoming, step)
                column += LANES
        bias, accumulate = rows_of(bias, 0, 0), True
