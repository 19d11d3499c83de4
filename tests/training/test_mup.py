"""muP: the coordinate check, the weight decay that it misses, the base width's bits, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cli.test_new import built_in_name
from tinygpt.data.reading.builtin import NAMED
from tinygpt.engines.registry import make_engine
from tinygpt.models.build import restore_model
from tinygpt.models.mup import rate_factors
from tinygpt.models.source import model_source
from tinygpt.own_code.measuring import measure
from tinygpt.own_code.sizes import known_sizes
from tinygpt.system.errors import InputError
from tinygpt.training.schedules import learning_rates

TOKENS = np.frombuffer(NAMED["builtin:prose"]()[:20_000], np.uint8) % 128
SMALL = "context=16 training.batch_size=4 precision=float32 model.layers=1 model.heads=2"
GPT_2 = "recipe=nanogpt-cpu model.init_scale=0.2 model.biases=all"  # tied, and large enough to show a wrong start
LOCAL = "model.previous_token=true model.hashed_pairs=2 model.convolution=4"
MODERN = "recipe=speedrun-2 model.residual_init=plain model.head_init=plain model.token_std=none"


def activations(settings, weights):
    seen, model = {}, restore_model(settings.model, 128, 16, weights)
    with torch.no_grad():
        model(torch.tensor(TOKENS[:256], dtype=torch.long).view(16, 16), seen.__setitem__)
    return {name: it for name, it in seen.items() if "variance" not in name}


def coordinates(settings):
    """Each activation's mean size after ten updates, and that of its change."""
    engine = make_engine(settings, 128, 0)
    before = activations(settings, engine.weights())
    engine.advance(TOKENS, np.full(10, settings.optimizer.learning_rate))
    after = activations(settings, engine.weights())
    del after["layer0.scores"]  # The random part of a score is meant to shrink, so they have a test of their own.
    return np.array([[it.abs().mean(), (it - before[name]).abs().mean()] for name, it in after.items()])


@pytest.mark.parametrize(
    ("changes", "wide"),
    [
        (f"{GPT_2} engine=fused optimizer.kind=adamw", ""),
        (f"{GPT_2} engine=torch optimizer.kind=muon", ""),
        (f"{MODERN} engine=fused optimizer.kind=muon", ""),
        (f"{MODERN} engine=torch optimizer.kind=adamw", ""),
        (f"{MODERN} {LOCAL} engine=fused optimizer.kind=adamw", ""),
        (f"{MODERN} engine=fused optimizer.kind=adamw", "model.heads=16"),
        (f'{MODERN} engine=fused optimizer.groups.all.match=["token","head"] optimizer.groups.all.muon=true', ""),
    ],
)
def test_the_coordinate_check(resolved, changes, wide):
    rates = "optimizer.learning_rate=0.02 optimizer.muon_learning_rate=0.05"
    narrow = coordinates(resolved(changes, SMALL, rates, "model.width=32"))
    plain, mup = (
        np.abs(np.log2(coordinates(resolved(changes, SMALL, rates, f"model.width=256 {wide} {base}")) / narrow)).max()
        for base in ("", "model.base_width=32 model.base_heads=2")
    )
    assert mup < 1 < plain  # Over three doublings of the width, nothing doubles or halves.


