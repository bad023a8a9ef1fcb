"""The compiler's options. Training, planning and the benchmarks share them."""

from typing import Any

from intern_jax.mesh.mesh import Mesh


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    if mesh.device.platform != "gpu":
        return {}
    return {
        # cuBLASLt for every matrix product, as in the fastest published JAX runs.
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # This pass overestimates memory by half, and then repeats matrix products and collectives to save it.
        "xla_disable_hlo_passes": "rematerialization",
    }
