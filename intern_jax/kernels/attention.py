"""One attention function over three back ends. Query `i` sees key `j` when `j <= i < visible_until[j]`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from intern_jax.kernels import blockwise


def passes(backend: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if backend == "pallas":
        from intern_jax.kernels.hopper.backward import backward
        from intern_jax.kernels.hopper.forward import forward

        return forward, backward
    return {"xla": (blockwise.forward, blockwise.backward)}[backend]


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
    out, lse = checkpoint_name(passes(backend)[0](*inputs, 0, 0), "attention")
    return out, (inputs, out, lse)


def _backward(backend: str, saved: Any, d_out: Array) -> Any:
    inputs, out, lse = saved
    return *passes(backend)[1](*inputs, 0, 0, out, lse, d_out), None


_attention.defvjp(_forward, _backward)
