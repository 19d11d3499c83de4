"""Moves between references and rows of eight float64: loads, stores, gathers, and small matrix products."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from tinygpt.engines.fused import vectors
from tinygpt.engines.fused.leanexe.layout import LANES
from tinygpt.engines.fused.primitives import Lowering, primitive
from tinygpt.engines.fused.references import BYTE, ReferenceType, item_offset, moved, read, write
from tinygpt.engines.fused.vectors import INDEX, VectorsType, emit_fma, pack, splat, unpack

FLOAT = ir.DoubleType()
ROW = vectors.ROW[LANES]


def _row_offsets(of: ReferenceType) -> list[int]:
    """Where each of the rows of eight float64 starts."""
    if of.shape == (LANES,) and of.strides == (8,):
        return [0]
    assert of.shape[1:] == (LANES,) and of.strides[1] == 8, f"{of} is not rows of lanes"
    return [row * of.strides[0] for row in range(of.shape[0])]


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
    return kind, lambda builder, address, start, _: moved(builder, address, item_offset(builder, of, start))


@primitive
def in_rows(of: Any) -> Lowering:
    """A record of floats as rows of eight; or an array with its last axis cut into such rows."""
    count = (of.shape[-1] if of.shape else of.element.itemsize // 8) // LANES
    kind = ReferenceType(np.dtype(np.float64), (*of.shape[:-1], count, LANES), (*of.strides[:-1], 8 * LANES, 8))
    return kind, lambda _, address: address


@primitive
def load(source: Any) -> Lowering:
    offsets = _row_offsets(source)
    return VectorsType(len(offsets)), lambda b, address: pack(b, [read(b, address, at, ROW) for at in offsets])


@primitive
def store(target: Any, x: Any) -> Lowering:
    offsets = _row_offsets(target)

    def emit(builder: Any, address: Any, x: Any) -> None:
        for offset, row in zip(offsets, unpack(builder, x, len(offsets)), strict=True):
            write(builder, address, offset, row)

    return types.none, emit


@primitive
def spread(source: Any) -> Lowering:
    """One row for each of some floats, with that float in every lane."""
    (count,), (stride,) = source.shape, source.strides

    def emit(builder: Any, address: Any) -> Any:
        return pack(builder, [splat(builder, read(builder, address, i * stride, FLOAT)) for i in range(count)])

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
                weight = splat(builder, read(builder, address, i * down + j * across, FLOAT))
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
                write(builder, address, at, emit_fma(builder, left, right, read(builder, address, at, ROW)))

    return types.none, emit


def _entries(builder: Any, table: Any, address: Any, tokens: Any) -> list[Any]:
    """The address of each lane's entry in a table of the vocabulary."""
    indices = [read(builder, tokens, lane, BYTE) for lane in range(LANES)]
    return [moved(builder, address, item_offset(builder, table, index)) for index in indices]


@primitive
def gather(table: Any, tokens: Any) -> Lowering:
    """`table[token]` for each lane's token, with the features as rows."""

    def emit(builder: Any, address: Any, tokens: Any) -> Any:
        rows = [ROW(ir.Undefined)] * table.shape[1]
        for lane, entry in enumerate(_entries(builder, table, address, tokens)):
            for i, row in enumerate(rows):
                rows[i] = builder.insert_element(row, read(builder, entry, i * table.strides[1], FLOAT), INDEX(lane))
        return pack(builder, rows)

    return VectorsType(table.shape[1]), emit


@primitive
def scatter_add(table: Any, tokens: Any, x: Any) -> Lowering:
    """`table[token] += x` for each lane's token, in the order of the lanes."""

    def emit(builder: Any, address: Any, tokens: Any, x: Any) -> None:
        for lane, entry in enumerate(_entries(builder, table, address, tokens)):
            for i, row in enumerate(unpack(builder, x)):
                at, addend = i * table.strides[1], builder.extract_element(row, INDEX(lane))
                write(builder, entry, at, builder.fadd(read(builder, entry, at, FLOAT), addend))

    return types.none, emit
