"""Judging one group against another, and so which leads, which may still be the best, and which are out."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from statistics import fmean
from typing import Any

from tinygpt.analysis.grouping.groups import Group
from tinygpt.analysis.verdicts.intervals import FEWEST_SEEDS, Difference, shared_seeds, win_probability
from tinygpt.outcomes import RunStatus

RIVALS = 8
"""A group is compared with this many of the best."""


class Standing(StrEnum):
    LEADER = "leader"
    CONTENDER = "contender"
    """It cannot yet be told from the leader."""
    EQUIVALENT = "equivalent"
    """It is within the margin of the leader."""
    IDENTICAL = "identical"
    """It has the leader's results on every seed."""
    OUT = "out"
    BLEW_UP = "blew up"
    NO_SCORE = "no score"
    """Its finished runs all diverged, or lack the metric."""
    REJECTED = "rejected"
    """Its model failed the checks after training, as it would again."""
    FAILED = "failed"
    """Its runs all failed, so nothing is known of it."""

    @property
    def may_be_best(self) -> bool:
        return self in (Standing.LEADER, Standing.CONTENDER, Standing.EQUIVALENT, Standing.IDENTICAL, Standing.FAILED)


def interval_columns(name: str, low: float, high: float) -> dict[str, float]:
    return {f"{name}_low": low, f"{name}_high": high} if math.isfinite(high - low) else {}


def judge(group: Group, base: Group, margin: float, error_rate: float, *, count_seeds: bool = False) -> dict[str, Any]:
    """The columns of the difference, its interval and the verdict, and some flags for the notes."""
    mine, theirs = group.scores, base.scores
    if not mine or not theirs:
        return {}
    if group.mix != base.mix:  # Weighing the values of a pooled key differently could explain any difference.
        return {"confounded": True}
    if min(len(mine), len(theirs)) == 1:
        return {"difference": fmean(mine.values()) - fmean(theirs.values())}
    is_identical, shared = _are_identical(group, base), shared_seeds(mine, theirs)
    difference = _difference(group, base, error_rate)
    verdict: str | None = "identical" if is_identical else difference.verdict(margin)
    is_paired = is_identical or difference.paired
    # A loss that blew up swamps the spread, so "undecided" would mislead. Only a verdict against that side stands.
    if (group.blown_up and verdict != "worse") or (base.blown_up and verdict != "better"):
        verdict = None
    # A mean leaves out diverged runs, so the side that diverges more often is not called better, or as good.
    excess = group.divergence_rate - base.divergence_rate
    flattered = ("better" if excess > 0 else "worse", "equivalent")
    withheld = bool(excess) and verdict in flattered and not (group.blown_up or base.blown_up)
    return interval_columns("difference", *((0.0, 0.0) if is_identical else difference.interval)) | {
        "paired": is_paired,
        "paired_seeds": len(shared) if is_paired else None,
        "seed_wins": sum(mine[seed] < theirs[seed] for seed in shared) if is_paired else None,
        "difference": 0.0 if is_identical else difference.estimate,
        "win_probability": win_probability(list(mine.values()), list(theirs.values())),
        "verdict": "undecided" if withheld else verdict,
        "seeds_needed": difference.seeds_needed(margin) if count_seeds and verdict == "undecided" else None,
        "withheld": withheld,
        "partial": difference.paired and not is_identical and mine.keys() != theirs.keys(),
    }


def _are_identical(group: Group, base: Group) -> bool:
    """Whether each seed that both have ended exactly alike, in its loss too, since an accuracy may just tie."""
    shared = shared_seeds(group.scores, base.scores)
    if not shared or any(group.scores[seed] != base.scores[seed] for seed in shared):
        return False
    mine, theirs = (
        {run.effective_seed for run in side.runs if run.status == RunStatus.DIVERGED} for side in (group, base)
    )
    if (mine - theirs) & base.scores.keys() or (theirs - mine) & group.scores.keys():
        return False
    my_losses, their_losses = group.by_seed("validation_loss"), base.by_seed("validation_loss")
    return all(my_losses.get(seed) == their_losses.get(seed) for seed in shared)


def _difference(group: Group, base: Group, error_rate: float) -> Difference:
    pairable, may_jump = group.batches == base.batches, group.may_jump or base.may_jump
    return Difference.between(group.scores, base.scores, pairable=pairable, error_rate=error_rate, may_jump=may_jump)


def ranking(groups: Sequence[Group]) -> list[Group]:
    """The groups that have a mean, lowest first and those that blew up last.

    A mean leaves out diverged runs, so the first is the lowest of those that diverged least often.
    """
    ranked = sorted((it for it in groups if it.scores), key=lambda it: (bool(it.blown_up), fmean(it.scores.values())))
    first = min(ranked, key=lambda it: (bool(it.blown_up), it.divergence_rate), default=None)
    return sorted(ranked, key=lambda it: it is not first)


def standings_of(
    ranked: Sequence[Group], base: Group | None, verdicts: Mapping[Group, str | None], margin: float, error_rate: float
) -> dict[Group, Standing]:
    """The standing of each group in `verdicts`, which are those against the baseline. `ranked` is from `ranking`.

    A group that has lost to any other is out. With few seeds an interval's width is partly luck, so a group may lose to
    a runner-up and not to the leader. Those comparisons cost nothing, since every pair has its share of the 5%.
    """
    leader, rivals = next(iter(ranked), None), ranked[1:RIVALS]

    def loses_to(group: Group, rival: Group) -> bool:
        return (
            min(len(group.scores), len(rival.scores)) >= FEWEST_SEEDS
            and not rival.blown_up
            and rival.divergence_rate <= group.divergence_rate
            and group.mix == rival.mix
            and _difference(group, rival, error_rate).verdict(margin) == "worse"
        )

    def standing(group: Group) -> Standing:
        if group.blown_up:
            return Standing.BLEW_UP
        if group is leader:
            return Standing.LEADER
        if group.is_unscorable:
            return Standing.REJECTED if group.is_rejected else Standing.NO_SCORE
        if all(run.status == RunStatus.FAILED for run in group.runs):
            return Standing.FAILED
        is_like_base = group is base or verdicts[group] == "identical"
        against_base = "worse" if is_like_base and "better" in verdicts.values() else verdicts[group]
        if leader is None or leader is base:
            against_leader = against_base
        elif is_like_base and verdicts[leader] in ("equivalent", "identical"):
            against_leader = verdicts[leader]
        else:
            against_leader = judge(group, leader, margin, error_rate).get("verdict")
        if against_leader in ("equivalent", "identical"):
            return Standing(against_leader)
        ahead = rivals[: rivals.index(group)] if group in rivals else rivals
        is_out = "worse" in (against_leader, against_base) or any(loses_to(group, rival) for rival in ahead)
        return Standing.OUT if is_out else Standing.CONTENDER

    return {group: standing(group) for group in verdicts}
