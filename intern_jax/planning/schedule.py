"""Reads a compiled program's scheduled HLO: its collectives, and what runs beside them."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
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
    def __init__(self, text: str, unknown_trips: int, product_rate: float, attention_seconds: float) -> None:
        """A loop whose length depends on the data runs `unknown_trips` times.

        HLO does not say what a kernel costs, so the attention kernels share `attention_seconds` evenly.
        """
        self._product_rate = product_rate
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
        self._kernel_seconds = attention_seconds / max(kernels, 1)

    def transfers(self, mesh_shape: Mapping[str, int], seconds_of: Callable[[Transfer], float]) -> Iterator[Transfer]:
        for instruction, computation, count in self._runs(self._entry):
            if instruction.name == next(iter(computation)):  # once for each place that calls the computation
                for transfer in self._play(computation, mesh_shape, seconds_of):
                    yield dataclasses.replace(transfer, count=count, sent=count * transfer.sent)

    def _play(
        self, computation: _Computation, mesh_shape: Mapping[str, int], seconds_of: Callable[[Transfer], float]
    ) -> Iterator[Transfer]:
        """Follows one run on two streams: computation, and the collectives, which take turns."""
        now = computed = stream_free = 0.0
        in_flight: dict[str, tuple[Transfer, float, float]] = {}
        for instruction in computation.values():
            work = self._seconds(instruction, computation)
            now, computed = now + work, computed + work
            awaited = list(instruction.operands)
            if transfer := _transfer(instruction, computation, mesh_shape):
                stream_free = max(now, stream_free) + seconds_of(transfer)
                in_flight[instruction.name] = transfer, stream_free, computed
                if not instruction.opcode.endswith("-start") or '"is_sync":true' in instruction.attributes:
                    awaited.append(instruction.name)
            for name in filter(in_flight.__contains__, awaited):
                transfer, end, computed_before = in_flight.pop(name)
                exposed, now = max(0, end - now) / seconds_of(transfer), max(now, end)
                yield dataclasses.replace(transfer, overlapped=computed > computed_before, exposed=exposed)

    def _runs(self, computation: _Computation, count: int = 1) -> Iterator[tuple[_Instruction, _Computation, int]]:
        """Its instructions and those that they call, each with its computation and how often it runs."""
        for instruction in computation.values():
            yield instruction, computation, count
            yield from self._inner_runs(instruction, count)

    def _inner_runs(self, instruction: _Instruction, count: int) -> Iterator[tuple[_Instruction, _Computation, int]]:
        if instruction.opcode == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            count *= int(known[1]) if known else self._unknown_trips
        for name in instruction.called:
            yield from self._runs(self._computations[name], count)

    def _seconds(self, instruction: _Instruction, computation: _Computation) -> float:
        """Of matrix products and attention. Copies, casts and other elementwise work hide nothing here."""
        seconds = 0.0
        for inner, home, count in ((instruction, computation, 1), *self._inner_runs(instruction, 1)):
            if inner.opcode == "dot" or 'custom_call_target="__cublas' in inner.attributes:
                # Each of a product's three sizes occurs in two of its three matrices.
                matrices = inner, *(home[name] for name in inner.operands[:2])
                flops = 2 * math.sqrt(math.prod(next(_arrays(matrix.shape))[1] for matrix in matrices))
                seconds += count * flops / self._product_rate
            seconds += count * self._kernel_seconds * inner.is_attention
        return seconds


def _transfer(instruction: _Instruction, computation: _Computation, mesh_shape: Mapping[str, int]) -> Transfer | None:
    kind = instruction.opcode.removesuffix("-start")
    if kind not in KINDS:
        return None
    members = np.unravel_index(_members(instruction.attributes), tuple(mesh_shape.values()))
    axes = tuple(axis for axis, places in zip(mesh_shape, members, strict=True) if np.ptp(places))
    size = sum(_bytes(computation[operand].shape) for operand in instruction.operands)
    sent = bytes_sent(kind, size, math.prod(mesh_shape[axis] for axis in axes))
    return Transfer(kind, axes, count=1, sent=sent, overlapped=False, exposed=1) if axes else None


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
        return tuple(devices[tuple(slice(None) if name in meshed[2] else 0 for name in sizes)].ravel().tolist())
    raise ValueError(f"cannot read the groups of a collective: {attributes[:200]}")
