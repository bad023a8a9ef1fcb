"""One attention function over three back ends. Query `i` sees key `j` when `j <= i < visible_until[j]`.

A back end is two functions on one device, which the ring shares:

    forward(query, key, value, visible_until, query_offset, key_offset) -> out, lse
    backward(query, key, value, visible_until, query_offset, key_offset, out, lse, d_out) -> d_query, d_key, d_value

The offsets, which may be traced, say where in the row the first query and the first key lie. `lse` is the natural
log-sum-exp of each query's scores, in float32; a query that sees nothing gets a zero `out` and a very negative, finite
`lse`. Given the `out` and `lse` of a larger set of keys, `backward` returns these keys' share of the gradients.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from intern_jax.kernels.tiling import Attended, Gradients

# Imported on first use: Pallas and cuDNN's wrapper are slow to load, and most devices need neither.
_MODULES = {
    "pallas": ("hopper.forward", "hopper.backward"),
    "cudnn": ("cudnn", "cudnn"),
    "xla": ("blockwise", "blockwise"),
}


def passes(backend: str) -> tuple[Callable[..., Attended], Callable[..., Gradients]]:
    first, second = (import_module(f"{__package__}.{name}") for name in _MODULES[backend])
    return first.forward, second.backward


def keep(attended: Attended) -> Attended:
    """Names the results, so that a `jax.checkpoint` policy which saves "attention" never reruns the forward kernel."""
    return checkpoint_name(attended, "attention")


@partial(jax.jit, static_argnames="backend")
def attention(
    query: Float[Array, "batch length heads size"],
    key: Float[Array, "batch length kv_heads size"],
    value: Float[Array, "batch length kv_heads size"],
    visible_until: Int[Array, "batch length"],
    *,
    backend: str,
) -> Float[Array, "batch length heads size"]:
    return _attention(backend, query, key, value, visible_until)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(backend: str, *inputs: Array) -> Array:
    return _forward(backend, *inputs)[0]


def _forward(backend: str, *inputs: Array) -> tuple[Array, Any]:
    forward, _ = passes(backend)
    out, lse = keep(forward(*inputs, 0, 0))
    return out, (inputs, out, lse)


def _backward(backend: str, saved: Any, d_out: Array) -> tuple[Array, Array, Array, None]:
    _, backward = passes(backend)
    inputs, out, lse = saved
    return *backward(*inputs, 0, 0, out, lse, d_out), None


_attention.defvjp(_forward, _backward)
