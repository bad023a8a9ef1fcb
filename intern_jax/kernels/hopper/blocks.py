"""The mask, block by block: which blocks a kernel visits, and which of those need masking element by element.

Everything here counts in the call's own queries: key `j` is seen by queries `j + shift <= i < until[j]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from intern_jax.kernels.hopper.tiles import CONSUMER_ROWS, TILE

type Ref = Any
type Index = Int[Array, ""] | int


def pad_to_tiles(array: Array, axis: int = 1) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % TILE)
    return jnp.pad(array, widths) if widths[axis][1] else array


class BlockMask(NamedTuple):
    """Arrays outside a kernel, and references to them inside."""

    shift: Int[Ref, "1"]
    until: Int[Ref, "batch keys"]  # Zero for a key that no query sees, padding included.
    bounds: Int[Ref, "batch blocks 2"]  # The least and the greatest `until` in each block of keys.


def block_mask(
    visible_until: Int[Array, "batch keys"], query_offset: Index, key_offset: Index, queries: int, block: int
) -> BlockMask:
    batch, keys = visible_until.shape
    shift = jnp.asarray(key_offset - query_offset, jnp.int32)
    until = jnp.clip(visible_until, query_offset, query_offset + queries) - query_offset
    until = pad_to_tiles(jnp.where(until > jnp.arange(keys) + shift, until, 0))
    blocks = until.reshape(batch, -1, block)
    return BlockMask(shift[None], until, jnp.stack([blocks.min(-1), blocks.max(-1)], -1))


def key_ranges(mask: BlockMask, tiles: int) -> Int[Array, "batch tiles 2"]:
    """The first key block that each tile of queries sees, and the block after its last.

    A tile that sees nothing is given one block, wholly masked, so that no pipeline is ever empty.
    """
    blocks = mask.bounds.shape[1]
    block = mask.until.shape[1] // blocks
    starts = jnp.arange(tiles) * TILE
    reach = lax.cummax(mask.bounds[..., 1], axis=1)
    # Unrolled, the binary search fuses into one small kernel.
    search = jnp.vectorize(lambda row: jnp.searchsorted(row, starts, "right", method="scan_unrolled"), signature="(n)->(m)")
    first = jnp.minimum(search(reach), blocks - 1)
    stop = jnp.clip((starts + TILE - 1 - mask.shift) // block + 1, first + 1, blocks)
    return jnp.stack([first, stop], -1)


class KeyWalk:
    """In a kernel, the key blocks of one tile of queries: `first`, then `after` each, while below `stop`."""

    def __init__(self, mask: BlockMask, ranges: Ref, row: Index, tile: Index) -> None:
        self.first, self.stop = ranges[row, tile, 0], ranges[row, tile, 1]
        self._bounds, self._row, self._shift, self._tile_start = mask.bounds, row, mask.shift[0], tile * TILE

    def after(self, block: Index) -> Index:
        def in_hole(block: Index) -> Array:
            reach = self._bounds[self._row, jnp.minimum(block, self.stop - 1), 1]
            return (block < self.stop) & (reach <= self._tile_start)

        return lax.while_loop(in_hole, lambda block: block + 1, block + 1)

    def fold[T](self, visit: Callable[[Index, Index, T], T], carry: T, start: Index | None = None) -> T:
        """Calls `visit(block, following block, carry)` on each block, from `start` if that is given."""

        def step(state: tuple[Index, T]) -> tuple[Index, T]:
            block, carry = state
            following = self.after(block)
            return following, visit(block, following, carry)

        return lax.while_loop(lambda state: state[0] < self.stop, step, (self.first if start is None else start, carry))[1]

    def hide(
        self, scores: Float[Array, "queries keys"], consumer: Index, block: Index, until: Ref
    ) -> Float[Array, "queries keys"]:
        keys = scores.shape[1]
        query_start, key_start = self._tile_start + consumer * CONSUMER_ROWS, block * keys + self._shift

        def masked() -> Array:
            limits = plgpu.load(until, layout=plgpu.Layout.WGMMA.reduce(0))
            result = hide(scores, query_start, key_start, limits, key_axis=1)
            plgpu.commit_smem()  # Orders the read of `until` before the copy that next overwrites it.
            return result

        whole = wholly_visible(query_start, CONSUMER_ROWS, key_start, keys, self._bounds[self._row, block, 0])
        return lax.cond(whole, lambda: scores, masked)


def wholly_visible(query_start: Index, queries: int, key_start: Index, keys: int, least_until: Array) -> Array:
    return (least_until >= query_start + queries) & (key_start + keys - 1 <= query_start)


def hide(scores: Array, query_start: Index, key_start: Index, until: Int[Array, " keys"], key_axis: int) -> Array:
    query, key = (
        plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=plgpu.Layout.WGMMA)
        for axis in (1 - key_axis, key_axis)
    )
    query += query_start
    visible = (key <= query - key_start) & (query < lax.broadcast_in_dim(until, scores.shape, [key_axis]))
    return jnp.where(visible, scores, -jnp.inf)
