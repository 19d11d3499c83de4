"""The ideas in `examples/ideas`: the optimizer is the built-in `muon`, and each option does something."""

import numpy as np
import pytest

from tests.conftest import ROOT
from tinygpt.engines.registry import make_engine

IDEAS = ROOT / "examples/ideas"
OWN = f"optimizer.kind={IDEAS}/updates.py:Muon"
TOKENS = np.random.default_rng(0).integers(11, size=200).astype(np.uint8)


@pytest.fixture
def trained(settings_of):
    """The head after a few steps, in which every parameter must have moved."""

    def train(changes=""):
        settings = settings_of(f"model.kind={IDEAS}/model.py:Net model.options.width=8 {changes}", "speedrun-2")
        engine = make_engine(settings, 11, 0)
        before = engine.weights()
        engine.advance(TOKENS, np.full(6, settings.optimizer.learning_rate))
        after = engine.weights()
        assert not [name for name in before if np.array_equal(before[name], after[name])]
        return after["head.weight"]

    return train


def test_the_optimizer_without_options_is_the_built_in_muon(trained):
    np.testing.assert_allclose(trained(OWN), trained(), atol=1e-5)


@pytest.mark.parametrize("option", ["cautious=true", "average=0.9"])
def test_each_option_of_the_optimizer_changes_the_result(trained, option):
    assert abs(trained(f"{OWN} optimizer.options.{option}") - trained(OWN)).max() > 1e-4


@pytest.mark.parametrize(
    "option", ["previous_token=true", "pairs=5", "value_embeddings=true", "shortcut=true", "taps=4", "logit_cap=2"]
)
def test_each_option_of_the_model_changes_the_result(trained, option):
    assert abs(trained(f"model.options.{option}") - trained()).max() > 1e-4
