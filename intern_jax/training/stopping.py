"""Requests to save and exit: SIGTERM, Ctrl-C, or a stop file. All hosts act on one at the same step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from intern_jax.mesh.hosts import is_first_host


@contextlib.contextmanager
def stop_requests(stop_file: Path) -> Iterator[Callable[[], Any]]:
    """Yields a poll. Its answer is true if any host has a request; reading it later spares the wait for the others."""
    signals: list[int] = []

    def handle(number: int, _: object) -> None:
        # Launchers repeat SIGTERM, so only a person can insist.
        if number == signal.SIGINT and number in signals:
            raise KeyboardInterrupt
        signals.append(number)

    def poll() -> Any:
        requested = bool(signals) or (is_first_host() and stop_file.exists())
        return _on_any_host(requested) if jax.process_count() > 1 else requested

    handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in handled}
    try:
        yield poll
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _on_any_host(flag: bool) -> jax.Array:
    everywhere = jax.sharding.Mesh(np.array(jax.devices()), "devices")
    sharding = NamedSharding(everywhere, PartitionSpec("devices"))
    return jax.make_array_from_callback((everywhere.size,), sharding, lambda _: np.int32([flag])).max()
