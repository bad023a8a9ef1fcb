"""Which rows each step of a phase reads. Nothing is replayed: any step is reached at once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from intern_jax.training.config import RampConfig

# Sorted, disjoint [start, stop) ranges of row indices.
type Skipped = Sequence[Sequence[int]]


@dataclass(frozen=True)
class RowPlan:
    first_step: int
    batch_size: int
    micro_batches: int
    ramp: RampConfig = RampConfig()

    def indices(self, step: int, skipped: Skipped) -> Int[np.ndarray, "micro_batches rows"]:
        """During the ramp, the places at the end hold -1, for padding."""
        rows = _avoiding(np.arange(self._trained(step), self._trained(step + 1)), skipped)
        return np.pad(rows, (0, self.batch_size - len(rows)), constant_values=-1).reshape(self.micro_batches, -1)

    def cursor(self, step: int, skipped: Skipped) -> int:
        """The index of the first row that `step` reads."""
        return int(_avoiding(np.array(self._trained(step)), skipped))

    def skipping(self, steps: range, skipped: Skipped) -> Skipped:
        """`skipped`, with the rows of `steps` added."""
        added = [self.cursor(steps.start, skipped), self.cursor(steps.stop, skipped)]
        merged: list[list[int]] = []
        for start, stop in sorted([added, *map(list, skipped)]):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        return merged

    def _trained(self, step: int) -> int:
        """The number of rows that the phase trains on before `step`."""
        done = step - self.first_step
        ramping = min(done, self.ramp.steps)
        return int(self._ramp_totals[ramping]) + (done - ramping) * self.batch_size

    @functools.cached_property
    def _ramp_totals(self) -> np.ndarray:
        growth = (self.batch_size - self.ramp.batch_size) * np.arange(self.ramp.steps) // max(self.ramp.steps, 1)
        return np.cumulative_sum(self.ramp.batch_size + growth, include_initial=True)


def _avoiding(counts: np.ndarray, skipped: Skipped) -> np.ndarray:
    """From a count of rows trained on to the index of the next."""
    for start, stop in skipped:
        counts = counts + (counts >= start) * (stop - start)
    return counts
