"""A model's weights, laid out for generation: in the compute type, on the data and tensor axes, a layer at a time."""

import dataclasses
import functools
import weakref
from dataclasses import dataclass, field

import jax
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array

from intern_jax.mesh.layout import MeshConfig
from intern_jax.mesh.mesh import Mesh
from intern_jax.model.config import Compute, ModelConfig
from intern_jax.model.internlm2 import InternLM2, unit_rows
from intern_jax.model.weights import Weights, WeightSpec, weight_specs


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Decoder:
    config: ModelConfig = field(metadata={"static": True})
    compute: Compute = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})
    ends: Weights  # the embedding, the last norm and the head
    # Not stacked: a matrix product cannot read a slice in place, so every step would copy every weight.
    layers: list[Weights]

    def partition_specs(self) -> "Decoder":
        ends = weight_specs(self.config)
        layer = jax.tree.map(lambda spec: self.mesh.spec(spec.axes[1:]), ends.pop("layers"))
        ends = {name: self.mesh.spec(spec.axes) for name, spec in ends.items()}
        return dataclasses.replace(self, ends=ends, layers=[layer] * self.config.layers)


# Each entry remembers which arrays it was made from, since a model's weights can be replaced.
_prepared: weakref.WeakKeyDictionary[InternLM2, tuple[list[weakref.ref], Decoder]] = weakref.WeakKeyDictionary()


def decoder_for(model: InternLM2, *, consume: bool = False) -> Decoder:
    """Made once, and kept while the model lives. `consume` frees the model's own layers: it can then only generate."""
    arrays = jax.tree.leaves(model.weights)
    sources = _prepared[model][0] if model in _prepared else []
    if [id(source()) for source in sources] != list(map(id, arrays)):
        _prepared.pop(model, None)
        _prepared[model] = list(map(weakref.ref, arrays)), prepare(model, consume)
    elif consume:
        for stack in jax.tree.leaves(model.weights["layers"]):
            stack.delete()
    return _prepared[model][1]


def prepare(model: InternLM2, consume: bool = False) -> Decoder:
    config, weights = dataclasses.replace(model.config, normalize_head=False), model.weights
    layout = MeshConfig(tensor=model.mesh.layout.tensor, zero=0)
    mesh = Mesh.build(layout, config.workload(), list(model.mesh.devices.devices.flat))
    specs = weight_specs(config)

    def dtype(spec: WeightSpec) -> str:
        return "float32" if spec.kind == "norm" else model.compute.dtype

    def unstack(spec: WeightSpec, stack: Array) -> list[Array]:
        arrays = _unstack(stack, dtype(spec), mesh.sharding(spec.axes[1:]))
        if consume:
            jax.block_until_ready(arrays)
            stack.delete()
        return arrays

    stacked = specs.pop("layers")
    layers = jax.tree.transpose(jax.tree.structure(stacked), None, jax.tree.map(unstack, stacked, weights["layers"]))
    ends = {name: jax.device_put(weights[name].astype(dtype(s)), mesh.sharding(s.axes)) for name, s in specs.items()}
    if model.config.normalize_head:
        ends["output"] = unit_rows(ends["output"])
    return Decoder(config, model.compute, mesh, ends, layers)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _unstack(stack: Array, dtype: str, sharding: NamedSharding) -> list[Array]:
    return [lax.with_sharding_constraint(layer.astype(dtype), sharding) for layer in stack]
