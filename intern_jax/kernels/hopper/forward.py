"""The forward pass. A thread block owns a tile of queries, for each query head of one KV head in turn."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from intern_jax.kernels.hopper.blocks import BlockMask, Index, KeyWalk, Ref, block_mask, key_ranges, pad_to_tiles
from intern_jax.kernels.hopper.tiles import CONSUMER_ROWS, CONSUMERS, TILE, ForwardTiles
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

NOTHING_SEEN = -1e30  # Finite, so that subtracting it from a masked score gives no NaN.


@functools.partial(jax.jit, static_argnames="tiles")
def forward(
    query: Float[Array, "batch queries heads size"],
    key: Float[Array, "batch keys kv_heads size"],
    value: Float[Array, "batch keys kv_heads size"],
    visible_until: Int[Array, "batch keys"],
    query_offset: Index,
    key_offset: Index,
    *,
    tiles: ForwardTiles = ForwardTiles(),  # noqa: B008 (it is frozen)
) -> tuple[Float[Array, "batch queries heads size"], Float[Array, "batch heads queries"]]:
    """Attention's output and its natural log-sum-exp, on one device."""
    batch, length, heads, size = query.shape
    query, key, value = map(pad_to_tiles, (query, key, value))
    tile_count = query.shape[1] // TILE
    mask = block_mask(visible_until, query_offset, key_offset, length, tiles.keys)
    key_block = ((tiles.keys, size), key.dtype)
    scratch = _Scratch(
        queries=Queue.of(1, ((TILE, size), query.dtype)),
        keys=Queue.of(tiles.stages, key_block, ((tiles.keys,), jnp.int32)),
        values=Queue.of(tiles.stages, key_block),
        out=shared_buffer(CONSUMERS, (CONSUMER_ROWS, size), query.dtype),
        lse=shared_buffer(CONSUMERS, (CONSUMER_ROWS,), jnp.float32),
        turns=plgpu.Barrier(num_barriers=CONSUMERS),
    )
    out_type = (
        jax.ShapeDtypeStruct(query.shape, query.dtype),
        jax.ShapeDtypeStruct((batch, heads, query.shape[1]), jnp.float32),
    )

    def attention_forward(*refs: Ref) -> None:
        _kernel(tiles, *refs)

    kernel = launch(attention_forward, out_type, [scratch], (batch, tile_count, key.shape[2]))
    out, lse = kernel(query, key, value, mask, key_ranges(mask, tile_count))
    return out[:, :length], lse[..., :length]


class _Scratch(NamedTuple):
    queries: Queue
    keys: Queue
    values: Queue
    out: Ref
    lse: Ref
    turns: Ref


class _Softmax(NamedTuple):
    """The online softmax after a block of keys, in base 2."""

    weights: Float[Array, "queries keys"]
    peak: Float[Array, " queries"]
    total: Float[Array, " queries"]
    decay: Float[Array, " queries"]  # What the earlier blocks' output must be multiplied by.


def _softmax(scores: Array, scale: float, peak: Array, total: Array) -> _Softmax:
    new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - spread(new_peak, scores))
    decay = jnp.exp2(peak - new_peak)
    return _Softmax(weights, new_peak, total * decay + weights.sum(axis=1), decay)


