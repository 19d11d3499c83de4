"""The one statistical method: a confidence sequence for a mean, or a difference of means, of unknown variance.

Its intervals hold at every number of seeds at once, so one may look after each run and stop at will.
docs/statistics.md derives it and gives its measured error rates.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, pairwise
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

Verdict = Literal["better", "worse", "equivalent", "undecided"]

ERROR_RATE = 0.05
FEWEST_SEEDS = 3
"""The fewest seeds that give a finite interval."""

# The alternatives that evidence is averaged over: (weight, typical effect in standard deviations). Any fixed choice is
# valid. This one is tightest at 5 to 50 seeds, and its tail lets three seeds show a gross difference.
_EFFECTS = ((0.65, 1.0), (0.25, 3.0), (0.08, 12.0), (0.02, 100.0))
# The allowance for skew, in standard errors. It is the cheapest found that holds the simulated error rates to 5%.
_FOR_FEW_SEEDS, _FOR_SKEW, _MOST_FOR_SKEW = 4, 15, 5
_ROUNDING = 1e-9
"""Values that differ by less than this share of their size are the same."""
_LOG_T_STEP, _LARGEST_LOG_T = 1e-9, 20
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

    def suffices(place: int) -> bool:
        return log_evidence(math.exp(place * _LOG_T_STEP), seeds, freedom) >= -math.log(error_rate)

    # A plain bisection, since importing SciPy's root finders takes longer than they would save.
    places = range(round(_LARGEST_LOG_T / _LOG_T_STEP))
    return math.exp(bisect_left(places, True, key=suffices) * _LOG_T_STEP) if suffices(places[-1]) else math.inf


class Sample(NamedTuple):
    seeds: int
    mean: float
    variance: float
    third_moment: float = 0.0
    """The mean cubed deviation, corrected for the sample's size. It is positive where the long tail is the high one."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Sample":
        """Summarize two or more values."""
        seeds, mean = len(values), math.fsum(values) / len(values)
        deviations = [value - mean for value in values]
        variance = sum(it * it for it in deviations) / (seeds - 1)
        cubes = sum(it * it * it for it in deviations)
        return cls(seeds, mean, variance, cubes * seeds / (seeds - 1) / (seeds - 2) if seeds > 2 else 0.0)


def fewest_seeds(error_rate: float) -> int:
    """The fewest seeds that always give a finite interval. That is three, unless dozens of groups share the 5%."""
    return next(seeds for seeds in count(FEWEST_SEEDS) if math.isfinite(critical_t(seeds, seeds - 1, error_rate)))


def radius(samples: Sequence[Sample], error_rate: float = ERROR_RATE) -> float:
    """Half the interval's width, for one sample's mean or for the difference of two independent samples' means."""
    if min(sample.seeds for sample in samples) < FEWEST_SEEDS or math.isinf(_standard_error(samples)):
        return math.inf
    # A small sample whose variance is low by luck must not borrow the larger one's degrees of freedom.
    freedom = min(_freedom(samples), _freedom([sample._replace(variance=1) for sample in samples]))
    t = critical_t(_typical_seeds(samples), _rounded_down(freedom), error_rate)
    return t if math.isinf(t) else t * _standard_error(samples)


def _typical_seeds(samples: Sequence[Sample]) -> float:
    return len(samples) / sum(1 / sample.seeds for sample in samples)


def _standard_error(samples: Sequence[Sample]) -> float:
    return math.sqrt(sum(sample.variance / sample.seeds for sample in samples))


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


def unseen_jumps(seeds: float, error_rate: float, first: float, second: float = 0.0) -> float:
    """How far a difference may lie beyond what its seeds show, if a seed of either side can jump so far.

    If a share q of all seeds jump, these all miss that with the chance (1 − q)^seeds. The two sides divide the error
    rate in the way that moves the difference most.
    """
    missed, parts = (error_rate / 2) ** (1 / seeds), np.linspace(0, 1, 21)
    return float(np.max(first * (1 - missed**parts) + second * (1 - missed ** (1 - parts))))


def shared_seeds(group: Mapping[int, float], baseline: Mapping[int, float]) -> list[int]:
    """The seeds that both sides have, or none if they are too few to stand for the smaller side."""
    shared, enough = sorted(group.keys() & baseline.keys()), min(len(group), len(baseline))
    return shared if len(shared) >= max(enough / 2, min(enough, FEWEST_SEEDS)) else []


def paired_sample(group: Sequence[float], baseline: Sequence[float]) -> Sample:
    """Summarize the differences, seed by seed.

    A metric that moves in steps, such as an accuracy, can give the same difference on a few seeds by chance. No spread
    would then pass for certainty, so the standard deviation is taken as half of the smallest step that the values show.
    """
    differences = [mine - theirs for mine, theirs in zip(group, baseline, strict=True)]
    sample, rounding = Sample.of(differences), _ROUNDING * abs(baseline[0] or group[0])
    if max(differences) - min(differences) > rounding or max(group) - min(group) <= rounding:
        return sample
    gaps = (high - low for low, high in pairwise(sorted([*group, *baseline])))
    step = min((gap for gap in gaps if gap > rounding), default=0)
    return Sample(sample.seeds, sample.mean, step * step / 4)


