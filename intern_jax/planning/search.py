"""Ranks every layout by arithmetic, and compiles the best few."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from intern_jax.errors import UserError
from intern_jax.mesh.layout import MeshConfig, divisors, is_possible, possible_layouts
from intern_jax.mesh.virtual import virtual_h100s
from intern_jax.model.config import Compute, ModelConfig
from intern_jax.planning.estimate import memory_bytes, step_seconds
from intern_jax.planning.job import Job
from intern_jax.planning.plan import MEMORY_LIMIT, Plan, compile_plan, draw_job
from intern_jax.planning.report import describe_job
from intern_jax.planning.traffic import least_transfers
from intern_jax.settings import updated
from intern_jax.training.config import TrainConfig

logger = logging.getLogger(__name__)

# Lightest first. Keeping even more than the first saves no product.
_REMATS = ("elementwise", "mlp", "projections", "full")
_SPARE_ATTEMPTS = 5  # for layouts that turn out not to fit


def search(config: TrainConfig, model: ModelConfig, gpus: int, wanted: int) -> list[Plan]:
    """The fastest first. They differ in their axes or their ZeRO stage, and all of them fit."""
    jobs = ranked_jobs(config, model, gpus)
    logger.info("%s layouts may fit. Compiling the best, until %d do.", f"{len(jobs):,}", wanted)
    plans: dict[tuple[int, ...], Plan] = {}
    for job in itertools.islice((job for job in jobs if _family(job) not in plans), wanted + _SPARE_ATTEMPTS):
        plan = compile_plan(*draw_job(updated(config, speed_settings(job)), model, gpus))
        logger.info("  %s: %.1f GB%s", describe_job(job), plan.peak_bytes / 1e9, "" if plan.fits else ", too much")
        if plan.fits:
            plans[_family(job)] = plan
        if len(plans) == wanted:
            break
    if not plans:
        raise UserError(f"found no layout that fits with --gpus={gpus}: use more GPUs, shorter rows or a smaller model")
    return sorted(plans.values(), key=lambda plan: plan.seconds)


def ranked_jobs(config: TrainConfig, model: ModelConfig, gpus: int) -> list[Job]:
    virtual_h100s(gpus)  # refuses a count that makes no cluster
    layouts = list(_layouts(config, model, gpus))
    if not layouts:
        raise UserError(f"no layout divides this model and batch among {gpus} GPUs: change --gpus or batch_size")
    compute = draw_job(dataclasses.replace(config, mesh=layouts[0], micro_batches=0), model, gpus)[1].compute
    jobs = [job for layout in layouts for job in _fitting_jobs(config, model, layout, compute)]
    return sorted(jobs, key=lambda job: sum(step_seconds(job, least_transfers(job)).values()))


def speed_settings(job: Job) -> dict[str, Any]:
    """They leave as much as they can to the defaults, so that they hold for other numbers of GPUs."""
    layout = job.layout
    mesh = dataclasses.asdict(layout) | {"data": 0, "pipeline_repeats": 0, "pipeline_group": 0}
    mesh["zero_group"] = 0 if layout.zero_group == layout.data else layout.zero_group
    mesh["ring"] = layout.ring if layout.sequence > 1 else 0
    return {"mesh": mesh, "remat": job.compute.remat, "micro_batches": 0, "micro_batch_tokens": job.own_tokens}


def _family(job: Job) -> tuple[int, ...]:
    return job.layout.tensor, job.layout.sequence, job.layout.pipeline, job.layout.zero


def _layouts(config: TrainConfig, model: ModelConfig, gpus: int) -> Iterator[MeshConfig]:
    work = model.workload(config.seq_len, config.batch_size)
    for axes in possible_layouts(0, gpus, work):
        splits = [(0, axes.data)]
        splits += [split for split in itertools.product((1, 2, 3), divisors(axes.data)) if split[1] * axes.sequence > 1]
        for (zero, group), ring in itertools.product(splits, divisors(axes.sequence)):
            layout = dataclasses.replace(axes, zero=zero, zero_group=group, ring=ring)
            if is_possible(layout, gpus, work):
                yield layout


def _fitting_jobs(config: TrainConfig, model: ModelConfig, layout: MeshConfig, compute: Compute) -> Iterator[Job]:
    """For each policy, the two largest micro-batches that may fit: the smaller is for when the larger does not."""
    counts = [count for count in divisors(config.batch_size // layout.data) if count % layout.pipeline_group == 0]
    for remat in _REMATS:
        policy = dataclasses.replace(compute, remat=remat)  # type: ignore[arg-type]
        jobs = (Job(model, layout, policy, config.seq_len, config.batch_size, count) for count in counts)
        fitting = list(itertools.islice((job for job in jobs if memory_bytes(job) <= MEMORY_LIMIT), 2))
        yield from fitting
        if fitting and fitting[0].micro_batches == counts[0] and memory_bytes(fitting[0]) <= 0.8 * MEMORY_LIMIT:
            return
