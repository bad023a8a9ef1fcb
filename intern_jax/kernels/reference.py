"""Attention as the formula reads, in float32 and quadratic memory: the answer that every back end must give."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

# Finite, so that a query which sees no key gives zero rather than NaN.
MASKED = -1e30


def visibility(
    visible_until: Int[Array, "batch keys"], queries: int, query_offset: ArrayLike = 0, key_offset: ArrayLike = 0
) -> Bool[Array, "batch queries keys"]:
    query_index = jnp.arange(queries)[:, None] + query_offset
    key_index = jnp.arange(visible_until.shape[1]) + key_offset
    return (key_index <= query_index) & (query_index < visible_until[:, None, :])


def reference_attention(
    query: Float[Array, "batch queries heads size"],
    key: Float[Array, "batch keys kv_heads size"],
    value: Float[Array, "batch keys kv_heads size"],
    visible_until: Int[Array, "batch keys"],
    query_offset: ArrayLike = 0,
    key_offset: ArrayLike = 0,
) -> Float[Array, "batch queries heads size"]:
    _, queries, heads, size = query.shape
    key, value = (jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2) for x in (key, value))
    visible = visibility(visible_until, queries, query_offset, key_offset)[:, None]
    scores = jnp.einsum("bthd,bshd->bhts", query.astype(jnp.float32), key, precision="highest") * size**-0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED)) * visible
    return jnp.einsum("bhts,bshd->bthd", weights, value, precision="highest")
