"""A whole study: each group's fit and verdict, and the answers to a user's questions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygpt.analysis.scaling import curves
from tinygpt.analysis.scaling.fit import COEFFICIENTS, Estimate, Fit, fit
from tinygpt.analysis.scaling.points import SAME_BUDGET, Points, flops_text
from tinygpt.analysis.verdicts.caveats import listed
from tinygpt.system.errors import InputError

FARTHEST_REACH = 100
"""A prediction for more than this many times the largest budget gets a warning."""
STEADY = 1.25
"""A lead holds if it surely changes by less than this factor over the range."""


@dataclass(frozen=True)
class Verdict:
    """How many times less compute a group needs than the baseline for the same loss."""

    corpus: str | None
    group: str
    baseline: str
    flops: Sequence[float]
    """The baseline's compute at the bottom, middle and top of the range that both cover."""
    losses: Sequence[float]
    """The baseline's losses there, which the savings are for."""
    at_smallest: Estimate
    at_middle: Estimate
    at_largest: Estimate
    change: Estimate
    """The saving at the largest budget over that at the smallest."""
    is_identical: bool

    @property
    def verdict(self) -> str:
        if self.is_identical:
            return "identical"
        return "better" if self.at_middle.low > 1 else "worse" if self.at_middle.high < 1 else "undecided"

    @property
    def trend(self) -> str:
        """Of the lead of whichever is ahead at the middle of the range."""
        if self.change.low > 1 / STEADY and self.change.high < STEADY:
            return "holds"
        if self.change.low <= 1 <= self.change.high:
            return "undecided"
        return "grows" if (self.change.low > 1) == (self.at_middle.value >= 1) else "shrinks"


def judge(baseline: Fit, other: Fit) -> Verdict:
    """Each at its best size. Raises InputError if the two share no range of compute."""
    low, high = (
        max(it.points.flops.min() for it in (baseline, other)),
        min(it.points.flops.max() for it in (baseline, other)),
    )
    if high < SAME_BUDGET * low:
        raise InputError(f"{other.points.name} shares no range of compute with {baseline.points.group}.")
    budgets = np.geomspace(low, high, 3).tolist()
    losses = [baseline.laws.frontier(flops, baseline.cost) for flops in budgets]
    savings = [it / other.laws.flops_for(loss, other.cost, it) for it, loss in zip(budgets, losses, strict=True)]
    # A resample that never reaches the loss has a saving of 0.
    change = savings[2] / np.maximum(savings[0], 1e-30)
    names = other.points.corpus, other.points.group, baseline.points.group
    bottom, middle, top, growth = map(Estimate.of, [*savings, change])
    is_identical = other.points.has_results_of(baseline.points)
    return Verdict(*names, budgets, [float(it[0]) for it in losses], bottom, middle, top, growth, is_identical)


def judge_curves(baseline: Points, other: Points) -> Verdict:
    """Each at its one size. Raises InputError if the two have no loss in common."""
    losses = curves.common_losses(baseline, other)
    budgets = np.exp(curves.flops_for(baseline, losses)).tolist()
    bottom, middle, top, growth = curves.savings(baseline, other, losses)
    names = other.corpus, other.group, baseline.group
    return Verdict(*names, budgets, losses.tolist(), bottom, middle, top, growth, other.has_results_of(baseline))


