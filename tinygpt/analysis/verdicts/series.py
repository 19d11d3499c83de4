"""Keeping or discarding each idea of a series, so that at most 5% of those kept are false.

An idea is first *screened* on seeds that all challengers of a champion share, which costs only its own runs. The user
has seen how earlier ideas did on those, and may have built on their luck, so they are no evidence. An idea that looks
good is then *tested*, on seeds that nobody has seen. Only a test can keep an idea, and only tests use up the 5%.
docs/statistics.md has the proof and the measured rates.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from tinygpt.analysis.verdicts.intervals import ERROR_RATE, FEWEST_SEEDS, Difference

DEFAULT_MAX_SEEDS = 32
FIRST_TEST_ROUND = 5
MOST_SEEDS = 500
"""The most that a screening or a test can use."""

_FLATNESS = 10
"""This many tests have half of the 5% among them."""
_PROMISING = 3
"""A screening is passed by a gain of this many standard errors."""

Pair = tuple[float | None, float | None]
"""The idea's score and the champion's on one seed. Lower is better, and a run that diverged has None."""


def screening_seeds(champion: int) -> range:
    """The seeds that screen ideas against a study's nth champion, counted from 0. None of them chose that champion."""
    return range(2 * MOST_SEEDS * champion, 2 * MOST_SEEDS * champion + MOST_SEEDS)


def seeds_of_test(test: int) -> range:
    """No other test has these, and no screening."""
    return range(2 * MOST_SEEDS * test + MOST_SEEDS, 2 * MOST_SEEDS * (test + 1))


def level_of(test: int, kept: int) -> float:
    """The chance with which a test, counted from 0, may keep an idea that gains nothing (LOND). The shares sum to 1."""
    share = _FLATNESS / (test + _FLATNESS) / (test + _FLATNESS + 1)
    return ERROR_RATE * share * (kept + 1)


class Ruling(NamedTuple):
    outcome: Literal["passed", "discarded", "unsure", "open"]
    seeds: int
    """How many it rests on. If it is still `open`, how many the next look needs."""
    reason: str = ""


def screen(pairs: Sequence[Pair], margin: float, max_seeds: int = DEFAULT_MAX_SEEDS) -> Ruling:
    """Whether an idea is worth a test. `pairs` are its results so far, in the order of the seeds."""
    return _rule(pairs, _looks(FEWEST_SEEDS, max(FEWEST_SEEDS, max_seeds // 2)), margin, None)


def confirm(
    pairs: Sequence[Pair], level: float, margin: float, max_seeds: int = DEFAULT_MAX_SEEDS, *, may_jump: bool = False
) -> Ruling:
    """The test. An idea that gains nothing passes with a chance of at most `level`, however long this goes on."""
    return _rule(pairs, _looks(FIRST_TEST_ROUND, max_seeds), margin, level, may_jump)


def _looks(first: int, last: int) -> Iterator[int]:
    while first < last:
        yield first
        first += max(2, first // 4)
    yield last


def _rule(
    pairs: Sequence[Pair], looks: Iterator[int], margin: float, level: float | None, may_jump: bool = False
) -> Ruling:
    """The ruling of a test at `level`, or with None of a screening. `looks` has the numbers of seeds to judge at.

    The first look that decides counts, so results that come after it never change the ruling.
    """
    for seeds in looks:
        if seeds > len(pairs):
            return Ruling("open", seeds)
        seen = pairs[:seeds]
        if sum(mine is None for mine, _ in seen) > sum(theirs is None for _, theirs in seen):
            return Ruling("discarded", seeds, "it diverged more often than the champion")
        # The one-sided evidence for a gain is at least twice the two-sided evidence, less 1.
        difference = difference_of(seen, ERROR_RATE if level is None else 2 * level / (1 + level), may_jump=may_jump)
        if difference is None:
            continue
        [sample] = difference.samples
        gain, error = -sample.mean, math.sqrt(sample.variance / sample.seeds)
        if level is not None and difference.interval[1] < 0:
            return Ruling("passed", seeds)
        if gain + error < margin / 2:
            return Ruling("discarded", seeds, f"a gain of {margin / 2:.3g} looks unlikely")
        if level is None and gain > _PROMISING * error:
            return Ruling("passed", seeds)
    return Ruling("unsure", seeds, "its seeds ran out")


def difference_of(
    pairs: Sequence[Pair], error_rate: float = ERROR_RATE, *, may_jump: bool = False
) -> Difference | None:
    """The idea less the champion, on the seeds on which both have a score. None if those are too few."""
    mine, theirs = _both_scored(pairs)
    if len(mine) < FEWEST_SEEDS:
        return None
    return Difference.between(mine, theirs, pairable=True, error_rate=error_rate, may_jump=may_jump)


def means_of(pairs: Sequence[Pair]) -> tuple[float, float] | None:
    mine, theirs = _both_scored(pairs)
    return (fmean(mine.values()), fmean(theirs.values())) if mine else None


def _both_scored(pairs: Sequence[Pair]) -> tuple[Mapping[int, float], Mapping[int, float]]:
    both = [(mine, theirs) for mine, theirs in pairs if mine is not None and theirs is not None]
    return dict(enumerate(it[0] for it in both)), dict(enumerate(it[1] for it in both))
