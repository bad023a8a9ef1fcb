"""Which row of which source comes at each index: a pure function, so any index is reached at once."""

import functools
import hashlib
import sys
from collections.abc import Sequence

import grain
import numpy as np


class Mixture(grain.transforms.DatasetSelectionMap):
    """Spreads sources evenly, in exact whole-number shares. Grain's own weights are rounded to one part in 100."""

    def __init__(self, shares: Sequence[int]) -> None:
        self._shares = shares

    def __len__(self) -> int:
        return sys.maxsize

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows come from each source."""
        counts, remaining = [], sum(self._shares)
        for share in self._shares:
            # Each source takes its part of the rows that the earlier ones left.
            counts.append((2 * rows * share + remaining) // (2 * remaining) if share else 0)
            rows, remaining = rows - counts[-1], remaining - share
        return counts

    def __getitem__(self, index: int) -> tuple[int, int]:
        before, after = self.counts(index), self.counts(index + 1)
        source = next(source for source, count in enumerate(before) if after[source] > count)
        return source, before[source]


def mixed_order(mixture: Mixture, sizes: Sequence[int], seeds: Sequence[str]) -> grain.MapDataset[tuple[int, int]]:
    """Endless (source, row) pairs. Each source goes through all its rows, in a new order on every pass."""

    def pick(source: int, index: int) -> tuple[int, int]:
        epoch, position = divmod(index, sizes[source])
        seed = int.from_bytes(hashlib.sha256(f"{seeds[source]}/{epoch}".encode()).digest()[:4])
        return source, shuffled(position, sizes[source], seed)

    endless = grain.MapDataset.range(sys.maxsize)
    sources = [endless.map(functools.partial(pick, source)) for source in range(len(sizes))]
    return grain.MapDataset.select_from_datasets(sources, mixture)


def shuffled(index: int, size: int, seed: int) -> int:
    # Grain's cipher walks through 65,536 values however few are wanted, which takes milliseconds for a small size.
    if size <= 4096:
        return int(_small_permutation(size, seed)[index])
    # It also loses an element when its largest index is a power of two, so that is made odd and the extra passed over.
    while True:
        index = grain.experimental.index_shuffle(index, max_index=(size - 1) | 1, seed=seed, rounds=4)
        if index < size:
            return index


@functools.lru_cache(maxsize=256)
def _small_permutation(size: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(size)  # Unlike Generator, it is the same in every NumPy release.
