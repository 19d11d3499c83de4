"""Parameter groups, and the gradient norm that every run records."""

import json

import numpy as np
import pytest

from tests.rigs.stores import sweep_here, table
from tinygpt.engines.registry import make_engine
from tinygpt.system.errors import InputError
from tinygpt.training.checks import check_dataset
from tinygpt.training.loop import Stopped, run

GROUP = "optimizer.groups.tables"


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("nanogpt-cpu", "engine=fused"),
        ("nanogpt-cpu", "engine=torch"),
        ("nanogpt-cpu", "optimizer.kind=torch.optim:AdamW"),
        ("leanexe", "optimizer.kind=adamw"),
        ("bdh-small", "model.neuron_ratio=2"),
    ],
)
def test_a_group_changes_only_its_own_updates(job, recipe, changes):
    def first_update(group=""):
        decay = "optimizer.options.weight_decay=0" if "torch.optim" in changes else "optimizer.weight_decay=0"
        settings, dataset = job(recipe, f"{changes} {decay} {group}")
        engine = make_engine(settings, dataset.tokenizer.vocabulary, 1)
        before = engine.weights()
        engine.advance(dataset.training, np.full(1, 0.01))
        return before, {name: it - before[name] for name, it in engine.weights().items()}

    before, plain = first_update(f"{GROUP}.match=tok*")
    _, grouped = first_update(f"{GROUP}.match=tok* {GROUP}.rate=4 {GROUP}.weight_decay=2")
    np.testing.assert_allclose(grouped.pop("token"), 4 * plain.pop("token") - 0.08 * before["token"], atol=1e-6)
    assert all(np.array_equal(grouped[name], it) for name, it in plain.items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (f"{GROUP}.match=tokn", "'tokn', which is the name of no parameter. Did you mean 'token'?"),
        (f"{GROUP}.rate=2", "tables needs a match"),
        (f"{GROUP}.match=token {GROUP}.rate=-1", "tables.rate is -1, but"),
        (f"{GROUP}.match=token {GROUP}.lr=2", "A group's keys are"),
        ("optimizer.groups=2", "A group's keys are"),
        (f"{GROUP}.match=token optimizer.groups.all.match=*", "token is in both"),
        (f"{GROUP}.match=token {GROUP}.muon=true", "needs optimizer.kind = 'muon'"),
        (f"{GROUP}.match=norm* {GROUP}.muon=true optimizer.kind=muon", "norm_final.weight is not a matrix"),
    ],
)
def test_mistakes(job, changes, message):
    with pytest.raises(InputError) as error:
        check_dataset(*job("nanogpt-cpu", changes), "prose")
    assert message in str(error.value)


def test_describe_shows_what_each_parameter_gets(tinygpt_here):
    changes = [f"{GROUP}.match=*.0.qkv.*", f"{GROUP}.muon=false", f"{GROUP}.rate=3", f"{GROUP}.weight_decay=0.5"]
    changes += ["optimizer.learning_rate=0.1", "optimizer.muon_learning_rate=0.03"]
    done = tinygpt_here("describe", "--recipe=speedrun-2", "--json", *(f"--set={it}" for it in changes))
    rows = {row.pop("name"): list(row.values()) for row in json.loads(done.stdout)["updates"]}
    assert rows["blocks.0.qkv.weight"] == ["matrix", "adamw", 0.3, 0.5]
    assert rows["blocks.1.qkv.weight"][:3] == ["matrix", "muon", 0.03]


def test_a_groups_keys_are_axes_and_are_tuned(tmp_path, tinygpt_here):
    (file := tmp_path / "sweep.toml").write_text(
        f"""
        recipe = "nanogpt-cpu"
        context = 8
        model = {{ width = 8, layers = 1 }}
        arms.plain = {{}}
        [arms.grouped]
        {GROUP}.match = ["token", "position"]
        grid.{GROUP}.weight_decay = [0, 1]
        tune.space.{GROUP}.rate = {{ low = 1, high = 8 }}
        [tune]
        trials = 2
        """
    )
    sweep_here(store := tmp_path / "store", files=[file])
    groups = [json.loads(it)["optimizer"]["groups"].get("tables") for it in table(store)["settings"]]
    assert {it and it["weight_decay"] for it in groups} == {None, 0, 1}
    assert any(it["rate"] % 1 for it in groups if it)
    tinygpt_here("compare", "sweep", "--store", store, "--save-recipes", tmp_path / "recipes")
    assert any(f"{GROUP}.rate" in it.read_text() for it in (tmp_path / "recipes").iterdir())


def test_the_gradient_norm_is_taken_before_clipping_and_survives_a_resume(job):
    whole = run(*(small := job("nanogpt-cpu", "optimizer.clip=0.001")))
    assert [it[:3] for it in whole.metric_curves] == [(step, "batch", "gradient_norm") for step in range(1, 13)]
    assert whole.metric_curves[0] == run(*job("nanogpt-cpu", "optimizer.clip=none")).metric_curves[0]
    states, stops = [], iter([False, False, False, True])
    with pytest.raises(Stopped) as stopped:
        run(*small, save_state=states.append, should_stop=lambda: next(stops))
    assert stopped.value.step > 0
    assert run(*small, resume=states[-1]).metric_curves == whole.metric_curves
