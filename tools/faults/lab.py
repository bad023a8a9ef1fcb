"""A tiny training job, the processes that run it, and what they leave behind."""

import contextlib
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[2]
VOCABULARY = 64
BATCH_SIZE = 8
_PATIENCE_SECONDS = 300  # for a crowded machine

type Settings = dict[str, Any]


def write_counting(path: Path, stride: int, documents: int = 400) -> str:
    """Documents of uneven length that count in strides, as InternEvo's tokens. A tiny model soon learns them."""
    random = np.random.RandomState(stride)
    starts, lengths = random.randint(VOCABULARY, size=documents), random.randint(4, 40, size=documents)
    counts = ((start + stride * np.arange(n)) % VOCABULARY for start, n in zip(starts, lengths, strict=True))
    path.write_text("".join(json.dumps({"tokens": tokens.tolist()}) + "\n" for tokens in counts))
    return str(path)


def tiny_settings(data: Any) -> Settings:
    model = {"layers": 1, "width": 32, "heads": 2, "kv_heads": 2, "mlp_width": 32, "vocab_size": VOCABULARY}
    return {f"model.{name}": value for name, value in model.items()} | {
        "data.train": data,
        "seq_len": 16,
        "batch_size": BATCH_SIZE,
        "optimizer.learning_rate": 3e-3,
        "log_every": 1,
        "validation.rows": 0,
        "checkpoint.every": 20,
    }


def flags(settings: Settings) -> list[str]:
    return [f"--config.{name}={value}" for name, value in settings.items()]


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


class Host:
    """One process, in a process group of its own."""

    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_for(self, condition: Callable[[], object]) -> None:
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, f"ended too soon:\n{self.output}"

    def wait_for_step(self, step: int) -> None:
        self.wait_for(lambda: any(int(shown) >= step for shown in re.findall(r"^step +(\d+)/", self.output, re.M)))

    def send(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def status(self) -> int:
        return self.process.wait(_PATIENCE_SECONDS)

    def succeed(self) -> None:
        assert self.status() == 0, f"status {self.status()}:\n{self.output}"

    def kill(self) -> None:
        if self.process.poll() is None:
            self.send(signal.SIGKILL)
        self.status()


class Run:
    """A work directory. `start` runs the real command on it."""

    def __init__(self, lab: "Lab", path: Path, settings: Settings) -> None:
        self.lab, self.path, self.settings = lab, path, settings
        self.checkpoints = Path(settings.get("checkpoint.directory", path / "checkpoints"))

    def start(
        self,
        changes: Settings | None = None,
        *,
        hosts: int = 1,
        devices: int = 1,
        launcher: str = "flags",
        faults: dict[str, Any] | None = None,
    ) -> list[Host]:
        """`faults` are the arguments of `tools.faults.inject.inject`."""
        program = ["intern_jax"] if faults is None else ["tools.faults.inject", json.dumps(faults)]
        command = [sys.executable, "-m", *program, "train", f"--workdir={self.path}", f"--cpu_devices={devices}"]
        command += flags(self.settings | (changes or {}))
        if hosts == 1:
            return [self.lab.spawn(command, {})]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launches = (_launch(launcher, port, hosts, index) for index in range(hosts))
        return [self.lab.spawn(command + extra, environment) for extra, environment in launches]

    def finish(self, changes: Settings | None = None, **options: Any) -> "Run":
        for host in self.start(changes, **options):
            host.succeed()
        return self

    def losses(self) -> list[float]:
        """Also checks that each step is logged once."""
        lines = read_lines(self.path / "metrics.jsonl")
        assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
        return [line["loss"] for line in lines]

    def events(self, kind: str) -> list[dict[str, Any]]:
        return [entry for entry in read_lines(self.path / "events.jsonl") if entry["event"] == kind]

    def saved_steps(self) -> list[int]:
        return sorted(int(path.parent.name) for path in self.checkpoints.glob("*[0-9]/record.json"))

    def is_saving(self) -> bool:
        begun = [int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal()]
        return max(begun, default=0) > max(self.saved_steps(), default=0)

    def state_hash(self) -> str:
        """Of every byte of the newest weights and optimizer state, as TensorStore reads them."""
        import tensorstore

        store = {"driver": "ocdbt", "base": f"file://{self.checkpoints}/{self.saved_steps()[-1]}/state/"}
        keys = sorted(key.decode() for key in tensorstore.KvStore.open(store).result().list().result())
        names = [key.removesuffix(".zarray") for key in keys if key.endswith(".zarray")]
        arrays = [tensorstore.open({"driver": "zarr", "kvstore": store | {"path": name}}).result() for name in names]
        values = [array.read().result() for array in arrays]
        assert values and all(np.isfinite(value).all() for value in values)
        return hashlib.sha256(b"".join(value.tobytes() for value in values)).hexdigest()


class Lab:
    def __init__(self, folder: Path, cache: Path) -> None:
        self.folder, self._hosts = folder, []
        self._settings = tiny_settings(write_counting(folder / "ones.bin", 1))
        self._environment = os.environ | {"INTERN_JAX_CACHE": str(cache), "JAX_PLATFORMS": "cpu", "no_proxy": "*"}

    def run(self, name: str, settings: Settings) -> Run:
        return Run(self, self.folder / name, self._settings | settings)

    def spawn(self, command: list[str], environment: dict[str, str]) -> Host:
        self._hosts.append(Host(command, self._environment | environment, self.folder / f"{len(self._hosts)}.log"))
        return self._hosts[-1]

    def close(self) -> None:
        for host in self._hosts:
            host.kill()


@contextlib.contextmanager
def open_lab(folder: Path, cache: Path) -> Iterator[Lab]:
    folder.mkdir(exist_ok=True)
    with contextlib.closing(Lab(folder, cache)) as lab:
        yield lab


def _launch(launcher: str, port: int, count: int, index: int) -> tuple[list[str], dict[str, str]]:
    """The flags and variables with which a launcher would start one task on each of `count` nodes."""
    if launcher == "flags":
        return [f"--coordinator=127.0.0.1:{port}", f"--num_processes={count}", f"--process_id={index}"], {}
    variables: dict[str, Any] = {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    if launcher == "slurm":
        slurm = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": count, "PROCID": index, "LOCALID": 0}
        slurm |= {"STEP_NUM_TASKS": count, "STEP_NUM_NODES": count}
        variables |= {f"SLURM_{name}": value for name, value in slurm.items()}
    else:
        world = {"SIZE": count, "RANK": index, "LOCAL_SIZE": 1, "LOCAL_RANK": 0}
        variables |= {f"OMPI_COMM_WORLD_{name}": value for name, value in world.items()}
        variables["OMPI_MCA_orte_hnp_uri"] = f"4096.0;tcp://127.0.0.1:{port}"
    return [], {name: str(value) for name, value in variables.items()}