@dataclass
class Study:
    metric: str
    fits: list[Fit] = field(default_factory=list)
    curves: list[Points] = field(default_factory=list)
    """The groups of one size, which are compared without a law."""
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why a group has no fit or no verdict, and what makes a curve doubtful."""


def study(groups: Sequence[Points], metric: str) -> Study:
    """Judge each group against the first on its text. Raises InputError if that gives neither a law nor a verdict.

    Where each of a text's groups has one size their curves are compared, and otherwise their laws.
    """
    found, fits, firsts = Study(metric), dict[str | None, Fit](), dict[str | None, Points]()
    for seed, points in enumerate(groups):
        its = [it for it in groups if it.corpus == points.corpus and it.runs]
        try:
            if points.runs and len(its) > 1 and all(it.has_one_size for it in its):
                curves.check_curve(points)
                found.curves.append(points)
                if (first := firsts.setdefault(points.corpus, points)) is not points:
                    found.verdicts.append(judge_curves(first, points))
            else:
                found.fits.append(each := fit(points, seed))
                if (baseline := fits.setdefault(points.corpus, each)) is not each:
                    found.verdicts.append(judge(baseline, each))
        except InputError as error:
            found.notes.append(str(error))
    if not (found.fits or found.verdicts):
        raise InputError(*found.notes or ["there are no runs to fit a scaling law to"])
    found.notes += [f"{it.name}: {note}" for it in found.curves for note in it.notes]
    if lone := [it.name for it in found.curves if min(map(len, it.by_seed)) < 2]:
        found.notes.append(f"One run at a length gives no interval and no verdict: {listed(lone)}. Add seeds.")
    return found


def _positive(name: str, values: float | Sequence[float] | None) -> list[float]:
    listed = [] if values is None else [values] if isinstance(values, int | float) else list(values)
    for value in listed:
        if not (isinstance(value, int | float) and 1 <= value <= 1e30):
            raise InputError(f"{name} is {value!r}, but should be a number from 1 to 1e30, such as 1e12")
    return listed


@dataclass(frozen=True)
class Questions:
    """The budgets to size a model for, and the sizes to predict the loss of."""

    budgets: Sequence[float] = ()
    parameters: Sequence[float] = ()
    tokens: Sequence[float] = ()

    @classmethod
    def checked(cls, *given: float | Sequence[float] | None) -> "Questions":
        asked = cls(*map(_positive, ("budget", "parameters", "tokens"), given))
        if asked.tokens and not asked.parameters:
            raise InputError("a prediction for a number of tokens also needs a size. Add --parameters.")
        return asked

    def check_answerable(self, found: Study) -> None:
        if (self.budgets or self.parameters) and not found.fits:
            raise InputError("--budget and --parameters need a law, and runs of one size give none. Leave them out.")

    def budgets_for(self, found: Fit) -> Sequence[float]:
        """By default, the largest that was trained and four times that."""
        largest = float(f"{found.points.flops.max():.2g}")
        return self.budgets or (largest, 4 * largest)

    def runs_for(self, found: Fit) -> list[tuple[float, float]]:
        """Each size with each number of tokens; without those, with as many as each budget buys."""
        return [
            (size, tokens)
            for size in self.parameters
            for tokens in self.tokens or [float(found.cost.tokens(size, it)) for it in self.budgets_for(found)]
        ]

    def warnings_for(self, found: Fit) -> list[str]:
        """The fit's own warnings, and one if a question reaches far beyond its runs."""
        asked = [*self.budgets, *(tokens / float(found.cost.tokens(size, 1)) for size, tokens in self.runs_for(found))]
        reach = max(asked, default=0) / found.points.flops.max()
        far = f"A prediction is for {flops_text(reach, 3)} times the largest budget. The law may not hold that far."
        return [*found.warnings(), *[far] * bool(reach > FARTHEST_REACH)]


def as_json(found: Study, questions: Questions) -> dict[str, Any]:
    """The study as JSON values. Where there is one fit, its keys are also at the top."""
    questions.check_answerable(found)

    def spread(estimates: dict[str, Estimate]) -> dict[str, float | None]:
        return {key: value for name, it in estimates.items() for key, value in it.as_json(name).items()}

    fits = [
        {"corpus": it.points.corpus, "group": it.points.group, "runs": it.points.runs, "points": len(it.residuals)}
        | spread({name: it.coefficient(name) for name in COEFFICIENTS})
        | {
            "typical_residual": float(np.median(np.abs(it.residuals))),
            "held_out": it.held_out and it.held_out._asdict(),
            "best": [{"flops": flops} | spread(it.best(flops)) for flops in questions.budgets_for(it)],
            "predictions": [
                {"parameters": size, "tokens": tokens} | it.predict(size, tokens).as_json("loss")
                for size, tokens in questions.runs_for(it)
            ],
            "warnings": questions.warnings_for(it),
        }
        for it in found.fits
    ]
    verdicts = [
        {"corpus": it.corpus, "group": it.group, "baseline": it.baseline, "verdict": it.verdict, "trend": it.trend}
        | {"smallest_flops": it.flops[0], "largest_flops": it.flops[-1], "flops": it.flops[1]}
        | dict(zip(("loss_at_smallest", "loss", "loss_at_largest"), it.losses, strict=True))
        | spread({"saving": it.at_middle, "saving_at_smallest": it.at_smallest, "saving_at_largest": it.at_largest})
        for it in found.verdicts
    ]
    points = [
        {"corpus": it.corpus, "group": it.group, "runs": it.runs}
        | {name: getattr(it, name).tolist() for name in ("tokens", "flops", "losses")}
        for it in found.curves
    ]
    whole = {"metric": found.metric, "fits": fits, "curves": points, "verdicts": verdicts, "notes": found.notes}
    return (fits[0] if len(fits) == 1 else {}) | whole