@dataclass(frozen=True)
class Difference:
    """A group's mean less its baseline's. Lower is better."""

    samples: tuple[Sample, ...]
    """The differences seed by seed; or, unpaired, the group's values and the baseline's."""
    error_rate: float
    paired_variances: tuple[float, float] = (0.0, 0.0)
    """If paired, each side's own variance."""
    shares: tuple[float, float] | None = None
    """Each side's mean, if the values are shares, or their negatives, that may jump between 0 and 1 with the seed."""

    @classmethod
    def between(
        cls,
        group: Mapping[int, float],
        baseline: Mapping[int, float],
        *,
        pairable: bool,
        error_rate: float,
        may_jump: bool = False,
    ) -> "Difference":
        """Compare two sides' values by seed, two or more each.

        They are paired if `pairable`, unless most have no partner.
        """
        shares = (fmean(group.values()), fmean(baseline.values())) if may_jump else None
        if pairable and (shared := shared_seeds(group, baseline)):
            mine, theirs = ([side[seed] for seed in shared] for side in (group, baseline))
            variances = Sample.of(mine).variance, Sample.of(theirs).variance
            return cls((paired_sample(mine, theirs),), error_rate, variances, shares)
        return cls((Sample.of(list(group.values())), Sample.of(list(baseline.values()))), error_rate, shares=shares)

    @property
    def paired(self) -> bool:
        return len(self.samples) == 1

    @property
    def estimate(self) -> float:
        return self.samples[0].mean - (0 if self.paired else self.samples[1].mean)

    @property
    def radius(self) -> float:
        return radius(self.samples, self.error_rate)

    @property
    def interval(self) -> tuple[float, float]:
        """The estimate ± `radius`, widened by an allowance for skew.

        Seeds that have missed a rare bad run have too low a mean and too small a spread at once. So the end towards
        which the estimate is skewed moves out, and both ends do while the seeds are too few to show a skew.
        """
        estimate, reach, error = self.estimate, self.radius, _standard_error(self.samples)
        skew = self._one_sided_skew()
        below, above = (
            _FOR_FEW_SEEDS / _typical_seeds(self.samples) + min(max(0, _FOR_SKEW * towards), _MOST_FOR_SKEW)
            for towards in (-skew, skew)
        )
        low, high = estimate - reach - below * error, estimate + reach + above * error
        if self.shares is None or math.isinf(reach):
            return low, high
        # A maximized metric is negated, so it is moved from −1…0 to 0…1.
        mine, theirs = (it + (min(self.shares) < 0) for it in self.shares)
        seeds = min(sample.seeds for sample in self.samples)
        low = min(low, estimate - unseen_jumps(seeds, self.error_rate, mine, 1 - theirs))
        high = max(high, estimate + unseen_jumps(seeds, self.error_rate, 1 - mine, theirs))
        return max(-1, low), min(1, high)

    def _one_sided_skew(self) -> float:
        """The estimate's skewness, times the share of its variance by which one side exceeds the other.

        Where the sides are equally noisy their skews cancel, and what the samples show of one is mostly chance.
        """
        error = _standard_error(self.samples)
        if not 1e-90 < error < 1e90:
            return 0.0
        first, last = self.samples[0], self.samples[-1]
        third_moment = first.third_moment / first.seeds**2 - (0 if self.paired else last.third_moment / last.seeds**2)
        mine, theirs = self.paired_variances if self.paired else (first.variance, last.variance)
        return third_moment / error**3 * min(1, abs(mine / first.seeds - theirs / last.seeds) / error**2)

    def verdict(self, margin: float) -> Verdict:
        low, high = self.interval
        if -margin <= low and high <= margin:
            return "equivalent"
        return "better" if high < 0 else "worse" if low > 0 else "undecided"

    def seeds_needed(self, margin: float) -> int | None:
        """How many more seeds would decide it if the means and spreads stayed as they are; None if over a million."""

        def decides(seeds: int) -> bool:
            grown = tuple(sample._replace(seeds=max(seeds, sample.seeds)) for sample in self.samples)
            return replace(self, samples=grown).verdict(margin) != "undecided"

        place = bisect_left(_ROUND_COUNTS, True, key=decides)
        if place == len(_ROUND_COUNTS):
            return None
        return max(1, _ROUND_COUNTS[place] - min(sample.seeds for sample in self.samples))


def win_probability(group: Sequence[float], baseline: Sequence[float]) -> float:
    """The share of all pairs of one run from each in which the group's is lower. A tie counts half."""
    ordered = np.sort(baseline)
    lost = np.searchsorted(ordered, group, "left") + np.searchsorted(ordered, group, "right")
    return 1 - float(lost.sum()) / (2 * len(group) * len(baseline))
