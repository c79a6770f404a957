"""Cutting the stream of samples into steps, and each step into the ranks' batches."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dcheckpoint.data.order import Order
from dcheckpoint.data.seeding import SeededIndices

_SAMPLES_AT_ONCE = 8192  # enough to hide the cost of NumPy's calls, in arrays that stay in the cache


@dataclass(frozen=True)
class Steps:
    """One rank's batches, from the position `start` to `end`, or for ever if that is None."""

    order: Order
    start: int
    end: int | None
    batch_size: int
    drop_last: bool
    rank: int
    ranks: int

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yield the positions at which each step starts and stops. They are the same on all ranks."""
        start, full = self.start, self.batch_size * self.ranks
        while size := full if self.end is None else self._size(self.end - start, full):
            yield start, start + size
            start += size

    def _size(self, left: int, full: int) -> int:
        """Choose how many of the samples that are `left` the next step takes.

        A rank with no batch would leave the others waiting, so no step has fewer samples than there are ranks.
        """
        if left <= 0 or (self.drop_last and left < full):
            return 0
        if left <= full:
            return max(left, self.ranks)
        if self.drop_last or left < 2 * self.ranks:
            return full
        return min(full, left - self.ranks)

    def batches(self) -> Iterator[SeededIndices]:
        """Yield the dataset's indices for each step. The ranks take a step's samples in turn."""
        spans, steps_at_once = self.spans(), max(_SAMPLES_AT_ONCE // self.batch_size, 1)
        turns = np.arange(self.batch_size, dtype=np.uint64) * np.uint64(self.ranks)
        while some := list(itertools.islice(spans, steps_at_once)):
            firsts = np.array([start + self.rank for start, _ in some], np.uint64)
            rows = self.order.indices((firsts[:, None] + turns).ravel()).reshape(len(some), -1).tolist()
            for (start, stop), row, seed in zip(some, rows, self.order.seeds(firsts).tolist(), strict=True):
                batch = SeededIndices(row[: len(range(start + self.rank, stop, self.ranks))])
                batch.seed = seed
                yield batch
