"""Settings of the compiler and the process. Training, planning and the benchmarks share them."""

import ctypes
import platform
from typing import Any

import jax

from intern_jax.files.cache import cache_folder
from intern_jax.mesh.mesh import Mesh


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    if mesh.device.platform != "gpu":
        return {}
    return {
        # cuBLASLt for every matrix product, as in the fastest published JAX runs.
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_latency_hiding_scheduler": True,
    }


def prepare_process() -> None:
    """Keeps compiled programs on disk, and on a CPU keeps freed memory."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        # XLA allocates a step's buffers anew each time. By default glibc maps them afresh, and every page faults.
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
