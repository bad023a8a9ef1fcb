"""Requests to save and exit: SIGTERM, Ctrl-C, or a stop file. All hosts act on one at the same step."""

import contextlib
import enum
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from intern_jax.mesh.hosts import highest_on_any_host, is_first_host

# A launcher passes on a Ctrl-C that the terminal has already sent to the whole process group.
_ECHO_SECONDS = 1


class Stop(enum.IntEnum):
    """The highest wins: after a stop file, a scheduler must not restart the run."""

    NONE = 0
    SIGNAL = 1
    FILE = 2


@contextlib.contextmanager
def stop_requests(stop_file: Path) -> Iterator[Callable[[], Any]]:
    """Yields a poll for any host's `Stop`. Reading its answer later spares the wait for the other hosts."""
    first_received: dict[int, float] = {}

    def handle(number: int, _: object) -> None:
        if number not in first_received:
            first_received[number] = time.monotonic()
            if number == signal.SIGINT:
                with contextlib.suppress(OSError):  # Not logged: a handler can interrupt the logger.
                    os.write(2, b"Saving, then exiting. Ctrl-C again exits without saving\n")
        elif number == signal.SIGINT and time.monotonic() > first_received[number] + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def poll() -> Any:
        signalled = Stop.SIGNAL if first_received else Stop.NONE
        return highest_on_any_host(Stop.FILE if is_first_host() and stop_file.exists() else signalled)

    handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in handled}
    try:
        yield poll
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
