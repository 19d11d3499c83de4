"""The SIMD type of both kernels: a few rows held in registers, with NumPy's arithmetic.

A row is 64 bytes: eight lanes of float64, or sixteen of float32. A single row or a number broadcasts against several
rows. LLVM maps a row to whatever vector unit the CPU has. Every operation is one correctly rounded IEEE operation per
lane, and every sum has a fixed order, so the CPU cannot change a bit.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from tinygpt.engines.fused.primitives import Lowering, define, primitive

INDEX = ir.IntType(32)
DOUBLE_LANES, SINGLE_LANES = 8, 16
# A row's LLVM type by its number of lanes: as floats, and as their bit patterns.
ROW = {DOUBLE_LANES: ir.VectorType(ir.DoubleType(), 8), SINGLE_LANES: ir.VectorType(ir.FloatType(), 16)}
BITS = {DOUBLE_LANES: ir.VectorType(ir.IntType(64), 8), SINGLE_LANES: ir.VectorType(ir.IntType(32), 16)}


class VectorsType(types.Type):
    def __init__(self, rows: int, lanes: int = DOUBLE_LANES) -> None:
        self.rows, self.lanes = rows, lanes
        super().__init__(f"Vectors{rows}x{lanes}")


@register_model(VectorsType)
class VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorsType) -> None:
        super().__init__(manager, kind, ir.ArrayType(ROW[kind.lanes], kind.rows))  # type: ignore[no-untyped-call]


def pack(builder: Any, rows: list[Any]) -> Any:
    packed = ir.ArrayType(rows[0].type, len(rows))(ir.Undefined)
    for index, row in enumerate(rows):
        packed = builder.insert_value(packed, row, index)
    return packed


def unpack(builder: Any, value: Any, count: int = 1, lanes: int = DOUBLE_LANES) -> list[Any]:
    """The rows of vectors or of a scalar. A single one is repeated `count` times."""
    if not isinstance(value.type, ir.ArrayType):
        return [splat(builder, value, lanes)] * count
    rows = [builder.extract_value(value, index) for index in range(value.type.count)]
    return rows * count if len(rows) == 1 else rows


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INDEX, len(lanes)), lanes))


def splat(builder: Any, scalar: Any, lanes: int = DOUBLE_LANES) -> Any:
    """A row with `scalar` in every lane, narrowed to 32 bits if the row has sixteen."""
    if lanes == SINGLE_LANES and scalar.type == ir.DoubleType():
        scalar = builder.fptrunc(scalar, ir.FloatType())
    elif lanes == SINGLE_LANES and scalar.type == ir.IntType(64):
        scalar = builder.trunc(scalar, INDEX)
    row = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined), scalar, INDEX(0))
    return shuffle(builder, row, row, [0] * lanes)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def _intrinsic(name: str) -> Callable[..., Any]:
    def emit_row(builder: Any, *rows: Any) -> Any:
        lanes = rows[0].type.count
        return call(builder, f"llvm.{name}.v{lanes}f{512 // lanes}", ROW[lanes], *rows)

    return emit_row


emit_fma = _intrinsic("fma")


def elementwise(emit_row: Callable[..., Any], *operands: Any) -> Lowering:
    """Apply `emit_row` to the operands row by row, broadcasting numbers and single rows."""
    vectors = [operand for operand in operands if isinstance(operand, VectorsType)]
    if not vectors or len({each.rows for each in vectors} - {1}) > 1:
        return None
    count, lanes = max(each.rows for each in vectors), vectors[0].lanes

    def emit(builder: Any, *values: Any) -> Any:
        rows = zip(*(unpack(builder, value, count, lanes) for value in values), strict=True)
        return pack(builder, [emit_row(builder, *row) for row in rows])

    return VectorsType(count, lanes), emit


def _on_bits(instruction: str) -> Callable[..., Any]:
    def emit_row(builder: Any, a: Any, b: Any) -> Any:
        bits = BITS[a.type.count]
        result = getattr(builder, instruction)(builder.bitcast(a, bits), builder.bitcast(b, bits))
        return builder.bitcast(result, ROW[a.type.count])

    return emit_row


def _define_operator(emit_row: Callable[..., Any], *keys: Any) -> None:
    patterns = (VectorsType, VectorsType), (VectorsType, types.Number), (types.Number, VectorsType)
    for key in keys:
        define(key, lambda a, b: elementwise(emit_row, a, b), *patterns)


_define_operator(ir.IRBuilder.fadd, operator.add, operator.iadd)
_define_operator(ir.IRBuilder.fsub, operator.sub, operator.isub)
_define_operator(ir.IRBuilder.fmul, operator.mul, operator.imul)
_define_operator(ir.IRBuilder.fdiv, operator.truediv)
# These four act on the lanes' bit patterns.
_define_operator(_on_bits("shl"), operator.lshift)
_define_operator(_on_bits("lshr"), operator.rshift)
_define_operator(_on_bits("and_"), operator.and_)
_define_operator(_on_bits("or_"), operator.or_)
define(operator.neg, lambda x: elementwise(ir.IRBuilder.fneg, x), (VectorsType,))


def _row(x: Any, index: Any) -> Lowering:
    """`x[i]` is row i, for a constant i."""
    if not (isinstance(x, VectorsType) and isinstance(index, types.IntegerLiteral)):
        return None
    return VectorsType(1, x.lanes), lambda b, value, _: pack(b, [unpack(b, value)[index.literal_value]])


define(operator.getitem, _row, (VectorsType, types.IntegerLiteral))


@primitive
def stack(*parts: Any) -> Lowering:
    """The rows of all the parts. A float makes one row."""
    count = sum(getattr(part, "rows", 1) for part in parts)
    lanes = max(getattr(part, "lanes", DOUBLE_LANES) for part in parts)
    return VectorsType(count, lanes), lambda b, *values: pack(b, [r for v in values for r in unpack(b, v, 1, lanes)])


@primitive
def filled(count: Any, value: Any) -> Lowering:
    """A constant number of rows of one float: sixteen lanes of a float32, or eight of a float64."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    rows, lanes = count.literal_value, SINGLE_LANES if value == types.float32 else DOUBLE_LANES
    return VectorsType(rows, lanes), lambda builder, _, value: pack(builder, unpack(builder, value, rows, lanes))


