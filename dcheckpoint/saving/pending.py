"""A save in flight."""

import contextlib
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait

from dcheckpoint.errors import CheckpointError
from dcheckpoint.progress import log
from dcheckpoint.ranks import Operation
from dcheckpoint.saving.exit import before_exit
from dcheckpoint.saving.job import SaveReport

_in_flight: list["PendingSave"] = []
"""This process's unfinished saves, oldest first, so that saves to one path commit in the order of their calls."""


class PendingSave(Future[SaveReport]):
    """A future that cannot be cancelled, and whose failure ends the program badly unless somebody saw it."""

    def __init__(self, url: str, operation: Operation, work: Callable[[], SaveReport]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._url, self._seen = url, False
        self._job = [(operation, work)]
        """Whichever thread pops this settles the future."""
        self._outcome: SaveReport | BaseException | None = None
        self._forget: Callable[[], object] = lambda: None

    def start(self, in_background: bool) -> None:
        try:
            _in_flight.append(self)
            if in_background:
                self._forget = before_exit(self.settle)
                threading.Thread(target=self._run, args=(True,), name="dcheckpoint-save").start()
            else:
                self._run(in_background=False)
        except BaseException as error:  # an interrupt, or no thread to be had
            with contextlib.suppress(IndexError):
                self._job.pop()[0].leave(error)
                self._finish(error)
                self.exception()
            raise

    def _run(self, in_background: bool) -> None:
        try:
            operation, work = self._job.pop()
        except IndexError:
            return
        outcome: SaveReport | BaseException
        try:
            with operation:
                if in_background:
                    operation.ranks.connect()
                self._wait_for_earlier_saves()
                outcome = work()
        except BaseException as error:
            outcome = error
        del operation, work  # they hold the snapshot
        if in_background and isinstance(outcome, BaseException):
            log.error("a save in the background failed: %s", outcome)
            cause: BaseException | None = outcome
            while cause is not None:  # or the error would keep the snapshot alive
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
        self._finish(outcome)

    def _wait_for_earlier_saves(self) -> None:
        saves = _in_flight.copy()
        wait([save for save in saves[: saves.index(self)] if save._url == self._url])

    def _finish(self, outcome: SaveReport | BaseException) -> None:
        self._outcome = outcome
        try:
            if isinstance(outcome, BaseException):
                self.set_exception(outcome)
            else:
                self._forget()
                self.set_result(outcome)
        finally:
            with contextlib.suppress(ValueError):
                _in_flight.remove(self)

    def _disown(self) -> None:
        """In a forked child, which lacks the thread that would finish this save and may have its lock held."""
        Future.__init__(self)
        stray = f"The save to {self._url} belongs to the process that this one was forked from. Wait for it there"
        self._finish(self._outcome or CheckpointError(stray))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._seen = True
        self._forget()
        return error

    def result(self, timeout: float | None = None) -> SaveReport:
        self.exception(timeout)
        return super().result()

    def settle(self) -> None:
        """Wait, and raise the failure unless somebody has seen it."""
        if not self._seen:
            self.result()


def _disown_saves() -> None:
    for save in _in_flight.copy():
        save._disown()


os.register_at_fork(after_in_child=_disown_saves)
