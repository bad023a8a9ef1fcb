"""Rotary position embeddings, pairing element j of a head with element j + size / 2."""

from jax import numpy as jnp
from jaxtyping import Array, Float, Int

from intern_jax.model.config import RopeConfig

type Rotation = tuple[Float[Array, "rows length half"], Float[Array, "rows length half"]]


def document_lengths(
    positions: Int[Array, "rows length"], visible_until: Int[Array, "rows length"]
) -> Int[Array, "rows length"]:
    return positions + visible_until - jnp.arange(positions.shape[1])


def rotation(
    config: RopeConfig, size: int, positions: Int[Array, "rows length"], lengths: Int[Array, "rows length"]
) -> Rotation:
    """Cosines and sines. Dynamic scaling follows each token's own document, so packing and padding change nothing."""
    base, steps = jnp.float32(config.base), positions[..., None].astype(jnp.float32)
    if config.scaling == "linear":
        steps /= config.factor
    if config.scaling == "dynamic":
        excess = jnp.maximum(lengths[..., None] / config.max_positions - 1, 0)
        base *= (1 + config.factor * excess) ** (size / (size - 2))
    angles = steps * (1 / base ** (jnp.arange(0, size, 2) / size))
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "rows length heads size"], rotation: Rotation) -> Float[Array, "rows length heads size"]:
    cos, sin = (part[:, :, None] for part in rotation)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
