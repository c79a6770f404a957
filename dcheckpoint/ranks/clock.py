"""Measuring a wait without the time in which this process itself stood still.

A rank that wakes from a freeze must not blame the others for it.
"""

import time
from collections.abc import Callable, Iterator

_SLICE = 0.05


class Stopwatch:
    """Counts seconds from its making, but no more than `longest_gap` between two readings."""

    def __init__(self, longest_gap: float = 0.5) -> None:
        self._longest_gap, self._last, self._seconds = longest_gap, time.monotonic(), 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last, self._longest_gap)
        self._last = now
        return self._seconds


def wait_for(attempt: Callable[[float], bool], patience: float) -> bool:
    """Call `attempt(seconds)`, which waits that long at most, until it succeeds or `patience` has passed."""
    if attempt(_SLICE):
        return True
    watch = Stopwatch()
    while watch.read() < patience:
        if attempt(_SLICE):
            return True
    return False


def polls(ranks: int = 1) -> Iterator[float]:
    """Pace the looks that each of `ranks` ranks takes at the store, and give the seconds waited before each."""
    longest_sleep = max(0.01, ranks * 5e-5)
    watch = Stopwatch(longest_sleep + 0.5)
    while True:
        yield (waited := watch.read())
        time.sleep(max(min(waited / 16, longest_sleep), 5e-5, ranks * 5e-6))
