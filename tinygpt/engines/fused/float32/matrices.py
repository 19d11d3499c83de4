"""The kernel's matrix type: a view of float32 values whose address, shape and row stride are run-time values.

`x[i, t]` is one number, `vector_at` loads sixteen along a row, and `strip_at` several such vectors. Assigning vectors
to `x[i, t]` stores them along the row. Nothing checks a bound, and rows are padded to whole vectors.
"""

import operator
from copy import copy
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from tinygpt.engines.fused.float32.layout import LANES, MATRIX
from tinygpt.engines.fused.primitives import Lowering, compiled, define, inlined, primitive, target_has
from tinygpt.engines.fused.references import OFFSET, VALUE_RECORDS
from tinygpt.engines.fused.vectors import ROW, VectorsType, pack, shuffle, unpack

Matrix = Any  # named for the reader alone, like the types in primitives.py

STRIP = 4 if target_has("avx512f") else 1
"""The vectors that a loop keeps in flight. They hold different tokens, so no value depends on their number."""
STRIP_TOKENS = STRIP * LANES

FLOAT, VECTOR = ir.FloatType(), ROW[LANES]
_STRUCT = ir.LiteralStructType([FLOAT.as_pointer(), OFFSET, OFFSET, OFFSET])


class MatrixType(types.Type):
    """Whether a view is transposed is part of its type, so that the step along one axis is a constant."""

    def __init__(self, transposed: bool = False) -> None:
        self.transposed = transposed
        super().__init__("TransposedMatrix" if transposed else "Matrix")


@register_model(MatrixType)
class MatrixModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: MatrixType) -> None:
        super().__init__(manager, kind, _STRUCT)  # type: ignore[no-untyped-call]


VALUE_RECORDS[MATRIX] = MatrixType(), _STRUCT


class View:
    """A matrix as primitives see it while they emit instructions."""

    def __init__(self, builder: Any, kind: MatrixType, value: Any) -> None:
        self._builder, self.transposed = builder, kind.transposed
        self.address, self.stride, self.rows, self.columns = (builder.extract_value(value, i) for i in range(4))
        self._steps = [OFFSET(1), self.stride] if kind.transposed else [self.stride, OFFSET(1)]

    def at(self, row: Any, column: Any, origin: Any = None) -> Any:
        """The address of an entry, counted from the matrix's first or from `origin`."""
        address = self.address if origin is None else origin
        for index, step in zip((row, column), self._steps, strict=True):
            offset = self._builder.mul(OFFSET(index) if isinstance(index, int) else index, step)
            address = self._builder.gep(address, [offset])
        return address

    def every_other(self, axis: int, first: int) -> "View":
        """Every other row (axis 0) or column (axis 1), from the `first` on."""
        view, name = copy(self), ("rows", "columns")[axis]
        view.address = self.at(0, first) if axis else self.at(first, 0)
        view._steps = [self._builder.shl(step, OFFSET(int(i == axis))) for i, step in enumerate(self._steps)]
        setattr(view, name, self._builder.lshr(getattr(self, name), OFFSET(1)))
        return view


def emit_load(builder: Any, address: Any, kind: Any = VECTOR) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=4)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)


def shuffle_quarters(builder: Any, a: Any, b: Any, *pattern: int) -> Any:
    """Shuffle each four lanes alike. In the pattern, 0 to 3 are lanes of `a`, and 16 to 19 are lanes of `b`."""
    return shuffle(builder, a, b, [start + lane for start in range(0, LANES, 4) for lane in pattern])


def _matrix(builder: Any, *fields: Any) -> Any:
    value = _STRUCT(ir.Undefined)
    for index, field in enumerate(fields):
        value = builder.insert_value(value, field, index)
    return value


@infer_getattr
class _Attributes(AttributeTemplate):
    key = MatrixType

    def generic_resolve(self, of: MatrixType, name: str) -> Any:  # type: ignore[override]
        if name == "T":
            return MatrixType(not of.transposed)
        return types.int64 if name in ("rows", "columns", "stride") else None


@lower_getattr_generic(MatrixType)  # type: ignore[no-untyped-call, untyped-decorator]
def _lower_attribute(_context: Any, builder: Any, of: MatrixType, value: Any, name: str) -> Any:
    view = View(builder, of, value)
    return _matrix(builder, view.address, view.stride, view.columns, view.rows) if name == "T" else getattr(view, name)


def _entry(builder: Any, of: MatrixType, matrix: Any, index: Any) -> Any:
    return View(builder, of, matrix).at(builder.extract_value(index, 0), builder.extract_value(index, 1))


def _get(of: Any, _index: Any) -> Lowering:
    if not isinstance(of, MatrixType):
        return None
    return types.float32, lambda builder, matrix, index: emit_load(builder, _entry(builder, of, matrix, index), FLOAT)


def _set(of: Any, _index: Any, kind: Any) -> Lowering:
    if not (isinstance(of, MatrixType) and (isinstance(kind, VectorsType) or kind == types.float32)):
        return None

    def emit(builder: Any, matrix: Any, index: Any, value: Any) -> None:
        address = _entry(builder, of, matrix, index)
        for place, part in enumerate([value] if kind == types.float32 else unpack(builder, value)):
            emit_store(builder, builder.gep(address, [OFFSET(place * LANES)]), part)

    return types.none, emit


