"""Initial weights, scores, gradients and whole updates against the torch engine, over random shapes and options.

The reference runs in float64, so each tolerance bounds the kernel's own float32 rounding.
"""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tinygpt.data.windows import gather
from tinygpt.engines.fused.gpt.engine import GPTEngine
from tinygpt.engines.pytorch.engine import TorchEngine
from tinygpt.settings.run import Settings


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def runs(draw):
    """Settings and a vocabulary."""
    heads, tied, positions = draw(st.integers(1, 3)), draw(st.booleans()), draw(one_of("learned", "rotary"))
    head_width = 2 * draw(st.integers(2, 18)) - (positions == "learned" and draw(st.booleans()))
    model = {"width": heads * head_width, "heads": heads, "tied_head": tied, "positions": positions}
    options = {
        "layers": st.integers(1, 3),
        "base_width": one_of(None, None, 2, 3),  # One above the width would magnify the rounding.
        "previous_token": st.booleans(),
        "hashed_pairs": one_of(0, 1, 5),
        "convolution": one_of(0, 1, 4, 16),
        "qk_norm": st.booleans(),
        "norm": one_of("layer", "rms"),
        "norm_epsilon": one_of(1e-5, 1e-2),
        "rotary_base": one_of(10, 10_000),
        "feedforward": one_of("mlp", "mlp", "linear", "swiglu"),
        "feedforward_ratio": one_of(0.4, 1, 2.7, 4),
        "activation": one_of("gelu-tanh", "gelu", "relu", "relu-squared"),
        "biases": one_of("all", "except-qkv", "none"),
        "head_bias": st.booleans(),
        "init": one_of("normal", "scaled-normal", "lecun", "xavier"),
        "token_std": one_of(None, 0.5),
        "position_std": one_of(None, 0.1),
        "residual_init": one_of("plain", "scaled", "zero"),
        "head_init": one_of("plain") if tied else one_of("plain", "zero"),
    }
    optimizer = {
        "kind": one_of("adam", "adamw", "muon"),
        "beta1": one_of(0.0, 0.9),
        "beta2": one_of(0.9, 0.999),
        "weight_decay": one_of(0.0, 0.3),
        "decayed": one_of("all", "matrices"),
        "clip": one_of(None, 0.3, 100.0),
        "muon_momentum": one_of(0.5, 0.95),
        "muon_learning_rate": one_of(1e-3, 3e-3),
        # Adam scales any gradient above epsilon to a full step, even one that is only rounding, like the keys' bias's.
        "epsilon": one_of(1e-3, 1e-2),
    }
    training = {
        "batch_size": st.integers(1, 9),
        "batches": one_of("random", "sequential"),
        "streams": one_of("single", "separate"),
    }
    run = Settings(
        context=draw(st.integers(1, 20) | st.integers(21, 140)),
        seed=draw(st.integers(0, 2**40)),
        model=model | draw(st.fixed_dictionaries(options)),
        optimizer=draw(st.fixed_dictionaries(optimizer)),
        training=draw(st.fixed_dictionaries(training)),
    )
    return run, draw(st.integers(2, 70) | one_of(256, 700))


def both_engines(run, vocabulary):
    exact = run.model_copy(update={"precision": "float64"})
    return GPTEngine(run, vocabulary, run.seed), TorchEngine(exact, vocabulary, run.seed, lambda: None)


def with_random_weights(run, vocabulary):
    """Both engines, with every weight, bias and scale random, so that each one matters; and a text of 11 windows."""
    ours, theirs = both_engines(run, vocabulary)
    random = np.random.default_rng(run.seed)
    weights = {
        name: random.normal(1.0 * ("norm" in name and name.endswith("weight")), max(w.shape[-1], 9) ** -0.5, w.shape)
        for name, w in ours.weights().items()
    }
    ours.load_weights(weights)
    theirs.load_weights(ours.weights())
    return ours, theirs, random.integers(vocabulary, size=11 * run.context + 1).astype(np.min_scalar_type(vocabulary))


def norm(arrays):
    return np.sqrt(sum(np.square(array).sum() for array in arrays))


def assert_each_close(found, expected, share):
    """Each tensor within a share of its own norm. One that is almost zero is held to the norm of them all instead."""
    assert found.keys() == expected.keys()
    floor = 0.02 * norm(expected.values())
    for name, tensor in expected.items():
        assert found[name].shape == tensor.shape
        assert norm([found[name] - tensor]) <= share * max(norm([tensor]), floor), name


TINY = {"width": 3, "heads": 1}  # its matrices have under 16 numbers, which PyTorch draws in another way


@settings(max_examples=60)
@given(runs())
@example((Settings(context=3, model=TINY), 3))
@example((Settings(context=5, model=TINY | {"init": "lecun", "layers": 9}, training={"streams": "single"}), 7))
def test_a_seed_gives_the_same_initial_weights(case):
    found, expected = (engine.weights() for engine in both_engines(*case))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, rtol=2.0**-24, atol=1e-15, err_msg=name)


