"""Real text that comes with Python, for a run that downloads nothing."""

import dataclasses
import hashlib
import json
import sysconfig
from pathlib import Path

import filelock

from intern_jax.data.config import DEMO_TEXT, DataConfig
from intern_jax.files.atomic import atomic_file
from intern_jax.files.cache import cache_folder

_PACKAGES = ("asyncio", "collections", "concurrent", "email", "http", "importlib", "json", "logging", "urllib", "xml")


def demo_texts() -> list[str]:
    """The language reference's topics, then the standard library's main modules: one document each."""
    from pydoc_data.topics import topics

    library = Path(sysconfig.get_path("stdlib"))
    # Modules that start with "_" include build settings, which differ from one machine to the next.
    modules = [path for path in library.glob("[a-z]*.py") if path.name != "sitecustomize.py"]
    modules += [path for package in _PACKAGES for path in (library / package).rglob("*.py")]
    texts = [topics[name] for name in sorted(topics)] + [path.read_text(encoding="utf-8") for path in sorted(modules)]
    return [text for text in dict.fromkeys(texts) if text.strip()]


def with_demo_text(data: DataConfig) -> DataConfig:
    if data.train != DEMO_TEXT:
        return data
    lines = "".join(json.dumps({data.text_field: text}) + "\n" for text in demo_texts()).encode()
    path = cache_folder() / "demo" / f"python-{hashlib.sha256(lines).hexdigest()[:12]}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with atomic_file(path) as file:
                file.write_bytes(lines)
    return dataclasses.replace(data, train=[str(path)])
