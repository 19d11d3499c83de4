"""Verdicts across scale: the compute that one group saves over another, and how that changes with the budget."""

from dataclasses import dataclass

import numpy as np

from tinygpt.analysis.scaling.fit import Estimate, Fit
from tinygpt.analysis.scaling.points import SAME_BUDGET

STEADY = 1.25
"""A lead holds if it surely changes by less than this factor over the range."""


@dataclass(frozen=True)
class Verdict:
    """How many times less compute a group needs than the baseline for the same loss, each at its best size."""

    corpus: str | None
    group: str
    baseline: str
    flops: tuple[float, float]
    """The range of compute that both were trained over. The losses are the baseline's at these budgets."""
    at_smallest: Estimate
    at_middle: Estimate
    at_largest: Estimate
    change: Estimate
    """The saving at the largest budget over that at the smallest."""

    @property
    def verdict(self) -> str:
        return "better" if self.at_middle.low > 1 else "worse" if self.at_middle.high < 1 else "undecided"

    @property
    def trend(self) -> str:
        """Of the lead of whichever is ahead at the middle of the range."""
        if self.change.low > 1 / STEADY and self.change.high < STEADY:
            return "holds"
        if self.change.low <= 1 <= self.change.high:
            return "undecided"
        return "grows" if (self.change.low > 1) == (self.at_middle.value >= 1) else "shrinks"


def judge(baseline: Fit, other: Fit) -> Verdict | None:
    """None if the two share no range of compute."""
    low, high = (
        max(it.points.flops.min() for it in (baseline, other)),
        min(it.points.flops.max() for it in (baseline, other)),
    )
    if high < SAME_BUDGET * low:
        return None
    savings = [
        flops / other.laws.flops_for(baseline.laws.frontier(flops, baseline.cost), other.cost, flops)
        for flops in (low, np.sqrt(low * high), high)
    ]
    # A resample that never reaches the loss has a saving of 0.
    change = savings[2] / np.maximum(savings[0], 1e-30)
    estimates = map(Estimate.of, [*savings, change])
    return Verdict(
        other.points.corpus, other.points.group, baseline.points.group, (float(low), float(high)), *estimates
    )
