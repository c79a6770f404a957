"""The manager's save in flight, and the event that tells how it ended."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import Any

from dcheckpoint.formats.manifest import Manifest
from dcheckpoint.manager.events import Emit, Event
from dcheckpoint.manager.journal import Step
from dcheckpoint.manager.policy import Metrics


class Flight:
    """The save of `step`, for which `save` was called at the time `called`."""

    future: concurrent.futures.Future[Any]

    def __init__(self, step: Step, metrics: Metrics, called: float, emit: Emit) -> None:
        self.step, self.metrics = step, metrics
        self.revision = 0
        self._called, self._emit = called, emit
        self._caller = threading.current_thread()
        self._stall = 0.0
        self._returned = threading.Event()
        self._untold = threading.Lock()

    def start(self, save: Callable[[], concurrent.futures.Future[Any]]) -> None:
        """Call `save`, which returns after the snapshot."""
        try:
            self.future = save()
        except Exception as error:
            self.tell_of_failure(error)
            raise
        finally:
            self._stall = time.perf_counter() - self._called
            self._returned.set()

    def tell_of_commit(self, manifest: Manifest) -> None:
        blocking = threading.current_thread() is self._caller
        if not blocking:
            self._returned.wait()
        seconds = time.perf_counter() - self._called
        self._emit(Event("saved", self.step.step, "root", manifest.size, seconds, seconds if blocking else self._stall))

    def tell_of_failure(self, error: BaseException) -> None:
        """Whichever thread notices the failure first tells of it."""
        if self._untold.acquire(blocking=False):
            seconds = time.perf_counter() - self._called
            self._emit(Event("failed", self.step.step, "root", 0, seconds, self._stall or seconds, str(error)))
