"""What every benchmark shares. Peers' interpreters import this too, so it needs only the standard library."""

import contextlib
import importlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Result:
    """One row of the table. `value` is None where nothing was measured, and `note` then says why."""

    work: str
    system: str
    value: float | None
    unit: str
    note: str = ""


def median_seconds(work: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Times `work`, which must wait for its own result. Returns the first call's time and the later calls' median."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds[1:])


def peer_python() -> str:
    built = ROOT / ".peers/bin/python"
    return os.environ.get("INTERN_JAX_PEER_PYTHON", str(built) if built.exists() else sys.executable)


def run_trial(function: str, *, limit: float, peer: bool = False, **arguments: Any) -> dict[str, Any]:
    """Calls `module:function` in a process of its own, so that a hang or a crash loses nothing else.

    Returns the function's dictionary, or `{"error": why}`.
    """
    with tempfile.TemporaryDirectory() as folder:
        answer, log = Path(folder, "answer.json"), Path(folder, "log")
        python = peer_python() if peer else sys.executable
        command = [python, "-m", "tools.bench.harness", function, json.dumps(arguments), str(answer)]
        with log.open("w") as output:
            trial = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
        try:
            trial.wait(limit)
        except subprocess.TimeoutExpired:
            return {"error": f"no answer in {limit:.0f} s"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(trial.pid, signal.SIGKILL)
            trial.wait()
        if answer.exists():
            return json.loads(answer.read_text())
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return {"error": f"exit status {trial.returncode}: {last_line[:200]}"}


def _answer(function: str, arguments: str, path: str) -> None:
    module, name = function.split(":")
    try:
        answer = getattr(importlib.import_module(module), name)(**json.loads(arguments))
    except ModuleNotFoundError as error:
        answer = {"error": f"{error.name} is not installed"}
    Path(path).write_text(json.dumps(answer))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
