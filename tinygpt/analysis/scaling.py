"""Scaling studies: a law for each group of runs, the checks of that fit, and verdicts between groups across scale."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tinygpt.analysis.scaling_law import UNKNOWNS, Cost, Floats, Laws, fit_laws
from tinygpt.system.errors import InputError

LEAST_POINTS = 8
MOST_PASSES = 4
"""Text that is read more often is worth clearly less than new text (Muennighoff et al., 2023)."""
STEADY = 1.25
"""A lead holds if it surely changes by less than this factor over the range."""
COEFFICIENTS = ("E", "A", "B", "alpha", "beta")

_SAME_BUDGET = 1.1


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

    @property
    def name(self) -> str:
        return " on ".join(filter(None, [self.group, self.corpus])) or "the runs"

    def only(self, kept: Any) -> "Points":
        return replace(
            self, **{name: getattr(self, name)[kept] for name in ("parameters", "tokens", "flops", "losses")}
        )

    def budgets(self) -> list[Any]:
        """The indices, by rising size, of each set of three or more points that have about the same compute."""
        order = np.argsort(self.flops)
        sets = np.split(order, 1 + np.flatnonzero(self.flops[order][1:] > _SAME_BUDGET * self.flops[order][:-1]))
        even = [it for it in sets if len(it) >= 3 and self.flops[it[-1]] <= _SAME_BUDGET * self.flops[it[0]]]
        # Among scattered points a few agree by chance.
        return [it[np.argsort(self.parameters[it])] for it in even] if 2 * sum(map(len, even)) > len(order) else []


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Floats) -> "Estimate":
        """From a value of the fit, followed by that of each resample."""
        low, high = np.quantile(values[1:], [0.025, 0.975], method="inverted_cdf")
        return cls(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))

    def as_json(self, name: str) -> dict[str, float | None]:
        names = (name, f"{name}_low", f"{name}_high")
        return {key: value if np.isfinite(value) else None for key, value in zip(names, self, strict=True)}


class HeldOut(NamedTuple):
    """How the law did on the largest budget when it was fitted without it."""

    flops: float
    points: int
    mean_miss: float
    """Predicted less actual loss."""
    largest_miss: float


@dataclass(frozen=True)
class Fit:
    points: Points
    laws: Laws
    cost: Cost

    @cached_property
    def residuals(self) -> Floats:
        """Of log L: about each point's relative distance above the law."""
        return np.log(self.points.losses / self.laws.first().loss(self.points.parameters, self.points.tokens))

    @property
    def scatter(self) -> Floats:
        """The sizes of the residuals, less as many as the law has unknowns: it all but passes through that many."""
        return np.sort(np.abs(self.residuals))[UNKNOWNS:]

    def coefficient(self, name: str) -> Estimate:
        return Estimate.of(getattr(self.laws, name))

    def best(self, flops: float) -> dict[str, Estimate]:
        """The best size and number of tokens for a budget, and the loss to expect of such a run."""
        size = self.laws.best_size(flops, self.cost)
        return {
            "parameters": Estimate.of(size),
            "tokens": Estimate.of(self.cost.tokens(size, flops)),
            "loss": self.predict(float(size[0]), float(self.cost.tokens(size[0], flops))),
        }

    def predict(self, parameters: float, tokens: float) -> Estimate:
        """The interval covers both the doubt about the law and the scatter of points around it."""
        losses, scatter = self.laws.loss(parameters, tokens), self.scatter
        drawn = np.random.default_rng(0).choice(np.concatenate([scatter, -scatter]), len(losses) - 1)
        return Estimate.of(losses * np.exp(np.append(0, drawn)))

    @cached_property
    def held_out(self) -> HeldOut | None:
        """None if the smaller budgets alone cannot determine a law."""
        flops = self.points.flops
        # Where the points are scattered, the tenth with the most compute stands for the largest budget.
        is_largest = flops >= min(
            flops.max() / _SAME_BUDGET, np.inf if self.points.budgets() else np.quantile(flops, 0.9)
        )
        rest, largest = self.points.only(~is_largest), self.points.only(is_largest)
        if _lack(rest):
            return None
        law = fit_laws(rest.parameters, rest.tokens, rest.losses, resamples=0)
        misses = law.loss(largest.parameters, largest.tokens) - largest.losses
        worst = float(misses[np.abs(misses).argmax()])
        return HeldOut(float(largest.flops.max()), len(misses), float(misses.mean()), worst)

    def warnings(self) -> Iterator[str]:
        points = self.points
        yield from points.notes
        for indices in points.budgets():
            if (place := int(points.losses[indices].argmin())) in (0, len(indices) - 1):
                size = points.parameters[indices[place]]
                yield (
                    f"At {points.flops[indices].min():.2g} FLOPs the best size is at the edge of those tried "
                    f"({size:,.0f} parameters). Add a {'larger' if place else 'smaller'} one."
                )
        if self.held_out is None:
            yield "The fit could not be checked: without the largest budget too few points are left. Add a budget."
        for name, remedy in (("alpha", "sizes"), ("beta", "lengths")):
            if (it := self.coefficient(name)).high > 4 * it.low:
                yield f"The runs say little about {name}. Add seeds, or a wider range of {remedy}."


