"""What a user sees of a long transfer: a bar on a terminal, or else one log line."""

import logging
import sys
import threading
import time
from types import TracebackType
from typing import Self

from dcheckpoint.sizes import format_size

log = logging.getLogger("dcheckpoint")

_QUIET_SECONDS = 1.0


class Progress:
    """Counts bytes from any thread. Only the one with `shown` draws or logs."""

    def __init__(self, what: str, total: int, shown: bool = True) -> None:
        self.what, self.total, self.shown = what, total, shown
        self.done = 0
        self._started = time.perf_counter()
        self._lock = threading.Lock()
        self._bar = None
        if shown and sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(desc=what, total=total, unit="B", unit_scale=True, delay=_QUIET_SECONDS)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def add(self, count: int) -> None:
        with self._lock:
            self.done += count
            if self._bar is not None:
                self._bar.update(count)

    def reach(self, done: int) -> None:
        self.add(max(0, min(done, self.total) - self.done))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        seconds = self.seconds
        if self._bar is not None:
            if error is None:
                self._bar.update(max(0, self.total - self.done))
            self._bar.close()
        if self.shown and error is None and (self._bar is None or seconds < _QUIET_SECONDS):
            size, rate = format_size(self.total), format_size(self.total / max(seconds, 1e-9))
            log.info("%s: %s in %.2f s (%s/s)", self.what, size, seconds, rate)
