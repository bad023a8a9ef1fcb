"""Where a step's numbers go: `metrics.jsonl`, TensorBoard, and Weights & Biases if asked."""

import importlib.util
import json
import math
import mmap
import os
import time
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from intern_jax.checkpoints.workdir import Workdir
from intern_jax.errors import UserError

type Line = dict[str, Any]


def require_wandb() -> None:
    if not importlib.util.find_spec("wandb"):
        raise UserError("wandb_project is set, but Weights & Biases is not installed: run `pip install '.[wandb]'`")


class MetricsLog:
    """For the first host. Opening it at `step` moves later steps' lines aside, so each step stands once."""

    def __init__(self, workdir: Workdir, step: int, wandb_project: str, config: dict[str, Any]) -> None:
        _set_aside_after(workdir, step)
        self._file = workdir.metrics.open("ab", buffering=0)
        self._tensorboard = EventFileWriter(str(workdir.tensorboard), flush_secs=10)
        # Tells TensorBoard to forget what earlier processes logged from here on.
        self._add_event(step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        self._wandb = _start_wandb(workdir, wandb_project, config) if wandb_project else None

    def write(self, line: Line) -> None:
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
        finite = {name: None for name, value in numbers.items() if not math.isfinite(value)}
        self._file.write(json.dumps(line | finite, ensure_ascii=False).encode() + b"\n")
        values = [summary_pb2.Summary.Value(tag=name, simple_value=numbers[name]) for name in numbers if name != "step"]
        self._add_event(line["step"], summary=summary_pb2.Summary(value=values))
        if self._wandb:
            self._wandb.log(numbers)

    def sync(self) -> None:
        """Before a checkpoint: its steps will not be logged again."""
        os.fsync(self._file.fileno())
        self._tensorboard.flush()

    def close(self) -> None:
        self._file.close()
        self._tensorboard.close()
        if self._wandb:
            self._wandb.finish()

    def _add_event(self, step: int, **content: Any) -> None:
        self._tensorboard.add_event(event_pb2.Event(wall_time=time.time(), step=step, **content))


def _set_aside_after(workdir: Workdir, step: int) -> None:
    """Reads from the end, so a long history costs nothing."""
    if not workdir.metrics.exists() or not workdir.metrics.stat().st_size:
        return
    with workdir.metrics.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0) as text:
            end = text.rfind(b"\n") + 1  # A killed process can leave half a line.
            while end and _step_of(text[(start := text.rfind(b"\n", 0, end - 1) + 1) : end]) > step:
                end = start
            later = text[end:]
        if later:
            with workdir.discarded_metrics.open("ab") as discarded:
                discarded.write(later.rstrip(b"\n") + b"\n")
            file.truncate(end)


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf


def _start_wandb(workdir: Workdir, project: str, config: dict[str, Any]) -> Any:
    import wandb

    # A run of its own for each start, in one group: a run's history cannot be taken back after a rollback.
    run = wandb.init(project=project, group=workdir.path.resolve().name, dir=workdir.path, config=config)
    run.define_metric("*", step_metric="step")
    return run
