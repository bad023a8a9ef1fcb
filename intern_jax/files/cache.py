"""Where results that can be made again are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("INTERN_JAX_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "intern_jax"
