"""BDH against its equations, written out token by token."""

import math

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tinygpt.models.bdh.attention import RecurrentAttention, TiledAttention
from tinygpt.models.build import build_model
from tinygpt.settings.model import ModelSettings

TOKENS = torch.randint(11, (2, 14), generator=torch.Generator().manual_seed(0))


def build(context=14, **options):
    settings = ModelSettings(kind="bdh", width=6, heads=2, neuron_ratio=4, init_scale=0.5, rotary_base=65536, **options)
    return build_model(settings, 11, context, torch.float64, torch.Generator().manual_seed(0))


def by_the_equations(model, tokens, window=None):
    """The logits, and each layer's share of active neurons."""
    s, weights = model.settings, {name: values.numpy() for name, values in model.state_dict().items()}
    heads, size, length = s.heads, s.neurons, len(tokens)
    encoder, encoder_v = (weights[name].reshape(heads, size, -1) for name in ("encoder", "encoder_v"))
    slopes = s.alibi_slopes or [2 ** (-h / heads) * s.alibi for h in range(heads)]
    alive = [not s.active_neuron_blocks or n // s.neuron_block in s.active_neuron_blocks for n in range(size)]
    angles = np.outer(np.arange(length), 65536.0 ** (-np.arange(0, size, 2) / size))

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def fire(z):
        return np.maximum(z - s.threshold, 0) * alive

    x, shares = norm(weights["token"][tokens]), []
    for _ in range(s.layers):
        gated, active = [], []
        for h in range(heads):
            a = fire(x @ encoder[h].T)
            q = np.empty_like(a)
            q[:, 0::2] = a[:, 0::2] * np.cos(angles) - a[:, 1::2] * np.sin(angles)
            q[:, 1::2] = a[:, 1::2] * np.cos(angles) + a[:, 0::2] * np.sin(angles)
            read = np.zeros_like(x)
            for t in range(length):
                for past in range(max(0, t - window + 1) if window else 0, t):
                    if not s.active_tiles or (t // s.tile, past // s.tile) in s.active_tiles:
                        read[t] += np.exp(-slopes[h] * (t - past)) * (q[t] @ q[past]) * x[past]
            gated.append(a * fire(norm(read) @ encoder_v[h].T))
            active.append(a > 0)
        x = norm(x + norm(np.concatenate(gated, axis=1) @ weights["decoder"].T))
        shares.append(np.mean(active))
    return x @ weights["head"].T, shares


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tile": 4},
        {"tile": 4, "alibi": True},
        {"tile": 2, "alibi": True, "alibi_slopes": [7, 9]},
        {"threshold": 0.3, "layers": 3},
        {"tile": 4, "active_tiles": [[0, 0], [2, 0], [2, 2], [3, 1]]},
        {"neuron_block": 8, "active_neuron_blocks": [1], "threshold": -0.2},
        {"neuron_block": 2, "active_neuron_blocks": [5, 0, 2, 2]},
    ],
    ids=str,
)
def test_the_logits_and_active_shares_follow_the_equations(options):
    model, seen = build(**options), {}
    with torch.no_grad():
        logits = model(TOKENS, seen.__setitem__)
    for row, tokens in enumerate(TOKENS.numpy()):
        expected, shares = by_the_equations(model, tokens)
        np.testing.assert_allclose(logits[row], expected, rtol=0, atol=1e-10)
        assert [seen[f"layer{i}.active_share"][row] for i in range(len(shares))] == pytest.approx(shares)
    assert not seen["layer0.scores"].triu().any()


@pytest.mark.parametrize("window", [1, 3, 6])
def test_a_sliding_cache_keeps_positions_advancing(window):
    model = build(context=4, alibi=True)
    read, _ = model.reader(window)
    with torch.no_grad():
        logits = [read(piece)[0] for piece in TOKENS[:1].split([6, *[1] * 8], dim=1)]
    np.testing.assert_allclose(np.stack(logits), by_the_equations(model, TOKENS[0].numpy(), window)[0][5:], atol=1e-10)


def test_tiles_give_the_plain_gradients():
    plain, tiled = build(alibi=True), build(alibi=True, tile=4)
    for model in (plain, tiled):
        model(TOKENS).square().sum().backward()
    torch.testing.assert_close([p.grad for p in tiled.parameters()], [p.grad for p in plain.parameters()])


def test_sparse_tiles_have_the_gradient_of_their_result():
    model = build(tile=4, active_tiles=[[0, 0], [2, 0], [2, 2], [3, 1], [3, 2]], alibi=True)
    q, x = (torch.rand(*shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 2, 14, 3), (2, 14, 2)))
    assert torch.autograd.gradcheck(TiledAttention(model.settings, model.decay, 14), (q, x, 0))


def flops(work):
    def baddbmm_flops(_, left, right, **__):
        return 2 * math.prod(left) * right[-1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.baddbmm_: baddbmm_flops}) as counter:
        work()
    return counter.get_total_flops()


def test_what_is_left_out_is_not_computed_forward_or_backward():
    tokens = torch.zeros(1, 64, dtype=torch.long)
    diagonal = {"tile": 8, "active_tiles": [[i, i] for i in range(8)]}
    plain, tiled, sparse, sparser = (
        flops(lambda options=options: build(64, **options)(tokens).sum().backward())
        for options in ({}, {"tile": 8}, diagonal, diagonal | {"neuron_block": 4, "active_neuron_blocks": [1]})
    )
    one_tile = 3 * 2 * 2 * 2 * 8 * 8 * (12 + 6)  # passes, layers, heads, FLOPs per product, scores, neurons + width
    assert (plain - tiled, tiled - sparse) == (28 * one_tile, 28 * one_tile)
    assert sparser < sparse / 2


def test_the_recurrent_form_takes_constant_memory_and_work():
    attend = RecurrentAttention(build().decay)
    q, x = torch.rand(2, 1, 1, 12, dtype=torch.float64), torch.rand(1, 1, 6, dtype=torch.float64)
    work = {flops(lambda position=position: attend(q, x, position)) for position in range(20)}
    assert len(work) == 1
    assert [values.shape for values in vars(attend).values() if torch.is_tensor(values)] == [(2, 1, 12, 6)]


def test_dropout_only_trains():
    model = build(dropout=0.5)
    assert not torch.equal(model(TOKENS), model(TOKENS))
    assert torch.equal(model.eval()(TOKENS), build()(TOKENS))
