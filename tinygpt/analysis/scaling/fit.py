"""The law of one group of runs, what it predicts, and the checks of that fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygpt.analysis.scaling.law import UNKNOWNS, Cost, Floats, Laws, fit_laws
from tinygpt.analysis.scaling.points import SAME_BUDGET, Points, flops_text
from tinygpt.analysis.verdicts.caveats import listed
from tinygpt.system.errors import InputError

LEAST_POINTS = 8
COEFFICIENTS = ("E", "A", "B", "alpha", "beta")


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
    mean_distance: float
    """The mean size of the misses, whatever their signs."""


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

    @property
    def is_far(self) -> NDArray[np.bool_]:
        """Which points are outliers."""
        return np.abs(self.residuals) > max(0.1, 20 * float(np.median(self.scatter)))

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
            flops.max() / SAME_BUDGET, np.inf if self.points.budgets() else np.quantile(flops, 0.9)
        )
        rest, largest = self.points.only(~is_largest), self.points.only(is_largest)
        if _lack(rest):
            return None
        law = fit_laws(rest.parameters, rest.tokens, rest.losses, resamples=0)
        misses = law.loss(largest.parameters, largest.tokens) - largest.losses
        worst = float(misses[np.abs(misses).argmax()])
        return HeldOut(
            float(largest.flops.max()), len(misses), float(misses.mean()), worst, float(np.abs(misses).mean())
        )

    def warnings(self) -> Iterator[str]:
        points = self.points
        yield from points.notes
        if self.is_far.any():
            yield f"Far from the law, and still in the fit and its intervals: {_outliers(self)}"
        for indices in points.budgets():
            if (place := int(points.losses[indices].argmin())) in (0, len(indices) - 1):
                size = points.parameters[indices[place]]
                yield (
                    f"At {flops_text(points.flops[indices].min())} FLOPs the best size is at the edge of those tried "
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
            other = ", or compare arms of one size with --by arm" * (what == "sizes" and not points.group)
            return f"it takes 3 or more {what}, and they have {count}. Add values of {key}{other}"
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
        found = _fitted(points, seed)
        if (rest := _without_outliers(found)) and not _lack(rest):
            found = _fitted(rest, seed)
        if not (lack := _flat_side(found)):
            return found
    raise InputError(f"cannot fit a scaling law to {points.name}: {lack}.")


def _fitted(points: Points, seed: int) -> Fit:
    laws = fit_laws(points.parameters, points.tokens, points.losses, seed)
    return Fit(points, laws, Cost.fitted(points.parameters, points.flops / points.tokens))


def _without_outliers(found: Fit) -> Points | None:
    """The fit itself shrugs off a mistyped loss or a run gone wrong, but the intervals would not.

    None if there is no such point, or so many that it is the law that is wrong.
    """
    points, is_far = found.points, found.is_far
    if not 0 < is_far.sum() <= max(1, len(is_far) // 10):
        return None
    note = f"Left out for lying far from the law: {_outliers(found)}"
    return replace(points.only(~is_far), notes=[*points.notes, note])


def _outliers(found: Fit) -> str:
    far = found.points.only(found.is_far)
    names = listed(
        f"{size:,.0f} parameters on {tokens:,.0f} tokens (loss {loss:.4g})"
        for size, tokens, loss in zip(far.parameters, far.tokens, far.losses, strict=True)
    )
    return f"{names}. Check for a mistyped loss or a run that went wrong."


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
