import json
import math

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from intern_jax.checkpoints.workdir import Workdir
from intern_jax.training.metrics import open_metrics
from tools.faults.lab import read_lines


def log(workdir, steps, loss):
    with open_metrics(workdir, steps.start - 1, "", {}) as metrics:
        for step in steps:
            metrics.write({"step": step, "loss": loss, "loss/书": loss, "phase": "main"})


def test_steps_that_run_again_stand_once(tmp_path):
    workdir = Workdir(tmp_path)
    log(workdir, range(1, 6), 1.0)
    with workdir.metrics.open("a") as file:
        file.write('{"step": 6, "lo')
    log(workdir, range(4, 8), 2.0)

    expected = list(enumerate([1, 1, 1, 2, 2, 2, 2], 1))
    assert [(line["step"], line["loss/书"]) for line in read_lines(workdir.metrics)] == expected
    assert [line[:10] for line in workdir.discarded_metrics.read_text().splitlines()] == [
        f'{{"step": {step}' for step in (4, 5, 6)
    ]
    shown = EventAccumulator(str(workdir.tensorboard)).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in shown] == expected


def test_a_loss_that_is_not_finite_is_still_json(tmp_path):
    log(Workdir(tmp_path), range(1, 2), math.nan)
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["loss"] is None
