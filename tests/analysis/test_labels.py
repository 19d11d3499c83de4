"""Groups' labels, and the keys and names that pick a group."""

import pytest

from tinygpt.analysis.verdicts.comparison import check_options, compare
from tinygpt.system.errors import InputError

LOSSES = [2.0, 2.1, 2.2]
MUON_RATE = "optimizer.muon_learning_rate"


def arms(sweeps, sweep="s", first=0, **fixed):
    """Two arms that set different settings. One has an axis of its own."""
    common = {"sweep": sweep, "first": first}
    adamw = {"model.kind": "gpt", "optimizer.kind": "adamw", MUON_RATE: 0.02, "context": 8} | fixed
    sweeps.add(LOSSES, {"arm": "plain", MUON_RATE: None}, fixed=adamw, **common)
    for rate in (0.01, 0.02):
        muon = adamw | {"optimizer.kind": "muon", "optimizer.learning_rate": 0.1}
        sweeps.add(LOSSES, {"arm": "new idea", MUON_RATE: rate}, fixed=muon, **common)
    return sweeps


ARMS = ["arm=plain", "arm=new idea, muon_learning_rate=0.01", "arm=new idea, muon_learning_rate=0.02"]


def labels(sweeps, **options):
    return compare(sweeps.selection(), **options).table["group"].to_list()


def baseline_of(sweeps, given):
    return compare(sweeps.selection(), baseline=given).table["baseline"].drop_nulls()[0]


def test_arms_go_by_their_names_and_the_first_is_the_baseline(sweeps):
    table = compare(arms(sweeps).selection()).table
    assert table.select("group", "baseline").rows() == [(label, "arm=plain") for label in ARMS]
    assert table["paired"].to_list() == [None, True, True]
    assert labels(sweeps, by="arm") == ["arm=plain", "arm=new idea"]
    assert labels(sweeps, where="arm=new idea") == ARMS[1:]
    assert labels(sweeps, where="muon_learning_rate=none") == ARMS[:1]


def test_what_an_arm_sets_is_no_edit_but_an_edit_is(sweeps):
    assert labels(arms(arms(sweeps), "later", first=10)) == ARMS
    edited = labels(arms(sweeps, "edited", **{"training.steps": 7}))
    assert edited == [f"{label}, steps={steps}" for steps in (100, 7) for label in ARMS]


@pytest.mark.parametrize(
    "given",
    [
        "arm=new idea",
        "new idea",
        "kind=muon",
        "arm=new idea muon_learning_rate=0.01",
        "new idea, 0.01",
        "prose arm=new idea",
    ],
)
def test_ways_to_name_a_baseline(sweeps, given):
    assert baseline_of(arms(sweeps), given) == ARMS[1]


def test_a_short_key_is_refused_only_where_several_of_its_meanings_vary(sweeps):
    planned = [{"model.kind": "gpt", "optimizer.kind": kind} for kind in ("adamw", "muon")]
    check_options(planned, "kind=muon")
    with pytest.raises(InputError, match=r"could be model\.kind or optimizer\.kind"):
        check_options([*planned, {"model.kind": "bdh", "optimizer.kind": "muon"}], "kind=muon")


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("optimizer.kind", ["adamw", "muon"]),
        ("optimizer.betas", [[0.9, 0.99], [0.8, 0.9]]),
        ("optimizer.clip", [1.0, None]),
        ("model.options.nGates", [1, 2]),
        ("model.options.context", [1, 2]),
        ("model.options.style", ["a", "A", "x, context=4"]),
        ("model.code", ["1" * 64, "2" * 64]),
        ("parent.arm", ["a", "b"]),
        ("parent.corpus", ["a", "b"]),
    ],
)
def test_every_label_works_as_a_baseline(sweeps, key, values):
    for value in values:
        for width in (4, 8):
            sweeps.add(LOSSES, {key: value, "model.width": width}, fixed={"model.kind": "gpt"})
    assert len(set(printed := labels(sweeps))) == 2 * len(values)
    assert [baseline_of(sweeps, label) for label in printed] == printed


def test_changed_code_is_said_and_starts_new_groups(sweeps):
    for digit in "12":
        own = {"model.kind": "idea.py:Net", "model.code": digit * 64}
        sweeps.add(LOSSES, {"arm": "gpt"}, fixed={"model.kind": "gpt", "model.code": None}, sweep=digit)
        sweeps.add(LOSSES, {"arm": "idea"}, fixed=own, sweep=digit)
    found = compare(sweeps.selection())
    assert found.table["group"].to_list() == ["arm=gpt", "arm=idea, code=11111111", "arm=idea, code=22222222"]
    assert found.notes[1:] == (
        "The code changed between sweeps, for the model idea.py:Net. Oldest first: 11111111; 22222222.",
    )
    assert labels(sweeps, where="code=22222222") == ["arm=idea, code=22222222"]


def test_a_renamed_arm_keeps_its_runs_and_takes_the_new_name(sweeps):
    sweeps.add(LOSSES, {"arm": "old"}, sweep="a").add(LOSSES, {"arm": "new"}, sweep="b", first=3)
    assert compare(sweeps.selection()).table.select("group", "completed").rows() == [("arm=new", 6)]


def test_an_option_that_was_added_enters_the_label(sweeps):
    sweeps.add(LOSSES, sweep="a").add(LOSSES, fixed={"model.options.gate": True}, sweep="b")
    assert labels(sweeps) == ["gate=none", "gate=true"]
