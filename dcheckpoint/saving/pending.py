"""A save in flight."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait

from dcheckpoint.progress import log
from dcheckpoint.ranks import Operation
from dcheckpoint.saving.exit import before_exit
from dcheckpoint.saving.job import SaveReport

_in_flight: dict[str, "PendingSave"] = {}
"""The latest unfinished save to each address, so that saves to one path commit in the order of their calls."""


class PendingSave(Future[SaveReport]):
    """A future that cannot be cancelled, and whose failure ends the program badly unless somebody saw it."""

    def __init__(self, url: str, operation: Operation, work: Callable[[], SaveReport]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._url, self._seen = url, False
        self._job = [(operation, work, _in_flight.get(url))]
        self._forget: Callable[[], object] = lambda: None
        _in_flight[url] = self

    def start(self) -> None:
        self._forget = before_exit(self.settle)
        threading.Thread(target=self.run, args=(True,), name="dcheckpoint-save").start()

    def run(self, in_background: bool = False) -> None:
        try:
            report = self._work(in_background)
        except BaseException as error:
            self._leave()
            if in_background:
                log.error("a save in the background failed: %s", error)
                cause: BaseException | None = error
                while cause is not None:  # or the error would keep the snapshot alive
                    traceback.clear_frames(cause.__traceback__)
                    cause = cause.__context__
            self.set_exception(error)
        else:
            self._leave()
            self._forget()
            self.set_result(report)

    def _work(self, in_background: bool) -> SaveReport:
        operation, work, earlier = self._job.pop()
        with operation:
            if in_background:
                operation.ranks.connect()
            if earlier is not None:
                wait([earlier])
            return work()

    def _leave(self) -> None:
        if _in_flight.get(self._url) is self:
            del _in_flight[self._url]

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