@settings(max_examples=80)
@given(runs())
@example((Settings(context=300, model={"width": 272, "heads": 1, "layers": 1}, training={"batch_size": 2}), 50))
@example((Settings(context=5, model={"width": 8, "head_bias": True}), 50_257))
def test_losses_logits_ranges_and_gradients(case):
    ours, theirs, tokens = with_random_weights(*case)
    context = case[0].context
    starts = np.arange(case[0].training.batch_size % 7 + 1) * context
    windows = gather(tokens, starts, context + 1)
    inputs = windows[:, :-1]
    np.testing.assert_allclose(ours.token_losses(tokens, starts), theirs.token_losses(tokens, starts), atol=5e-5)
    assert ours.loss(tokens, starts) == pytest.approx(theirs.loss(tokens, starts), abs=1e-5)
    short, first = inputs[:, : (context + 1) // 2], context // 4
    np.testing.assert_allclose(ours.logits(short, first), theirs.logits(short, first), atol=5e-5)
    found, expected = ours.ranges(inputs), theirs.ranges(inputs)
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()), rtol=5e-5, atol=5e-5)

    ids = torch.tensor(windows.astype(np.int64))
    loss = functional.cross_entropy(theirs.model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    [found_loss], gradients = ours.gradients(tokens, starts)
    assert found_loss == pytest.approx(loss.item(), abs=1e-5)
    assert_each_close(gradients, {name: p.grad.numpy() for name, p in theirs.model.named_parameters()}, 5e-5)


GROUPED = {
    "kind": "muon",
    "epsilon": 1e-3,
    "groups": {
        "tables": {"match": ["token", "position"], "rate": 0.5, "weight_decay": 2.0, "muon": True},
        "queries": {"match": "*.qkv.*", "rate": 4.0, "weight_decay": 3.0, "muon": False},
    },
}


@settings(max_examples=70)
@given(runs())
@example((Settings(model={"width": 136, "layers": 1}, optimizer={"kind": "muon", "epsilon": 1e-3}, context=2), 9))
@example((Settings(model={"width": 24, "layers": 1}, optimizer=GROUPED, context=5), 300))
@example((Settings(model={"width": 40, "layers": 1, "tied_head": False}, optimizer=GROUPED, context=5), 30))
def test_whole_updates(case):
    ours, theirs, tokens = with_random_weights(*case)
    before, rates = theirs.weights(), np.array([1e-3, 3e-3, 2e-3])
    found, expected = (engine.advance(tokens, rates) for engine in (ours, theirs))
    assert found.windows.tolist() == expected.windows.tolist()
    np.testing.assert_allclose(found.losses, expected.losses, atol=1e-4)
    np.testing.assert_allclose(found.metrics["gradient_norm"], expected.metrics["gradient_norm"], rtol=1e-3, atol=1e-6)

    def changes(engine):
        return {name: tensor - before[name] for name, tensor in engine.weights().items()}

    def moments(engine, kinds):
        return {name: array for name, array in engine.state().items() if name.startswith(kinds)}

    assert_each_close(changes(ours), changes(theirs), 2e-3)
    for kinds in [("optimizer/first_moment", "optimizer/momentum"), "optimizer/second_moment", "optimizer/steps"]:
        assert_each_close(moments(ours, kinds), moments(theirs, kinds), 1e-3)


@pytest.mark.parametrize("scale", [6, 100, 1e4])
def test_logits_far_above_the_targets_do_not_overflow(scale):
    ours, theirs, tokens = with_random_weights(Settings(context=9, model={"width": 16, "tied_head": False}), 40)
    weights, starts = ours.weights(), np.arange(30)
    for engine in (ours, theirs):
        engine.load_weights(weights | {"head": weights["head"] * scale})
    expected = theirs.token_losses(tokens, starts)
    assert expected.max() > 21
    np.testing.assert_allclose(ours.token_losses(tokens, starts), expected, atol=1e-5 * scale)


@pytest.mark.parametrize("dropout_on", ["all", "attention"])
def test_dropout_spreads_the_loss_as_pytorchs_does(dropout_on):
    model = {"width": 16, "heads": 2, "dropout": 0.3, "dropout_on": dropout_on}
    run = Settings(context=8, model=model, training={"batch_size": 11, "batches": "sequential"})
    *engines, tokens = with_random_weights(run, 13)
    steps = 600  # all on the same batch and the same weights
    found, expected = (engine.advance(tokens, np.zeros(steps))[0] for engine in engines)
    assert abs(found.mean() - expected.mean()) < 4 * expected.std() * (2 / steps) ** 0.5
    assert found.std() == pytest.approx(expected.std(), rel=0.15)
    starts = np.arange(5)
    assert engines[0].loss(tokens, starts) == pytest.approx(engines[1].loss(tokens, starts), abs=1e-5)


@pytest.mark.parametrize("context", [5, 70])
def test_gradients_under_dropout_match_finite_differences(context):
    run = Settings(context=context, model={"width": 12, "heads": 2, "dropout": 0.4}, training={"batch_size": 3})
    engine, _, tokens = with_random_weights(run, 13)
    starts, weights = np.arange(20), engine.weights()
    _, gradients = engine.gradients(tokens, starts)

    def loss_after(name, move):
        engine.load_weights(weights | {name: weights[name] + move})
        return engine.gradients(tokens, starts)[0][0]

    for name, gradient in gradients.items():
        length = norm([gradient])
        move = 0.01 * gradient / length
        assert (loss_after(name, move) - loss_after(name, -move)) / 0.02 == pytest.approx(length, rel=5e-3), name
