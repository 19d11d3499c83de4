"""Windows, the runs of consecutive tokens that a model trains on: counting, choosing and gathering them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Starts = NDArray[np.int64]


def overlapping_windows(tokens: int, context: int) -> int:
    """How many windows fit if one may start at any token. A window is `context` inputs and one more target."""
    return tokens - context


def adjacent_windows(tokens: int, context: int) -> int:
    """How many windows fit side by side, starting at 0, `context`, 2 × `context`, and so on."""
    return (tokens - 1) // context


def evenly_spaced(count: int, most: int) -> Starts:
    """Up to `most` evenly spaced indices below `count`, exactly as a truncated float64 `torch.linspace` gives them."""
    points = min(count, most)
    if points == 1:
        return np.zeros(1, np.int64)
    spacing = (count - 1) / (points - 1)
    index = np.arange(points)
    # Like PyTorch, count the second half back from the end, so that the rounding is the same.
    from_end = (count - 1) - (points - 1 - index) * spacing
    return np.where(index < points // 2, index * spacing, from_end).astype(np.int64)


def gather(tokens: NDArray[Any], starts: Starts, length: int) -> NDArray[Any]:
    """A copy of `length` tokens from each start."""
    return np.lib.stride_tricks.sliding_window_view(tokens, length)[starts]
