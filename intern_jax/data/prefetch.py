"""Batches made ahead of the step that needs them."""

from collections.abc import Callable, Iterator
from typing import Self

import grain


class Prefetched[T](Iterator[T]):
    def __init__(self, load: Callable[[int], T], steps: range, ahead: int) -> None:
        # Boxed, because Grain drops None. One thread, because `load` holds the GIL and may place arrays on devices.
        boxes = grain.MapDataset.range(len(steps)).map(lambda index: (load(steps[index]),))
        self._boxes = iter(boxes.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=ahead)))

    def __next__(self) -> T:
        return next(self._boxes)[0]

    def close(self) -> None:
        self._boxes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prefetched[T](load: Callable[[int], T], steps: range, ahead: int = 2) -> Prefetched[T]:
    """`load(step)` for each step, in order. An error in `load` is raised at its own step."""
    return Prefetched(load, steps, ahead)
