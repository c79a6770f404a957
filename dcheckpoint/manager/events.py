"""Telling the user's `on_event` function what the manager has done."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dcheckpoint.progress import log

Tier = Literal["root", "archive"]


@dataclass(frozen=True)
class Event:
    """Something that a `CheckpointManager` has done, as its `on_event` function gets it."""

    kind: Literal["saved", "archived", "pruned", "restored", "failed"]
    step: int | None
    """None for a failure that concerns no one step."""
    tier: Tier = "root"
    """Where the step was written, read or removed."""
    bytes: int = 0
    """The size of the step's data files."""
    seconds: float = 0.0
    """How long it took."""
    stall: float = 0.0
    """For how many of those seconds the training loop was held up."""
    error: str | None = None
    """What went wrong, if `kind` is "failed"."""


Emit = Callable[[Event], None]


class Events:
    """Calls `listener` on a thread of its own, in order, so that it can neither hold up nor fail a save."""

    def __init__(self, listener: Callable[[Event], object] | None) -> None:
        self._listener = listener
        self._queue: queue.SimpleQueue[Event | threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, name="dcheckpoint-events", daemon=True)
        if listener is not None:
            self._thread.start()

    def emit(self, event: Event) -> None:
        if self._thread.is_alive():
            self._queue.put(event)

    def flush(self, timeout: float) -> None:
        """Wait until the listener has had all events so far."""
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._queue.put(reached := threading.Event())
            if not reached.wait(timeout):
                log.warning("on_event has not returned within %g s, so the job goes on without it", timeout)

    def close(self, timeout: float) -> None:
        self._queue.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def _deliver(self) -> None:
        assert self._listener is not None
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                self._listener(item)
            except BaseException:
                log.exception("on_event failed on %s", item)
