"""The random stream against PyTorch's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinygpt.engines.fused.twister import Twister, randint

seeds = st.integers(0, 2**63 - 1)
counts = st.sampled_from([1, 256, 2**28 - 1, 2**28, 2**32, 5 * 10**9]) | st.integers(1, 2**40)


@given(seeds, counts, st.integers(0, 1500))
def test_randint_matches(seed, count, size):
    found = randint(seed, count, size)
    assert found.dtype == np.int64
    assert found.tolist() == torch.randint(count, (size,), generator=torch.Generator().manual_seed(seed)).tolist()


@given(seeds, st.floats(1e-3, 10), st.integers(1, 700), counts)
def test_uniforms_and_then_integers_match(seed, bound, size, count):
    stream, generator = Twister(seed), torch.Generator().manual_seed(seed)
    expected = torch.empty(size, dtype=torch.float64).uniform_(-bound, bound, generator=generator)
    # PyTorch fuses the multiply-add only on CPUs that can. The bits there are pinned in test_same_bits.py.
    exact = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    np.testing.assert_allclose(stream.uniform(bound, size), expected, rtol=0, atol=0 if exact else bound * 2**-51)
    assert stream.randint(count, 5).tolist() == torch.randint(count, (5,), generator=generator).tolist()


@pytest.mark.parametrize("drawn", [0, 1, 623, 624, 625])
def test_a_restored_stream_goes_on(drawn):
    stream, other = Twister(3), Twister(4)
    stream.randint(10, drawn)
    other.restore(stream.state())
    assert other.randint(10**6, 700).tolist() == stream.randint(10**6, 700).tolist()


def test_a_position_outside_the_state_is_refused():
    with pytest.raises(ValueError, match="MT19937"):
        Twister(0).restore(np.full(625, 625))
