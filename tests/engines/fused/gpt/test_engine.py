"""Resuming, divergence, threads, and the checks that stand between a caller and the kernel's memory."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygpt.engines.fused.float32 import engine as engine_module
from tinygpt.engines.fused.float32 import portable_math
from tinygpt.engines.fused.float32.grouping import Grouping
from tinygpt.engines.fused.gpt.engine import GPTEngine
from tinygpt.settings.run import Settings
from tinygpt.system.errors import InputError


def new_engine(seed=1, batches="random", heartbeat=lambda: None, model=None, **optimizer):
    model = {"width": 16, "heads": 2, "dropout": 0.1} | (model or {})
    settings = Settings(context=32, model=model, optimizer=optimizer, training={"batch_size": 50, "batches": batches})
    return GPTEngine(settings, 256, seed, heartbeat)


def assert_same_state(a, b):
    assert a.keys() == b.keys()
    for name in a:
        assert a[name].tobytes() == b[name].tobytes(), name


@pytest.mark.parametrize("options", [{}, {"kind": "muon", "clip": 0.5, "batches": "sequential"}])
def test_neither_calls_nor_threads_nor_resuming_leave_a_trace(text, options, monkeypatch):
    rates, starts, whole = np.linspace(1e-3, 1e-2, 9), np.arange(40), new_engine(**options)
    expected, sizes, metrics = whole.advance(text, rates)
    expected_loss = whole.loss(text, starts)
    assert len(set(sizes)) == (2 if options else 1)

    monkeypatch.setattr(engine_module, "MOST_TOKENS_PER_CALL", 1)
    first, second = new_engine(**options), new_engine(seed=2, **options)
    first.use_threads(3)
    calls = [first.advance(text, rates[:2])]
    first.use_threads(1)
    first.gradients(text, starts)
    first.ranges(text[:64].reshape(2, 32))
    calls += [first.advance(text, rates[2:5])]
    second.restore(first.state())
    second.use_threads(2)
    calls += [second.advance(text, rates[5:])]
    assert [loss for it in calls for loss in it.losses] == expected.tolist()
    assert [norm for it in calls for norm in it.metrics["gradient_norm"]] == metrics["gradient_norm"].tolist()
    assert_same_state(second.state(), whole.state())
    assert second.loss(text, starts) == expected_loss


@pytest.mark.parametrize("dtype", ["u2", "u4", "i4", "i8", ">u2"])
def test_the_tokens_type_does_not_matter(text, dtype):
    rates = np.full(2, 1e-2)
    assert new_engine().advance(text.astype(dtype), rates)[0].tolist() == new_engine().advance(text, rates)[0].tolist()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_non_finite_loss_ends_the_call_and_leaves_the_engine_usable(text, threads):
    engine, fresh = new_engine(model={"width": 6}, clip=1.0), new_engine(model={"width": 6}, clip=1.0)
    engine.use_threads(threads)
    losses, sizes, _ = engine.advance(text, np.array([1e-3, 1e30, 1e-3, 1e-3, 1e-3]))
    assert np.isfinite(losses).tolist() == [True, True, False]
    assert len(sizes) == 3
    assert all(np.isfinite(tensor).all() for tensor in engine.weights().values())
    assert math.isnan(engine.loss(text, np.arange(3)))
    assert np.isnan(engine.ranges(text[None, :32])["logits"]).all()
    engine.restore(fresh.state())
    assert engine.advance(text, np.full(2, 1e-3))[0].tolist() == fresh.advance(text, np.full(2, 1e-3))[0].tolist()


def test_moments_of_tokens_that_stop_appearing_reach_zero_without_becoming_subnormal():
    engine = new_engine(model={"layers": 1, "tied_head": False}, beta1=0.1, beta2=0.1)
    engine.advance(np.arange(256), np.full(1, 1e-3))
    for _ in range(50):
        engine.advance(np.arange(99) % 7, np.full(1, 1e-3))
        moments = [np.abs(engine.state()[f"optimizer/{kind}_moment/token"][7:]) for kind in ("first", "second")]
        assert not any(((moment > 0) & (moment < np.finfo(np.float32).tiny)).any() for moment in moments)
    assert not any(moment.any() for moment in moments)


def test_long_evaluations_and_audits_call_the_heartbeat_often(text, monkeypatch):
    monkeypatch.setattr(engine_module, "MOST_TOKENS_PER_CALL", 320)
    beats = []
    engine = new_engine(heartbeat=lambda: beats.append(1))
    engine.loss(text, np.arange(100))
    engine.ranges(text[:3200].reshape(100, 32))
    assert len(beats) >= 20


def test_what_would_make_the_kernel_read_out_of_bounds_is_refused(text):
    engine, state = new_engine(), new_engine().state()
    for starts in ([], [-1], [len(text) - 32]):
        with pytest.raises(ValueError, match="starts must be"):
            engine.loss(text, np.array(starts, np.int64))
    for token in (-1, 256, 2**32):
        with pytest.raises(InputError, match="token ids must be from 0 to 255"):
            engine.advance(np.full(99, token), np.ones(1))
    with pytest.raises(InputError, match="needs 33 tokens"):
        engine.advance(text[:32], np.ones(1))
    with pytest.raises(ValueError, match="exceed the context"):
        engine.logits(text[None, :33])
    with pytest.raises(ValueError, match="no position 4"):
        engine.logits(text[None, :4], 4)
    with pytest.raises(InputError, match="token has shape"):
        engine.load_weights(engine.weights() | {"token": np.zeros((3, 3))})
    with pytest.raises(InputError, match="random streams is damaged"):
        engine.restore(state | {"random/twister": state["random/twister"] + 9999})
    with pytest.raises(InputError, match="optimizer is damaged"):
        engine.restore(state | {"optimizer/steps/token": np.array(-1.0)})


@given(context=st.integers(1, 300), batch_size=st.integers(1, 200), parameters=st.sampled_from([10**4, 10**7]))
def test_each_query_reads_exactly_its_own_windows_past(context, batch_size, parameters):
    grouping = Grouping(context, batch_size, parameters)
    mask, seen = grouping.mask(), np.zeros((grouping.tokens,) * 2, bool)
    for index, (first_key, keys, offset, *_) in enumerate(grouping.query_blocks.tolist()):
        seen[16 * index : 16 * index + 16, first_key : first_key + keys] = mask[offset : offset + keys].T == 0
    expected, used = np.eye(grouping.tokens, dtype=bool), grouping.windows * context
    expected[:used, :used] = np.kron(np.eye(grouping.windows), np.tri(context))
    assert (seen == expected).all()


def test_short_windows_are_packed_without_waste():
    assert [Grouping(context, 48, 10**5).tokens // context for context in (4, 16, 64)] == [16, 4, 1]


def test_the_portable_functions_agree_with_numpys():
    x = np.random.default_rng(0).uniform(-20, 20, 5000)
    np.testing.assert_allclose(portable_math.exp(x), np.exp(x), rtol=5e-15)
    np.testing.assert_allclose(portable_math.log(np.exp(x)), np.log(np.exp(x)), rtol=1e-15)
    angles = math.tau * (x - np.rint(x))
    np.testing.assert_allclose(portable_math.cos_and_sin(x), (np.cos(angles), np.sin(angles)), rtol=0, atol=1e-15)
