"""References: places in the shared memory whose layout is known at compile time, and moves to and from vectors.

A reference is used like a NumPy array or record (`memory.weights.expand[i]`, `.T`), but is a bare address at run
time: nothing is counted and no bound is checked. A single number is read at once; vectors move by `load` and `store`.
"""

import math
import operator
import zlib
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from numba.np.numpy_support import from_dtype

from tinygpt.engines.fused.layout import LANES, Shape
from tinygpt.engines.fused.primitives import Lowering, define, primitive
from tinygpt.engines.fused.vectors import INDEX, ROW, VectorsType, emit_fma, pack, splat, unpack

BYTE = ir.IntType(8)
OFFSET = ir.IntType(64)
FLOAT = ir.DoubleType()


class ReferenceType(types.Type):
    def __init__(self, element: np.dtype[Any], shape: Shape = (), strides: Shape = ()) -> None:
        self.element, self.shape, self.strides = element, shape, strides
        super().__init__(f"Reference({zlib.crc32(str(element).encode())}, {shape}, {strides})")

    def offsets(self) -> list[int]:
        """Where each of the rows of eight float64 starts."""
        if self.shape == (LANES,) and self.strides == (8,):
            return [0]
        assert self.shape[1:] == (LANES,) and self.strides[1] == 8, f"{self} is not rows of lanes"
        return [row * self.strides[0] for row in range(self.shape[0])]


register_model(ReferenceType)(models.OpaqueModel)


def _offset(builder: Any, of: ReferenceType, index: Any) -> Any:
    """Of an item along the first axis. An index narrower than 64 bits is a token, and unsigned."""
    return builder.mul(builder.zext(index, OFFSET), OFFSET(of.strides[0]))


def _moved(builder: Any, address: Any, offset: Any) -> Any:
    return builder.gep(address, [OFFSET(offset) if isinstance(offset, int) else offset], inbounds=True)


def _read(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(_moved(builder, address, offset), kind.as_pointer()), align=1)


def _write(builder: Any, address: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(_moved(builder, address, offset), value.type.as_pointer()), align=1)


def _reach(place: ReferenceType) -> tuple[Any, Any]:
    """The type of what is at a place, and how to get it from an address and an offset: a number, or a reference."""
    if place.shape or place.element.names:
        return place, _moved
    kind = FLOAT if place.element.kind == "f" else ir.IntType(8 * place.element.itemsize)
    return from_dtype(place.element), lambda builder, address, offset: _read(builder, address, offset, kind)


def _attribute(of: ReferenceType, name: str) -> tuple[ReferenceType, int]:
    """A record's field and its offset; or for `T`, an array with its first two axes exchanged."""
    if name == "T":
        return ReferenceType(of.element, of.shape[1::-1] + of.shape[2:], of.strides[1::-1] + of.strides[2:]), 0
    assert of.element.fields is not None and not of.shape, f"{of} is not a record"
    field, offset = of.element.fields[name][:2]
    strides = tuple(field.base.itemsize * math.prod(field.shape[axis + 1 :]) for axis in range(field.ndim))
    return ReferenceType(field.base, field.shape, strides), offset


@infer_getattr
class _Attributes(AttributeTemplate):
    key = ReferenceType

    def generic_resolve(self, of: ReferenceType, name: str) -> Any:  # type: ignore[override]
        return _reach(_attribute(of, name)[0])[0]


@lower_getattr_generic(ReferenceType)  # type: ignore[no-untyped-call, untyped-decorator]
def _lower_attribute(_context: Any, builder: Any, of: ReferenceType, address: Any, name: str) -> Any:
    place, offset = _attribute(of, name)
    return _reach(place)[1](builder, address, offset)


def _item(of: Any, index: Any) -> Lowering:
    if not (isinstance(of, ReferenceType) and isinstance(index, types.Integer)):
        return None
    kind, get = _reach(ReferenceType(of.element, of.shape[1:], of.strides[1:]))
    return kind, lambda builder, address, index: get(builder, address, _offset(builder, of, index))


def _set_item(of: Any, index: Any, value: Any) -> Lowering:
    if not (
        isinstance(of, ReferenceType)
        and len(of.shape) == 1
        and getattr(value, "literal_type", value) == from_dtype(of.element)
    ):
        return None

    def emit(builder: Any, address: Any, index: Any, value: Any) -> None:
        _write(builder, address, _offset(builder, of, index), value)

    return types.none, emit


define(operator.getitem, _item, (ReferenceType, types.Integer))
define(operator.setitem, _set_item, (ReferenceType, types.Integer, types.Number))