@primitive
def fma(a: Any, b: Any, c: Any) -> Lowering:
    """a · b + c, rounded once. Nothing else is ever fused."""
    return elementwise(emit_fma, a, b, c)


@primitive
def sqrt(x: Any) -> Lowering:
    """Of vectors or of a float64. `math.sqrt` would call the C library."""
    if not isinstance(x, VectorsType):
        return types.float64, lambda builder, value: call(builder, "llvm.sqrt.f64", value.type, value)
    return elementwise(_intrinsic("sqrt"), x)


@primitive
def absolute(x: Any) -> Lowering:
    return elementwise(_intrinsic("fabs"), x)


@primitive
def add_bits(a: Any, b: Any) -> Lowering:
    """The sum of two bit patterns as integers."""
    return elementwise(_on_bits("add"), a, b)


@primitive
def at_least(x: Any, bound: Any) -> Lowering:
    """The greater, in one instruction. A NaN in `x` survives; one in `bound` does not."""
    return elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a), x, bound)


@primitive
def at_most(x: Any, bound: Any) -> Lowering:
    """The lesser, in one instruction. A NaN in `x` survives; one in `bound` does not."""
    return elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a), x, bound)


@primitive
def where_less(a: Any, b: Any, then: Any, otherwise: Any) -> Lowering:
    """`then` where a < b, and `otherwise` in the other lanes, those with a NaN among them."""

    def emit_row(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return elementwise(emit_row, a, b, then, otherwise)


@primitive
def where_equal(a: Any, b: Any, then: Any, otherwise: Any) -> Lowering:
    return elementwise(
        lambda builder, a, b, *both: builder.select(builder.fcmp_ordered("==", a, b), *both), a, b, then, otherwise
    )


@primitive
def or_nan(x: Any, other: Any) -> Lowering:
    """`x`, but NaN wherever `other` is."""
    return elementwise(lambda builder, a, b: builder.select(builder.fcmp_unordered("uno", b, b), b, a), x, other)


@primitive
def dot(a: Any, b: Any, start: Any) -> Lowering:
    """start + a[0] · b[0] + a[1] · b[1] + …, in that order."""

    lanes = a.lanes

    def emit(builder: Any, a: Any, b: Any, start: Any) -> Any:
        (total,) = unpack(builder, start, 1, lanes)
        for left, right in zip(unpack(builder, a), unpack(builder, b), strict=True):
            total = emit_fma(builder, left, right, total)
        return pack(builder, [total])

    return VectorsType(1, lanes), emit


@primitive
def sum_rows(x: Any) -> Lowering:
    """x[0] + x[1] + …, in that order."""
    return VectorsType(1, x.lanes), lambda b, value: pack(b, [reduce(b.fadd, unpack(b, value))])


@primitive
def max_rows(x: Any) -> Lowering:
    """The greatest of the rows in each lane. A NaN may be passed over."""

    def emit(builder: Any, value: Any) -> Any:
        rows = unpack(builder, value)
        while len(rows) > 1:  # as a tree, so that the comparisons overlap
            a, b, *rows = rows
            rows.append(builder.select(builder.fcmp_ordered(">", a, b), a, b))
        return pack(builder, rows)

    return VectorsType(1, x.lanes), emit


@primitive
def sum_lanes(x: Any) -> Lowering:
    """The sum of one row's lanes, in order, in float64."""

    def emit(builder: Any, value: Any) -> Any:
        (row,) = unpack(builder, value)
        lanes = [builder.extract_element(row, INDEX(lane)) for lane in range(x.lanes)]
        return reduce(builder.fadd, [builder.fpext(lane, ir.DoubleType()) for lane in lanes])

    return types.float64, emit


@primitive
def sum_each_row(x: Any) -> Lowering:
    """From as many rows as lanes, one whose lane i is the sum of row i: neighbours first, then pairs, and so on."""
    if x.lanes == DOUBLE_LANES:  # shuffles that mostly stay within 128 bits, which is quicker on AVX2
        stages = [([0, 8, 2, 10, 4, 12, 6, 14], 1), *[([0, 1, 4, 5, 8, 9, 12, 13], 2)] * 2]
    else:
        within_quarters = [quarter + lane for quarter in range(0, 16, 4) for lane in (0, 2, 16, 18)]
        even_quarters = [quarter + lane for quarter in range(0, 32, 8) for lane in range(4)]
        stages = [*[(within_quarters, 1)] * 2, *[(even_quarters, 4)] * 2]

    def emit(builder: Any, value: Any) -> Any:
        rows = unpack(builder, value)
        for left, distance in stages:
            right = [lane + distance for lane in left]
            pairs = zip(rows[0::2], rows[1::2], strict=True)
            rows = [builder.fadd(shuffle(builder, a, b, left), shuffle(builder, a, b, right)) for a, b in pairs]
        return pack(builder, rows)

    return VectorsType(1, x.lanes), emit
