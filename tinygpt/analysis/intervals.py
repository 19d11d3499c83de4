"""The one statistical method: a confidence sequence for a mean, or a difference of means, of unknown variance.

Its intervals hold at every number of seeds at once, so one may look after each run and stop at will.
docs/comparing.md derives it and gives its measured error rates.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

Verdict = Literal["better", "worse", "equivalent", "undecided"]

ERROR_RATE = 0.05
FEWEST_SEEDS = 3
"""The fewest seeds that give a finite interval."""

# The alternatives that evidence is averaged over: (weight, typical effect in standard deviations). Any fixed choice is
# valid. This one is tightest at 5 to 50 seeds, and its tail lets three seeds show a gross difference.
_EFFECTS = ((0.65, 1.0), (0.25, 3.0), (0.08, 12.0), (0.02, 100.0))
_ROUND_COUNTS = [*range(FEWEST_SEEDS, 100), *(n * 10**power for power in range(1, 5) for n in range(10, 100))]


def log_evidence(t: float, seeds: float, freedom: float) -> float:
    """The log likelihood ratio of a t statistic against no effect. With no effect, the ratio is a martingale."""
    terms = []
    for weight, effect in _EFFECTS:
        shrink = 1 / (1 + seeds * effect**2)
        fit = math.log1p(t * t / freedom) - math.log1p(shrink * t * t / freedom)
        terms.append(math.log(weight) + math.log(shrink) / 2 + (freedom + 1) / 2 * fit)
    top = max(terms)
    return top + math.log(sum(math.exp(term - top) for term in terms))


@lru_cache(maxsize=2**16)
def critical_t(seeds: float, freedom: float, error_rate: float) -> float:
    """The t at which the evidence reaches 1 / error_rate; infinite if so few seeds never reach it."""
    from scipy.optimize import brentq  # Late, or it would delay a sweep's first run.

    def excess(log_t: float) -> float:
        return log_evidence(math.exp(log_t), seeds, freedom) + math.log(error_rate)

    return math.exp(brentq(excess, 0, 20, xtol=1e-9)) if excess(20) > 0 else math.inf


class Sample(NamedTuple):
    seeds: int
    mean: float
    variance: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Sample":
        """Summarize two or more values."""
        mean = math.fsum(values) / len(values)
        return cls(len(values), mean, math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1))


def radius(samples: Sequence[Sample], error_rate: float = ERROR_RATE) -> float:
    """Half the interval's width, for one sample's mean or for the difference of two independent samples' means."""
    if min(sample.seeds for sample in samples) < FEWEST_SEEDS:
        return math.inf
    seeds = len(samples) / sum(1 / sample.seeds for sample in samples)
    # A small sample whose variance is low by luck must not borrow the larger one's degrees of freedom.
    freedom = min(_freedom(samples), _freedom([sample._replace(variance=1) for sample in samples]))
    t = critical_t(seeds, _rounded_down(freedom), error_rate)
    return t if math.isinf(t) else t * math.sqrt(sum(sample.variance / sample.seeds for sample in samples))


def _rounded_down(freedom: float) -> float:
    """Round down to two digits.

    That widens an interval very slightly, and lets most calls share a cached critical value.
    """
    unit = 10.0 ** (math.floor(math.log10(freedom)) - 1)
    return math.floor(freedom / unit + 1e-6) * unit


def _freedom(samples: Sequence[Sample]) -> float:
    """Welch and Satterthwaite's degrees of freedom; for one sample, its seeds less one."""
    total = sum(sample.variance / sample.seeds for sample in samples)
    if not total:
        return math.inf
    return 1 / sum((sample.variance / sample.seeds / total) ** 2 / (sample.seeds - 1) for sample in samples)


@dataclass(frozen=True)
class Difference:
    """A group's mean less its baseline's. Lower is better."""

    samples: tuple[Sample, ...]
    """The differences seed by seed; or, unpaired, the group's values and the baseline's."""
    error_rate: float

    @classmethod
    def between(
        cls, group: Mapping[int, float], baseline: Mapping[int, float], *, pairable: bool, error_rate: float
    ) -> "Difference":
        """Compare two sides' values by seed, two or more each.

        They are paired if `pairable`, unless most have no partner.
        """
        shared = group.keys() & baseline.keys()
        enough = min(len(group), len(baseline))
        if pairable and len(shared) >= max(enough / 2, min(enough, FEWEST_SEEDS)):
            return cls((Sample.of([group[seed] - baseline[seed] for seed in shared]),), error_rate)
        return cls((Sample.of(list(group.values())), Sample.of(list(baseline.values()))), error_rate)

    @property
    def paired(self) -> bool:
        return len(self.samples) == 1

    @property
    def estimate(self) -> float:
        return self.samples[0].mean - (0 if self.paired else self.samples[1].mean)

    @property
    def radius(self) -> float:
        return radius(self.samples, self.error_rate)

    def verdict(self, margin: float) -> Verdict:
        size, reach = abs(self.estimate), self.radius
        if size + reach <= margin:
            return "equivalent"
        if size > reach:
            return "better" if self.estimate < 0 else "worse"
        return "undecided"

    def seeds_needed(self, margin: float) -> int | None:
        """How many more seeds would decide it if the means and spreads stayed as they are; None if over a million."""
        target = max(abs(self.estimate), margin - abs(self.estimate))

        def decides(seeds: int) -> bool:
            grown = [sample._replace(seeds=max(seeds, sample.seeds)) for sample in self.samples]
            return radius(grown, self.error_rate) <= target

        place = bisect_left(_ROUND_COUNTS, True, key=decides)
        if place == len(_ROUND_COUNTS):
            return None
        return max(1, _ROUND_COUNTS[place] - min(sample.seeds for sample in self.samples))


def win_probability(group: Sequence[float], baseline: Sequence[float]) -> float:
    """The share of all pairs of one run from each in which the group's is lower. A tie counts half."""
    ordered = np.sort(baseline)
    lost = np.searchsorted(ordered, group, "left") + np.searchsorted(ordered, group, "right")
    return 1 - float(lost.sum()) / (2 * len(group) * len(baseline))
