"""Which group leads, which may still be the best, and which are out."""

import math
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from statistics import fmean

from tinygpt.analysis.groups import Group, Grouping
from tinygpt.analysis.intervals import ERROR_RATE


class Standing(StrEnum):
    LEADER = "leader"
    CONTENDER = "contender"
    """It cannot yet be told from the leader."""
    EQUIVALENT = "equivalent"
    """It is within the margin of the leader."""
    OUT = "out"
    BLEW_UP = "blew up"
    NO_SCORE = "no score"
    """Its finished runs all diverged, or lack the metric."""

    @property
    def may_be_best(self) -> bool:
        return self in (Standing.LEADER, Standing.CONTENDER, Standing.EQUIVALENT)


def error_rate_of_pairs(grouping: Grouping) -> float:
    """The share of the 5% that a comparison with a leader gets.

    Any group could have come out ahead by luck, so every pair of groups has a share, as if all were compared.
    """
    return ERROR_RATE / max(1, sum(math.comb(len(groups), 2) for groups in grouping.by_text.values()))


def ranking(groups: Sequence[Group], values: Mapping[Group, Mapping[int, float]]) -> list[Group]:
    """The groups that have a mean, lowest first and those that blew up last.

    A mean leaves out diverged runs, so the first is the lowest of those that diverged least often.
    """
    ranked = sorted((it for it in groups if values[it]), key=lambda it: (bool(it.blown_up), fmean(values[it].values())))
    first = min(ranked, key=lambda it: (bool(it.blown_up), it.divergence_rate), default=None)
    return sorted(ranked, key=lambda it: it is not first)


def standing(group: Group, metric: str, *, leads: bool, verdicts: Collection[str | None]) -> Standing:
    """`verdicts` are the group's own: first that against the leader, and then any against other groups."""
    if group.blown_up:
        return Standing.BLEW_UP
    if leads:
        return Standing.LEADER
    if group.is_unscorable(metric):
        return Standing.NO_SCORE
    if next(iter(verdicts), None) == "equivalent":
        return Standing.EQUIVALENT
    return Standing.OUT if "worse" in verdicts else Standing.CONTENDER
