"""The backward pass, as two kernels: one for the queries' gradient, and one for the keys' and values'.

Each gradient is summed in the registers of one thread block, in a fixed order, so results repeat bit for bit.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from intern_jax.kernels.hopper.blocks import (
    BlockMask,
    Index,
    KeyWalk,
    Ref,
    block_mask,
    hide,
    key_ranges,
    pad_to_tiles,
    wholly_visible,
)
from intern_jax.kernels.hopper.tiles import CONSUMER_ROWS, CONSUMERS, TILE, BackwardTiles
from intern_jax.kernels.hopper.warpgroups import (
    LOG2_E,
    Queue,
    finished,
    launch,
    shared_buffer,
    span,
    specialise,
    spread,
    write,
    zeros,
)


@functools.partial(jax.jit, static_argnames="tiles")
def backward(
    query: Float[Array, "batch queries heads size"],
    key: Float[Array, "batch keys kv_heads size"],
    value: Float[Array, "batch keys kv_heads size"],
    visible_until: Int[Array, "batch keys"],
    query_offset: Index,
    key_offset: Index,
    out: Float[Array, "batch queries heads size"],
    lse: Float[Array, "batch heads queries"],
    d_out: Float[Array, "batch queries heads size"],
    *,
    tiles: BackwardTiles = BackwardTiles(),  # noqa: B008 (it is frozen)
) -> tuple[Array, Array, Array]:
    """The gradients of query, key and value, on one device. `out` and `lse` may cover more keys than these."""
    queries, keys = query.shape[1], key.shape[1]
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).swapaxes(1, 2)
    inputs = _Inputs(
        *map(pad_to_tiles, (query, key, value, d_out.astype(query.dtype))),
        pad_to_tiles(jnp.stack([lse * LOG2_E, delta], axis=2), axis=3),
    )
    mask = functools.partial(block_mask, visible_until, query_offset, key_offset, queries)
    d_query = _query_gradient(inputs, mask(tiles.keys), tiles)
    d_key, d_value = _key_value_gradients(inputs, mask(TILE), tiles)
    return d_query[:, :queries], d_key[:, :keys], d_value[:, :keys]


class _Inputs(NamedTuple):
    query: Ref
    key: Ref
    value: Ref
    d_out: Ref
    # The log-sum-exp in base 2, and `delta`, the dot product of each output with its gradient.
    statistics: Float[Ref, "batch heads 2 queries"]

    def query_queue(self, slots: int, count: int) -> Queue:
        matrix = ((count, self.query.shape[3]), self.query.dtype)
        return Queue.of(slots, matrix, matrix, ((2, count), jnp.float32))

    def query_item(self, row: Index, rows: pl.Slice, head: Index) -> list[Ref]:
        return [self.query.at[row, rows, head], self.d_out.at[row, rows, head], self.statistics.at[row, head, :, rows]]


def _query_gradient(inputs: _Inputs, mask: BlockMask, tiles: BackwardTiles) -> Array:
    """A thread block owns a tile of queries and walks its keys, as in the forward pass."""
    batch, length, heads, size = inputs.query.shape
    kv_heads, dtype, tile_count = inputs.key.shape[2], inputs.query.dtype, length // TILE
    group, scale = heads // kv_heads, size**-0.5

    def attention_query_gradient(
        inputs: _Inputs, mask: BlockMask, ranges: Ref, result: Ref, queries: Queue, keys: Queue, values: Queue, staging: Ref
    ) -> None:
        row, kv_head = lax.axis_index("row"), lax.axis_index("kv_head")
        tile = tile_count - 1 - lax.axis_index("tile")  # Later queries see more, and go first.
        walk = KeyWalk(mask, ranges, row, tile)

        def put_block(block: Index, _: Index, step: Index) -> Index:
            rows = span(block, tiles.keys)
            values.put(step, inputs.value.at[row, rows, kv_head])  # Its slot is released before the keys'.
            keys.put(step, inputs.key.at[row, rows, kv_head], mask.until.at[row, rows])
            return step + 1

        def put_head(member: Index, step: Index) -> Index:
            queries.put(member, *inputs.query_item(row, span(tile, TILE), kv_head * group + member))
            return walk.fold(put_block, step)

        def one_head(consumer: Index, member: Index, step: Index) -> Index:
            mine = span(consumer, CONSUMER_ROWS)
            query, d_out, statistics = queries.take(member)
            query, d_out = query.at[mine], d_out.at[mine]
            lse, delta = (plgpu.load(statistics.at[i, mine], layout=plgpu.Layout.WGMMA.reduce(1)) for i in range(2))
            plgpu.commit_smem()

            def one_block(block: Index, following: Index, carry: tuple[Array, Index]) -> tuple[Array, Index]:
                d_query, step = carry
                key, until = keys.take(step)

                def score_gradient(scores: Ref, d_weights: Ref) -> Array:
                    plgpu.wgmma(scores, query, key.transpose((1, 0)))
                    plgpu.wgmma(d_weights, d_out, values.take(step)[0].transpose((1, 0)))
                    visible = walk.hide(finished(scores, pending=1), consumer, block, until)
                    weights = lax.optimization_barrier(jnp.exp2(visible * (scale * LOG2_E) - spread(lse, visible)))
                    d_weights = finished(d_weights, pending=0)
                    values.release(step)
                    pl.when(following >= walk.stop)(lambda: queries.release(member))
                    return (weights * (d_weights - spread(delta, weights))).astype(dtype)

                d_scores = pl.run_scoped(score_gradient, *[plgpu.ACC((CONSUMER_ROWS, tiles.keys))] * 2)
                d_query = pl.run_state(lambda total: plgpu.wgmma(total, d_scores, key))(plgpu.ACC.init(d_query))
                keys.release(step)
                return d_query, step + 1

            d_query, step = walk.fold(one_block, (zeros(size), step))
            rows = span(tile * CONSUMERS + consumer, CONSUMER_ROWS)
            write((d_query * scale, staging.at[consumer], result.at[row, rows, kv_head * group + member]))
            return step

        specialise(
            lambda: lax.fori_loop(0, group, put_head, jnp.int32(0)),
            lambda consumer: lax.fori_loop(0, group, functools.partial(one_head, consumer), jnp.int32(0)),
        )

    key_block = ((tiles.keys, size), dtype)
    scratch = [
        inputs.query_queue(1, TILE),
        Queue.of(tiles.key_stages, key_block, ((tiles.keys,), jnp.int32)),
        Queue.of(tiles.key_stages, key_block),
        shared_buffer(CONSUMERS, (CONSUMER_ROWS, size), dtype),
    ]
    out_type = jax.ShapeDtypeStruct(inputs.query.shape, dtype)
    kernel = launch(attention_query_gradient, out_type, scratch, (batch, tile_count, kv_heads))
    return kernel(inputs, mask, key_ranges(mask, tile_count))


def _key_value_gradients(inputs: _Inputs, mask: BlockMask, tiles: BackwardTiles) -> tuple[Array, Array]:
    """A thread block owns a tile of keys and walks the queries of its whole group of heads.

    Scores are computed transposed, keys by queries, so that they feed the next products straight from registers.
    """
    batch, length, kv_heads, size = inputs.key.shape
    group, dtype, scale = inputs.query.shape[2] // kv_heads, inputs.key.dtype, size**-0.5

    def attention_key_value_gradients(
        inputs: _Inputs, mask: BlockMask, d_keys: Ref, d_values: Ref, owned: Queue, queries: Queue
    ) -> None:
        row, tile, kv_head = lax.axis_index("row"), lax.axis_index("tile"), lax.axis_index("kv_head")
        tile_start, least_until = tile * TILE + mask.shift[0], mask.bounds[row, tile, 0]
        first = lax.div(jnp.maximum(tile_start, 0), tiles.queries)
        stop = lax.div(mask.bounds[row, tile, 1] + tiles.queries - 1, tiles.queries)
        steps = jnp.maximum(stop - first, 0) * group

        def block_at(step: Index) -> Index:
            return stop - 1 - lax.div(step, group)  # Backwards, so that neighbouring tiles read the same block at once.

        def produce() -> None:
            rows = span(tile, TILE)
            owned.put(0, inputs.key.at[row, rows, kv_head], inputs.value.at[row, rows, kv_head], mask.until.at[row, rows])

            @pl.loop(0, steps)
            def _(step: Index) -> None:
                head = kv_head * group + lax.rem(step, group)
                queries.put(step, *inputs.query_item(row, span(block_at(step), tiles.queries), head))

        def consume(consumer: Array) -> None:
            key, value, until = (ref.at[span(consumer, CONSUMER_ROWS)] for ref in owned.take(0))
            until = plgpu.load(until, layout=plgpu.Layout.WGMMA.reduce(1))
            key_start = tile_start + consumer * CONSUMER_ROWS

            def one_block(step: Index, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                query, d_out, statistics = queries.take(step)
                lse, delta = statistics.at[0], statistics.at[1]
                query_start = block_at(step) * tiles.queries
                whole = wholly_visible(query_start, tiles.queries, key_start, CONSUMER_ROWS, least_until)

                def per_query(vector: Ref, like: Array) -> Array:
                    return spread(plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0)), like, axis=1)

                def score_gradient(scores: Ref, d_weights: Ref) -> tuple[Array, Array]:
                    plgpu.wgmma(scores, key, query.transpose((1, 0)))
                    plgpu.wgmma(d_weights, value, d_out.transpose((1, 0)))
                    scores = finished(scores, pending=1)
                    visible = lax.cond(whole, lambda: scores, lambda: hide(scores, query_start, key_start, until, 0))
                    weights = lax.optimization_barrier(jnp.exp2(visible * (scale * LOG2_E) - per_query(lse, visible)))
                    d_scores = weights * (finished(d_weights, pending=0) - per_query(delta, weights))
                    return weights.astype(dtype), d_scores.astype(dtype)

                def accumulate(totals: tuple[Ref, Ref]) -> None:
                    plgpu.wgmma(totals[0], d_scores, query)
                    plgpu.wgmma(totals[1], weights, d_out)
                    plgpu.commit_smem()  # Orders the reads of `lse` and `delta` before the next copy.

                weights, d_scores = lax.optimization_barrier(
                    pl.run_scoped(score_gradient, *[plgpu.ACC((CONSUMER_ROWS, tiles.queries))] * 2)
                )
                totals = pl.run_state(accumulate)(tuple(map(plgpu.ACC.init, totals)))
                queries.release(step)
                return totals

            d_key, d_value = lax.fori_loop(0, steps, one_block, (zeros(size), zeros(size)))
            rows = span(tile * CONSUMERS + consumer, CONSUMER_ROWS)
            write((d_key * scale, key, d_keys.at[row, rows, kv_head]), (d_value, value, d_values.at[row, rows, kv_head]))

        specialise(produce, consume)

    matrix = ((TILE, size), dtype)
    scratch = [Queue.of(1, matrix, matrix, ((TILE,), jnp.int32)), inputs.query_queue(tiles.query_stages, tiles.queries)]
    out_type = [jax.ShapeDtypeStruct(inputs.key.shape, dtype)] * 2
    return launch(attention_key_value_gradients, out_type, scratch, (batch, length // TILE, kv_heads))(inputs, mask)