@primitive
def advanced(pointer: Any, count: Any) -> Lowering:
    """`pointer[count:]`, for one of the caller's arrays."""
    return pointer, lambda builder, address, count: builder.gep(address, [count])


@primitive
def section(of: Any, start: Any, count: Any) -> Lowering:
    """`of[start : start + count]`, for a constant count."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    kind = ReferenceType(of.element, (count.literal_value, *of.shape[1:]), of.strides)
    return kind, lambda builder, address, start, _: _moved(builder, address, _offset(builder, of, start))


@primitive
def in_rows(of: Any) -> Lowering:
    """A record of floats as rows of eight; or an array with its last axis cut into such rows."""
    count = (of.shape[-1] if of.shape else of.element.itemsize // 8) // LANES
    kind = ReferenceType(np.dtype(np.float64), (*of.shape[:-1], count, LANES), (*of.strides[:-1], 8 * LANES, 8))
    return kind, lambda _, address: address


@primitive
def load(source: Any) -> Lowering:
    offsets = source.offsets()
    return VectorsType(len(offsets)), lambda b, address: pack(b, [_read(b, address, at, ROW) for at in offsets])


@primitive
def store(target: Any, x: Any) -> Lowering:
    offsets = target.offsets()

    def emit(builder: Any, address: Any, x: Any) -> None:
        for offset, row in zip(offsets, unpack(builder, x, len(offsets)), strict=True):
            _write(builder, address, offset, row)

    return types.none, emit


@primitive
def spread(source: Any) -> Lowering:
    """One row for each of some floats, with that float in every lane."""
    (count,), (stride,) = source.shape, source.strides

    def emit(builder: Any, address: Any) -> Any:
        return pack(builder, [splat(builder, _read(builder, address, i * stride, FLOAT)) for i in range(count)])

    return VectorsType(count), emit


@primitive
def project(x: Any, matrix: Any, start: Any) -> Lowering:
    """start + x · matrix in each lane, where the rows of `x` are features. Sums run in the order of the features."""
    (_, columns), (down, across) = matrix.shape, matrix.strides
    assert x.rows == matrix.shape[0]

    def emit(builder: Any, x: Any, address: Any, start: Any) -> Any:
        totals = unpack(builder, start, columns)
        for i, row in enumerate(unpack(builder, x)):
            for j in range(columns):
                weight = splat(builder, _read(builder, address, i * down + j * across, FLOAT))
                totals[j] = emit_fma(builder, row, weight, totals[j])
        return pack(builder, totals)

    return VectorsType(columns), emit


@primitive
def add_outer(target: Any, a: Any, b: Any) -> Lowering:
    """`target[i][j] += a[i] · b[j]` for all rows i and j."""
    assert target.shape == (a.rows, b.rows, LANES)

    def emit(builder: Any, address: Any, a: Any, b: Any) -> None:
        for i, left in enumerate(unpack(builder, a)):
            for j, right in enumerate(unpack(builder, b)):
                at = i * target.strides[0] + j * target.strides[1]
                _write(builder, address, at, emit_fma(builder, left, right, _read(builder, address, at, ROW)))

    return types.none, emit


def _entries(builder: Any, table: Any, address: Any, tokens: Any) -> list[Any]:
    """The address of each lane's entry in a table of the vocabulary."""
    indices = [_read(builder, tokens, lane, BYTE) for lane in range(LANES)]
    return [_moved(builder, address, _offset(builder, table, index)) for index in indices]


@primitive
def gather(table: Any, tokens: Any) -> Lowering:
    """`table[token]` for each lane's token, with the features as rows."""

    def emit(builder: Any, address: Any, tokens: Any) -> Any:
        rows = [ROW(ir.Undefined)] * table.shape[1]
        for lane, entry in enumerate(_entries(builder, table, address, tokens)):
            for i, row in enumerate(rows):
                rows[i] = builder.insert_element(row, _read(builder, entry, i * table.strides[1], FLOAT), INDEX(lane))
        return pack(builder, rows)

    return VectorsType(table.shape[1]), emit


@primitive
def scatter_add(table: Any, tokens: Any, x: Any) -> Lowering:
    """`table[token] += x` for each lane's token, in the order of the lanes."""

    def emit(builder: Any, address: Any, tokens: Any, x: Any) -> None:
        for lane, entry in enumerate(_entries(builder, table, address, tokens)):
            for i, row in enumerate(unpack(builder, x)):
                at, addend = i * table.strides[1], builder.extract_element(row, INDEX(lane))
                _write(builder, entry, at, builder.fadd(_read(builder, entry, at, FLOAT), addend))

    return types.none, emit
