"""Symbols: tensors that hold, in place of each number, where the kernel will find it.

Moving numbers about only rearranges a symbol, so it costs the kernel nothing. A symbol is two arrays: each number's row
and its column in that row. For an activation the column is a token, counted through the traced windows. Each array is
stored with length 1 along the axes on which it does not vary, so a symbol is far smaller than its tensor.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.program.graph import ACTIVATION, Addresses, Graph, Kind, numbers_of

Shape = tuple[int, ...]

UNDEFINED = -ACTIVATION - 1 - 2**40
"""The row of numbers that the kernel does not compute, since they lie past the last token."""


def compressed(array: NDArray[Any]) -> NDArray[Any]:
    """The array with length 1 along each axis on which it does not vary."""
    for axis, length in enumerate(array.shape):
        if length > 1:
            first, second = (array[(slice(None),) * axis + (slice(i, i + 1),)] for i in range(2))
            if not array.strides[axis] or ((first == second).all() and (length == 2 or (array == first).all())):
                array = first
    return array


def varies(array: NDArray[Any]) -> set[int]:
    return {axis for axis, length in enumerate(array.shape) if length > 1}


@dataclass(frozen=True, eq=False)
class Symbol:
    graph: Graph
    shape: Shape
    rows: Addresses
    columns: Addresses

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def axes(self) -> set[int]:
        """Those along which it varies."""
        return varies(self.rows) | varies(self.columns)

    @cached_property
    def is_activation(self) -> bool:
        """Whether any of it depends on the tokens."""
        return bool(self.rows.max() >= ACTIVATION)

    @cached_property
    def tokens(self) -> Addresses:
        """The token that each number belongs to, or −1."""
        is_own = self.rows >= ACTIVATION
        return self.columns if is_own.all() else compressed(np.where(compressed(is_own), self.columns, -1))

    @property
    def has_gradient(self) -> bool:
        numbers = np.unique(numbers_of(self.rows[self.rows != UNDEFINED])).tolist()
        return any(self.graph.values[number].has_gradient for number in numbers)

    def constant(self) -> NDArray[np.float32] | None:
        """Its numbers, compressed, if they are those of one constant."""
        first = int(self.rows.min())
        value = self.graph.values[numbers_of(first)] if first > 0 else None
        if value is None or value.data is None or numbers_of(int(self.rows.max())) != value.number:
            return None
        found: NDArray[np.float32] = value.data[(self.rows - value.addresses[0]) // value.stride, self.columns]
        return found

    def moved(self, shape: Sequence[int], move: Callable[[Addresses], Addresses]) -> "Symbol":
        """`move` rearranges a compressed array."""
        return Symbol(self.graph, tuple(shape), compressed(move(self.rows)), compressed(move(self.columns)))

    def expand(self, shape: Sequence[int]) -> "Symbol":
        added = (None,) * (len(shape) - self.ndim)
        return Symbol(self.graph, tuple(shape), self.rows[*added, ...], self.columns[*added, ...])

    def permute(self, order: Sequence[int]) -> "Symbol":
        shape = tuple(self.shape[axis] for axis in order)
        return Symbol(self.graph, shape, self.rows.transpose(order), self.columns.transpose(order))

    def unsqueeze(self, axis: int) -> "Symbol":
        axis %= self.ndim + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def reshape(self, shape: Sequence[int]) -> "Symbol":
        """Both shapes are cut into runs of axes with equal sizes. Only runs that vary are written out."""
        if (shape := tuple(shape)) == self.shape:
            return self
        ends = sorted({1, *accumulate(self.shape, mul)} & {1, *accumulate(shape, mul)})
        old, new = ([bisect_left(ends, size) for size in accumulate(it, mul)] for it in (self.shape, shape))

        def move(array: Addresses) -> Addresses:
            varying = {old[axis] for axis in varies(array)}
            before = [length if run in varying else 1 for length, run in zip(self.shape, old, strict=True)]
            after = [length if run in varying else 1 for length, run in zip(shape, new, strict=True)]
            return np.broadcast_to(array, before).reshape(after)

        return self.moved(shape, move)

    def take(self, axis: int, indices: Any) -> "Symbol":
        """The entries at these indices along an axis."""
        indices = np.asarray(indices)
        shape = [len(indices) if it == axis % self.ndim else length for it, length in enumerate(self.shape)]
        return self.moved(shape, lambda array: array.take(indices, axis) if array.shape[axis] > 1 else array)


def joined(parts: Sequence[Symbol], axis: int) -> Symbol:
    """Like `torch.cat`."""
    axis %= parts[0].ndim

    def join(arrays: list[Addresses]) -> Addresses:
        common = np.broadcast_shapes(*((*it.shape[:axis], 1, *it.shape[axis + 1 :]) for it in arrays))
        if all(it.shape == common and (it == arrays[0]).all() for it in arrays):
            return arrays[0]
        shapes = ((*common[:axis], part.shape[axis], *common[axis + 1 :]) for part in parts)
        return compressed(np.concatenate(list(map(np.broadcast_to, arrays, shapes)), axis))

    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    return Symbol(parts[0].graph, shape, join([it.rows for it in parts]), join([it.columns for it in parts]))


def constant(graph: Graph, numbers: Any) -> Symbol:
    """A symbol for an array or a number."""
    whole = np.asarray(numbers)
    with np.errstate(over="ignore"):
        data = compressed(whole).astype(np.float32)
    columns = data.shape[-1] if data.ndim else 1
    value = graph.value(Kind.CONSTANT, data.size // columns, columns, data=data.reshape(-1, columns))
    return matrix_symbol(graph, value.addresses, data.shape).expand(whole.shape)


def matrix_symbol(graph: Graph, rows: Addresses, shape: Shape) -> Symbol:
    """For a tensor whose last axis runs along these rows."""
    if not shape:
        return Symbol(graph, (), rows.reshape(()), np.zeros((), np.int64))
    columns = np.arange(shape[-1]).reshape(*[1] * (len(shape) - 1), -1)
    return Symbol(graph, shape, rows[: math.prod(shape[:-1])].reshape(*shape[:-1], 1), columns)
