import torch
from hypothesis import given
from hypothesis import strategies as st

from tinygpt.data.windows import evenly_spaced


@given(st.integers(1, 2**33), st.sampled_from([1, 2, 7, 8192, 16384]))
def test_evenly_spaced_indices_are_within_range_and_distinct(count, most):
    indices = evenly_spaced(count, most).tolist()
    assert len(set(indices)) == min(count, most)
    assert indices[0] == 0
    assert indices[-1] == (count - 1 if most > 1 else 0)


@given(st.integers(1, 2_000_000), st.sampled_from([8192, 16384]))
def test_evenly_spaced_indices_are_those_of_torch(count, most):
    expected = torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).long()
    assert evenly_spaced(count, most).tolist() == expected.tolist()
