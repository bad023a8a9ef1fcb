"""Turns the user's mesh settings into a layout that divides the work evenly, or says why none does."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from intern_jax.errors import UserError
from intern_jax.settings import require_at_least


@dataclass(frozen=True)
class MeshConfig:
    """In each size, 0 asks for the choice that its comment gives."""

    data: int = 0  # the devices left over
    tensor: int = 1
    sequence: int = 1
    pipeline: int = 1
    # What the data axis shards. 0: nothing; 1: the optimizer's state; 2: the gradients too; 3: the weights too.
    zero: int = 1
    zero_group: int = 0  # data replicas that share one sharded copy: as many as the model's width allows
    ring: int = 0  # the factor of `sequence` that is a ring, the rest being all-to-all: as little as the heads allow
    pipeline_repeats: int = 0  # interleaved chunks of layers on a stage: a chunk for each layer
    pipeline_group: int = 0  # micro-batches in flight at once: one for each stage

    def __post_init__(self) -> None:
        require_at_least(1, "mesh.", self, "tensor", "sequence", "pipeline")
        require_at_least(0, "mesh.", self, "data", "zero", "zero_group", "ring", "pipeline_repeats", "pipeline_group")
        if self.zero > 3:
            raise UserError(f"mesh.zero is {self.zero}: use 0, 1, 2 or 3")


@dataclass(frozen=True)
class Workload:
    """The sizes that a layout has to divide. A model that is only loaded has no batch."""

    layers: int
    kv_heads: int
    width: int
    mlp_width: int
    vocab_size: int
    seq_len: int = 0
    batch_size: int = 0
    micro_batches: int = 0


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def resolve_layout(config: MeshConfig, devices: int, work: Workload) -> MeshConfig:
    """Fills in every size that was left at 0."""
    layout = _filled(config, devices, work)
    problem = next(_problems(layout, devices, work), None)
    if problem is None:
        return layout
    nearest = sorted(possible_layouts(config.zero, devices, work), key=lambda other: _distance(layout, other))[:3]
    advice = "; ".join(map(describe, nearest))
    raise UserError(f"{problem}. Nearest layouts that work: {advice}" if nearest else f"{problem}. No layout works")


def possible_layouts(zero: int, devices: int, work: Workload) -> Iterator[MeshConfig]:
    for tensor, sequence, pipeline in itertools.product(divisors(devices), repeat=3):
        if devices % (tensor * sequence * pipeline) == 0:
            layout = _filled(MeshConfig(0, tensor, sequence, pipeline, zero), devices, work)
            if is_possible(layout, devices, work):
                yield layout


def is_possible(layout: MeshConfig, devices: int, work: Workload) -> bool:
    return not any(_problems(layout, devices, work))


def fewest_micro_batches(layout: MeshConfig, seq_len: int, batch_size: int, tokens: int) -> int:
    """The fewest that leave a device at most `tokens` tokens of a micro-batch, or else a single row."""
    rows = batch_size // layout.data
    counts = [count for count in divisors(rows) if count % layout.pipeline_group == 0]
    share = seq_len // (layout.sequence * layout.tensor)
    return next((count for count in counts if rows // count * share <= tokens), counts[-1])


def row_slices(layout: MeshConfig) -> int:
    """What a row's length has to be a multiple of."""
    return math.lcm(layout.sequence * layout.tensor, 2 * layout.ring if layout.ring > 1 else 1)


def describe(layout: MeshConfig) -> str:
    return " ".join(f"{axis}={getattr(layout, axis)}" for axis in ("data", "tensor", "sequence", "pipeline"))


def _filled(config: MeshConfig, devices: int, work: Workload) -> MeshConfig:
    data = config.data or max(1, devices // (config.tensor * config.sequence * config.pipeline))
    groups = [size for size in divisors(data) if not config.zero or work.width % (size * config.sequence) == 0]
    all_to_all = math.gcd(config.sequence, max(1, work.kv_heads // config.tensor))
    return dataclasses.replace(
        config,
        data=data,
        zero_group=config.zero_group or max(groups, default=1),
        ring=config.ring or config.sequence // all_to_all,
        pipeline_repeats=config.pipeline_repeats or max(1, work.layers // config.pipeline),
        pipeline_group=config.pipeline_group or config.pipeline,
    )


def _problems(layout: MeshConfig, devices: int, work: Workload) -> Iterator[str]:
    needed = layout.data * layout.tensor * layout.sequence * layout.pipeline
    if needed != devices:
        yield f"the mesh {describe(layout)} takes {needed} devices, and there are {devices}"
    all_to_all = max(1, layout.sequence // layout.ring)
    shards = layout.zero_group * layout.sequence if layout.zero else 1
    micro_batches = work.micro_batches or layout.pipeline_group
    for whole, whole_name, parts, parts_name in [
        (layout.data, "mesh.data", layout.zero_group, "mesh.zero_group"),
        (layout.sequence, "mesh.sequence", layout.ring, "mesh.ring"),
        (work.kv_heads, "the number of KV heads", layout.tensor, "mesh.tensor"),
        (work.mlp_width, "the MLP's width", layout.tensor, "mesh.tensor"),
        (work.vocab_size, "the vocabulary's size", layout.tensor, "mesh.tensor"),
        (work.kv_heads, "the number of KV heads", layout.tensor * all_to_all, "mesh.tensor x sequence / ring"),
        (work.layers, "the number of layers", layout.pipeline, "mesh.pipeline"),
        (work.layers, "the number of layers", layout.pipeline * layout.pipeline_repeats, "stages x repeats"),
        (layout.pipeline_group, "mesh.pipeline_group", layout.pipeline, "mesh.pipeline"),
        (work.width, "the model's width", shards, "mesh.zero_group x sequence"),
        (work.seq_len, "seq_len", row_slices(layout), "the slices that this mesh cuts a row into"),
        (micro_batches, "micro_batches", layout.pipeline_group, "the micro-batches that the pipeline holds"),
        (work.batch_size, "batch_size", layout.data * micro_batches, "mesh.data x micro_batches"),
    ]:
        if whole % parts:
            problem = f"{whole_name} ({whole}) is not a multiple of {parts_name} ({parts})"
            if whole_name in ("seq_len", "micro_batches", "batch_size"):
                problem += f": {whole_name}={math.ceil(whole / parts) * parts} would be"
            yield problem


def _distance(wanted: MeshConfig, other: MeshConfig) -> float:
    axes = ("tensor", "sequence", "pipeline")
    return sum(abs(math.log(getattr(wanted, axis) / getattr(other, axis))) for axis in axes)
