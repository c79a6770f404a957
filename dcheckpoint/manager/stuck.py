"""Letting SIGTERM end a rank that is stuck in a collective with a peer that has crashed.

The manager's handler takes the place of SIGTERM's default action, which is to end the process. But Python runs handlers
on the main thread, and NCCL may never give that back. Such a rank can save nothing more, and would stay until the
launcher's SIGKILL. So a thread hears the signal through Python's wake-up descriptor, and gives it its default action.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable

from dcheckpoint.manager.preemption import has_default_action
from dcheckpoint.progress import log

_GRACE = 2.0
"""Seconds that the main thread gets to leave by itself."""
_PAUSE = 0.1

_own_descriptors: set[int] = set()


class StuckWatch:
    """Calls `notify` on SIGTERM, and ends the process if `is_hopeless` then holds for `_GRACE` seconds."""

    def __init__(self, notify: Callable[[], object], is_hopeless: Callable[[], bool]) -> None:
        self._notify, self._is_hopeless = notify, is_hopeless
        self._closed = threading.Event()
        self._sender: int | None = None

    def start(self) -> None:
        """Do nothing off the main thread, or if the wake-up descriptor is in use, as by asyncio or another manager."""
        if threading.current_thread() is not threading.main_thread():
            return
        receiver, sender = os.pipe()
        os.set_blocking(sender, False)
        if (earlier := signal.set_wakeup_fd(sender, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(earlier)
            os.close(receiver)
            os.close(sender)
            return
        self._sender = sender
        _own_descriptors.add(sender)
        self._thread = threading.Thread(target=self._watch, args=(receiver,), name="dcheckpoint-stuck", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._sender is not None and threading.current_thread() is threading.main_thread():
            _give_back({self._sender})
            _own_descriptors.discard(self._sender)
            os.write(self._sender, b"\0")  # a forked child may hold the pipe open
            os.close(self._sender)
            self._thread.join()

    def _watch(self, receiver: int) -> None:
        # The pipe stays open until `close` writes its zero, so that no signal is written to a closed one.
        with open(receiver, "rb", buffering=0) as numbers:
            while (heard := numbers.read(64)) and 0 not in heard:
                if signal.SIGTERM in heard:
                    self._notify()
                    self._end_if_stuck()

    def _end_if_stuck(self) -> None:
        waited = 0.0
        while not self._closed.wait(_PAUSE):
            waited = waited + _PAUSE if self._is_hopeless() and has_default_action(signal.SIGTERM) else 0
            if waited >= _GRACE:
                log.error("Another rank is gone, so this one can save no more, and ends on the SIGTERM that it got")
                ctypes.CDLL(None).signal(signal.SIGTERM, None)  # `signal.signal` is for the main thread alone
                os.kill(os.getpid(), signal.SIGTERM)


def _give_back(descriptors: set[int]) -> None:
    """Free the wake-up descriptor, unless somebody else has taken it since."""
    if descriptors and (current := signal.set_wakeup_fd(-1)) not in descriptors:
        signal.set_wakeup_fd(current)


# Or a child's signals would be heard as its parent's.
os.register_at_fork(after_in_child=lambda: _give_back(_own_descriptors))
