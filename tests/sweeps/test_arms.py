"""Named arms, and axes that a group ignores."""

import json

import pytest

import tinygpt
from tests.rigs.stores import plan_of, stored_plan, sweep_here, table
from tinygpt.settings.resolve import value_of
from tinygpt.settings.run import Settings
from tinygpt.sweeps.planning import points
from tinygpt.system.errors import InputError

HEAD = 'recipe = "speedrun"\ncorpora = ["builtin:prose"]\nseeds = "0-1"\n'
SMALL = {"recipe": "speedrun", "context": 8, "model.width": 16, "model.layers": 1, "model.heads": 2}


def varied(plan):
    return [it.varied for it in plan.configurations]


def test_arms_cross_with_the_axes_and_have_their_own(tmp_path):
    text = """contexts = [8, 16]
[arms.base]
[arms."wide-1.5x"]
model.width = 96
model.heads = 3
grid.model.layers = [1, 3]
[arms.other]
recipe = "leanexe"
context = 4
[[exclude]]
arm = "base"
context = 16
"""
    plan = plan_of(HEAD + text, tmp_path)
    assert [tuple(it.values()) for it in varied(plan)] == [
        ("base", 8, None),
        *[("wide-1.5x", context, layers) for context in (8, 16) for layers in (1, 3)],
        ("other", 4, None),
    ]
    assert list(varied(plan)[0]) == ["arm", "context", "model.layers"]
    assert [it.settings["model"]["heads"] for it in plan.configurations[1:5]] == [3] * 4
    assert plan.configurations[-1].settings["recipe"] == "leanexe"


def test_an_arm_has_the_runs_of_the_same_settings_without_arms(tmp_path):
    armed = plan_of(HEAD + '[arms.a]\n[arms.b]\noptimizer.kind = "adam"\n', tmp_path)
    plain = plan_of(HEAD + 'optimizer.kind = "adam"\n', tmp_path)
    assert armed.configurations[1].run_ids() == plain.run_ids()


def test_set_changes_one_arm_or_overrides_all_with_a_warning(tmp_path, caplog):
    text = HEAD + "[arms.a]\ntraining.steps = 5\n[arms.b]\ntraining.steps = 6\nmodel.layers = 1\n"
    one = plan_of(text, tmp_path, **{"arms.b.training.steps": 7})
    assert [it.settings["training"]["steps"] for it in one.configurations] == [5, 7] and not caplog.text
    every = plan_of(text, tmp_path, **{"training.steps": 9})
    assert [it.settings["training"]["steps"] for it in every.configurations] == [9, 9]
    assert "replaces the value that arm b gives it" in caplog.text


def test_an_arm_that_repeats_another_is_named(tmp_path, caplog):
    text = 'optimizer.kind = "adamw"\n[arms.a]\n[arms.b]\noptimizer.muon_momentum = 0.5\n'
    assert varied(plan_of(HEAD + text, tmp_path)) == [{"arm": "a"}]
    assert "arm=b would train the same runs as arm a" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[arms.a]\nmodel.width = 32\n[arms.b]\nmodel.width = 0\n", "arm b, line 7: model.width is 0"),
        ("[arms.a]\nmodel.widht = 32\n", "arm a, line 5: unknown key 'model.widht'. Did you mean 'model.width'?"),
        ("[arms.a]\nseeds = 3\n", "seeds is the same for all arms"),
        ("[arms.a]\ntune.trials = 3\n", "same effort"),
        ("[arms]\nmodel.width = 32\n", "names no arm"),
        ('arms = ["a", "b"]\n', "names no arm"),
        ("[[arms]]\nmodel.width = 32\n", "names no arm"),
        ('baseline = "arm=c"\n[arms.a]\n[arms.b]\nmodel.layers = 1\n', "a, b"),
    ],
)
def test_mistakes(tmp_path, caplog, text, words):
    with pytest.raises(InputError) as refusal:
        plan_of(HEAD + text, tmp_path)
    assert words in str(refusal.value) and "same runs" not in caplog.text


def test_the_first_arm_is_the_baseline(tmp_path):
    arms = {"arms.zeta.optimizer.kind": "adamw", "arms.alpha.optimizer.kind": "muon"}
    sweep_here(tmp_path, "0-2", **SMALL, **arms)
    compared = tinygpt.results(tmp_path).compare()
    assert compared["group"].to_list() == ["arm=zeta", "arm=alpha"] and set(compared["baseline"]) == {"arm=zeta"}


