"""Who leads, who may still be the best, and who is out."""

import re

import numpy as np
import pytest

from tinygpt.analysis.verdicts.comparison import check_options, compare
from tinygpt.reports.text.comparison import as_markdown, as_terminal
from tinygpt.system.errors import Rejected

RATE = "optimizer.learning_rate"


def noisy(mean, seed, std=0.03):
    return np.random.default_rng(seed).normal(mean, std, 12).tolist()


@pytest.fixture
def field(sweeps):
    best = noisy(2, 0)
    near = (np.array(best) + noisy(0.002, 1, std=0.0005)).tolist()
    for rate, losses in enumerate([noisy(3, 2), noisy(2.02, 3), best, near, [1.0, 9e9], ["diverged"], ["pending"]]):
        sweeps.add(losses, {RATE: rate}, validation_loss_before=5.5)
    return sweeps.selection()


def test_each_standing(field):
    found = compare(field)
    standings = ["out", "contender", "leader", "equivalent", "blew up", "no score", "contender"]
    assert found.table["standing"].to_list() == standings
    assert found.table["rank"].to_list() == [4, 3, 1, 2, 5, None, None]
    assert found.table["contender"].to_list() == [False, True, True, True, False, False, True]
    for text in (as_terminal(found), as_markdown(found)):
        assert text.lstrip("*").startswith("learning_rate=2 leads on prose")
        assert (
            "Cannot yet be told from it: learning_rate=1; learning_rate=6." in text and "Out: learning_rate=0." in text
        )


def test_the_best_as_the_baseline_pays_for_having_been_picked(field):
    check_options([{RATE: 1}], ["best"])
    best, fixed = (compare(field, baseline=baseline) for baseline in ("Best", "learning_rate=2"))
    assert set(best.table["baseline"]) == {"learning_rate=2"}
    assert best.table["verdict"].to_list() == ["worse", "undecided", None, "equivalent", None, None, None]
    assert best.undecided == set(best.table["config_id"].gather([1, 2, 6]))
    assert best.table["difference_low"][0] < fixed.table["difference_low"][0]


def test_a_low_mean_of_the_few_runs_that_survived_does_not_lead(sweeps):
    sweeps.add(noisy(3, 0), {RATE: 1}).add([*noisy(2, 1)[:4], *["diverged"] * 8], {RATE: 2})
    found = compare(sweeps.selection())
    assert found.table.select("rank", "contender").rows() == [(1, True), (2, True)]
    assert "diverged more often: learning_rate=2" in as_terminal(found).split("\n\n")[0]


def test_each_text_has_its_own_leader(sweeps):
    for corpus, means in {"a": (2, 3), "b": (5, 4)}.items():
        for rate, mean in enumerate(means):
            sweeps.add(noisy(mean, rate), {RATE: rate}, corpus=corpus)
    table = compare(sweeps.selection(), baseline="best").table
    assert table.select("rank", "verdict").rows() == [(1, None), (2, "worse"), (2, "worse"), (1, None)]


def test_equal_groups_are_seldom_ruled_out(sweeps):
    random, wrong = np.random.default_rng(0), 0
    for _ in range(40):
        equal = type(sweeps)()
        for width in range(8):
            equal.add(random.normal(2, 0.1, 8).tolist(), {"model.width": width})
        wrong += not compare(equal.selection()).table["contender"].all()
    assert wrong <= 2


def test_a_group_whose_runs_all_failed_is_no_contender_and_leaves_the_lead_open(sweeps):
    sweeps.add(noisy(2, 0), {RATE: 1}).add(["failed"] * 3, {RATE: 2})
    opening = as_terminal(compare(sweeps.selection())).partition("Its best run")[0]
    assert "learning_rate=1 leads" in opening and "Every run failed: learning_rate=2." in opening
    assert "Cannot yet be told" not in opening


def test_a_group_that_loses_to_a_runner_up_is_out_though_the_leader_is_too_noisy_to_beat_it(sweeps):
    for width, (mean, std) in enumerate([(3, 2), (1.9, 1), (2, 0.01), (2.1, 0.01)]):
        sweeps.add([mean - std, mean + std] * 3, {"model.width": width})
    found = compare(sweeps.selection())
    assert found.table["standing"].to_list() == ["contender", "leader", "contender", "out"]
    assert re.search(r"Behind a group that is out[^*]*width=0\.", as_terminal(found))


def test_a_rejected_group_is_no_contender_and_gets_no_more_seeds(sweeps):
    sweeps.add(noisy(2, 0), {RATE: 1}).add(["failed"] * 3, {RATE: 2}, error=str(Rejected("it sees the future")))
    found = compare(sweeps.selection())
    assert (found.table["standing"].to_list(), found.undecided) == (["leader", "rejected"], set())
    assert found.table["contender"].to_list() == [True, False] and "learning_rate=1 is the best" in as_terminal(found)