def _kernel(
    tiles: ForwardTiles, query: Ref, key: Ref, value: Ref, mask: BlockMask, ranges: Ref, out: Ref, lse: Ref, smem: _Scratch
) -> None:
    row, kv_head = lax.axis_index("row"), lax.axis_index("kv_head")
    tile = ranges.shape[1] - 1 - lax.axis_index("tile")  # Later queries see more, and go first.
    group, size = query.shape[2] // key.shape[2], query.shape[3]
    scale = LOG2_E * size**-0.5
    walk = KeyWalk(mask, ranges, row, tile)

    def produce() -> None:
        def put_keys(step: Index, block: Index) -> None:
            keys = span(block, tiles.keys)
            smem.keys.put(step, key.at[row, keys, kv_head], mask.until.at[row, keys])

        def one_block(block: Index, following: Index, step: Index) -> Index:
            # Keys run a step ahead of values, as the consumers need them.
            pl.when(following < walk.stop)(lambda: put_keys(step + 1, following))
            smem.values.put(step, value.at[row, span(block, tiles.keys), kv_head])
            return step + 1

        def one_head(member: Index, step: Index) -> Index:
            smem.queries.put(member, query.at[row, span(tile, TILE), kv_head * group + member])
            put_keys(step, walk.first)
            return walk.fold(one_block, step)

        lax.fori_loop(0, group, one_head, jnp.int32(0))

    def consume(consumer: Array) -> None:
        def one_head(member: Index, step: Index) -> Index:
            queries = smem.queries.take(member)[0].at[span(consumer, CONSUMER_ROWS)]
            state = first_block(queries, step)
            carry = (zeros(size), state.weights.astype(value.dtype), state.peak, state.total, step)
            later_block = functools.partial(overlapped_block, queries)
            weighted, weights, peak, total, step = walk.fold(later_block, carry, walk.after(walk.first))
            smem.queries.release(member)
            values = smem.values.take(step)[0]
            weighted = pl.run_state(lambda sum: plgpu.wgmma(sum, weights, values))(plgpu.ACC.init(weighted))
            smem.values.release(step)
            write_head(kv_head * group + member, weighted, peak, total)
            return step + 1

        def softmax(scores: Array, block: Index, step: Index, until: Ref, peak: Array, total: Array) -> _Softmax:
            scores = walk.hide(scores, consumer, block, until)
            smem.keys.release(step)
            return _softmax(scores, scale, peak, total)

        def first_block(queries: Ref, step: Index) -> _Softmax:
            keys, until = smem.keys.take(step)

            def product(scores: Ref) -> Array:
                plgpu.wgmma(scores, queries, keys.transpose((1, 0)))
                return finished(scores, pending=0)

            scores = pl.run_scoped(product, plgpu.ACC((CONSUMER_ROWS, tiles.keys)))
            total = plgpu.layout_cast(jnp.zeros(CONSUMER_ROWS, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
            return softmax(scores, walk.first, step, until, total + NOTHING_SEEN, total)

        def overlapped_block(queries: Ref, block: Index, _: Index, carry: tuple) -> tuple:
            """This block's softmax runs while the tensor cores weigh the previous block's values."""
            weighted, weights, peak, total, previous = carry
            keys, until = smem.keys.take(previous + 1)

            def overlap(refs: tuple[Ref, Ref, _Softmax]) -> None:
                scores, weighted, results = refs
                if tiles.take_turns:
                    plgpu.barrier_wait(smem.turns.at[consumer])
                plgpu.wgmma(scores, queries, keys.transpose((1, 0)))
                plgpu.wgmma(weighted, weights, smem.values.take(previous)[0])
                if tiles.take_turns:
                    plgpu.barrier_arrive(smem.turns.at[1 - consumer])
                state = softmax(finished(scores, pending=1), block, previous + 1, until, peak, total)
                # The barrier keeps the softmax above the wait with which `run_state` ends.
                for result, array in zip(results, lax.optimization_barrier(state), strict=True):
                    result[...] = array

            blank = zeros(tiles.keys)
            initial = (plgpu.ACC.init(blank), plgpu.ACC.init(weighted), _Softmax(blank, peak, total, total))
            _, weighted, state = pl.run_state(overlap)(initial)
            smem.values.release(previous)
            weighted *= spread(state.decay, weighted)
            return weighted, state.weights.astype(value.dtype), state.peak, state.total, previous + 1

        def write_head(head: Index, weighted: Array, peak: Array, total: Array) -> None:
            rows = span(tile * CONSUMERS + consumer, CONSUMER_ROWS)
            seen = total > 0
            total = jnp.where(seen, total, 1.0)
            log_total = jnp.where(seen, peak * (1 / LOG2_E) + jnp.log(total), NOTHING_SEEN)
            write(
                (weighted * spread(1 / total, weighted), smem.out.at[consumer], out.at[row, rows, head]),
                (log_total, smem.lse.at[consumer], lse.at[row, head, rows]),
            )

        if tiles.take_turns:
            pl.when(consumer == 1)(lambda: plgpu.barrier_arrive(smem.turns.at[0]))
        lax.fori_loop(0, group, one_head, jnp.int32(0))

    specialise(produce, consume)
