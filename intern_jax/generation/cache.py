"""The KV cache, and attention over it with the model's own back end. All but `empty_cache` is one device's view."""

from typing import Any, NamedTuple

from jax import lax
from jax import numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from intern_jax.generation.decoder import Decoder
from intern_jax.kernels.attention import passes
from intern_jax.kernels.reference import MASKED

CACHE_AXES = ("rows", "kv_groups")
PAGE = 128  # A cache's capacity is a multiple of this.

# A layer's keys and values. Each group's positions lie together, so attention reads them where they are.
type Stored = tuple[Float[Array, "slots groups capacity size"], ...]
type Cache = list[Stored]
type Queries = Float[Array, "tokens groups queries size"]


class Chunk(NamedTuple):
    """Prompts packed end to end. Only the first can continue from an earlier chunk."""

    tokens: Int[Any, " chunk"]
    positions: Int[Any, " chunk"]
    prompt_lengths: Int[Any, " chunk"]
    slots: Int[Any, " chunk"]  # -1 for padding
    visible_until: Int[Any, " chunk"]

    def attend(self, backend: str, stored: Stored, query: Queries, new: Stored) -> tuple[Queries, Stored]:
        """The keys are the first prompt's slot, followed by the chunk's own."""
        _, groups, capacity, _ = stored[0].shape
        stored = _write(stored, new, self.slots, self.positions)
        earlier = jnp.where(jnp.arange(capacity) < self.positions[0], capacity + self.visible_until[0], 0)
        visible_until = jnp.tile(jnp.concatenate([earlier, capacity + self.visible_until]), (groups, 1))
        key, value = (
            jnp.concatenate([held[self.slots[0]], x.swapaxes(0, 1)], axis=1)[:, :, None]
            for held, x in zip(stored, new, strict=True)
        )
        mixed, _ = passes(backend)[0](query.swapaxes(0, 1), key, value, visible_until, capacity, 0)
        return mixed.swapaxes(0, 1), stored


class Slots(NamedTuple):
    """One token for each slot."""

    tokens: Int[Any, " slots"]  # the last one, which is not in the cache yet
    positions: Int[Any, " slots"]
    prompt_lengths: Int[Any, " slots"]
    remaining: Int[Any, " slots"]  # 0 for a slot that is idle
    seeds: UInt32[Any, "slots 2"]

    def attend(self, backend: str, stored: Stored, query: Queries, new: Stored) -> tuple[Queries, Stored]:
        live = self.remaining > 0
        stored = _write(stored, new, jnp.where(live, jnp.arange(len(live)), -1), self.positions)
        lengths = jnp.where(live, self.positions + 1, 0)
        # Alone, that back end would read every slot as far as the longest.
        if backend == "xla":
            return _attend_pages(backend, query, stored, lengths), stored
        return _attend_prefixes(backend, query, stored, lengths)[0], stored


def empty_cache(decoder: Decoder, slots: int, capacity: int) -> Cache:
    config, sharding = decoder.config, decoder.mesh.sharding(CACHE_AXES)
    shape = (slots, config.kv_heads, capacity, config.head_width)
    return [tuple(jnp.zeros(shape, decoder.compute.dtype, device=sharding) for _ in "kv") for _ in decoder.layers]


def _write(stored: Stored, new: Stored, slots: Int[Array, " tokens"], positions: Int[Array, " tokens"]) -> Stored:
    # Indexing the groups too leaves only the last axis to each update, so the compiler transposes nothing.
    place = slots[:, None], jnp.arange(stored[0].shape[1]), positions[:, None]
    return tuple(
        held.at[place].set(x, mode="drop", wrap_negative_indices=False) for held, x in zip(stored, new, strict=True)
    )


def _attend_prefixes(
    backend: str, query: Queries, stored: Stored, lengths: Int[Array, " tokens"]
) -> tuple[Queries, Float[Array, "tokens groups queries"]]:
    """A group's query heads pose as consecutive queries after the last key, so its keys are read once for them all."""
    count, groups, queries, size = query.shape
    capacity = stored[0].shape[2]
    visible_until = jnp.where(jnp.arange(capacity) < jnp.repeat(lengths, groups)[:, None], capacity + queries, 0)
    rows = (x.reshape(count * groups, -1, 1, size) for x in (query, *stored))
    mixed, lse = passes(backend)[0](*rows, visible_until, capacity, 0)
    return mixed.reshape(query.shape), lse.reshape(query.shape[:3])


def _attend_pages(backend: str, query: Queries, stored: Stored, lengths: Int[Array, " slots"]) -> Queries:
    """Numbers the pages in use, of all slots, and works through them a few at a time."""
    count, groups, _, size = query.shape
    ends = jnp.cumsum(pages := -(-lengths // PAGE))
    at_once = max(1, count // 4)

    def visit(step: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        numbers = step * at_once + jnp.arange(at_once)
        slots = (numbers[:, None] >= ends[:-1]).sum(1)
        page = numbers - (ends - pages)[slots]
        read = tuple(x.reshape(count, groups, -1, PAGE, size).at[slots, :, page].get(mode="clip") for x in stored)
        mixed, lse = _attend_prefixes(backend, query[slots], read, lengths[slots] - page * PAGE)
        weighted, total, peak = so_far
        new_peak = peak.at[slots].max(lse)
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(lse - new_peak[slots])
        weighted = (weighted * decay[..., None]).at[slots].add(mixed * weights[..., None])
        return weighted, (total * decay).at[slots].add(weights), new_peak

    start = jnp.zeros(query.shape), jnp.zeros(query.shape[:3]), jnp.full(query.shape[:3], MASKED, jnp.float32)
    weighted, total, _ = lax.fori_loop(0, -(-ends[-1] // at_once), visit, start)
    return (weighted / jnp.maximum(total, 1)[..., None]).astype(query.dtype)
