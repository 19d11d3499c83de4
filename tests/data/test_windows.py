import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tinygpt.data.windows import evenly_spaced, shuffled_starts

KEY = np.array([1, 2, 3])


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


@given(st.integers(1, 700), st.integers(1, 5), st.integers(0, 10**9), st.integers(0, 1400))
def test_each_pass_has_every_window_once_however_it_is_cut(count, context, passes, cut):
    adjacent, first, cut = range(0, count * context, context), passes * count, min(cut, 2 * count)
    starts = shuffled_starts(adjacent, KEY, first, 2 * count)
    assert np.sort(starts.reshape(2, -1)).tolist() == [list(range(0, count * context, context))] * 2
    assert shuffled_starts(adjacent, KEY, first + cut, 2 * count - cut).tolist() == starts[cut:].tolist()


def test_shuffled_orders_are_as_even_as_chance_and_differ_with_the_pass_and_the_key():
    orders = shuffled_starts(range(30), KEY, 0, 30 * 3000).reshape(-1, 30)
    assert len(np.unique(orders, axis=0)) == 3000
    at_places, after_another = 30 * orders + np.arange(30), 30 * orders[:, :-1] + orders[:, 1:]
    for pairs, kinds in ((at_places, 900), (after_another, 870)):
        counts = np.unique(pairs, return_counts=True)[1]
        assert len(counts) == kinds and 80 < counts.var() < 115  # Each is expected 100 times.
    assert len({shuffled_starts(range(30), key, 0, 30).tobytes() for key in [KEY, *KEY + np.eye(3, dtype=int)]}) == 4


def test_the_shuffled_order_of_a_huge_text_takes_no_memory_and_never_changes():
    assert shuffled_starts(range(0, 2**50 - 64, 64), KEY, 10**15, 2).tolist() == [971478841799616, 937502564027840]