define(operator.getitem, _get, (MatrixType, types.BaseTuple))
define(operator.setitem, _set, (MatrixType, types.BaseTuple, types.Any))


@primitive
def rows_of(of: Any, _first: Any, _count: Any) -> Lowering:
    """`of[first : first + count]`."""

    def emit(builder: Any, matrix: Any, first: Any, count: Any) -> Any:
        view = View(builder, of, matrix)
        return _matrix(builder, view.at(first, 0), view.stride, count, view.columns)

    return of, emit


@primitive
def columns_of(of: Any, _first: Any, _count: Any) -> Lowering:
    """`of[:, first : first + count]`."""

    def emit(builder: Any, matrix: Any, first: Any, count: Any) -> Any:
        view = View(builder, of, matrix)
        return _matrix(builder, view.at(0, first), view.stride, view.rows, count)

    return of, emit


@inlined
def corner(of: Matrix, rows: int, columns: int) -> Matrix:
    return columns_of(rows_of(of, 0, rows), 0, columns)


@primitive
def row_at(_address: Any) -> Lowering:
    """The row that starts at an address."""
    return MatrixType(), lambda b, address: _matrix(b, b.inttoptr(address, FLOAT.as_pointer()), *[OFFSET(0)] * 3)


def _loading(of: Any, places: list[tuple[int, int]]) -> Lowering:
    assert not of.transposed

    def emit(builder: Any, matrix: Any, row: Any, column: Any, *_: Any) -> Any:
        view = View(builder, of, matrix)
        origin = view.at(row, column)
        return pack(builder, [emit_load(builder, view.at(i, j, origin)) for i, j in places])

    return VectorsType(len(places), LANES), emit


@primitive
def vector_at(of: Any, _row: Any, _column: Any) -> Lowering:
    return _loading(of, [(0, 0)])


@primitive
def strip_at(of: Any, _row: Any, _column: Any) -> Lowering:
    return _loading(of, [(0, j * LANES) for j in range(STRIP)])


@primitive
def load_across(of: Any, _row: Any, _column: Any, count: Any) -> Lowering:
    """A constant number of vectors along a row."""
    is_constant = isinstance(count, types.IntegerLiteral)
    return _loading(of, [(0, j * LANES) for j in range(count.literal_value)]) if is_constant else None


@primitive
def load_down(of: Any, _row: Any, _column: Any, count: Any) -> Lowering:
    """One vector from each of a constant number of rows."""
    is_constant = isinstance(count, types.IntegerLiteral)
    return _loading(of, [(i, 0) for i in range(count.literal_value)]) if is_constant else None


@primitive
def store_down(of: Any, _row: Any, _column: Any, _vectors: Any) -> Lowering:
    """The inverse of `load_down`."""

    def emit(builder: Any, matrix: Any, row: Any, column: Any, vectors: Any) -> None:
        view = View(builder, of, matrix)
        origin = view.at(row, column)
        for i, vector in enumerate(unpack(builder, vectors)):
            emit_store(builder, view.at(i, 0, origin), vector)

    return types.none, emit


@primitive
def _four_columns(of: Any, _row: Any, _column: Any) -> Lowering:
    """Four columns of sixteen rows, each column as a vector.

    The loads put each quarter of a vector in its place, so only 4 × 4 squares are left to be transposed by shuffles.
    """
    quarter = ir.VectorType(FLOAT, 4)

    def emit(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
        def joined(a: Any, b: Any) -> Any:
            return shuffle(builder, a, b, list(range(2 * a.type.count)))

        view = View(builder, of, matrix)
        origin = view.at(row, column)
        parts = [emit_load(builder, view.at(i, 0, origin), quarter) for i in range(LANES)]
        a, b, c, d = (joined(joined(parts[i], parts[i + 4]), joined(parts[i + 8], parts[i + 12])) for i in range(4))
        columns = []
        for half in ((0, 16, 1, 17), (2, 18, 3, 19)):
            upper, lower = shuffle_quarters(builder, a, b, *half), shuffle_quarters(builder, c, d, *half)
            columns += [
                shuffle_quarters(builder, upper, lower, 0, 1, 16, 17),
                shuffle_quarters(builder, upper, lower, 2, 3, 18, 19),
            ]
        return pack(builder, columns)

    return VectorsType(4, LANES), emit


@inlined
def transpose_square(target: Matrix, target_row: int, source: Matrix, source_row: int) -> None:
    """Sixteen rows of a matrix that is one vector wide."""
    store_down(target, target_row, 0, _four_columns(source, source_row, 0))
    store_down(target, target_row + 4, 0, _four_columns(source, source_row, 4))
    store_down(target, target_row + 8, 0, _four_columns(source, source_row, 8))
    store_down(target, target_row + 12, 0, _four_columns(source, source_row, 12))


@compiled
def transpose(target: Matrix, source: Matrix) -> None:
    """Both matrices must have room for their rows and columns rounded up to sixteen."""
    for row in range(0, source.rows, LANES):
        for column in range(0, source.columns, 4):
            store_down(target, column, row, _four_columns(source, row, column))
