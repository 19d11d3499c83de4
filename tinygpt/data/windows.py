"""Windows, the runs of consecutive tokens that a model trains on: counting, choosing and gathering them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Starts = NDArray[np.int64]

KEY_DRAWS = (2**24, 3)
"""The key of a shuffled order is three numbers below 2²⁴: the next that the generator of random batches would give.

An engine draws them from a copy, so the generator's saved state holds the key.
"""
_ROUNDS = 8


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


def shuffled_starts(tokens: int, context: int, key: NDArray[np.int64], first: int, size: int) -> Starts:
    """The starts of `size` windows, from the `first` on, in an endless series of passes over the adjacent windows.

    Each pass has an order of its own, which is computed and never stored. A window's place in its pass is written as
    two digits, and a Feistel network scrambles them: each round adds a hash of one digit to the other, which can be
    undone, so no two places give the same window. The few results beyond the last window are scrambled again.
    """
    count = adjacent_windows(tokens, context)
    salts, places = (it.astype(np.uint64) for it in np.divmod(first + np.arange(size), count))
    for number in key.astype(np.uint64):
        salts = _hash(salts) + number
    round_salts = _hash(_hash(salts) + np.arange(_ROUNDS, dtype=np.uint64)[:, None])
    base, waiting = np.uint64(math.isqrt(count) + 1), np.arange(size)
    while len(waiting):
        high, low = np.divmod(places[waiting], base)
        for salt in round_salts[:, waiting]:
            high, low = low, (high + (_hash(salt + low) >> 1)) % base
        places[waiting] = high * base + low
        waiting = waiting[places[waiting] >= count]
    return places.astype(np.int64) * context


def _hash(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of the SplitMix64 generator."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def gather(tokens: NDArray[Any], starts: Starts, length: int) -> NDArray[Any]:
    """A copy of `length` tokens from each start."""
    return np.lib.stride_tricks.sliding_window_view(tokens, length)[starts]
