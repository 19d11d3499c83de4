"""What each real tensor of a trace stands for, through all its views and writes in place.

A tensor has a list of symbols, its *parts*: usually one, two if it is complex, and the digits of an integer that may be
too large for float32. A tensor is constant unless its memory holds something that depends on the tokens or the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinygpt.engines.fused.program.graph import Graph, Untraceable
from tinygpt.engines.fused.program.layout import DIGIT_BITS, DIGITS
from tinygpt.engines.fused.tracing.arithmetic import as_float, detach
from tinygpt.engines.fused.tracing.symbols import Symbol, compressed, constant

Parts = Sequence[Symbol]


@dataclass
class _Storage:
    """Memory that holds more than constants. `whole` is a tensor that covers it."""

    whole: Tensor
    parts: Parts
    writes: int = 0


class Tensors:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._storages: dict[int, _Storage] = {}
        self._named: dict[int, tuple[Tensor, Parts, int]] = {}
        """By id: the tensor, its parts, and how often its storage had been written then."""

    def name(self, tensor: Tensor, parts: Parts) -> None:
        """Say what a tensor stands for."""
        storage = self._storages.setdefault(storage_of(tensor), _Storage(tensor, parts))
        self._named[id(tensor)] = tensor, parts, storage.writes

    def is_constant(self, value: object) -> bool:
        return not isinstance(value, Tensor) or not value.numel() or storage_of(value) not in self._storages

    def are_constant(self, values: Sequence[Any]) -> bool:
        return all(map(self.is_constant, tensors_in(values)))

    def has_gradient(self, values: Sequence[Any]) -> bool:
        return any(
            part.has_gradient for it in tensors_in(values) if not self.is_constant(it) for part in self.parts(it)
        )

    def parts(self, value: Any) -> Parts:
        """Of a tensor or a number."""
        if self.is_constant(value):
            return _constant_parts(self.graph, value)
        if id(value) not in self._named:  # No operation made it, so it is the `data` of another tensor.
            self.name(value, list(map(detach, self._read(value))))
        elif self._named[id(value)][2] != self._storages[storage_of(value)].writes:  # Another view was written to.
            self.name(value, self._read(value))
        return self._named[id(value)][1]

    def symbol(self, tensor: Tensor) -> Symbol:
        if tensor.is_complex():
            raise Untraceable("does more with complex numbers than multiplying and moving them")
        return as_float(self.parts(tensor))

    def write(self, target: Tensor, parts: Parts) -> None:
        """Say that these parts have replaced a tensor's numbers, and so those of every view that overlaps it."""
        old, whole, whole_parts = self._storages.get(storage_of(target)), target, parts
        if target.nbytes != target.untyped_storage().nbytes():
            whole, flats = _all_of(target), self._flat(target, len(parts))
            for flat, part in zip(flats, widened([parts], len(flats))[0], strict=True):
                _put(part, target, flat)
            whole_parts = [Symbol(self.graph, whole.shape, rows.numpy(), columns.numpy()) for rows, columns in flats]
        self._storages[storage_of(target)] = _Storage(whole, whole_parts, old.writes + 1 if old else 1)
        self.name(target, parts)

    def _read(self, view: Tensor) -> Parts:
        """The parts of a view, from what its storage holds now."""
        return [
            symbol_from(self.graph, _seen_as(view, rows), _seen_as(view, columns)) for rows, columns in self._flat(view)
        ]

    def _flat(self, tensor: Tensor, least: int = 1) -> list[list[Tensor]]:
        """The rows and the columns of all that is in a tensor's storage, for each of at least so many parts."""
        whole = _all_of(tensor)
        storage = self._storages.get(storage_of(tensor)) or _Storage(whole, self.parts(whole))
        if storage.whole.dtype != tensor.dtype:
            raise Untraceable("sees one tensor's memory as two types")
        flats = []
        for part in widened([storage.parts], least)[0]:
            flats.append([torch.zeros(whole.shape, dtype=torch.int64) for _ in range(2)])
            _put(part, storage.whole, flats[-1])
        return flats


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """Those among an operation's arguments or results, and in lists among them."""
    nested = (it if isinstance(it, list | tuple) else [it] for it in values)
    return [it for each in nested for it in each if isinstance(it, Tensor)]


def _all_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _seen_as(view: Tensor, flat: Tensor) -> Tensor:
    return flat.as_strided(view.shape, view.stride(), view.storage_offset())


def _put(part: Symbol, view: Tensor, flat: list[Tensor]) -> None:
    """Write a symbol's rows and columns into those of a whole storage, where this view of it lies."""
    for it, array in zip(flat, (part.rows, part.columns), strict=True):
        _seen_as(view, it).copy_(torch.from_numpy(np.array(array)))


def symbol_from(graph: Graph, rows: Tensor, columns: Tensor) -> Symbol:
    return Symbol(graph, tuple(rows.shape), compressed(rows.numpy()).copy(), compressed(columns.numpy()).copy())


def widened(numbers: Sequence[Parts], least: int = 1) -> list[Parts]:
    """With zeros added, so that all have equally many parts."""
    count = max(least, *map(len, numbers))
    return [[*it, *(constant(it[0].graph, 0.0).expand(it[0].shape) for _ in range(count - len(it)))] for it in numbers]


def _constant_parts(graph: Graph, value: Any) -> Parts:
    if isinstance(value, Tensor):
        value = value.detach().resolve_conj()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return [constant(graph, array.real), constant(graph, array.imag)]
    if array.dtype.kind == "i" and np.abs(compressed(array)).max() >= 2**24:
        sizes = np.abs(array.astype(np.int64))
        digits = ((sizes >> (DIGIT_BITS * place)) % 2**DIGIT_BITS for place in range(DIGITS))
        return [constant(graph, np.sign(array) * it) for it in digits]
    return [constant(graph, array)]
