"""A whole training step, optimizer included, beside transformers: InternLM2-1.8B on a GPU, SmolLM2-135M on a CPU."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tools.bench.attention_work import in_time
from tools.bench.harness import Result, run_trial
from tools.bench.step_work import WORKS

type Trial = tuple[str, dict[str, Any]]

_CPU_SECONDS = 900


def _ours(**settings: Any) -> Trial:
    name = ", ".join(["intern_jax", *(f"{key}={value}" for key, value in settings.items())])
    return name, {"function": "tools.bench.step_jax:ours", "settings": settings}


def _theirs(compiled: bool, weights: str, attention: str = "sdpa", micro_rows: int = 2) -> Trial:
    name = f"transformers, {attention}, {weights} weights{', torch.compile' * compiled}"
    options = {"compiled": compiled, "weights": weights, "attention": attention, "micro_rows": micro_rows}
    return name, {"function": "tools.bench.step_torch:transformers_step", "peer": True} | options


# With bfloat16 weights the optimizer is cheaper, and small updates are lost. Ours are always float32.
_ON_CPU = [
    _ours(),
    _ours(scan_layers=False, remat="none"),
    *(_theirs(compiled, weights) for compiled in (False, True) for weights in ("float32", "bfloat16")),
]
# The slowest to compile come last, and get the time that the others leave.
_ON_GPU = [
    _ours(micro_batch_tokens=16_384),
    _ours(micro_batch_tokens=16_384, scan_layers=False),
    _theirs(True, "float32"),
    _theirs(True, "float32", "flex_attention"),
]


def run(toy: bool) -> Iterator[Result]:
    on_gpu = run_trial("tools.bench.step_jax:platform", limit=60).get("platform") == "gpu"
    if toy or on_gpu:
        work = "toy" if toy else "gpu"
        answers = in_time([trial | {"work": work} for _, trial in _ON_GPU], toy)
        yield from (_row(work, name, answer) for (name, _), answer in zip(_ON_GPU, answers, strict=True))
        return
    for work in ("cpu", "cpu_long"):
        for name, trial in _ON_CPU:
            yield _row(work, name, run_trial(**trial, work=work, toy=False, limit=_CPU_SECONDS))


def _row(work: str, system: str, answer: dict[str, Any]) -> Result:
    from intern_jax.model.config import ModelConfig
    from intern_jax.training.speed import model_flops

    job = WORKS[work]
    title, tokens = f"step of {job.name}, {job.rows} x {job.length:,}{', packed' * job.packed}", job.rows * job.length
    if "error" in answer:
        return Result(title, system, None, "tokens/s", answer["error"])
    first, last = answer["losses"][0], answer["losses"][-1]
    if not (math.isfinite(last) and last < first):
        return Result(title, system, None, "tokens/s", f"WRONG: the loss went from {first:.3f} to {last:.3f}")
    pairs = int((job.visible_until() - np.arange(job.length)).sum())
    rate = model_flops(ModelConfig(**job.sizes), tokens, pairs) / answer["seconds"]
    mfu = f", strict MFU {rate / answer['peak']:.1%}" if answer.get("peak") else ""
    note = f"{rate / 1e12:.3g} TFLOP/s{mfu}; first step, compiling included, {answer['first']:.1f} s"
    return Result(title, system, tokens / answer["seconds"], "tokens/s", note)
