"""Losses, gradients, ranges and Adam against a plain PyTorch model and its autograd."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tinygpt.engines.fused.leanexe.engine import LeanexeKernel
from tinygpt.engines.fused.twister import Twister


def activations(w, inputs):
    batch, context = inputs.shape
    a = {}

    def norm(name, x):
        a[f"{name}_variance"] = x.var(-1, correction=0)
        a[name] = functional.layer_norm(x, (4,), w[f"{name}_scale"], w[f"{name}_bias"])

    a["embedding"] = w["token"][inputs] + w["position"]
    norm("norm1", a["embedding"])
    a.update({name: a["norm1"] @ w[name] for name in ("query", "key", "value")})
    q, k, v = (a[name].view(batch, context, 2, 2).transpose(1, 2) for name in ("query", "key", "value"))
    a["scores"] = q @ k.transpose(2, 3) / math.sqrt(2)
    later = torch.ones(context, context, dtype=torch.bool).triu(1)
    a["attended"] = (a["scores"].masked_fill(later, -math.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)
    a["residual1"] = a["embedding"] + a["attended"] @ w["attention"] + w["attention_bias"]
    norm("norm2", a["residual1"])
    a["gelu_input"] = a["norm2"] @ w["expand"] + w["expand_bias"]
    a["gelu_output"] = functional.gelu(a["gelu_input"], approximate="tanh")
    a["residual2"] = a["residual1"] + a["gelu_output"] @ w["contract"] + w["contract_bias"]
    norm("norm_final", a["residual2"])
    a["logits"] = a["norm_final"] @ w["head"] + w["head_bias"]
    return a


def token_losses(w, text, starts):
    windows = torch.tensor(text[starts[:, None] + np.arange(len(w["position"]) + 1)]).long()
    logits = activations(w, windows[:, :-1])["logits"]
    return functional.cross_entropy(logits.transpose(1, 2), windows[:, 1:], reduction="none")


def as_leaves(weights):
    return {name: torch.tensor(tensor, requires_grad=True) for name, tensor in weights.items()}


def assert_close(found, expected, name, scale=None):
    scale = np.abs(expected).max() if scale is None else scale
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10 * scale, err_msg=name)


@settings(max_examples=80)
@given(
    context=st.integers(1, 40),
    batch_size=st.integers(1, 35),
    seed=st.integers(0, 2**32),
    # These take the scores, GELU's exponent and the logits beyond what exp2 can take unguarded.
    enlarged=st.sets(st.sampled_from(["query", "expand", "head"])),
)
@example(context=1024, batch_size=2, seed=0, enlarged=set())
@example(context=1023, batch_size=1, seed=1, enlarged={"query"})
@example(context=3, batch_size=1000, seed=2, enlarged=set())
@example(context=2, batch_size=301, seed=3, enlarged={"query", "expand", "head"})
def test_random_models_match(text, context, batch_size, seed, enlarged):
    random = np.random.default_rng(seed)
    engine = LeanexeKernel(context=context, batch_size=batch_size, seed=seed)
    weights = {n: random.normal(0, 300 if n in enlarged else 0.7, w.shape) for n, w in engine.weights().items()}
    engine.load_weights(weights)
    starts = random.integers(len(text) - context, size=batch_size)
    leaves = as_leaves(weights)
    expected = token_losses(leaves, text, starts)
    expected.mean().backward()

    assert_close(engine.token_losses(text, starts), expected.detach().numpy(), "token losses")
    assert_close(engine.loss(text, starts), expected.mean().item(), "loss")
    loss, gradients = engine.gradients(text, starts)
    assert_close(loss, expected.mean().item(), "training loss")
    # A gradient that cancels to nothing, as the query's does at context 1, keeps the rounding of the others' size.
    largest = max(leaf.grad.abs().max().item() for leaf in leaves.values())
    for name, leaf in leaves.items():
        assert_close(gradients[name], leaf.grad.numpy(), name, max(leaf.grad.abs().max().item(), largest / 100))

    inputs = text[starts[:, None] + np.arange(context)]
    ranges, seen = engine.ranges(inputs), activations(leaves, torch.tensor(inputs).long())
    assert list(ranges) == list(seen)
    for name, activation in seen.items():
        assert_close(ranges[name], [activation.min().item(), activation.max().item()], name)


def test_steps_match_adam_with_other_settings_and_a_schedule(text):
    context, batch_size, rates = 6, 11, np.linspace(0.01, 0.0, 12)
    engine = LeanexeKernel(context=context, batch_size=batch_size, seed=5, beta1=0.8, beta2=0.95, epsilon=1e-6)
    leaves, stream = as_leaves(engine.weights()), Twister(0)
    stream.restore(engine.state()["random/twister"])
    optimizer = torch.optim.Adam(leaves.values(), betas=(0.8, 0.95), eps=1e-6)
    losses = []
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = token_losses(leaves, text, stream.randint(len(text) - context, batch_size)).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert_close(engine.advance(text, rates), losses, "losses")
    for name, tensor in engine.weights().items():
        assert_close(tensor, leaves[name].detach().numpy(), name)


@pytest.mark.parametrize("name", LeanexeKernel(context=1, batch_size=1, seed=0).weights())
def test_one_nan_reaches_the_loss_and_the_same_ranges(text, name):
    engine, starts = LeanexeKernel(context=5, batch_size=3, seed=1), np.arange(0, 110, 10)
    weights = engine.weights()
    weights[name].flat[4 * ord("e") if name == "token" else -1] = math.nan
    engine.load_weights(weights)
    inputs = text[starts[:, None] + np.arange(5)]
    seen = activations(as_leaves(weights), torch.tensor(inputs).long())

    assert math.isnan(engine.loss(text, starts))
    assert math.isnan(engine.gradients(text, starts)[0])
    for key, extremes in engine.ranges(inputs).items():
        assert np.isnan(extremes).tolist() == [seen[key].isnan().any().item()] * 2, key
