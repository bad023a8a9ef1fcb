"""Real training speed on a cluster: as GPUs grow at a fixed batch, and as rows grow longer on all the GPUs.

Run it on one host, or once in a Slurm allocation, from a checkout that every node can read:

    salloc --nodes=16 --gpus-per-node=8 --ntasks-per-node=8 python -m tools.bench scaling

`intern-jax plan --search` picks each point's layout. Each row is one document, as the estimates assume.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.bench.harness import ROOT, Result, run_trial

_BATCH_TOKENS = 2**22
_LENGTHS = (4096, 32_768, 2**18, 2**20)
_WARM_UP, _TIMED = 2, 5  # steps
_LIMIT = 7200  # seconds for one point
_TOY = {"model.layers": 2, "model.width": 32, "model.heads": 2, "model.kv_heads": 2, "model.mlp_width": 64}
_TOY |= {"model.vocab_size": 256, "batch_size": 4}


def run(toy: bool) -> Iterator[Result]:
    if toy:
        points = [(1, 32, {}), (2, 64, {"batch_size": 2, "mesh.sequence": 2})]
        for devices, seq_len, changes in points:
            flags = _flags(_TOY | {"seq_len": seq_len} | changes)
            yield from _measure("a toy", devices, seq_len, [], [*flags, f"--cpu_devices={devices}"])
        return
    per_node = run_trial("tools.bench.scaling:count_gpus", limit=300).get("gpus", 0)
    per_node = int(os.environ.get("SLURM_GPUS_PER_NODE", str(per_node)).rpartition(":")[2])
    most = per_node * int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    if not most:
        yield Result("scaling", "intern_jax", None, "% MFU", "needs GPUs")
        return
    # The 7B model's state alone fills two GPUs.
    size, fewest = ("7B", 8) if most >= 8 else ("1.8B", 1)
    counts = [2**power for power in range(most.bit_length()) if 2**power >= fewest]
    for gpus, seq_len in [(count, _LENGTHS[0]) for count in counts] + [(counts[-1], length) for length in _LENGTHS[1:]]:
        # With only a few steps, the recipe's later phases never start.
        flags = [f"--config={ROOT}/configs/internlm2_{size.lower().replace('.', '_')}.py"]
        flags += _flags({"seq_len": seq_len, "batch_size": _BATCH_TOKENS // seq_len})
        plan = [sys.executable, "-m", "intern_jax", "plan", "--search", "--top=1", f"--gpus={gpus}", *flags]
        found = subprocess.run(plan, capture_output=True, text=True, check=False)
        if found.returncode:
            yield Result(_work(size, gpus, seq_len), "intern_jax", None, "% MFU", _last_line(found.stderr))
            continue
        flags += [word for word in _last_line(found.stdout).split() if word.startswith("--config.")]
        yield from _measure(size, gpus, seq_len, _launcher(gpus, per_node), flags)


def count_gpus() -> dict[str, int]:
    import jax

    return {"gpus": sum(device.platform == "gpu" for device in jax.local_devices())}


def _launcher(gpus: int, per_node: int) -> list[str]:
    if "SLURM_JOB_ID" in os.environ:
        nodes = -(-gpus // per_node)
        return ["srun", f"--nodes={nodes}", f"--ntasks={gpus}", f"--ntasks-per-node={min(gpus, per_node)}"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    return ["env", f"CUDA_VISIBLE_DEVICES={','.join(visible.split(',')[:gpus])}"]


def _measure(size: str, devices: int, seq_len: int, launcher: list[str], flags: list[str]) -> Iterator[Result]:
    work = _work(size, devices, seq_len)
    # In the checkout, because other nodes cannot see this one's temporary folder.
    with tempfile.TemporaryDirectory(prefix=".scaling-", dir=ROOT) as scratch:
        data, workdir = Path(scratch, "tokens.bin"), Path(scratch, "run")
        # One document, so no row holds a boundary. Speed does not depend on the ids.
        data.write_text(json.dumps({"tokens": list(random.Random(0).randbytes(min(2048 * seq_len, 2**23)))}))
        settings = {"data.train": data, "data.hold_out": 0, "tokenizer": "", "validation.rows": 0}
        settings |= {"steps": _WARM_UP + _TIMED, "log_every": 1}
        command = [*launcher, sys.executable, "-m", "intern_jax.train", f"--workdir={workdir}"]
        error = _train([*command, *flags, *_flags(settings)], cache=Path(scratch, "cache"))
        if error:
            yield Result(work, "intern_jax", None, "tokens/s", error)
            return
        lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    timed = [line for line in lines if "tokens_per_second" in line][_WARM_UP:]
    note = f"median of {len(timed)} steps"
    yield Result(work, "intern_jax", statistics.median(line["tokens_per_second"] for line in timed), "tokens/s", note)
    if "mfu" in timed[0]:
        yield Result(work, "intern_jax", 100 * statistics.median(line["mfu"] for line in timed), "% MFU", note)


def _train(command: list[str], cache: Path) -> str:
    """Why it failed, or nothing."""
    environment = os.environ | {"INTERN_JAX_CACHE": str(cache)}
    try:
        finished = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=_LIMIT, check=False
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_LIMIT} s"
    return f"exit status {finished.returncode}: {_last_line(finished.stderr)}" if finished.returncode else ""


def _work(size: str, devices: int, seq_len: int) -> str:
    return f"train {size}, rows of {seq_len:,}, {devices:,} device{'s' * (devices > 1)}"


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--config.{name}={value}" for name, value in settings.items()]


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
