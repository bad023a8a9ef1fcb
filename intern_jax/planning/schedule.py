"""Reads a compiled program's scheduled HLO: its collectives, and what runs beside them."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from intern_jax.planning.traffic import KINDS, Transfer, bytes_sent

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([\w\-]+)\((.*?)\)(.*)", re.MULTILINE)
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|calls|to_apply|\w+_computations?)=(\{.*?\}|\S+)")
_NAME = re.compile(r"%([\w.\-]+)")


@dataclass(frozen=True)
class _Instruction:
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def is_attention(self) -> bool:
        return 'custom_call_target="mosaic_gpu' in self.attributes

    @property
    def called(self) -> list[str]:
        return [name for names in _CALLED.findall(self.attributes) for name in _NAME.findall(names)]


type _Computation = dict[str, _Instruction]


class Schedule:
    def __init__(self, text: str, unknown_trips: int, attention_flops: float) -> None:
        """A loop whose length depends on the data runs `unknown_trips` times.

        HLO does not say what a kernel costs, so the attention kernels share `attention_flops` evenly.
        """
        self._unknown_trips = unknown_trips
        self._computations: dict[str, _Computation] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self._computations[name] = {
                name: _Instruction(name, shape, opcode, _NAME.findall(operands), attributes)
                for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(body)
            }
            if is_entry:
                self._entry = self._computations[name]
        kernels = sum(count for instruction, _, count in self._runs(self._entry) if instruction.is_attention)
        self._kernel_flops = attention_flops / max(kernels, 1)

    def transfers(self, mesh_shape: Mapping[str, int]) -> Iterator[Transfer]:
        for instruction, computation, count in self._runs(self._entry):
            if (kind := instruction.opcode.removesuffix("-start")) in KINDS:
                members = np.unravel_index(_members(instruction.attributes), tuple(mesh_shape.values()))
                axes = tuple(axis for axis, places in zip(mesh_shape, members, strict=True) if np.ptp(places))
                size = sum(_bytes(computation[operand].shape) for operand in instruction.operands)
                sent = bytes_sent(kind, size, math.prod(mesh_shape[axis] for axis in axes))
                if axes:
                    yield Transfer(kind, axes, count, sent * count, self._cover(instruction, computation))

    def _runs(
        self, computation: _Computation, instructions: Iterable[_Instruction] | None = None, count: int = 1
    ) -> Iterator[tuple[_Instruction, _Computation, int]]:
        """The instructions (all by default) and what they call: each with its computation and how often it runs."""
        for instruction in computation.values() if instructions is None else instructions:
            yield instruction, computation, count
            trips = 1
            if instruction.opcode == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
                trips = int(known[1]) if known else self._unknown_trips
            for name in instruction.called:
                yield from self._runs(self._computations[name], count=count * trips)

    def _cover(self, start: _Instruction, computation: _Computation) -> float:
        """The FLOPs between a collective's start and its end. Copies, casts and other elementwise work have none."""
        if not start.opcode.endswith("-start") or '"is_sync":true' in start.attributes:
            return 0
        order = list(computation.values())
        between = itertools.takewhile(lambda other: start.name not in other.operands, order[order.index(start) + 1 :])
        return sum(count * self._flops(inner, home) for inner, home, count in self._runs(computation, between))

    def _flops(self, instruction: _Instruction, computation: _Computation) -> float:
        if instruction.opcode == "dot" or 'custom_call_target="__cublas' in instruction.attributes:
            # Each of a product's three sizes occurs in two of its three matrices.
            matrices = instruction, *(computation[name] for name in instruction.operands[:2])
            return 2 * math.sqrt(math.prod(next(_arrays(matrix.shape))[1] for matrix in matrices))
        return self._kernel_flops * instruction.is_attention


def _arrays(shape: str) -> Iterator[tuple[int, int]]:
    """The bits in an element of each, and the number of its elements."""
    for bits, sizes in _ARRAY.findall(shape):
        yield int(bits or 8), math.prod(_numbers(sizes))


def _bytes(shape: str) -> int:
    return sum(bits // 8 * elements for bits, elements in _arrays(shape))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _members(attributes: str) -> tuple[int, ...]:
    """The devices of one group that communicates. XLA writes groups as lists, as a reshaped range, or on a mesh."""
    if pairs := re.search(r"source_target_pairs=\{(\{.*?\})\}", attributes):
        return next((pair for pair in map(_numbers, pairs[1].split("},")) if pair[0] != pair[1]), (0,))
    if listed := re.search(r"replica_groups=\{\{(.*?)\}", attributes):
        return _numbers(listed[1])
    if ranged := re.search(r"replica_groups=\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", attributes):
        groups, shape, order = (_numbers(part or "") for part in ranged.groups())
        devices = np.arange(math.prod(shape)).reshape(shape)
        return tuple((devices.transpose(order) if order else devices).reshape(groups)[0])
    if meshed := re.search(r"replica_groups=mesh\[([^\]]*)\] \{([\w', ]*)\}", attributes):
        sizes = {name: int(size) for name, size in re.findall(r"('\w+')=(\d+)", meshed[1])}
        devices = np.arange(math.prod(sizes.values())).reshape(*sizes.values())
        return tuple(devices[tuple(slice(None) if name in meshed[2] else 0 for name in sizes)].flat)
    raise ValueError(f"cannot read the groups of a collective: {attributes[:200]}")
