"""Copying one step's files with all ranks.

The first rank names the step in the store, and each rank copies its share and counts itself done. A copy takes as
long as it takes. Whoever waits for one goes by `progress`, and gives up when that stands still.
"""

import contextlib
import math
import threading

import torch.distributed as dist

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, StorageError
from dcheckpoint.exporting.copying import StoppedError, copy_file
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.manifest import Manifest
from dcheckpoint.manager.alarms import poll_interval
from dcheckpoint.ranks import Ranks
from dcheckpoint.storage import Store

_TASK, _DONE, _FAILED, _DOUBTED, _PAUSED = _KEYS = ("task", "done", "failed", "doubted", "paused")
_NO_TASK = "-"


class Crew:
    """`ranks` has a channel of its own."""

    def __init__(self, ranks: Ranks, source: Store, target: Store, stop: threading.Event) -> None:
        self._ranks, self._source, self._target, self._stop = ranks, source, target, stop
        self._tasks = 0
        self.paused = False
        """While this is set, each copy ends at once."""
        self._halt = threading.Event()
        """Ends this rank's copy in progress."""
        self._lock = threading.Lock()
        self._attempt: tuple[str, int] | None = None
        """The folder that is being copied, and what `_moved` gave at the start."""
        self._finished = 0
        self._furthest: dict[str, int] = {}

    def pause(self) -> None:
        """End this rank's copy in progress, and start no other until `paused` is cleared."""
        self.paused = True
        self._halt.set()

    def progress(self) -> int:
        """A count of this rank's bytes that grows while copying gets further, and not while it only starts over."""
        with self._lock:
            if self._attempt:
                folder, start = self._attempt
                self._furthest[folder] = max(self._furthest.get(folder, 0), self._moved() - start)
            return sum(self._furthest.values())

    def copy(self, folder: str, manifest: Manifest) -> None:
        """On the first rank. `DamagedError` means that the source is damaged, and `StoppedError` a pause or the end."""
        ranks = self._ranks
        if ranks.size == 1:
            return self._copy(folder, manifest, 0, 1)
        store = ranks.store.with_patience(math.inf)  # a rank that gave up on a frozen store would miscount
        self._tasks += 1
        self.forget()
        store.set(_TASK, f"{self._tasks}/{folder}")
        try:
            self._copy(folder, manifest, 0, ranks.size)
        finally:
            while store.count(_DONE) < ranks.size - 1:
                if self._stop.wait(poll_interval(ranks)):
                    raise StoppedError(f"the copy to {self._target.url} was stopped")
        if store.check([_FAILED]):
            raise StorageError(store.get(_FAILED).decode())
        if store.check([_PAUSED]):
            raise StoppedError(f"the copy to {self._target.url} was stopped")
        if store.check([_DOUBTED]):
            # A file that is new may not show on another machine yet, so only this rank's word counts.
            self._copy(folder, manifest, 0, 1)
        return None

    def serve(self) -> None:
        """On the other ranks, until told to stop."""
        ranks, store, last = self._ranks, self._ranks.store.with_patience(math.inf), _NO_TASK
        with contextlib.suppress(dist.DistError):  # the job is ending
            while not self._stop.wait(poll_interval(ranks)):
                # Unlike `get`, this does not wait for a key that is not there.
                task = store.compare_set(_TASK, _NO_TASK, _NO_TASK).decode()
                if task in (last, _NO_TASK):
                    continue
                last, folder = task, task.partition("/")[2]
                try:
                    self._copy(folder, manifests.read(self._source.child(folder)), ranks.rank, ranks.size)
                except StoppedError:
                    if self._stop.is_set():
                        return
                    store.set(_PAUSED, "")
                except (DamagedError, NotFoundError):
                    store.set(_DOUBTED, "")
                except Exception as error:
                    cause = str(error) if isinstance(error, CheckpointError) else repr(error)
                    store.set(_FAILED, f"{ranks.name([ranks.rank])}: {cause}")
                store.add(_DONE, 1)

    def forget(self) -> None:
        for key in _KEYS if self._ranks.size > 1 else ():
            self._ranks.store.delete_key(key)

    def _moved(self) -> int:
        return self._finished + self._target.bytes_sent()

    def _count(self, size: int) -> None:
        with self._lock:
            self._finished += size

    def _copy(self, folder: str, manifest: Manifest, share: int, shares: int) -> None:
        source, target = self._source.child(folder), self._target.child(folder)
        self._halt = halt = threading.Event()
        if self.paused:
            raise StoppedError(f"the copy to {target.url} was stopped")
        self._attempt = folder, self._moved()
        try:
            for file in sorted(manifest.files, key=lambda file: -file.size)[share::shares]:
                copy_file(source, target, file, manifest.id, self._count, halt)
        finally:
            self.progress()
            self._attempt = None
