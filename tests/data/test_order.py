import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from intern_jax.data.order import Mixture, shuffled


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 65537])
def test_shuffling_loses_nothing(size):
    assert sorted(shuffled(index, size, seed=5) for index in range(size)) == list(range(size))


def test_shuffling_is_global():
    first = [shuffled(index, 10**9, seed=1) for index in range(1000)]
    assert np.histogram(first, bins=10, range=(0, 10**9))[0].min() > 60


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any), st.sampled_from([0, 10**12]))
def test_every_prefix_of_a_mixture_is_in_proportion(shares, periods):
    mixture, period = Mixture(shares), sum(shares)
    counts = [share * periods for share in shares]
    for index in range(period * periods, period * (periods + 1)):
        assert mixture.counts(index) == counts
        assert all(
            abs(count * period - index * share) <= 2 * period for count, share in zip(counts, shares, strict=True)
        )
        source, number = mixture[index]
        assert number == counts[source]
        counts[source] += 1
    assert counts == [share * (periods + 1) for share in shares]
