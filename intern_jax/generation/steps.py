"""The two programs that fill the KV cache: `prefill` for a chunk of prompts, and `decode` for a round of new tokens.

Both run the model's own `Layer` and attention back end. Each data replica has its own slots and its own chunk.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from intern_jax.generation.decoder import Decoder
from intern_jax.generation.sampling import Filter, sample
from intern_jax.kernels.attention import passes
from intern_jax.mesh.activations import gather_tokens
from intern_jax.mesh.mesh import DATA, TENSOR, in_use
from intern_jax.model import rope
from intern_jax.model.internlm2 import InternLM2, Layer, rms_norm
from intern_jax.model.weights import Weights

MOST_STEPS = 16
CACHE_AXES = ("rows", "kv_groups")

# A layer's keys and values. Each group's positions lie together, so attention reads them where they are.
type Stored = tuple[Float[Array, "slots groups capacity size"], ...]
type Cache = list[Stored]


class Chunk(NamedTuple):
    """Prompts packed end to end. Only the first can continue from an earlier chunk."""

    tokens: Int[Any, " chunk"]
    positions: Int[Any, " chunk"]
    prompt_lengths: Int[Any, " chunk"]
    slots: Int[Any, " chunk"]  # -1 for padding
    visible_until: Int[Any, " chunk"]


class Slots(NamedTuple):
    tokens: Int[Any, " slots"]  # the last one, which is not in the cache yet
    positions: Int[Any, " slots"]
    prompt_lengths: Int[Any, " slots"]
    remaining: Int[Any, " slots"]  # 0 for a slot that is idle
    seeds: UInt32[Any, "slots 2"]


class Round(NamedTuple):
    tokens: Int[Any, "slots most_steps"]  # -1 after a slot's last
    log_probabilities: Float[Any, "slots most_steps"]


def empty_cache(decoder: Decoder, slots: int, capacity: int) -> Cache:
    config, sharding = decoder.config, decoder.mesh.sharding(CACHE_AXES)
    shape = (slots, config.kv_heads, capacity, config.head_width)
    return [tuple(jnp.zeros(shape, decoder.compute.dtype, device=sharding) for _ in "kv") for _ in decoder.layers]


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(decoder: Decoder, cache: Cache, chunk: Chunk) -> Cache:
    def on_device(decoder: Decoder, cache: Cache, chunk: Chunk) -> Cache:
        return _forward(decoder, cache, chunk, _attend_chunk)[1]

    cache_spec, rows = decoder.mesh.spec(CACHE_AXES), decoder.mesh.spec(("rows",))
    return decoder.mesh.per_device(on_device, (decoder.partition_specs(), cache_spec, rows), cache_spec)(
        decoder, cache, chunk
    )


@functools.partial(jax.jit, donate_argnames="cache")
def decode(
    decoder: Decoder, cache: Cache, slots: Slots, filter: Filter, stops: Bool[Array, " vocabulary"], steps: Array
) -> tuple[Cache, Round]:
    """Up to `steps` tokens for each slot, and fewer once all have finished."""

    def on_device(decoder: Decoder, cache: Cache, slots: Slots, filter: Filter, stops: Array, steps: Array) -> Any:
        def step(state: tuple[Array, Cache, Slots, Round]) -> tuple[Array, Cache, Slots, Round]:
            index, cache, slots, so_far = state
            hidden, cache = _forward(decoder, cache, slots, _attend_slots)
            keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.seeds), slots.positions)
            tokens, log_probabilities = sample(_logits(decoder, hidden), keys, filter)
            live = slots.remaining > 0
            so_far = Round(
                so_far.tokens.at[:, index].set(jnp.where(live, tokens, -1)),
                so_far.log_probabilities.at[:, index].set(log_probabilities),
            )
            remaining = jnp.where(live & ~stops[tokens], slots.remaining - 1, 0)
            slots = slots._replace(tokens=tokens, positions=slots.positions + 1, remaining=remaining)
            return index + 1, cache, slots, so_far

        shape = (len(slots.tokens), MOST_STEPS)
        start = jnp.int32(0), cache, slots, Round(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32))
        _, cache, _, so_far = lax.while_loop(lambda state: (state[0] < steps) & state[2].remaining.any(), step, start)
        return cache, lax.all_gather(so_far, in_use(*DATA), tiled=True)  # Every host schedules every slot.

    cache_spec, rows, whole = (decoder.mesh.spec(axes) for axes in (CACHE_AXES, ("rows",), ()))
    in_specs = decoder.partition_specs(), cache_spec, rows, whole, whole, whole
    return decoder.mesh.per_device(on_device, in_specs, (cache_spec, whole))(
        decoder, cache, slots, filter, stops, steps
    )


def _forward(decoder: Decoder, cache: Cache, batch: Chunk | Slots, attend: Callable) -> tuple[Array, Cache]:
    """All of the batch's tokens form one row."""
    config, kernel = decoder.config, passes(decoder.compute.attention)[0]

    @jax.jit  # Traced once for all layers.
    def apply_layer(x: Array, weights: Weights, stored: Stored, batch: Any, rotation: Any) -> tuple[Array, Stored]:
        def attention(query: Array, key: Array, value: Array) -> Array:
            nonlocal stored
            grouped = query[0].reshape(*key.shape[1:3], -1, config.head_width)
            mixed, stored = attend(kernel, batch, stored, grouped, (key[0], value[0]))
            return mixed.reshape(query.shape)

        x = Layer(config, weights)(x, rotation, attention)
        return x, stored

    # Under dynamic scaling, a prompt is rotated for its own length, and each new token for the length that it makes.
    lengths = jnp.maximum(batch.prompt_lengths, batch.positions + 1)
    rotation = rope.rotation(config.rope, config.head_width, batch.positions[None], lengths[None])
    x, filled = _ends(decoder).embed(batch.tokens[None]), []
    for weights, stored in zip(decoder.layers, cache, strict=True):
        x, stored = apply_layer(x, weights, stored, batch, rotation)
        filled.append(stored)
    return x, filled


