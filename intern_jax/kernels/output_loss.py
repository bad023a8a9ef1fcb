"""The output head and its cross-entropy, a tile of tokens at a time, so that the full logits never exist.

For use inside `Mesh.per_device`: the vocabulary is split along the tensor axis.
"""

import math

import jax
from jax import lax
from jax import numpy as jnp
from jaxtyping import Array, Float, Int

from intern_jax.mesh.activations import gather_tokens, own_tensor_part
from intern_jax.mesh.mesh import TENSOR, in_use

# Large enough that adding up the head's gradient is cheap beside the three products of a tile.
TILE = 4096


def output_loss(
    hidden: Float[Array, "rows own width"],
    head: Float[Array, "own_vocabulary width"],
    targets: Int[Array, "rows own"],
    weights: Float[Array, "rows own"],
    tile: int = TILE,
) -> tuple[Float[Array, ""], Float[Array, "rows own"]]:
    """This device's share of the weighted sum of losses, and its tokens' losses, which carry no gradient."""
    hidden, targets, weights = map(gather_tokens, (hidden, targets, weights))
    tiles = math.ceil(targets.size / tile)

    def tiled(x: Array) -> Array:
        flat = x.reshape(targets.size, *x.shape[2:])
        flat = jnp.pad(flat, [(0, -targets.size % tiles)] + [(0, 0)] * (x.ndim - 2))
        return flat.reshape(tiles, -1, *x.shape[2:])

    total, losses = _tiled_loss(tiled(hidden), head, tiled(targets), tiled(weights))
    return total, own_tensor_part(lax.stop_gradient(losses).ravel()[: targets.size].reshape(targets.shape))


def _tile(hidden: Array, head: Array, targets: Array) -> tuple[Float[Array, " tokens"], Float[Array, "tokens own"]]:
    """The losses, and their gradients with respect to this device's logits."""
    logits = jnp.einsum("tw,vw->tv", hidden, head)
    local = targets[:, None] - lax.axis_index(TENSOR) * len(head)
    target = jnp.take_along_axis(logits, local, axis=1, mode="fill", fill_value=0, wrap_negative_indices=False)
    peak = lax.pmax(logits.max(axis=1, keepdims=True).astype(jnp.float32), in_use(TENSOR))
    shares = jnp.exp(logits - peak)
    mass, target = lax.psum((shares.sum(axis=1, keepdims=True), target.astype(jnp.float32)), in_use(TENSOR))
    return (jnp.log(mass) + (peak - target))[:, 0], shares * (1 / mass) - (jnp.arange(len(head)) == local)


def _share(losses: Array, weights: Array) -> Array:
    # Every device on the tensor axis knows every loss, and devices' results add up.
    return jnp.sum(losses * weights) / lax.axis_size(TENSOR)


@jax.custom_vjp
def _tiled_loss(hidden: Array, head: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    losses = lax.map(lambda tile: _tile(tile[0], head, tile[1])[0], (hidden, targets))
    return _share(losses, weights), losses


def _forward(hidden: Array, head: Array, targets: Array, weights: Array) -> tuple[tuple[Array, Array], tuple]:
    """Takes the gradients while a tile's logits are at hand, so that nothing is computed twice."""

    def visit(d_head: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        hidden, targets, weights = tile
        losses, d_logits = _tile(hidden, head, targets)
        d_logits = (d_logits * weights[:, None]).astype(hidden.dtype)
        d_head += jnp.einsum("tv,tw->vw", d_logits, hidden, preferred_element_type=jnp.float32)
        return d_head, (losses, d_logits @ head)

    d_head, (losses, d_hidden) = lax.scan(visit, jnp.zeros(head.shape, jnp.float32), (hidden, targets, weights))
    return (_share(losses, weights), losses), (d_hidden, d_head)


def _backward(gradients: tuple[Array, Array], cotangents: tuple[Array, Array]) -> tuple:
    scale = lax.pmean(cotangents[0], in_use(TENSOR))
    dtype = gradients[0].dtype
    return *((scale * gradient).astype(dtype) for gradient in gradients), None, None


_tiled_loss.defvjp(_forward, _backward)
