"""Every candidate tiling of the Hopper kernels. Toy size tries one for each pass."""

from collections.abc import Iterator
from dataclasses import asdict

from intern_jax.kernels.hopper.tiles import BACKWARD_CANDIDATES, FORWARD_CANDIDATES
from tools.bench.attention_work import in_time, row
from tools.bench.harness import Result


def run(toy: bool) -> Iterator[Result]:
    trials = [
        {"function": "tools.bench.attention_jax:tiling", "which": which, "tiles": asdict(tiles)}
        for which, candidates in (("forward", FORWARD_CANDIDATES), ("backward", BACKWARD_CANDIDATES))
        for tiles in (candidates[-1:] if toy else candidates)
    ]
    for trial, answer in zip(trials, in_time(trials, toy), strict=True):
        system = " ".join(f"{name}={value}" for name, value in trial["tiles"].items())
        for mask in ("causal", "packed"):
            yield row(system, mask, trial["which"], answer, toy)