@pytest.mark.parametrize(("changes", "divisor"), [("", 16), ("model.heads=8 model.base_heads=2", 4)])
def test_scores_are_divided_by_the_heads_width_over_the_root_of_the_base_models(resolved, changes, divisor):
    settings = resolved(GPT_2, SMALL, f"engine=torch model.base_width=32 model.width=128 {changes}")
    seen = activations(settings, make_engine(settings, 128, 0).weights())
    torch.testing.assert_close(seen["layer0.scores"], seen["layer0.query"] @ seen["layer0.key"].mT / divisor)


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_decay_takes_the_same_share_of_each_weight_at_every_width(resolved, engine, kind):
    def first_update(decay, own_decay):
        group = f"optimizer.groups.own.match=*qkv.weight optimizer.groups.own.weight_decay={own_decay}"
        optimizer = f"optimizer.kind={kind} optimizer.weight_decay={decay} optimizer.muon_learning_rate=0.001 {group}"
        trained = make_engine(
            resolved(GPT_2, SMALL, f"engine={engine} model.base_width=8 model.width=32", optimizer), 128, 0
        )
        before = trained.weights()
        trained.advance(TOKENS, np.full(1, 0.01))
        return before, trained.weights()

    (before, without), (_, decayed) = first_update(0, 0), first_update(2, 5)
    for name, weight in before.items():
        share = 0.01 * (5 if name.endswith("qkv.weight") else 2 if weight.ndim == 2 else 0)
        np.testing.assert_allclose(without[name] - decayed[name], share * weight, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize(
    "recipe", [f"{GPT_2} {SMALL} model.width=12", f"{MODERN} {SMALL} model.width=12", "recipe=leanexe"]
)
def test_nothing_changes_at_the_base_width(resolved, engine, recipe):
    def trained(settings):
        (it := make_engine(settings, 256, 0)).advance(TOKENS, np.full(3, 0.01))
        return {name: weight.tobytes() for name, weight in it.weights().items()}, it.ranges(
            TOKENS[None, : settings.context]
        )

    plain = resolved(recipe, f"engine={engine}")
    assert trained(plain) == trained(resolved(recipe, f"engine={engine} model.base_width={plain.model.width}"))


def test_noam_takes_the_base_width(resolved):
    base, wide = (resolved(MODERN, "optimizer.schedule=noam", it) for it in ("", "model.width=64 model.base_width=32"))
    assert learning_rates(base, 9, 0, 9).tolist() == learning_rates(wide, 9, 0, 9).tolist()


def test_describe_shows_the_rates_and_a_group_multiplies_them(tinygpt_here):
    changes = ["model.width=128", "model.base_width=32", "optimizer.learning_rate=0.1"]
    changes += [f"optimizer.groups.g.{it}" for it in ("match=*.0.qkv.*", "muon=false", "rate=3")]
    done = tinygpt_here("describe", "--recipe=speedrun-2", "--json", *(f"--set={it}" for it in changes))
    rows = {row["name"]: (row["learning_rate"], row["weight_decay"]) for row in json.loads(done.stdout)["updates"]}
    assert rows["blocks.0.qkv.weight"] == (0.075, 0.08)
    assert rows["blocks.1.qkv.weight"] == rows["blocks.1.contract.weight"] == (0.04, 0.02)
    assert rows["token"] == rows["head"] == (0.1, 0.02)


def measured_here(settings):
    """The settings, with their model measured in this process, which is quicker."""
    for model in (settings.model, settings.model.base_model):
        known_sizes[model.factory, 128, 16] = measure(model.factory, 128, 16)
    return settings


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_written_model_trains_as_the_built_in_one(resolved, tmp_path, engine):
    (file := tmp_path / "model.py").write_text(model_source(resolved(GPT_2, SMALL, "model.width=8").model))
    shared = f"engine={engine} model.base_width=8 optimizer.epsilon=1e-4"
    own = measured_here(resolved(GPT_2, SMALL, f"{shared} model.kind={file}:Net model.options.width=32"))
    ours, theirs = make_engine(own, 128, 0), make_engine(resolved(GPT_2, SMALL, f"{shared} model.width=32"), 128, 0)
    theirs.load_weights({built_in_name(name): it for name, it in ours.weights().items() if name != "head.weight"})
    losses = [it.advance(TOKENS, np.full(5, 0.02)).losses for it in (ours, theirs)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


UNEVEN = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, vocabulary, context, width, base_width=None):
        super().__init__(nn.Embedding(vocabulary, width), nn.Linear(width, 4), nn.Linear(4, width), Mix(width))
        self.extend(nn.Linear(width, width) for _ in range(width // 64))
        self.append(nn.Linear(width, vocabulary))

class Mix(nn.Conv1d):
    def __init__(self, width):
        super().__init__(width, width, 1)

    def forward(self, x):
        return super().forward(x.mT).mT
"""


def test_each_parameter_of_a_users_model_gets_the_rate_of_its_own_shape(resolved, tmp_path):
    (file := tmp_path / "model.py").write_text(UNEVEN)

    def factors(width):
        settings = resolved(f"model.kind={file}:Net model.base_width=8 model.options.width={width}")
        return rate_factors(measured_here(settings).model, 128, 16)

    assert factors(8) == {}
    assert factors(32) == {"0.weight": (1, 2), "1.weight": (0.25, 0.5), "3.weight": (0.25, 1), "4.weight": (1, 2)}
    with pytest.raises(InputError, match=r"has no such 5\.weight at model\.base_width = 8"):
        factors(64)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("recipe=bdh-small", "model.base_width can be set only where model.kind is 'gpt'"),
        ("model.base_width=none model.base_heads=2", "model.base_heads needs model.base_width"),
        ("optimizer.kind=adam", "Set optimizer.kind=adamw"),
        ("optimizer.kind=torch.optim:SGD", "that of torch.optim:SGD is unknown"),
        ("model.kind=net.py:Net", "it has no argument base_width"),
    ],
)
def test_what_cannot_follow_mup_is_refused(tinygpt_here, changes, message):
    Path("net.py").write_text("def Net(vocabulary, context, **options): ...")
    assignments = f"recipe=nanogpt-cpu {SMALL} engine=torch model.width=16 model.base_width=8 {changes}".split()
    assert message in tinygpt_here("describe", *(f"--set={it}" for it in assignments), status=2).stderr
