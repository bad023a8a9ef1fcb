"""Settings for the whole process."""

import ctypes
import os
import platform
from pathlib import Path

import jax

from intern_jax.files.cache import cache_folder


def allow_gpu_memory() -> None:
    """Acts only before JAX starts. Its default, 75% of a GPU, is less than the recipes need; NCCL takes the rest."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")


def prepare_process(shared_folder: Path | None = None) -> None:
    """Keeps compiled programs on disk, and on a CPU keeps freed memory."""
    allow_gpu_memory()
    if jax.config.jax_compilation_cache_dir is None:
        # Hosts tune a program together, so one that found it on a disk of its own would leave the others waiting.
        folder = cache_folder() if jax.process_count() == 1 else shared_folder
        jax.config.update("jax_compilation_cache_dir", folder and str(folder / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        # XLA allocates a step's buffers anew each time. By default glibc maps them afresh, and every page faults.
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
