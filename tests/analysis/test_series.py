"""The rules by which an idea is screened and tested."""

import math

import numpy as np
import pytest
from scipy import integrate, stats

from tinygpt.analysis.verdicts.intervals import _EFFECTS, ERROR_RATE, critical_t
from tinygpt.analysis.verdicts.series import confirm, level_of, screen, screening_seeds, seeds_of_test


def pairs(gain, seeds=32, random=None):
    noise = (random or np.random.default_rng(0)).normal(2, 0.0064, (seeds, 2))
    return [(mine - gain, theirs) for mine, theirs in noise.tolist()]


def test_the_levels_sum_to_the_error_rate_and_grow_with_the_ideas_kept():
    assert 0.999 * ERROR_RATE < sum(level_of(test, 0) for test in range(100_000)) < ERROR_RATE
    assert level_of(7, 2) == pytest.approx(3 * level_of(7, 0))


def test_no_two_screenings_or_tests_share_a_seed():
    seeds = [seed for number in range(20) for seed in (*screening_seeds(number), *seeds_of_test(number))]
    assert len(set(seeds)) == len(seeds)


@pytest.mark.parametrize(("seeds", "level"), [(5, 0.004), (12, 0.3), (30, 0.0001)])
def test_a_pass_has_the_one_sided_evidence_that_its_level_needs(seeds, level):
    t = critical_t(seeds, seeds - 1, 2 * level / (1 + level))
    scale = math.sqrt(seeds - 1 + t * t)

    def density(effect):
        """Of the noncentral t, up to a factor that does not depend on the effect."""
        shift = effect * math.sqrt(seeds)
        return integrate.quad(
            lambda y: y ** (seeds - 1) * math.exp(-(y * y + shift * shift) / 2 + y * shift * t / scale),
            0,
            shift + 20,
            points=[shift],
        )[0]

    def mixed(typical):
        return integrate.quad(lambda it: stats.halfnorm.pdf(it, scale=typical) * density(it), 0, 3 * t, limit=200)[0]

    assert sum(weight * mixed(typical) for weight, typical in _EFFECTS) / density(0) >= 0.999 / level


def test_an_idea_that_does_nothing_passes_at_most_at_its_level_even_if_nobody_gives_up():
    random = np.random.default_rng(1)
    passed = [confirm(pairs(0, 100, random), 0.1, -math.inf, 100).outcome == "passed" for _ in range(400)]
    assert 0 < np.mean(passed) <= 0.1


def test_a_ruling_asks_for_seeds_and_stays_whatever_comes_after_it():
    assert screen([], 0.01)[:2] == ("open", 3) and confirm(pairs(0.1, 4), 0.004, 0.01)[:2] == ("open", 5)
    assert screen(pairs(-0.05), 0.01)[:2] == ("discarded", 3)
    assert screen(pairs(0.1, 3) + pairs(-1), 0.01)[:2] == ("passed", 3)
    assert confirm(pairs(0.1), 0.004, 0.01)[:2] == ("passed", 5)
    assert confirm(pairs(0.01, 64), 1e-4, 0.01, 8)[:2] == ("unsure", 8)
    assert confirm(pairs(0.01, 64), 1e-4, 0.01, 64).outcome == "passed"


def test_an_idea_that_diverges_more_often_is_discarded_however_low_its_other_runs():
    assert confirm([(None, 2.0), *pairs(0.5)], 0.004, 0.01).outcome == "discarded"
    assert confirm([(None, 2.0), (1.0, None), *pairs(0.5)], 0.004, 0.01).outcome == "passed"
    assert screen([(None, None)] * 16, 0.01).outcome == "unsure"
