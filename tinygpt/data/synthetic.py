"""The built-in tasks. Each is written as a user's own would be, and raises ValueError for options that do not fit.

They draw only integers and uniform numbers, whose streams are the same in every release of NumPy so far.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tinygpt.data.windows import UNSCORED

Integers = NDArray[np.int64]
Make = Callable[..., tuple[Any, Any]]

_MOST_SYMBOLS = 2**20


def recall(
    rng: Generator, count: int, context: int, length: int | None = None, pairs: int | None = None, vocabulary: int = 256
) -> tuple[Integers, Integers]:
    """Multi-query associative recall (Arora et al., 2023): pairs of a key and a value, then each key asked once."""
    length = _whole("length", length, context, 4, context, "the context")
    half = _whole("vocabulary", vocabulary, 0, 4, _MOST_SYMBOLS) // 2
    pairs = _whole(
        "pairs", pairs, max(1, min(length // 8, half - 1)), 1, min(length // 4, half - 1), "the length and vocabulary"
    )
    keys, values = 1 + _distinct(rng, count, half - 1, pairs), half + _distinct(rng, count, vocabulary - half, pairs)
    # Each free place waits for an exponential time whose rate is distance^−0.99. The first to finish are taken.
    distances = np.arange(1, (length - 2 * pairs) // 2 + 1)
    waits = -np.log1p(-rng.random((count, len(distances)))) * distances**0.99
    places = 2 * pairs + 2 * np.argsort(waits, axis=1, kind="stable")[:, :pairs]
    inputs, targets = _blank(count, length)
    inputs[:, : 2 * pairs] = np.stack([keys, values], axis=-1).reshape(count, -1)
    np.put_along_axis(inputs, places, keys, axis=1)
    np.put_along_axis(targets, places, values, axis=1)
    return inputs, targets


def copy(
    rng: Generator, count: int, context: int, length: int | None = None, tokens: int | None = None, symbols: int = 16
) -> tuple[Integers, Integers]:
    """Selective copying (Gu and Dao, 2023): symbols scattered among blanks, then a marker for each to be repeated."""
    length = _whole("length", length, context, 2, context, "the context")
    tokens = _whole("tokens", tokens, max(1, length // 16), 1, length // 2, "the length")
    copied = 1 + rng.integers(_whole("symbols", symbols, 0, 2, _MOST_SYMBOLS), size=(count, tokens))
    inputs, targets = _blank(count, length)
    np.put_along_axis(inputs, np.sort(_distinct(rng, count, length - tokens, tokens)), copied, axis=1)
    inputs[:, -tokens:], targets[:, -tokens:] = symbols + 1, copied
    return inputs, targets


def modular_addition(rng: Generator, count: int, context: int, modulus: int = 113) -> tuple[Integers, Integers]:
    """Two numbers and an equals sign, at which their sum's remainder is scored (Power et al., 2022)."""
    terms = rng.integers(_whole("modulus", modulus, 0, 2, _MOST_SYMBOLS), size=(count, 2))
    inputs, targets = _blank(count, 3)
    inputs[:, :2], inputs[:, 2], targets[:, 2] = terms, modulus, terms.sum(1) % modulus
    return inputs, targets


BUILT_IN_TASKS: dict[str, Make] = {"recall": recall, "copy": copy, "modular-addition": modular_addition}


def _whole(name: str, given: Any, default: int, least: int, most: int, limit: str = "") -> int:
    value: int = default if given is None else given
    if type(value) is not int or not least <= value <= most:
        reach = f"from {least} to {most:,}" if least <= most else f"of at least {least}"
        raise ValueError(
            f"{name} is {value!r}, but should be a whole number {reach}" + f", within {limit}" * bool(limit)
        )
    return value


def _blank(count: int, length: int) -> tuple[Integers, Integers]:
    return np.zeros((count, length), np.int64), np.full((count, length), UNSCORED)


def _distinct(rng: Generator, count: int, below: int, size: int) -> Integers:
    """Rows of `size` different numbers below `below`, in random order. Floyd's method never lists the others."""
    chosen = np.empty((count, size), np.int64)
    for column, top in enumerate(range(below - size, below)):
        drawn = rng.integers(top + 1, size=count)
        chosen[:, column] = np.where((chosen[:, :column] == drawn[:, None]).any(1), top, drawn)
    return np.take_along_axis(chosen, np.argsort(rng.random(chosen.shape), axis=1, kind="stable"), axis=1)
