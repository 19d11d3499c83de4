"""The engine's contract: chunking, resuming, divergence, and what it refuses."""

import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from tinygpt.engines.fused.leanexe import engine as engine_module
from tinygpt.engines.fused.leanexe.engine import LeanexeKernel
from tinygpt.engines.fused.twister import Twister
from tinygpt.system.errors import InputError

RATES = np.linspace(0.02, 0.001, 30)


def new_engine(seed=3, context=7):
    return LeanexeKernel(context=context, batch_size=13, seed=seed)


def bits(state):
    return {name: array.tobytes() for name, array in state.items()}


@settings(max_examples=20)
@given(st.lists(st.integers(0, len(RATES)), max_size=5).map(sorted))
def test_chunks_resumed_from_saved_states_give_the_same_bits(text, cuts):
    whole, engine, losses = new_engine(), new_engine(), []
    expected = whole.advance(text, RATES)
    for rates in np.split(RATES, cuts):
        losses.append(engine.advance(text, rates))
        saved = safetensors.numpy.save(engine.state())
        engine = new_engine(seed=99)
        engine.restore(safetensors.numpy.load(saved))
    assert np.concatenate(losses).tobytes() == expected.tobytes()
    assert bits(engine.state()) == bits(whole.state())


def test_the_length_of_a_kernel_call_changes_nothing(text, monkeypatch):
    expected = new_engine().advance(text, RATES)
    monkeypatch.setattr(engine_module, "TOKENS_PER_CALL", 400)
    assert new_engine().advance(text, RATES).tobytes() == expected.tobytes()


def test_looking_at_a_run_changes_nothing(text):
    plain, watched, starts = new_engine(), new_engine(), np.arange(20)[::-1].copy()
    plain.advance(text, RATES)
    for rates in np.split(RATES, 3):
        watched.loss(text, starts)
        watched.gradients(text, starts)
        watched.ranges(text[:70].reshape(10, 7))
        watched.load_weights(watched.weights())
        for copy in (*watched.weights().values(), *watched.state().values()):
            copy[:] = 0
        watched.advance(text, rates)
    assert bits(watched.state()) == bits(plain.state())
    assert starts.tolist() == list(range(19, -1, -1))


def test_engines_in_threads_share_nothing(text):
    def run(seed):
        return new_engine(seed).advance(text, np.full(500, 0.01)).tobytes()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(3))) == list(map(run, range(3)))


def test_a_non_finite_loss_ends_the_steps_however_they_are_chunked(text):
    rates = np.array([0.01, 0.01, math.inf, 0.01, 0.01, 0.01])
    whole, stepped = new_engine(), new_engine()
    losses = whole.advance(text, rates)
    assert np.isfinite(losses).tolist() == [True, True, True, False]
    for step in range(4):
        stepped.advance(text, rates[step : step + 1])
    assert bits(whole.state()) == bits(stepped.state())


def test_a_diverged_engine_can_be_restored(text):
    engine = new_engine()
    saved = engine.state()
    assert math.isnan(engine.advance(text, np.array([math.inf, 0.01]))[-1])
    engine.restore(saved)
    assert engine.advance(text, RATES).tobytes() == new_engine().advance(text, RATES).tobytes()


def test_a_wild_rate_stays_finite(text):
    losses = new_engine().advance(text, np.full(300, 50.0))
    assert len(losses) == 300
    assert np.isfinite(losses).all()


def test_a_text_of_one_window_is_enough(text):
    engine = new_engine()
    before = engine.loss(text[:8], np.array([0]))
    losses = engine.advance(text[:8], RATES)
    assert losses[0] == pytest.approx(before, abs=1e-14)
    assert losses[-1] < before - 1


def test_a_mapped_text_of_gigabytes_is_read_in_place(text, tmp_path):
    engine, stream, size = new_engine(), Twister(0), 5 * 2**30
    stream.restore(engine.state()["random/twister"])
    starts = stream.randint(size - 7, 13)
    assert starts.max() > 2**32
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(size)
        for window, start in enumerate(starts):
            file.seek(start)
            file.write(text[8 * window : 8 * window + 8].tobytes())
    tokens, expected = np.memmap(tmp_path / "sparse", np.uint8, "r"), engine.loss(text, 8 * np.arange(13))

    tracemalloc.start()
    try:
        assert engine.loss(tokens, starts) == expected
        assert engine.advance(tokens, RATES)[0] == pytest.approx(expected, abs=1e-14)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("context", "batch_size"), [(0, 1), (1025, 1), (4, 0)])
def test_sizes_out_of_range_are_refused(context, batch_size):
    with pytest.raises(InputError, match=r"context|batch size"):
        LeanexeKernel(context=context, batch_size=batch_size, seed=0)


def test_nothing_outside_the_text_is_read(text):
    engine = new_engine()
    with pytest.raises(InputError, match="needs 8 tokens; the text has 7"):
        engine.advance(text[:7], RATES)
    for starts in ([-1], [len(text) - 7], [[0]], []):
        with pytest.raises(ValueError, match="starts"):
            engine.token_losses(text, np.array(starts, np.int64))
    with pytest.raises(ValueError, match="uint8"):
        engine.advance(text.astype(np.uint16), RATES)
    with pytest.raises(ValueError, match="rates"):
        engine.advance(text, np.zeros((3, 0)))
    with pytest.raises(ValueError, match="uint8"):
        engine.ranges(text[:60].reshape(10, 6))


def test_tensors_that_do_not_fit_are_refused_whole():
    engine, other = new_engine(), new_engine(seed=4, context=8)
    before = bits(engine.state())
    with pytest.raises(InputError, match=r"position has shape \[8, 4\], but this run needs \[7, 4\]"):
        engine.load_weights(other.weights())
    with pytest.raises(InputError, match="random/twister"):
        engine.restore({name: array for name, array in new_engine(seed=4).state().items() if name != "random/twister"})
    assert bits(engine.state()) == before
