"""Windows of tokens: how many a split holds, which ones are scored, and gathering them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Starts = NDArray[np.int64]


def overlapping_windows(tokens: int, context: int) -> int:
    """A window is `context` + 1 tokens, at any start."""
    return tokens - context


def adjacent_windows(tokens: int, context: int) -> int:
    """Windows that start at 0, `context`, 2 × `context`, and so on."""
    return (tokens - 1) // context


def evenly_spaced(count: int, most: int) -> Starts:
    """Up to `most` of the indices below `count`, as a float64 `torch.linspace` gives them when truncated."""
    points = min(count, most)
    if points == 1:
        return np.zeros(1, np.int64)
    spacing = (count - 1) / (points - 1)
    index = np.arange(points)
    from_end = (count - 1) - (points - 1 - index) * spacing
    return np.where(index < points // 2, index * spacing, from_end).astype(np.int64)


def gather(tokens: NDArray[Any], starts: Starts, length: int) -> NDArray[Any]:
    """A copy of `length` tokens from each start."""
    return np.lib.stride_tricks.sliding_window_view(tokens, length)[starts]
