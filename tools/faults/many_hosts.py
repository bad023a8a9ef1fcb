"""Several processes over loopback, and faults among them."""

import contextlib
import http.server
import json
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tools.faults.lab import BATCH_SIZE, Lab, Run, write_counting

_HANG_SECONDS = 8
_SECRET = "a-secret-path"


def same_curve(lab: Lab) -> str:
    settings = {"steps": 40, "validation.rows": 8}
    reference, worst = lab.run("one", settings).finish(), 0.0
    for hosts, launcher in ((2, "flags"), (2, "slurm"), (4, "ompi")):
        log = lab.folder / f"rows-{launcher}"
        run = lab.run(launcher, settings | {"validation.rows": 8 * (hosts == 4)})
        run.finish(hosts=hosts, launcher=launcher, faults={"rows_log": str(log)})
        worst = max(worst, _distance(run, reference))
        _check_own_rows(log, hosts, 40)
    return f"2 and 4 processes, by flags, Slurm and Open MPI: each read only its rows; losses within {worst:.1e}"


def dead_hosts(lab: Lab, fates: tuple[str, ...] = ("killed", "frozen"), victims: tuple[int, ...] = (1, 0)) -> str:
    """One run goes through a signal to one host, then each fate, and ends on a single host."""
    settings = {"steps": 150 * (len(fates) * len(victims) + 2), "checkpoint.every": 10**6}
    settings |= {"optimizer.learning_rate": 3e-4, "recovery.hang_seconds": _HANG_SECONDS}
    reference, run, seen = lab.run("one", settings).finish(), lab.run("two", settings), []
    rows = lab.folder / "rows"
    hosts = run.start(hosts=2, launcher="slurm", faults={"rows_log": str(rows)})
    hosts[0].wait_for_step(5)
    hosts[1].send(signal.SIGTERM)
    for host in hosts:
        host.succeed()
    assert run.saved_steps() == [run.events("stop")[0]["step"]] == [len(run.losses())]
    _check_own_rows(rows, 2, 5)

    with webhook() as (url, alerts):
        for fate, victim in ((fate, victim) for fate in fates for victim in victims):
            hosts = run.start({"recovery.webhook": url}, hosts=2, launcher="ompi")
            hosts[0].wait_for_step(run.saved_steps()[-1] + 5)
            hosts[victim].send(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
            began, survivor = time.monotonic(), hosts[1 - victim]
            # Status 1 would tell a scheduler not to restart.
            assert survivor.status() not in (0, 1) and "loop.py" in survivor.output, survivor.output
            seen.append(f"host {victim} {fate}: status {survivor.status()} in {time.monotonic() - began:.0f} s")
            assert time.monotonic() - began < _HANG_SECONDS + 30
            assert fate == "killed" or (alerts[-1]["event"], alerts[-1]["host"]) == ("hang", 1 - victim)
            hosts[victim].kill()
    assert not any(_SECRET.encode() in path.read_bytes() for path in lab.folder.rglob("*") if path.is_file())
    return f"{'; '.join(seen)}; restarted, losses within {_distance(run.finish(), reference):.1e}"


def slow_and_frozen_while_unwatched(lab: Lab) -> str:
    """A host that compiles for longer than the limit is waited for. One that freezes while saving is not."""
    run, seen = lab.run("unwatched", {"steps": 60, "recovery.hang_seconds": _HANG_SECONDS}), []
    for victim, step in ((1, 40), (0, 60)):
        faults = {"slow_compiler": [victim, 2 * _HANG_SECONDS], "freeze_when_saving": [victim, step]}
        hosts = run.start(hosts=2, faults=faults)
        hosts[0].wait_for_step(step)
        began, survivor = time.monotonic(), hosts[1 - victim]
        assert survivor.status() not in (0, 1) and "loop.py" in survivor.output, (survivor.status(), survivor.output)
        seen.append(
            f"host {victim} frozen while saving: status {survivor.status()} in {time.monotonic() - began:.0f} s"
        )
        hosts[victim].kill()
    assert len(run.finish(hosts=2).losses()) == 60
    return "; ".join(seen)


def errors_on_two_hosts(lab: Lab) -> str:
    """Damage that only the second host reads; a mistake that one host meets late; a folder that is not shared."""
    run = lab.run("wide", {"steps": 4, "checkpoint.every": 2, "model.mlp_width": 4096}).finish(hosts=2)
    largest = max((run.checkpoints / "4/state/ocdbt.process_1/d").iterdir(), key=lambda path: path.stat().st_size)
    assert largest.stat().st_size > 2**20  # or the first host would hash it
    largest.write_bytes(bytes(largest.stat().st_size))
    assert len(run.finish(hosts=2).events("damaged_checkpoint")) == 1

    hosts = run.start({"data.train": lab.folder / "missing.bin"}, hosts=2, faults={"slow_to_fail": [1, 3]})
    assert all(host.status() == 1 and "missing.bin" in host.output for host in hosts), hosts[1].output

    hosts = lab.run("apart", {"steps": 4}).start(hosts=2, faults={"own_disks": str(lab.folder / "disk")})
    assert all(host.status() == 1 and "not every host sees" in host.output for host in hosts), hosts[0].output
    return "one host's damage is set aside; a mistake ends all with status 1; disks that are not shared are refused"


def _phased(lab: Lab) -> dict[str, Any]:
    """Two phases that differ in everything a phase can change."""
    sources = {name: write_counting(lab.folder / f"{name}.bin", stride) for name, stride in (("a", 1), ("b", 3))}
    later = {"start": 100, "seq_len": 32, "batch_size": 4, "model": {"rope": {"base": 500}}}
    later |= {"data": {"weights": {"a": 1, "b": 3}}, "optimizer": {"learning_rate": 1e-4, "warmup_steps": 4}}
    first = {"data.train": sources, "data.weights": {"a": 3, "b": 1}, "ramp": {"batch_size": 2, "steps": 30}}
    return first | {"steps": 240, "optimizer.learning_rate": 3e-4, "phases": {"long": later}}


def elastic(lab: Lab) -> str:
    """Stopped in each phase, and resumed on another number of hosts and another mesh."""
    settings = _phased(lab)
    reference, run = lab.run("fixed", settings).finish(), lab.run("elastic", settings)
    long = settings["phases"]["long"] | {"mesh": {"tensor": 1, "sequence": 2}}
    for step, devices, meshes in ((10, 1, {"mesh.zero": 3}), (110, 2, {"mesh.tensor": 2, "phases": {"long": long}})):
        hosts = run.start(meshes, hosts=2, devices=devices)
        hosts[0].wait_for_step(step)
        (run.path / "STOP").touch()
        for host in hosts:
            host.succeed()
    run.finish(devices=2)
    stops = [event["step"] for event in run.events("stop")]
    assert stops[0] < 100 < stops[1] < 240
    return f"resumed at steps {stops} on other hosts and meshes: losses within {_distance(run, reference):.1e}"


@contextlib.contextmanager
def webhook() -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yields a URL on loopback, and the alerts that reach it."""
    alerts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            alerts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if self.path == f"/{_SECRET}" else 404)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{_SECRET}", alerts
        finally:
            server.shutdown()


def _distance(run: Run, reference: Run) -> float:
    np.testing.assert_allclose(run.losses(), reference.losses(), rtol=1e-5)
    return float(np.abs(np.divide(run.losses(), reference.losses()) - 1).max())


def _check_own_rows(log: Path, hosts: int, steps: int) -> None:
    rows = np.arange(steps * BATCH_SIZE).reshape(steps, hosts, -1)
    for host in range(hosts):
        np.testing.assert_array_equal(np.loadtxt(f"{log}.{host}", int, max_rows=steps), rows[:, host])
