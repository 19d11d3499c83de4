"""References: how a kernel reads and writes the NumPy records that it shares with Python.

A reference is used like a NumPy array or record (`memory.weights.expand[i]`, `.T`), but its layout is known at compile
time and it is a bare address at run time: nothing is counted and no bound is checked.
"""

import math
import operator
import zlib
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, lower_setattr_generic, models, register_model
from numba.np.numpy_support import from_dtype

from tinygpt.engines.fused.primitives import Lowering, define
from tinygpt.engines.fused.records import Shape

BYTE = ir.IntType(8)
OFFSET = ir.IntType(64)
_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}

VALUE_RECORDS: dict[np.dtype[Any], tuple[Any, Any]] = {}
"""Records that are read whole, like numbers, with the Numba type and the LLVM type of each."""


class ReferenceType(types.Type):
    def __init__(self, element: np.dtype[Any], shape: Shape = (), strides: Shape = ()) -> None:
        self.element, self.shape, self.strides = element, shape, strides
        super().__init__(f"Reference({zlib.crc32(str(element).encode())}, {shape}, {strides})")


register_model(ReferenceType)(models.OpaqueModel)


def item_offset(builder: Any, of: ReferenceType, index: Any) -> Any:
    """Of an item along the first axis. An index narrower than 64 bits is a token, and unsigned."""
    return builder.mul(builder.zext(index, OFFSET), OFFSET(of.strides[0]))


def moved(builder: Any, address: Any, offset: Any) -> Any:
    return builder.gep(address, [OFFSET(offset) if isinstance(offset, int) else offset], inbounds=True)


def read(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(moved(builder, address, offset), kind.as_pointer()), align=1)


def write(builder: Any, address: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(moved(builder, address, offset), value.type.as_pointer()), align=1)


def _reach(place: ReferenceType) -> tuple[Any, Any]:
    """The type of what is at a place, and how to get it from an address and an offset: a number, or a reference."""
    element = place.element
    if place.shape or (element.names and element not in VALUE_RECORDS):
        return place, moved
    if element.names:
        kind, stored = VALUE_RECORDS[element]
    elif element.metadata:  # a pointer: see records.py
        target = element.metadata["points_to"]
        kind, stored = ReferenceType(target, (0,), (target.itemsize,)), BYTE.as_pointer()
    else:
        kind = cast(Any, from_dtype)(element)
        stored = _FLOATS[element.itemsize] if element.kind == "f" else ir.IntType(8 * element.itemsize)
    return kind, lambda builder, address, offset: read(builder, address, offset, stored)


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


@lower_setattr_generic(ReferenceType)  # type: ignore[no-untyped-call, untyped-decorator]
def _lower_assignment(context: Any, builder: Any, call: Any, values: Any, name: str) -> None:
    place, offset = _attribute(call.args[0], name)
    write(builder, values[0], offset, context.cast(builder, values[1], call.args[1], _reach(place)[0]))


def _item(of: Any, index: Any) -> Lowering:
    if not (isinstance(of, ReferenceType) and isinstance(index, types.Integer)):
        return None
    kind, get = _reach(ReferenceType(of.element, of.shape[1:], of.strides[1:]))
    return kind, lambda builder, address, index: get(builder, address, item_offset(builder, of, index))


def _set_item(of: Any, index: Any, value: Any) -> Lowering:
    if not (
        isinstance(of, ReferenceType)
        and len(of.shape) == 1
        and getattr(value, "literal_type", value) == from_dtype(of.element)
    ):
        return None

    def emit(builder: Any, address: Any, index: Any, value: Any) -> None:
        write(builder, address, item_offset(builder, of, index), value)

    return types.none, emit


define(operator.getitem, _item, (ReferenceType, types.Integer))
define(operator.setitem, _set_item, (ReferenceType, types.Integer, types.Number))