def _lack(points: Points) -> str | None:
    """What must be added before the points can determine a law."""
    if len(points.losses) == 0:
        return "no run has a loss. Train some"
    for values, what, key in (
        (points.parameters, "sizes", "model.width"),
        (points.tokens, "numbers of tokens", "training.flops or training.tokens"),
    ):
        if (count := len(np.unique(np.round(np.log(values) / 0.05)))) < 3:
            return f"it takes 3 or more {what}, and they have {count}. Add values of {key}"
        if values.max() < 2 * values.min():
            return f"their {what} differ by less than a factor of 2. Add values of {key} that lie further apart"
    sizes, tokens = np.log([points.parameters, points.tokens])
    if np.std(tokens - np.polyval(np.polyfit(sizes, tokens, 1), sizes)) < 0.15:
        return (
            "each size has one number of tokens, as with a single budget, so the two effects cannot be told apart. "
            "Add budgets, such as a quarter and four times as large"
        )
    if len(sizes) < LEAST_POINTS:
        return f"it takes {LEAST_POINTS} pairs of size and tokens, and they have {len(sizes)}. Add sizes or budgets"
    return None


def fit(points: Points, seed: int = 0) -> Fit:
    """Raises InputError, with what to add, if the points cannot determine the law."""
    if not (lack := _lack(points)):
        laws = fit_laws(points.parameters, points.tokens, points.losses, seed)
        found = Fit(points, laws, Cost.fitted(points.parameters, points.flops / points.tokens))
        if not (lack := _flat_side(found)):
            return found
    raise InputError(f"cannot fit a scaling law to {points.name}: {lack}.")


def _flat_side(found: Fit) -> str | None:
    """A term that changes the loss by little more than the points' scatter has no exponent to speak of."""
    points, law = found.points, found.laws.first()
    noise = max(1e-4, float(np.median(found.scatter))) * float(np.median(points.losses))
    for term, what, remedy in (
        (law.A / points.parameters**law.alpha, "size", "Add smaller sizes or longer runs, and tune each size"),
        (law.B / points.tokens**law.beta, "more tokens", "Add shorter runs, or use more text"),
    ):
        if np.ptp(term) < 4 * noise:
            return f"the loss does not measurably fall with {what}. {remedy}"
    return None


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
    if high < _SAME_BUDGET * low:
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


@dataclass
class Study:
    metric: str
    fits: list[Fit] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why a group has no fit or no verdict."""


def study(groups: Sequence[Points], metric: str) -> Study:
    """Fit each group, and judge it against the first on its corpus. Raises InputError if none can be fitted."""
    found, baselines = Study(metric), dict[str | None, Fit]()
    for seed, points in enumerate(groups):
        try:
            found.fits.append(each := fit(points, seed))
        except InputError as error:
            found.notes.append(str(error))
            continue
        if (baseline := baselines.setdefault(points.corpus, each)) is each:
            continue
        if verdict := judge(baseline, each):
            found.verdicts.append(verdict)
        else:
            found.notes.append(f"{points.name} shares no range of compute with {baseline.points.group}.")
    if not found.fits:
        raise InputError(*found.notes or ["there are no runs to fit a scaling law to"])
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


def as_json(found: Study, questions: Questions) -> dict[str, Any]:
    """The study as JSON values. Where there is one fit, its keys are also at the top."""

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
            "warnings": list(it.warnings()),
        }
        for it in found.fits
    ]
    verdicts = [
        {"corpus": it.corpus, "group": it.group, "baseline": it.baseline, "verdict": it.verdict, "trend": it.trend}
        | {"smallest_flops": it.flops[0], "largest_flops": it.flops[1]}
        | spread({"saving": it.at_middle, "saving_at_smallest": it.at_smallest, "saving_at_largest": it.at_largest})
        for it in found.verdicts
    ]
    whole = {"metric": found.metric, "fits": fits, "verdicts": verdicts, "notes": found.notes}
    return (fits[0] if len(fits) == 1 else {}) | whole
