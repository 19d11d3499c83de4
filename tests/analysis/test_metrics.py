"""Comparing by a logged metric, in either direction."""

import pytest

from tinygpt.analysis.grouping.metrics import is_accuracy
from tinygpt.analysis.verdicts.comparison import compare
from tinygpt.reports.text.comparison import as_csv, as_terminal
from tinygpt.reports.text.parts import parts_of
from tinygpt.reports.text.verdict_sentences import verdict_sentences
from tinygpt.system.errors import InputError

NOISE = [0.0, 0.011, -0.013, 0.007, -0.004, 0.015, -0.009, 0.002]


def add(sweeps, arm, values, name="load", split="validation"):
    """A run for each value. A status gives a run with that status, and "old" one from before metrics were stored."""
    for seed, value in enumerate(values):
        extra = {} if value == "old" else {"final_metrics": {name: {"batch": 99.0} | {split: value}}}
        loss = value if value == "diverged" else 2.0
        sweeps.add([loss], {"arm": arm}, fixed={"optimizer.kind": arm}, first=seed, extra={} if loss != 2.0 else extra)


def two(sweeps, name, scale=1):
    add(sweeps, "low", [scale * (0.3 + it) for it in NOISE], name)
    add(sweeps, "high", [scale * (0.6 - it) for it in NOISE], name)
    return sweeps.selection()


@pytest.mark.parametrize(
    ("name", "maximize", "higher_is_better"),
    [("load", None, False), ("load", True, True), ("accuracy", None, True), ("accuracy", False, False)],
)
def test_the_direction_decides_the_verdict_and_the_numbers_keep_their_sign(sweeps, name, maximize, higher_is_better):
    found = compare(two(sweeps, name), metric=name, maximize=maximize)
    high = found.table.row(1, named=True)
    assert high["difference_low"] < high["difference"] == pytest.approx(0.29775) and high["difference_high"] > 0.29775
    assert high["mean_low"] < high["mean"] == pytest.approx(0.598875) and high["mean_high"] > high["mean"]
    expected = ("better", 1, 1.0, 0.613) if higher_is_better else ("worse", 2, 0.0, 0.585)
    assert (high["verdict"], high["rank"], high["win_probability"], round(high["best"], 3)) == expected
    assert f"({'higher' if higher_is_better else 'lower'} is better)" in as_terminal(found)
    [row] = [it for it in parts_of(found)[0].rows if it["verdict"]]
    assert f"Its {name} is 0.297" in (detail := verdict_sentences(row, 0.01, "low", None)[1]) and "higher" in detail


def test_a_small_metric_is_neither_called_equivalent_nor_shown_as_zero(sweeps):
    found = compare(two(sweeps, "load", 1e-5), metric="load")
    assert found.table["verdict"][1] == "worse" and "+3.0e-06" in as_terminal(found)


@pytest.mark.parametrize("name", ["error", "seed", "=SUM(A1)", "^.*$", "\x1b[2J"])
def test_any_name_is_only_a_name(sweeps, name):
    found = compare(two(sweeps, name), metric=name)
    assert found.table["verdict"][1] == "worse"
    assert "\x1b" not in as_terminal(found) + as_csv(found) and ",=" not in as_csv(found)


def test_a_models_metric_never_stands_in_for_a_score(sweeps):
    assert compare(two(sweeps, "validation_loss"), metric="validation_loss").table["mean"].to_list() == [2, 2]


def test_what_lacks_the_metric_is_never_flattered(sweeps):
    good = [0.6 - it for it in NOISE]
    add(sweeps, "base", [0.3 + it for it in NOISE])
    add(sweeps, "diverges", [*good[:7], "diverged"])
    add(sweeps, "not finite", [*good[:7], None])
    add(sweeps, "partly old", [*good[:7], "old"])
    add(sweeps, "batches only", good, split="batch")
    add(sweeps, "another metric", good, "other")
    found = compare(sweeps.selection(), metric="load", maximize=True)
    assert found.table["verdict"].to_list() == [None, "undecided", "undecided", "better", None, None]
    assert not found.undecided and found.table["rank"][3] == 1
    assert any(note.startswith("No load, and so no verdict: arm=batches only") for note in found.notes)


def test_mistakes_name_the_fix(sweeps):
    with pytest.raises(
        InputError, match=r"Did you mean 'load'\? Choose from: validation_loss, .*gradient_norm, load\."
    ):
        compare(two(sweeps, "load"), metric="laod")
    with pytest.raises(InputError, match="--maximize needs a --metric"):
        compare(sweeps.selection(), maximize=True)


def test_which_names_are_accuracies():
    assert all(map(is_accuracy, ["accuracy", "exact_match", "top5_accuracy", "Accuracy@5", "val/acc"]))
    assert not any(map(is_accuracy, ["inaccuracy", "accuracy_gap", "accumulated", "match", None]))
