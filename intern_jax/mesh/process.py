"""Settings for the whole process."""

import ctypes
import platform

import jax

from intern_jax.files.cache import cache_folder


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
