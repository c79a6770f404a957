"""Hearing SIGTERM, and keeping it from a data loader's workers."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


def worker_init(worker_id: int = 0) -> None:
    """A DataLoader's `worker_init_fn`, which lets a preempted job go on to the step that it saves.

    torchrun signals a rank's whole process group. Workers that stay in it die, and the loader then
    raises in the trainer. Workers still end when the trainer does.
    """
    os.setpgid(0, 0)


class SignalHandler:
    """Calls `notify` and then the earlier handler on SIGTERM. Off the main thread, it does nothing.

    `notify` may interrupt any code of the main thread, and so must take no lock.
    """

    def __init__(self, notify: Callable[[], object]) -> None:
        self._notify: Callable[[], object] | None = notify
        self._process = os.getpid()
        self._earlier = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        if _on_main_thread():
            signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A forked child inherits the handler, and has to stay mortal.
        if self._notify and self._process == os.getpid():
            self._notify()
        elif self._step_aside():
            signal.raise_signal(number)
            return
        if callable(self._earlier):
            self._earlier(number, frame)

    def close(self) -> None:
        self._notify = None
        if _on_main_thread():
            self._step_aside()

    def _step_aside(self) -> bool:
        """Put the earlier handler back, unless a later one has taken over."""
        current: object = signal.getsignal(signal.SIGTERM)
        if current is not self:
            return False
        signal.signal(signal.SIGTERM, self._successor())
        return True

    def _successor(self) -> Any:
        earlier = self._earlier
        return earlier._successor() if isinstance(earlier, SignalHandler) and not earlier._notify else earlier


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
