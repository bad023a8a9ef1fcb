"""Real text that comes with Python, for a run that downloads nothing."""

import sysconfig
from pathlib import Path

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
