"""`tinygpt new` writes the recipe's own model, and a sweep that trains it as the recipe would."""

import json
import runpy
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

from tinygpt.engines.fused.tracing.building import obstacle
from tinygpt.models.build import build_model
from tinygpt.models.registry import layers, non_embedding_parameters, parameter_count
from tinygpt.own_code.measuring import measure
from tinygpt.settings.layers import Layer, as_toml, read_layer
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.resolve import is_setting, recipe_names, resolve
from tinygpt.store.studies import Decision
from tinygpt.training.schedules import learning_rates

VOCABULARY = 50
BDH = {"kind": "bdh", "width": 16, "heads": 2, "neuron_ratio": 4}
USERS_MODELS = [
    {"positions": "rotary", "qk_norm": True, "norm": "rms", "activation": "relu", "feedforward_ratio": 2.7},
    {"init": "xavier", "init_scale": 0.3, "residual_init": "scaled", "feedforward": "swiglu", "biases": "none"},
    {"init": "lecun", "positions": "rotary", "dropout": 0.1, "norm_epsilon": 0.01, "feedforward": "linear"},
    {
        "base_width": 8,
        "residual_init": "scaled",
        "previous_token": True,
        "hashed_pairs": 2,
        "dropout": 0.1,
        "convolution": 3,
    },
    {"base_width": 8, "base_heads": 2, "init": "lecun", "tied_head": False, "head_bias": True, "qk_norm": True},
    {"base_width": 128, "init": "xavier", "tied_head": False},
    BDH,
    BDH | {"tile": 5, "threshold": -0.05, "norm_epsilon": 0.01},
    BDH | {"alibi": True},
    BDH | {"alibi": True, "alibi_slopes": [0, 9], "tile": 4},
    BDH | {"alibi": True, "alibi_slopes": [9, 12], "tile": 4, "active_tiles": [[0, 0], [2, 1], [4, 0], [4, 3], [4, 4]]},
    BDH | {"neuron_block": 6, "active_neuron_blocks": [5, 1], "threshold": 0.01},
]
BUILT_IN_NAMES = {
    "attention.qkv": "qkv",
    "attention.out": "attention",
    "feedforward.out": "contract",
    "feedforward.": "",
    **{f"{name}.weight": name for name in ("token", "pairs", "position", "head", "encoder", "encoder_v", "decoder")},
    "head.bias": "head_bias",
    "block.": "",
}


def built_in_name(name):
    for written, built_in in BUILT_IN_NAMES.items():
        name = name.replace(written, built_in)
    return name


def settings_in(folder, **changes):
    layer = read_layer(Path(folder, "sweep.toml"))
    values = {key: value for key, value in layer.values.items() if is_setting(key)}
    return resolve([Layer(values, folder=layer.folder), Layer(changes)])


