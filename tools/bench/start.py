"""Whole commands as users run them, start-up and compilation included."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tools.bench.harness import ROOT, Result, median_seconds

_MODEL = "HuggingFaceTB/SmolLM2-135M"


def run(toy: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:

        def python(*arguments: str) -> float:
            start, environment = time.perf_counter(), os.environ | {"INTERN_JAX_CACHE": f"{scratch}/cache"}
            subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, check=True)
            return time.perf_counter() - start

        seconds = median_seconds(lambda: python("-m", "intern_jax", "--help"), repeats=5)[1]
        yield Result("intern-jax --help", "intern_jax", seconds, "s", "target 1")
        for cache in ("empty", "full"):
            seconds = python("-m", "intern_jax.train", f"--workdir={scratch}/{cache}", *["--config.steps=20"] * toy)
            lines = [json.loads(line) for line in Path(scratch, cache, "metrics.jsonl").read_text().splitlines()]
            note = f"target 120; loss {lines[0]['loss']:.2f} to {lines[-1]['loss']:.2f}"
            yield Result(f"the demo, caches {cache}", "intern_jax", seconds, "s", note)

        for number, (name, model) in enumerate({"the demo's model": f"{scratch}/full", _MODEL: _MODEL}.items()):
            if toy and number:
                return
            python("-m", "intern_jax", "export", model, f"{scratch}/{number}")  # Downloads, if need be.
            seconds = python("-m", "intern_jax", "export", model, f"{scratch}/llama{number}", "--format=llama")
            yield Result(f"export {name}", "intern_jax", seconds, "s")
            program = "import sys, intern_jax; intern_jax.load_model(sys.argv[1])([[1] * 64]).block_until_ready()"
            yield Result(f"load {name}, and 64 tokens' logits", "intern_jax", python("-c", program, model), "s")
