"""Requests to a process group's c10d store that end even if the store's host is frozen.

torch waits for the store's answer without a limit, and Ctrl-C does not reach it there. So one thread
makes all requests of this process, in order, and the callers wait for that thread.
"""

import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from dcheckpoint.errors import CheckpointError
from dcheckpoint.progress import log
from dcheckpoint.ranks.clock import polls, wait_for

T = TypeVar("T")

_ABSENT = "-"


class UnansweredError(dist.DistError):
    """The store did not answer in time. The request still takes effect if the store wakes up."""


class _Request:
    def __init__(self, call: Callable[[dist.Store], Any]) -> None:
        self.call = call
        self.value: Any = None
        self.error: Exception | None = None
        self.answered = False
        self.busy = threading.Lock()
        self.busy.acquire()

    def run(self, store: dist.Store) -> None:
        try:
            self.value = self.call(store)
        except Exception as error:
            self.error = error
        self.answered = True
        self.busy.release()


def _serve(requests: "queue.SimpleQueue[tuple[_Request, dist.Store] | None]") -> None:
    while job := requests.get():
        job[0].run(job[1])
        del job  # or this thread would keep the store's server alive


class Connection:
    """This process's way to the store of one process group, which all its savers, loads and managers share."""

    def __init__(self, store: dist.Store) -> None:
        # The first handle may own the server, which has to outlive `destroy_process_group`.
        self._server = self._store = store
        self._process = os.getpid()
        self._cloning, self._cloned = threading.Lock(), threading.Event()
        self._requests: queue.SimpleQueue[tuple[_Request, dist.Store] | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._requests,), name="dcheckpoint-store", daemon=True).start()
        weakref.finalize(self, self._requests.put, None).atexit = False

    def submit(self, call: Callable[[dist.Store], Any]) -> _Request:
        self.check_process()
        request = _Request(call)
        self._requests.put((request, self._store))
        return request

    def check_process(self) -> None:
        if self._process != os.getpid():
            raise forked_from_rank()

    def open_own(self, patience: float) -> None:
        """Leave the group's socket, on which a wait of the training thread holds up all other threads.

        Only background work needs this, and it can take seconds: the store looks up each connection's host name.
        Until it succeeds, requests go on using the group's socket.
        """
        self.check_process()
        if self._cloning.acquire(blocking=False):
            threading.Thread(target=self._clone, name="dcheckpoint-connect", daemon=True).start()
        if not wait_for(self._cloned.wait, patience):
            self._cloned.set()
            log.warning(_NOT_CLONED, f"no answer within {patience:g} s")

    def _clone(self) -> None:
        try:
            self._store = self._server.clone()  # type: ignore[attr-defined]
        except RuntimeError as error:
            log.warning(_NOT_CLONED, str(error).partition("\n")[0])
        self._cloned.set()


_NOT_CLONED = (
    "Cannot open a second connection to the job's store (%s), so background saves share that of the training "
    "thread. The store's host needs two open files for each rank: check its `ulimit -n`"
)


def forked_from_rank() -> CheckpointError:
    return CheckpointError(
        "This process was forked from a rank, and cannot take part in its process group. Make the call in the rank"
    )


class TimedStore(dist.Store):
    """The keys under `prefix`, as a c10d store that waits `patience` seconds at most for an answer.

    After one request went unanswered, the next do not wait again, until the store wakes or `retry` is called:
    reads raise `UnansweredError`, and writes are delivered if it wakes.
    """

    def __init__(self, connection: Connection, prefix: str, patience: float) -> None:
        super().__init__()
        self._connection, self._prefix, self._patience = connection, prefix, patience
        self._overdue: _Request | None = None

    def with_patience(self, patience: float) -> "TimedStore":
        other = TimedStore(self._connection, self._prefix, patience)
        other._overdue = self._overdue
        return other

    def retry(self) -> None:
        self._overdue = None

    def peek(self, key: str) -> bytes:
        """The value under `key`, or nothing. Unlike `get` this does not wait, and unlike `add` it does not write."""
        found = self.compare_set(key, _ABSENT, _ABSENT)
        return b"" if found == _ABSENT.encode() else found

    def count(self, key: str) -> int:
        """The value of a counter."""
        return int(self.peek(key) or 0)

    def update(self, key: str, change: Callable[[bytes], bytes]) -> bytes:
        """Replace the value under `key` with `change(value)` atomically, and give the result."""
        while True:
            found = self.peek(key)
            wanted = change(found)
            if wanted == found or self.compare_set(key, found, wanted) == wanted:
                return wanted

    def increment(self, key: str) -> None:
        self._write(lambda store: store.add(self._prefix + key, 1))

    def remove(self, keys: Sequence[str], wait: bool = True) -> None:
        """Delete `keys`. Without `wait`, that is only sure to happen before this process's next request."""
        if keys:
            self._write(lambda store: [store.delete_key(self._prefix + key) for key in keys], wait)

    def delete_key(self, key: str) -> bool:
        self.remove([key])
        return True

    deleteKey = delete_key  # the name by which a `PrefixStore` around this store looks for it

    def set(self, key: str, value: Any) -> None:
        self._write(lambda store: store.set(self._prefix + key, value))

    def multi_set(self, keys: list[str], values: list[bytes]) -> None:
        self._write(lambda store: store.multi_set(self._full(keys), values))  # type: ignore[attr-defined]

    def add(self, key: str, value: int) -> int:
        return self._read(lambda store: store.add(self._prefix + key, value))

    def check(self, keys: list[str]) -> bool:
        return self._read(lambda store: store.check(self._full(keys)))

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        return self._read(lambda store: store.compare_set(self._prefix + key, expected_value, desired_value))

    def get_all(self, keys: list[str]) -> list[bytes] | None:
        """The values, if all of `keys` are there. No rank may be removing one, or this blocks the connection."""
        full = self._full(keys)
        return self._read(lambda store: store.multi_get(full) if store.check(full) else None)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.peek(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        seconds = min(self._patience, timeout.total_seconds()) if timeout else self._patience
        for waited in polls():
            if self.check(keys):
                return
            if waited > seconds:
                raise dist.DistStoreError(f"no rank set {keys[0]} within {seconds:g} s")

    def _full(self, keys: list[str]) -> list[str]:
        return [self._prefix + key for key in keys]

    def _is_overdue(self) -> bool:
        overdue = self._overdue
        return overdue is not None and not overdue.answered

    def _write(self, call: Callable[[dist.Store], object], wait: bool = True) -> None:
        if not wait or self._is_overdue():
            self._connection.submit(call)
            return
        with contextlib.suppress(UnansweredError):  # the next read says so
            self._read(call)

    def _read(self, call: Callable[[dist.Store], T]) -> T:
        if not self._is_overdue():
            request = self._connection.submit(call)
            if wait_for(lambda seconds: request.busy.acquire(timeout=seconds), self._patience):
                if request.error:
                    raise request.error
                return request.value
            self._overdue = request
        raise UnansweredError(
            f"the job's store did not answer within {self._patience:g} s, so its host (rank 0 or torchrun) is "
            "frozen or cut off"
        )