def assert_same_model(model, context, **options):
    """Compare the written model, given these options, with the built-in one of these settings."""
    built_in = build_model(model, VOCABULARY, context, torch.float64, torch.Generator().manual_seed(0))
    own = settings_in("study", **{f"model.options.{name}": value for name, value in options.items()})
    sizes = measure(own.model.factory, VOCABULARY, context)
    parameters = sum(size[2] for size in sizes.layers)
    assert parameters == parameter_count(model, VOCABULARY, context)
    assert parameters - sizes.embeddings == non_embedding_parameters(model, VOCABULARY, context)
    assert sum(size[3] for size in sizes.layers) == sum(size.flops for size in layers(model, VOCABULARY, context))
    theirs = dict(built_in.named_parameters())
    assert {theirs[built_in_name(name)] for name in sizes.matrix_inputs} == set(built_in.block_matrices())
    if not model.active_neuron_blocks:  # There only the active inputs are measured.
        assert all(theirs[built_in_name(name)].shape[1] == inputs for name, inputs in sizes.matrix_inputs.items())

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        written = runpy.run_path("study/model.py")["Net"](VOCABULARY, context, **json.loads(own.model.factory.options))
    finally:
        torch.set_default_dtype(torch.float32)
    ours = {built_in_name(name): weight for name, weight in written.named_parameters()}
    assert {name: it.shape for name, it in ours.items()} == {name: it.shape for name, it in theirs.items()}
    with torch.no_grad():
        for name, weight in ours.items():
            if theirs[name].std() == 0:
                assert weight.equal(theirs[name]), name
            else:
                assert ks_2samp(weight.flatten(), theirs[name].flatten(), method="asymp").pvalue > 1e-5, name
                assert weight.std() / theirs[name].std() == pytest.approx(1, abs=4 / weight.numel() ** 0.5), name
            weight.copy_(theirs[name].normal_(std=0.3))
        for length in (context, context // 2 + 1):
            tokens = torch.randint(VOCABULARY, (2, length))
            torch.testing.assert_close(written.eval()(tokens), built_in.eval()(tokens), rtol=1e-9, atol=1e-9)
        if model.kind == "gpt":  # BDH's activations lie in another order, and so get another mask.
            dropped = [(torch.manual_seed(1), each.train()(tokens))[1] for each in (written, built_in)]
            torch.testing.assert_close(*dropped, rtol=1e-9, atol=1e-9)
        assert written.train()(tokens).equal(written.eval()(tokens)) == (model.dropout == 0)


@pytest.mark.parametrize("recipe", recipe_names())
def test_each_recipe_is_written_as_its_built_in_model(tinygpt_here, recipe):
    tinygpt_here("new", "study", "--recipe", recipe)
    settings, text = resolve([Layer({"recipe": recipe})]), Path("study/model.py").read_text()
    assert "tinygpt" not in text
    assert len(text.splitlines()) < (120 if settings.model.convolution else 100)
    assert max(map(len, text.splitlines())) <= 120
    assert settings_in("study").model_dump(exclude={"model"}) == settings.model_dump(exclude={"model"})
    model, context = settings.model, settings.context
    with torch.device("meta"):
        whole = runpy.run_path("study/model.py")["Net"](VOCABULARY, context)
    assert sum(it.numel() for it in whole.parameters()) == parameter_count(model, VOCABULARY, context)

    small = {"width": min(model.width, 12 * model.heads), "layers": min(model.layers, 3)}
    small |= {"neuron_ratio": 2} if model.kind == "bdh" else {}
    assert_same_model(model.model_copy(update=small), min(context, 200 if model.tile else 24), **small)


@pytest.mark.parametrize("model", USERS_MODELS)
def test_a_users_recipe_is_written_as_its_built_in_model(tinygpt_here, model):
    Path("mine.toml").write_text(f"model = {as_toml({'width': 32} | model)}")
    tinygpt_here("new", "study", "--recipe", "mine.toml")
    assert_same_model(resolve([Layer({"recipe": "mine.toml"})]).model, 23)
    assert obstacle(settings_in("study", context=23, precision="float32", **{"model.options.layers": 1}), 9) is None


def test_those_cases_use_every_setting_of_a_model():
    models = [resolve([Layer({"recipe": name})]).model for name in recipe_names()]
    models += [ModelSettings(**model) for model in USERS_MODELS]
    used = {key for model in models for key in model.model_dump(exclude_defaults=True)}
    assert ModelSettings.model_fields.keys() - used == {"options", "code"}


def test_the_noam_schedule_keeps_its_rates(tinygpt_here):
    Path("mine.toml").write_text('recipe = "speedrun-2"\noptimizer = { schedule = "noam", warmup_steps = 5 }')
    tinygpt_here("new", "study", "--recipe", "mine.toml")
    ours, theirs = settings_in("study"), resolve([Layer({"recipe": "mine.toml"})])
    np.testing.assert_allclose(learning_rates(ours, 20, 0, 20), learning_rates(theirs, 20, 0, 20))
    ratios = [it.optimizer.muon_learning_rate / it.optimizer.learning_rate for it in (ours, theirs)]
    assert ratios[0] == pytest.approx(ratios[1])


def test_nothing_is_overwritten_and_a_mistake_writes_nothing(tinygpt_here):
    Path("taken").mkdir()
    Path("taken/sweep.toml").write_text("mine")
    Path("own.toml").write_text('model.kind = "torch.nn:Linear"')
    for arguments, words in [
        (["taken"], "sweep.toml exists"),
        (["own.toml/study"], "cannot write"),
        (["study", "--recipe", "speedrun2"], "Did you mean 'speedrun-2'"),
        (["study", "--recipe", "own.toml"], "already has your own model"),
        (["study", "--corpus", "missing.txt"], "missing.txt"),
        (["study", "--corpus", "builtin:pros"], "builtin:prose"),
    ]:
        assert words in tinygpt_here("new", *arguments, status=2).stderr
    assert sorted(map(str, Path().rglob("*"))) == ["own.toml", "taken", "taken/sweep.toml"]
    assert Path("taken/sweep.toml").read_text() == "mine"


def test_the_sweep_file_has_the_folders_name_and_finds_the_corpus_from_there(tinygpt_here):
    (text := Path('a "text".txt')).write_text("text")
    files = json.loads(tinygpt_here("new", 'ideas/my "idea"', "--corpus", text, "--json").stdout)
    layer = read_layer(Path(files["sweep"]))
    assert layer.values["name"] == 'my "idea"' and Path(files["model"]).samefile(layer.folder / "model.py")
    assert [(layer.folder / it).samefile(text) for it in layer.values["corpora"]] == [True]


def test_the_page_for_an_agent_names_the_users_store_and_replaces_no_other(tinygpt_here, monkeypatch):
    monkeypatch.delenv("TINYGPT_STORE", raising=False)
    page = Path(json.loads(tinygpt_here("new", "a/b", "--json").stdout)["instructions"]).read_text()
    assert "tinygpt try sweep.toml --store ../../tinygpt-store --json --note" in page
    assert all(f"`{decision}`" in page for decision in get_args(Decision))
    Path("AGENTS.md").write_text("mine")
    assert json.loads(tinygpt_here("new", ".", "--json").stdout)["instructions"] is None
    assert Path("AGENTS.md").read_text() == "mine"
