import math

import numpy as np
import pytest
from scipy import integrate, stats

from tinygpt.analysis.verdicts import intervals
from tinygpt.analysis.verdicts.intervals import Difference, Sample, critical_t, log_evidence, radius, win_probability


def between(group, baseline, pairable=False, error_rate=0.05):
    return Difference.between(
        dict(enumerate(group)), dict(enumerate(baseline)), pairable=pairable, error_rate=error_rate
    )


@pytest.mark.parametrize(("t", "seeds"), [(0.3, 3), (2.5, 8), (-4.0, 30)])
def test_evidence_is_the_likelihood_ratio_of_the_t_statistic(t, seeds, monkeypatch):
    """The closed form, against SciPy's noncentral t averaged over normal effects."""
    monkeypatch.setattr(intervals, "_EFFECTS", ((0.7, 1.0), (0.3, 0.5)))

    def density(effect):
        prior = 0.7 * stats.norm.pdf(effect, scale=1) + 0.3 * stats.norm.pdf(effect, scale=0.5)
        return prior * stats.nct.pdf(t, seeds - 1, effect * math.sqrt(seeds))

    centre, reach = t / math.sqrt(seeds), 10 / math.sqrt(seeds)
    ratio = integrate.quad(density, centre - reach, centre + reach)[0] / stats.t.pdf(t, seeds - 1)
    assert math.exp(log_evidence(t, seeds, seeds - 1)) == pytest.approx(ratio, rel=1e-6)


def test_the_weights_make_a_probability():
    assert sum(weight for weight, _ in intervals._EFFECTS) == pytest.approx(1)


@pytest.mark.parametrize("seeds", [5, 16, 50, 10_000])
def test_looking_often_costs_width_but_not_much(seeds):
    t = critical_t(seeds, seeds - 1, 0.05)
    assert math.exp(log_evidence(t, seeds, seeds - 1)) == pytest.approx(20)
    assert 1.5 < t / stats.t.ppf(0.975, seeds - 1) < 2.4


def test_unpaired_runs_use_welchs_standard_error_and_freedom():
    group, baseline = np.random.default_rng(0).normal(size=(2, 12)) * [[1], [3]]
    welch, found = stats.ttest_ind(group, baseline, equal_var=False), between(group, baseline)
    error = found.estimate / welch.statistic
    assert found.radius == pytest.approx(error * critical_t(12, math.floor(welch.df), 0.05))


def test_three_runs_that_agree_by_luck_do_not_borrow_the_baselines_freedom():
    assert radius([Sample(3, 0, 1e-6), Sample(100, 0, 1)]) > 10 * math.sqrt(1 / 100)


@pytest.mark.parametrize("pairable", [True, False])
@pytest.mark.parametrize("noise", ["normal", "exponential"])
def test_stopping_at_the_first_verdict_is_seldom_wrong(noise, pairable):
    trials = getattr(np.random.default_rng(1), noise)(size=(400, 2, 40)).tolist()
    wrong = sum(
        any(between(group[:n], baseline[:n], pairable).verdict(0) != "undecided" for n in range(3, 41))
        for group, baseline in trials
    )
    assert wrong <= 0.05 * len(trials)


@pytest.mark.parametrize(("pairable", "tail"), [(False, 1), (True, -1)])
def test_it_is_seldom_wrong_where_one_side_alone_is_skewed(pairable, tail):
    noise = np.random.default_rng(3).exponential(size=(800, 2, 20)) - 1
    wrong = sum(
        any(between(group[:n], baseline[:n], pairable).verdict(0) != "undecided" for n in range(3, 21))
        for group, baseline in (tail * noise * [[3], [1]]).tolist()
    )
    assert wrong <= 0.05 * len(noise)


def test_the_interval_reaches_further_towards_the_long_tail():
    skewed, even = [0, 0.1, 0.2, 0.3, 0.5, 0.9, 2], [-0.1, 0, 0.1] * 3
    assert Sample.of(skewed).third_moment == pytest.approx(stats.kstat(skewed, 3))
    found = between(skewed, even)
    low, high = found.interval
    assert high - found.estimate > found.estimate - low > found.radius
    assert between(even, skewed).interval == pytest.approx((-high, -low))


def test_a_difference_of_two_standard_deviations_is_found_with_sixteen_seeds():
    trials = np.random.default_rng(2).normal(size=(200, 2, 16))
    assert sum(between(group - 2, baseline).verdict(0) == "better" for group, baseline in trials) >= 0.9 * len(trials)


@pytest.mark.parametrize(
    ("mean", "verdict"), [(-0.02, "better"), (0.02, "worse"), (0.005, "equivalent"), (0, "equivalent")]
)
def test_equivalence_takes_precedence(mean, verdict):
    assert Difference((Sample(20, mean, 1e-6),), 0.05).verdict(0.01) == verdict


def test_no_spread_gives_an_interval_of_no_width_from_three_seeds():
    assert between([1, 1, 1], [2, 2, 2]).radius == 0
    assert between([1, 1], [2, 2]).verdict(0.01) == "undecided"


def test_a_metric_in_steps_does_not_pass_a_chance_tie_for_certainty():
    """Without an allowance, one trial in four here has the same difference on its first three seeds."""
    random = np.random.default_rng(4)
    baselines = random.integers(90, 95, size=(400, 12))
    trials = np.stack([baselines + random.choice([-1, 1], baselines.shape), baselines], 1) / 100
    wrong = sum(
        any(between(group[:n], baseline[:n], True).verdict(0) != "undecided" for n in range(3, 13))
        for group, baseline in trials.tolist()
    )
    assert wrong <= 0.05 * len(trials)
    assert between([0.5, 0.51, 0.53] * 3, [0.51, 0.52, 0.54] * 3, True).verdict(0) == "better"


def test_the_seeds_needed_are_the_fewest_that_would_decide():
    def at(seeds):
        return Difference((Sample(seeds, 0.03, 0.03**2), Sample(seeds, 0, 0.02**2)), 0.05)

    needed = 6 + at(6).seeds_needed(0.01)
    assert (at(needed - 1).verdict(0.01), at(needed).verdict(0.01)) == ("undecided", "worse")
    assert Difference((Sample(5, 0, 1),), 0.05).seeds_needed(0) is None


def test_win_probability_is_mann_and_whitneys():
    group, baseline = [1, 2, 2, 5], [2, 3, 4]
    assert win_probability(group, baseline) == pytest.approx(stats.mannwhitneyu(baseline, group).statistic / 12)
