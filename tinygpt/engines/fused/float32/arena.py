"""A block of zeroed memory that is handed out as the kernel's matrices."""

import mmap
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.grouping import round_up
from tinygpt.engines.fused.float32.layout import LANES

_HUGE_PAGE = 2**21
_MARGIN = 2**26
"""Address space at each end. A program reads whole rows that are shifted past a value, and ignores what it finds."""


class MatrixPlace(NamedTuple):
    """The fields of `layout.MATRIX`."""

    address: int
    stride: int
    rows: int
    columns: int

    def part(self, first: int, rows: int) -> Self:
        return self._replace(address=self.address + 4 * first * self.stride, rows=min(rows, self.rows - first))


ABSENT = MatrixPlace(0, 0, 0, 0)


def padded_stride(columns: int) -> int:
    stride = round_up(columns, LANES)
    return stride if stride % 128 else stride + LANES  # or a column would fall in the same few sets of the cache


class Arena:
    """With no size it holds no memory, and only counts the bytes that its matrices would take."""

    def __init__(self, size: int = 0) -> None:
        self.used = 0
        self._bytes: NDArray[np.uint8] = np.zeros(0, np.uint8)
        if size:
            # Huge pages spare the address translations, and spread the matrices evenly over the cache.
            block = mmap.mmap(-1, round_up(size + 2 * _MARGIN, _HUGE_PAGE) + _HUGE_PAGE, access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):
                block.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(block, np.uint8)
            self._bytes = whole[-whole.ctypes.data % _HUGE_PAGE :]
        self._address = self._bytes.ctypes.data + _MARGIN

    def matrix(self, rows: int, columns: int, stride: int = 0) -> MatrixPlace:
        """Its rows and columns are padded to whole vectors, except that a single row stays one."""
        stride = stride or padded_stride(columns)
        place = MatrixPlace(self._address + self.used, stride, rows, columns)
        self.used += 4 * round_up(stride * (round_up(rows, LANES) if rows > 1 else rows), LANES)
        return place

    def view(self, place: MatrixPlace) -> NDArray[np.float32]:
        start = place.address - self._bytes.ctypes.data
        values = self._bytes[start : start + 4 * place.rows * place.stride].view(np.float32)
        return values.reshape(place.rows, place.stride)[:, : place.columns]


def bytes_needed(lay_out: Callable[[Arena], object]) -> int:
    counter = Arena()
    lay_out(counter)
    return counter.used


def fill(record: Any, fields: Mapping[str, Any]) -> None:
    """Set a record's fields. A mapping fills a record within it, and an array is given by its address."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            fill(record[name], value)
        else:
            record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
