"""Windows, the runs of consecutive tokens that a model trains on: counting, choosing and gathering them.

A text is one row of tokens, in which a window may start anywhere. Examples are [example, 2, context]: each is a window,
with a row of inputs and a row of targets, and its start is its number.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.settings.run import Settings

Starts = NDArray[np.int64]

UNSCORED = -100
"""The target that no loss counts. It is the one that PyTorch's losses ignore."""
Draw = Callable[[int, int], Starts]
"""Gives so many random numbers (the second argument) below the first."""

_ROUNDS = 8


def are_examples(tokens: NDArray[Any]) -> bool:
    return tokens.ndim == 3


def every_start(tokens: NDArray[Any], context: int) -> range:
    """A window of a text is `context` inputs and one more target."""
    return range(len(tokens) if are_examples(tokens) else len(tokens) - context)


def adjacent_starts(tokens: NDArray[Any], context: int) -> range:
    """Those of the windows that lie side by side."""
    return every_start(tokens, context)[:: 1 if are_examples(tokens) else context]


def some_starts(starts: range, most: int) -> Starts:
    return evenly_spaced(len(starts), most) * starts.step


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


def evaluated_starts(tokens: NDArray[Any], settings: Settings) -> range:
    """Those that an evaluation chooses from."""
    return (every_start if settings.evaluation.overlap else adjacent_starts)(tokens, settings.context)


def next_batches(
    tokens: NDArray[Any], settings: Settings, place: int, steps: int, draw: Draw, peek: Draw
) -> tuple[Starts, NDArray[np.int64], int]:
    """The starts of the next steps' windows, how many each step has, and the new `place` among the adjacent windows.

    `peek` draws from a copy of the generator. A shuffled order takes its key from that, so the saved state holds it.
    """
    training, adjacent = settings.training, adjacent_starts(tokens, settings.context)
    sizes, total = np.full(steps, training.batch_size), steps * training.batch_size
    if training.batches == "random":
        return draw(len(every_start(tokens, settings.context)), total), sizes, place
    if training.batches == "shuffled":
        return shuffled_starts(adjacent, peek(2**24, 3), place, total), sizes, place + total
    batches = []
    for _ in range(steps):
        first = place % len(adjacent)
        place = min(len(adjacent), first + training.batch_size)
        batches.append(np.array(adjacent[first:place]))
    return np.concatenate(batches), np.array([len(it) for it in batches]), place


def shuffled_starts(starts: range, key: NDArray[np.int64], first: int, size: int) -> Starts:
    """The starts of `size` windows, from the `first` on, in an endless series of passes over `starts`.

    Each pass has an order of its own, which is computed and never stored. A window's place in its pass is written as
    two digits, and a Feistel network scrambles them: each round adds a hash of one digit to the other, which can be
    undone, so no two places give the same window. The few results beyond the last window are scrambled again.
    """
    count = len(starts)
    salts, places = (it.astype(np.uint64) for it in np.divmod(first + np.arange(size), count))
    for number in key.astype(np.uint64):
        salts = hashed(salts) + number
    round_salts = hashed(hashed(salts) + np.arange(_ROUNDS, dtype=np.uint64)[:, None])
    base, waiting = np.uint64(math.isqrt(count) + 1), np.arange(size)
    while len(waiting):
        high, low = np.divmod(places[waiting], base)
        for salt in round_salts[:, waiting]:
            high, low = low, (high + (hashed(salt + low) >> 1)) % base
        places[waiting] = high * base + low
        waiting = waiting[places[waiting] >= count]
    return places.astype(np.int64) * starts.step


def hashed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of the SplitMix64 generator."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def gather(tokens: NDArray[Any], starts: Starts, length: int) -> NDArray[Any]:
    """A copy of `length` tokens from each start."""
    return np.lib.stride_tricks.sliding_window_view(tokens, length)[starts]


def windows_at(tokens: NDArray[Any], starts: Starts, context: int) -> NDArray[Any]:
    """A copy of these windows' inputs and targets, as [window, 2, context]."""
    if are_examples(tokens):
        return tokens[starts]
    return gather(tokens, starts[:, None] + np.arange(2), context)


def scored_count(tokens: NDArray[Any], starts: Starts, context: int) -> int:
    """How many of these windows' targets are scored."""
    return int((tokens[starts, 1] != UNSCORED).sum()) if are_examples(tokens) else len(starts) * context


def trial_windows(vocabulary: int, context: int, count: int, *, has_unscored: bool) -> NDArray[np.int64]:
    """Random examples to check a user's code on, with at least one scored target in each."""
    random = np.random.default_rng(0)
    text = random.integers(vocabulary, size=count * (context + 1))
    windows = windows_at(text, np.arange(count) * (context + 1), context)
    if has_unscored:
        draws = random.random((count, context))
        windows[:, 1][draws > np.maximum(draws.min(1), random.random(count))[:, None]] = UNSCORED
    return windows
