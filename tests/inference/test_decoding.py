"""For every model and option: no position sees the future, and generation equals the full pass."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tinygpt.api.load import TrainedModel
from tinygpt.data.tokenizing.tokenizers import CharacterTokenizer
from tinygpt.inference.decoder import Decoder
from tinygpt.inference.sampling import draw
from tinygpt.settings.model import ModelSettings
from tinygpt.system.errors import TinyGPTError

CONTEXT = 7
SEVEN_TOKENS = CharacterTokenizer("abcdefg")


def one_of(*values):
    return st.sampled_from(values)


COMMON = {
    "width": one_of(4, 8, 12),
    "layers": one_of(1, 2, 3),
    "heads": one_of(1, 2),
    "dropout": one_of(0, 0.3),
    "norm_epsilon": one_of(1e-5, 1e-2),
    "rotary_base": one_of(10, 65536),
}
GPT = {
    "positions": one_of("learned", "rotary"),
    "previous_token": st.booleans(),
    "hashed_pairs": one_of(0, 3),
    "convolution": one_of(0, 1, 4),
    "base_width": one_of(None, 2),
    "qk_norm": st.booleans(),
    "norm": one_of("layer", "rms"),
    "feedforward": one_of("mlp", "linear", "swiglu"),
    "feedforward_ratio": one_of(0.5, 2, 4),
    "activation": one_of("gelu-tanh", "gelu", "relu", "relu-squared"),
    "biases": one_of("all", "except-qkv", "none"),
    "tied_head": st.booleans(),
    "head_bias": st.booleans(),
    "dropout_on": one_of("all", "attention"),
}
BDH = {
    "kind": st.just("bdh"),
    "neuron_ratio": one_of(6, 8),
    "threshold": one_of(0, 0.2, -0.2),
    "alibi": st.booleans(),
    "alibi_slopes": st.none() | st.lists(one_of(0.0, 0.1, 1.0, 20.0), min_size=2, max_size=2),
    "tile": one_of(None, 1, 2, 3, 64),
    "active_tiles": st.none() | st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1),
    "neuron_block": one_of(2, 4),
    "active_neuron_blocks": st.none() | st.lists(st.integers(0, 2), min_size=1),
}


def consistent(options):
    slopes, tiles = options["alibi"] and options["alibi_slopes"], options["tile"] and options["active_tiles"]
    return options | {
        "alibi_slopes": slopes[: options["heads"]] if slopes else None,
        "active_tiles": [sorted(tile, reverse=True) for tile in tiles] if tiles else None,
    }


MODELS = st.fixed_dictionaries(COMMON | GPT) | st.fixed_dictionaries(COMMON | BDH).map(consistent)


def texts(shortest, longest):
    return st.lists(st.integers(0, 6), min_size=shortest, max_size=longest)


def test_the_properties_cover_every_option_of_a_trained_model():
    initialisation = {"init", "init_scale", "token_std", "position_std", "residual_init", "head_init"}
    assert set(ModelSettings.model_fields) == {*COMMON, *GPT, *BDH, *initialisation, "base_heads", "code", "options"}


@settings(max_examples=200)
@given(options=MODELS, tokens=texts(CONTEXT, CONTEXT), cut=st.integers(1, CONTEXT - 1), training=st.booleans())
def test_no_position_sees_the_future(random_checkpoint, options, tokens, cut, training):
    model = TrainedModel(random_checkpoint(SEVEN_TOKENS, CONTEXT, np.float64, **options)).model.train(training)
    changed = tokens[:cut] + [(token + 1) % 7 for token in tokens[cut:]]
    for probe in (None, lambda *_: None):
        logits = []
        for text in (tokens, changed):
            torch.default_generator.manual_seed(0)
            logits.append(model(torch.tensor([text]), probe)[0])
        assert torch.equal(logits[0][:cut], logits[1][:cut])
        assert not torch.equal(logits[0][cut:], logits[1][cut:])


@settings(max_examples=200)
@given(
    options=MODELS,
    prompt=texts(1, 2 * CONTEXT + 1),
    pieces=st.lists(texts(1, 3), min_size=4, max_size=6),
    window=one_of(None, 1, 3, 100),
)
def test_cached_and_recurrent_generation_equal_the_full_pass(random_checkpoint, options, prompt, pieces, window):
    model = TrainedModel(random_checkpoint(SEVEN_TOKENS, CONTEXT, np.float64, **options)).model
    if model.settings.kind == "gpt" or model.settings.active_tiles:
        seen = min(window or CONTEXT, CONTEXT)
    else:  # BDH's narrow windows are no crop of the text; its own tests hold them to the equations
        seen, window = 100, window and 100
    decoder, text = Decoder(model, window), []
    for piece in (prompt, *pieces):
        text += piece
        logits = decoder.logits_after(piece)
        for probe in (None, lambda *_: None):
            full = model(torch.tensor([text[-seen:]]), probe)[0, -1].detach()
            np.testing.assert_allclose(logits, full, rtol=0, atol=1e-8)


def test_a_gpt_reads_each_token_once_until_its_context_is_full(random_checkpoint):
    model, lengths = TrainedModel(random_checkpoint(context=6)).model, []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    decoder = Decoder(model)
    for piece in ([1, 2, 3], [4], [5], [6], [7], [8]):
        decoder.logits_after(piece)
    assert lengths == [3, 1, 1, 1, 6, 6]


@pytest.mark.parametrize(
    ("temperature", "top_k", "shares"),
    [
        (1, 0, [0.1, 0.2, 0.2, 0.5]),
        (0.5, 0, [1 / 34, 4 / 34, 4 / 34, 25 / 34]),
        (1, 2, [0, 2 / 9, 2 / 9, 5 / 9]),
        (1, 10**30, [0.1, 0.2, 0.2, 0.5]),
        (0, 0, [0, 0, 0, 1]),
        (5e-324, 0, [0, 0, 0, 1]),
        (1e308, 0, [0.25] * 4),
        (1e308, 1, [0, 0, 0, 1]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_draws_follow_the_tempered_distribution_and_keep_ties(temperature, top_k, shares):
    logits, random = np.log([0.1, 0.2, 0.2, 0.5]), np.random.default_rng(0)
    counts = np.bincount([draw(logits, temperature, top_k, random) for _ in range(3000)], minlength=4)
    assert counts / 3000 == pytest.approx(shares, abs=0.03)
    assert list(counts == 0) == [share == 0 for share in shares]


def test_overflowing_logits_are_an_error():
    with pytest.raises(TinyGPTError, match="not finite"):
        draw(np.array([0, np.nan]), 1, 0, np.random.default_rng(0))
