"""The exchange that interleaves a pipeline's layers."""

import jax
import numpy as np
import pytest

from intern_jax.mesh.layout import MeshConfig, Workload
from intern_jax.mesh.mesh import Mesh
from intern_jax.mesh.pipeline import collect_layers, deal_layers


@pytest.mark.parametrize(("stages", "repeats"), [(2, 6), (3, 3), (4, 6), (4, 2)])
def test_chunk_c_goes_to_stage_c_modulo_the_stages_and_back(stages, repeats):
    layers = np.arange(stages * repeats * 2)
    mesh = Mesh.build(MeshConfig(pipeline=stages), Workload(len(layers), 1, 1, 1, 1), jax.devices("cpu")[:stages])

    def there_and_back(stack):
        dealt = deal_layers(stack, repeats)
        return dealt, collect_layers(dealt, repeats)

    dealt, back = jax.jit(mesh.per_device(there_and_back, mesh.spec(("layers",)), mesh.spec(("layers",))))(layers)
    assert dealt.tolist() == sorted(layers.tolist(), key=lambda layer: layer // 2 % stages)
    assert back.tolist() == layers.tolist()
