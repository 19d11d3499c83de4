import numpy as np
import pytest
import torch

from tinygpt.models.build import build_model
from tinygpt.models.gpt.leanexe import LEANEXE_MODEL
from tinygpt.settings.model import ModelSettings

TOKENS = torch.randint(11, (3, 8), generator=torch.Generator().manual_seed(0))
MODERN = {"positions": "rotary", "qk_norm": True, "norm": "rms", "activation": "relu-squared", "biases": "none"}


def build(dtype=torch.float64, **options):
    settings = ModelSettings(**{"width": 16, "heads": 2, "init_scale": 0.3} | options)
    return build_model(settings, 11, 8, dtype, torch.Generator().manual_seed(0))


def activations(model, tokens=TOKENS):
    seen = {}
    with torch.no_grad():
        model(tokens, seen.__setitem__)
    return seen


def test_a_reshaped_leanexe_names_its_activations_by_layer():
    original = list(activations(build(**LEANEXE_MODEL.model_dump())))
    model = build(**LEANEXE_MODEL.model_dump() | {"width": 12, "layers": 2, "heads": 3})
    per_layer = [f"layer{i}.{name}" for i in range(2) for name in original[1:-3]]
    assert list(activations(model)) == [original[0], *per_layer, *original[-3:]]
    assert model.blocks[0].expand.weight.shape == (24, 12)


def test_rotary_scores_depend_on_distance_alone():
    scores = activations(build(**MODERN), torch.full((1, 8), 3))["layer0.scores"]
    torch.testing.assert_close(scores[..., 1:, 1:], scores[..., :-1, :-1])
    assert not torch.allclose(scores[..., 5, 0], scores[..., 5, 1])


def test_the_modern_options_do_what_they_say():
    seen = activations(build(**MODERN))
    for name in ("layer1.query", "layer1.key", "layer1.norm2"):
        np.testing.assert_allclose(seen[name].square().mean(-1), 1, atol=1e-3)
    torch.testing.assert_close(seen["layer0.relu_output"], seen["layer0.relu_input"].clamp(min=0) ** 2)


@pytest.mark.parametrize("place", ["all", "attention"])
def test_dropout_follows_the_global_generator_and_only_trains(place):
    model = build(dropout=0.5, dropout_on=place)

    def logits(seed):
        torch.manual_seed(seed)
        return model(TOKENS)

    assert torch.equal(logits(1), logits(1))
    assert not torch.equal(logits(1), logits(2))
    assert bool((activations(model)["embedding"] == 0).any()) == (place == "all")
    assert torch.equal(model.eval()(TOKENS), build()(TOKENS))


@pytest.mark.parametrize("options", [{}, MODERN, {"kind": "bdh", "neuron_ratio": 4, "tile": 3, "alibi": True}], ids=str)
class TestFastPaths:
    def test_bfloat16_with_muon(self, options):
        model = build(torch.float32, **options)
        before = [matrix.clone() for matrix in model.block_matrices()]
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(TOKENS)
        assert logits.dtype == torch.bfloat16
        assert (logits - model(TOKENS)).norm() < 0.05 * logits.norm()
        logits.square().mean().backward()
        torch.optim.Muon(model.block_matrices()).step()
        assert len(before) == (3 if "kind" in options else 8)
        assert not any(map(torch.equal, before, model.block_matrices()))

    def test_compiles_as_one_graph(self, options):
        model = build(**options)
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(TOKENS), model(TOKENS))

    def test_runs_on_another_device_without_reading_a_value(self, options):
        model = build(torch.float32, **options).to("meta")
        model(TOKENS.to("meta")).sum().backward()
        assert all(parameter.grad.is_meta for parameter in model.parameters())
