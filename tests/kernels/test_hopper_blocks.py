"""The block tables against the mask written out in full."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from intern_jax.kernels.hopper.blocks import block_mask, key_ranges
from intern_jax.kernels.hopper.tiles import TILE

QUERIES, KEYS = 600, 700
TILES = -(-QUERIES // TILE)
offsets = st.integers(0, 900)
limits = st.integers(0, 1600) | st.just(np.iinfo(np.int32).max)
runs = st.lists(st.tuples(limits, st.integers(1, 300)), min_size=1, max_size=8)


@partial(jax.jit, static_argnames="block")
def tables(visible_until, query_offset, key_offset, block):
    mask = block_mask(visible_until[None], query_offset, key_offset, QUERIES, block)
    return mask, key_ranges(mask, TILES)


@pytest.mark.parametrize("block", [64, 2])  # Tiny blocks are many, and take the search that long rows take.
@given(runs, offsets, offsets)
def test_tables_cover_what_is_visible_and_start_no_earlier(block, runs, query_offset, key_offset):
    visible_until = np.resize(np.repeat(*zip(*runs, strict=True)), KEYS).astype(np.int32)
    mask, ranges = jax.device_get(tables(visible_until, query_offset, key_offset, block))
    i, j = np.arange(QUERIES)[:, None], np.arange(KEYS)
    visible = (j + key_offset <= i + query_offset) & (i + query_offset < visible_until)

    np.testing.assert_array_equal((j + mask.shift <= i) & (i < mask.until[0, :KEYS]), visible)
    assert not mask.until[0, KEYS:].any()
    for tile, (first, stop) in enumerate(ranges[0]):
        seen = np.unique(j[visible[tile * TILE : (tile + 1) * TILE].any(0)] // block)
        assert 0 <= first < stop <= mask.bounds.shape[1]
        if len(seen):
            assert first == seen[0] and seen[-1] < stop
            assert (mask.bounds[0, seen, 1] > tile * TILE).all()
        else:
            assert stop == first + 1
