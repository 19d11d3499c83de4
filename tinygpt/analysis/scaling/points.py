"""What a law is fitted to: a loss for each size and number of tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from tinygpt.analysis.scaling.law import Floats

SAME_BUDGET = 1.1
"""Runs whose compute differs by less than this factor have the same budget."""
_SAME_SIZE = 1.02


@dataclass(frozen=True)
class Points:
    """One point for each size and number of tokens in a group of runs, with the mean loss of its runs."""

    corpus: str | None
    group: str
    parameters: Floats
    tokens: Floats
    flops: Floats
    losses: Floats
    runs: int
    notes: Sequence[str] = ()
    by_seed: Sequence[Mapping[int, float]] = ()
    """Each point's losses, unless `only` has left points out."""

    @property
    def has_one_size(self) -> bool:
        return len(self.parameters) > 0 and bool(self.parameters.max() < _SAME_SIZE * self.parameters.min())

    @property
    def name(self) -> str:
        return " on ".join(filter(None, [self.group, self.corpus])) or "the runs"

    def has_results_of(self, other: "Points") -> bool:
        """Whether it has the very same losses, for the very same compute."""
        return np.array_equal(self.flops, other.flops) and np.array_equal(self.losses, other.losses)

    def only(self, kept: Any) -> "Points":
        columns = {name: getattr(self, name)[kept] for name in ("parameters", "tokens", "flops", "losses")}
        return replace(self, by_seed=(), **columns)

    def budgets(self) -> list[Any]:
        """The indices, by rising size, of each set of three or more points that have about the same compute."""
        order = np.argsort(self.flops)
        sets = np.split(order, 1 + np.flatnonzero(self.flops[order][1:] > SAME_BUDGET * self.flops[order][:-1]))
        even = [it for it in sets if len(it) >= 3 and self.flops[it[-1]] <= SAME_BUDGET * self.flops[it[0]]]
        # Among scattered points a few agree by chance.
        return [it[np.argsort(self.parameters[it])] for it in even] if 2 * sum(map(len, even)) > len(order) else []


class Observation(NamedTuple):
    """The runs of one size on one number of tokens."""

    parameters: float
    tokens: float
    flops: float
    losses: dict[int, float]
    """By seed."""


def gathered(corpus: str | None, group: str, rows: Iterable[Observation], notes: Sequence[str] = ()) -> Points:
    ordered = sorted(rows)  # So that the order of a table's rows moves no interval.
    columns = np.array([(*row[:3], geometric_mean(row.losses.values())) for row in ordered], float).reshape(-1, 4).T
    parameters, tokens, flops, losses = columns
    by_seed = [row.losses for row in ordered]
    points = Points(corpus, group, parameters, tokens, flops, losses, sum(map(len, by_seed)), notes, by_seed)
    if not points.has_one_size:
        return points
    order = np.argsort(flops)  # A size that was worked out from rounded FLOPs varies a little.
    return replace(points.only(order), by_seed=[by_seed[place] for place in order])


def flops_text(flops: float, digits: int = 2) -> str:
    """A budget as one types it, such as 8e11."""
    return f"{flops:.{digits}g}".replace("e+0", "e").replace("e+", "e")
