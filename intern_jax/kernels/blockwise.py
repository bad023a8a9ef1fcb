"""Attention in plain XLA."""

import jax.numpy as jnp

from intern_jax.kernels.reference import MASKED, visibility


def _scores(query, key, visible_until, query_offset, key_offset):
    batch, length, heads, size = query.shape
    query = query.reshape(batch, length, key.shape[2], -1, size)
    scores = jnp.einsum("btkgd,bskd->bkgts", query, key, preferred_element_type=jnp.float32) * size**-0.5
    return query, scores, visibility(visible_until, length, query_offset, key_offset)[:, None, None]


def forward(query, key, value, visible_until, query_offset, key_offset):
    _, scores, visible = _scores(query, key, visible_until, query_offset, key_offset)
    peak = jnp.where(visible, scores, MASKED).max(-1, keepdims=True)
    weights = jnp.where(visible, jnp.exp(scores - peak), 0)
    total = jnp.maximum(weights.sum(-1, keepdims=True), 1)
    out = jnp.einsum("bkgts,bskd->btkgd", (weights / total).astype(value.dtype), value)
    return out.reshape(query.shape), (peak + jnp.log(total)).reshape(len(query), -1, query.shape[1])


def backward(query, key, value, visible_until, query_offset, key_offset, out, lse, d_out):
    grouped, scores, visible = _scores(query, key, visible_until, query_offset, key_offset)
    out, d_out = out.reshape(grouped.shape), d_out.reshape(grouped.shape)
    weights = jnp.where(visible, jnp.exp(scores - lse.reshape(*scores.shape[:-1], 1)), 0)
    delta = jnp.einsum("btkgd,btkgd->bkgt", out, d_out, preferred_element_type=jnp.float32)[..., None]
    d_weights = jnp.einsum("btkgd,bskd->bkgts", d_out, value, preferred_element_type=jnp.float32)
    d_scores = (weights * (d_weights - delta) * query.shape[-1] ** -0.5).astype(query.dtype)
    return (
        jnp.einsum("bkgts,bskd->btkgd", d_scores, key).reshape(query.shape),
        jnp.einsum("bkgts,btkgd->bskd", d_scores, grouped),
        jnp.einsum("bkgts,btkgd->bskd", weights.astype(query.dtype), d_out),
    )