def test_an_ignored_axis_trains_once(tmp_path, caplog):
    grid = {"grid.optimizer.kind": ["adamw", "muon"], "grid.optimizer.muon_learning_rate": [0.01, 0.07]}
    new = sweep_here(tmp_path, "0-1", "new", **SMALL, **grid)
    assert new.planned == 6
    assert "optimizer.muon_learning_rate has no effect where optimizer.kind is adamw" in caplog.text
    assert tinygpt.results(tmp_path).compare("new")["completed"].to_list() == [2, 2, 2]
    assert sweep_here(tmp_path, "0-1", "new", **SMALL, **grid).sweep_id == new.sweep_id


OTHER_VALUES = {
    "optimizer.muon_learning_rate": 0.5,
    "optimizer.muon_momentum": 0.5,
    "optimizer.hold_share": 0.5,
    "optimizer.final_share": 0.5,
    "optimizer.decay_steps": 2,
    "optimizer.gamma": 0.5,
    "optimizer.decayed": "matrices",
    "model.rotary_base": 50.0,
    "model.position_std": 0.5,
    "model.activation": "relu",
    "model.feedforward_ratio": 2.0,
    "model.dropout_on": "attention",
    "model.init_scale": 0.5,
    "model.neuron_block": 2,
    "data.vocabulary": 300,
    "data.fit_bytes": 2**16,
    "data.stripes": 7,
}


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_every_setting_that_counts_as_ignored_leaves_the_weights_alone(tmp_path, engine):
    (tmp_path / "plain.toml").write_text("context = 8\n[model]\nwidth = 16\nlayers = 1\nheads = 2\ninit = 'lecun'\n")
    cases = [{"model.feedforward": "linear"}, {"model.positions": "rotary"}]
    cases += [{"model.kind": "bdh", "model.init": "normal", "model.neuron_ratio": 2}] if engine == "torch" else []
    covered = set()
    for number, case in enumerate(cases):
        store, case = tmp_path / str(number), case | {"recipe": str(tmp_path / "plain.toml"), "engine": engine}
        [first] = stored_plan(store, sweep_here(store, "0", **case)).configurations
        settings = Settings.model_validate(first.settings)
        ignored = {key: value for key, value in OTHER_VALUES.items() if points.why_ignored(settings, key)}
        if settings.model.kind == "bdh":
            ignored = {"model.neuron_block": ignored["model.neuron_block"]}
        else:
            del ignored["model.neuron_block"]
        assert all(value_of(settings, key) != value for key, value in ignored.items())
        sweep_here(store, "0", **case, **ignored)
        hashes = [json.loads(extra)["weights_sha256"] for extra in table(store)["extra"]]
        assert len(hashes) == 2 and hashes[0] == hashes[1], case
        covered |= ignored.keys()
    # The tests of a user's own schedule have the second, and those of examples the third.
    elsewhere = {"model.neuron_block", "optimizer.warmup_steps", "data.split"}
    assert covered >= {key for keys, *_ in points._RULES for key in keys} - elsewhere


def test_a_users_model_and_a_built_in_one_each_ignore_the_others_axes(tmp_path, caplog):
    (tmp_path / "idea.py").write_text(
        "from torch import nn\n"
        "def Net(vocabulary, context, width=4):\n"
        "    return nn.Sequential(nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary))\n"
    )
    text = """context = 8
[grid]
model.layers = [1, 2]
model.options.width = [4, 8]
[arms.gpt]
[arms.idea]
model.kind = "idea.py:Net"
"""
    plan = plan_of(HEAD + text, tmp_path, **{"optimizer.kind": "muon", "optimizer.muon_learning_rate": 0.02})
    # The user's model has no hidden matrix for Muon to train.
    assert ["muon" in it.main_rate for it in plan.configurations] == [True, True, False, False]
    assert [tuple(it.values()) for it in varied(plan)] == [
        ("gpt", 1, None),
        ("gpt", 2, None),
        ("idea", None, 4),
        ("idea", None, 8),
    ]
    assert "model.options.width has no effect where model.kind is gpt" in caplog.text


def test_arms_that_differ_only_in_their_engine_stay_apart(tmp_path):
    sweep_here(tmp_path, "0", **SMALL, **{"arms.ours.engine": "fused", "arms.theirs.engine": "torch"})
    assert tinygpt.results(tmp_path).compare()["group"].to_list() == ["arm=ours", "arm=theirs"]