def _logits(decoder: Decoder, x: Float[Array, "1 own width"]) -> Float[Array, "slots vocabulary"]:
    hidden = gather_tokens(rms_norm(x, decoder.ends["norm"], decoder.config.norm_epsilon))[0]
    logits = jnp.einsum("sw,vw->sv", hidden, _ends(decoder).head(), preferred_element_type=jnp.float32)
    return lax.all_gather(logits, in_use(TENSOR), axis=1, tiled=True)


def _ends(decoder: Decoder) -> InternLM2:
    """A model to ask for `embed` and `head`."""
    return InternLM2(decoder.config, decoder.compute, decoder.mesh, decoder.ends | {"layers": decoder.layers[0]})


def _attend_slots(
    kernel: Callable, slots: Slots, stored: Stored, query: Float[Array, "slots groups queries size"], new: Stored
) -> tuple[Array, Stored]:
    count, groups, queries, size = query.shape
    capacity, live = stored[0].shape[2], slots.remaining > 0
    stored = _write(stored, new, jnp.where(live, jnp.arange(count), -1), slots.positions)
    # A group's query heads pose as consecutive queries after the cache's end, so its keys are read once for them all.
    used = live[:, None] & (jnp.arange(capacity) <= slots.positions[:, None])
    visible_until = jnp.repeat(jnp.where(used, capacity + queries, 0), groups, axis=0)
    rows = (x.reshape(count * groups, -1, 1, size) for x in (query, *stored))
    return kernel(*rows, visible_until, capacity, 0)[0], stored


def _attend_chunk(
    kernel: Callable, chunk: Chunk, stored: Stored, query: Float[Array, "chunk groups queries size"], new: Stored
) -> tuple[Array, Stored]:
    """The keys are the first prompt's slot, followed by the chunk's own."""
    _, groups, capacity, _ = stored[0].shape
    stored = _write(stored, new, chunk.slots, chunk.positions)
    earlier = jnp.where(jnp.arange(capacity) < chunk.positions[0], capacity + chunk.visible_until[0], 0)
    visible_until = jnp.tile(jnp.concatenate([earlier, capacity + chunk.visible_until]), (groups, 1))
    key, value = (
        jnp.concatenate([held[chunk.slots[0]], x.swapaxes(0, 1)], axis=1)[:, :, None]
        for held, x in zip(stored, new, strict=True)
    )
    return kernel(query.swapaxes(0, 1), key, value, visible_until, capacity, 0)[0].swapaxes(0, 1), stored


def _write(stored: Stored, new: Stored, slots: Int[Array, " tokens"], positions: Int[Array, " tokens"]) -> Stored:
    # Indexing the groups too leaves only the last axis to each update, so the compiler transposes nothing.
    place = slots[:, None], jnp.arange(stored[0].shape[1]), positions[:, None]
    return tuple(
        held.at[place].set(x, mode="drop", wrap_negative_indices=False) for held, x in zip(stored, new, strict=True)
    )
