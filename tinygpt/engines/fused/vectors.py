"""Vectors: a few rows of eight float64, held in registers, with NumPy's arithmetic.

A single row or a float broadcasts against several rows. LLVM maps a row to whatever vector unit the CPU has. Every
operation is one correctly rounded IEEE operation per lane, and every sum has a fixed order, so the CPU cannot
change a bit.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from tinygpt.engines.fused.layout import LANES
from tinygpt.engines.fused.primitives import Lowering, define, primitive

INDEX = ir.IntType(32)
ROW = ir.VectorType(ir.DoubleType(), LANES)
BITS = ir.VectorType(ir.IntType(64), LANES)


class VectorsType(types.Type):
    def __init__(self, rows: int) -> None:
        self.rows = rows
        super().__init__(f"Vectors{rows}")


@register_model(VectorsType)
class VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorsType) -> None:
        super().__init__(manager, kind, ir.ArrayType(ROW, kind.rows))  # type: ignore[no-untyped-call]


def pack(builder: Any, rows: list[Any]) -> Any:
    packed = ir.ArrayType(ROW, len(rows))(ir.Undefined)
    for index, row in enumerate(rows):
        packed = builder.insert_value(packed, row, index)
    return packed


def unpack(builder: Any, value: Any, count: int = 1) -> list[Any]:
    """The rows of vectors or of a scalar. A single one is repeated `count` times."""
    if not isinstance(value.type, ir.ArrayType):
        return [splat(builder, value)] * count
    rows = [builder.extract_value(value, index) for index in range(value.type.count)]
    return rows * count if len(rows) == 1 else rows


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INDEX, len(lanes)), lanes))


def splat(builder: Any, scalar: Any) -> Any:
    row = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined), scalar, INDEX(0))
    return shuffle(builder, row, row, [0] * LANES)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fma.v8f64", ROW, a, b, c)


def elementwise(emit_row: Callable[..., Any], *operands: Any) -> Lowering:
    counts = {operand.rows for operand in operands if isinstance(operand, VectorsType)}
    if not counts or len(counts - {1}) > 1:
        return None
    count = max(counts)

    def emit(builder: Any, *values: Any) -> Any:
        rows = zip(*(unpack(builder, value, count) for value in values), strict=True)
        return pack(builder, [emit_row(builder, *row) for row in rows])

    return VectorsType(count), emit


def _on_bits(instruction: str) -> Callable[..., Any]:
    def emit_row(builder: Any, a: Any, b: Any) -> Any:
        return builder.bitcast(getattr(builder, instruction)(builder.bitcast(a, BITS), builder.bitcast(b, BITS)), ROW)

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
    return VectorsType(1), lambda builder, value, _: pack(builder, [unpack(builder, value)[index.literal_value]])


define(operator.getitem, _row, (VectorsType, types.IntegerLiteral))


@primitive
def stack(*parts: Any) -> Lowering:
    """The rows of all the parts. A float makes one row."""
    count = sum(getattr(part, "rows", 1) for part in parts)
    return VectorsType(count), lambda builder, *values: pack(builder, [r for v in values for r in unpack(builder, v)])


@primitive
def filled(count: Any, value: Any) -> Lowering:
    """A constant number of rows of one float."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    rows = count.literal_value
    return VectorsType(rows), lambda builder, _, value: pack(builder, unpack(builder, value, rows))


@primitive
def fma(a: Any, b: Any, c: Any) -> Lowering:
    """a · b + c, rounded once. Nothing else is ever fused."""
    return elementwise(emit_fma, a, b, c)


@primitive
def sqrt(x: Any) -> Lowering:
    return elementwise(lambda builder, row: call(builder, "llvm.sqrt.v8f64", ROW, row), x)


@primitive
def absolute(x: Any) -> Lowering:
    return elementwise(lambda builder, row: call(builder, "llvm.fabs.v8f64", ROW, row), x)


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
def or_nan(x: Any, other: Any) -> Lowering:
    """`x`, but NaN wherever `other` is."""
    return elementwise(lambda builder, a, b: builder.select(builder.fcmp_unordered("uno", b, b), b, a), x, other)


@primitive
def dot(a: Any, b: Any, start: Any) -> Lowering:
    """start + a[0] · b[0] + a[1] · b[1] + …, in that order."""

    def emit(builder: Any, a: Any, b: Any, start: Any) -> Any:
        (total,) = unpack(builder, start)
        for left, right in zip(unpack(builder, a), unpack(builder, b), strict=True):
            total = emit_fma(builder, left, right, total)
        return pack(builder, [total])

    return VectorsType(1), emit


@primitive
def sum_rows(x: Any) -> Lowering:
    """x[0] + x[1] + …, in that order."""
    return VectorsType(1), lambda builder, value: pack(builder, [reduce(builder.fadd, unpack(builder, value))])


@primitive
def sum_lanes(x: Any) -> Lowering:
    """The sum of one row's lanes, in order, as a float."""

    def emit(builder: Any, value: Any) -> Any:
        (row,) = unpack(builder, value)
        return reduce(builder.fadd, [builder.extract_element(row, INDEX(lane)) for lane in range(LANES)])

    return types.float64, emit


@primitive
def sum_each_row(x: Any) -> Lowering:
    """From eight rows, one whose lane i is the sum of row i: neighbours first, then pairs, then halves."""

    def emit(builder: Any, value: Any) -> Any:
        rows = unpack(builder, value)
        for left in ([0, 8, 2, 10, 4, 12, 6, 14], [0, 1, 4, 5, 8, 9, 12, 13], [0, 1, 4, 5, 8, 9, 12, 13]):
            right = [lane + (1 if len(rows) == LANES else 2) for lane in left]
            pairs = zip(rows[0::2], rows[1::2], strict=True)
            rows = [builder.fadd(shuffle(builder, a, b, left), shuffle(builder, a, b, right)) for a, b in pairs]
        return pack(builder, rows)

    return VectorsType(1), emit
