"""`Saver`, and the one-shot functions on top of it."""

import os
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from dcheckpoint.errors import CheckpointError
from dcheckpoint.garbage import uncollected
from dcheckpoint.memory import gpu_among, wait_for
from dcheckpoint.ranks import Operation, Ranks
from dcheckpoint.saving.adapters import Adapter, complete_adapters
from dcheckpoint.saving.agreement import Agreement
from dcheckpoint.saving.describe import Signature, signature_of
from dcheckpoint.saving.exit import has_ended
from dcheckpoint.saving.files import DEFAULT_SHARD_SIZE
from dcheckpoint.saving.hooks import SaveHooks
from dcheckpoint.saving.job import Job, SaveReport, Snapshot
from dcheckpoint.saving.overlap import Overlap
from dcheckpoint.saving.pending import PendingSave
from dcheckpoint.saving.snapshot import Snapshots, streaming
from dcheckpoint.saving.values import Encoded, encode_values
from dcheckpoint.sharding.layout import Layout
from dcheckpoint.sizes import parse_size
from dcheckpoint.state.entries import Namer
from dcheckpoint.state.tensors import Held
from dcheckpoint.state.walk import Live, walk
from dcheckpoint.storage import Store, address, open_store

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Path = str | os.PathLike[str] | Store

_savers: "weakref.WeakSet[Saver]" = weakref.WeakSet()


class Saver:
    """Saves again and again with one plan and one buffer. Every rank of `group` makes the same calls.

    One save is in flight at a time: each call first waits for the last, and raises its failure if
    nobody has taken that from its future. `timeout` is how many seconds to wait for a rank, or for the
    storage, that makes no progress.

    With `overlap`, an asynchronous save copies parameters and optimizer state in the background, and the
    optimizer's next step waits for that. Nothing else may write to them in between.
    """

    def __init__(
        self,
        *,
        layout: Layout | None = None,
        group: "ProcessGroup | None" = None,
        max_shard_size: int | str = DEFAULT_SHARD_SIZE,
        timeout: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        overlap: bool = False,
    ) -> None:
        self._cap, self._namer = parse_size(max_shard_size), Namer(layout)
        self._storage_options, self._overlaps = storage_options, overlap
        self.ranks = Ranks(group, timeout)
        self._agreement, self._snapshots = Agreement(self._cap), Snapshots()
        self._pending: PendingSave | None = None
        self._overlap: Overlap | None = None
        _savers.add(self)

    def save(self, state: Any, path: Path, *, overwrite: bool = False) -> SaveReport:
        """Return once the checkpoint is durable. The state is streamed, not copied."""
        return self.start(state, path, overwrite=overwrite, blocking=True).result()

    def async_save(self, state: Any, path: Path, *, overwrite: bool = False) -> Future[SaveReport]:
        """Return after the snapshot. The future is done once the checkpoint is durable."""
        return self.start(state, path, overwrite=overwrite)

    def start(
        self, state: Any, path: Path, *, overwrite: bool = False, blocking: bool = False, hooks: SaveHooks | None = None
    ) -> Future[SaveReport]:
        started = time.perf_counter()
        too_late = has_ended()  # nothing would wait for a thread, or see its failure
        blocking = blocking or too_late
        operation = self.ranks.begin(_label(path))
        with operation:
            self._settle()
            store = open_store(path, self._storage_options, self.ranks.storage_timeout)
            with uncollected():
                begin = partial(Job, operation, store, overwrite, hooks or SaveHooks(), self._cap, started)
                rest = self._capture(walk(state, self._namer, operation.pause), begin, blocking)
        pending = self._pending = PendingSave(store.url, operation, rest)
        pending.start(in_background=not blocking)
        if too_late:
            pending.settle()
        return pending

    def _capture(
        self, live: Live, begin: Callable[[list[Encoded], list[Adapter]], Job], blocking: bool
    ) -> Callable[[], SaveReport]:
        """Do all that the caller has to wait for, and give the rest."""
        adapters, tensors = complete_adapters(live), live.entries.tensors
        signature = signature_of(tensors, self._namer.layout)
        job = begin(encode_values(live.entries), adapters)
        if blocking or not (self._overlaps and live.optimizers):
            locals_ = [held.local for held in tensors]
            wait_for(signature.devices)
            return partial(job.finish, self._snapshot(job.operation, tensors, locals_, signature, blocking))
        self._overlap = Overlap(live, signature.devices)
        try:
            job.operation.meet()
        except BaseException:
            self._overlap.release()
            self._overlap.stop_watching()
            raise
        return partial(self._copy_meanwhile, job, self._overlap, tensors, signature)

    def _copy_meanwhile(self, job: Job, overlap: Overlap, tensors: list[Held], signature: Signature) -> SaveReport:
        try:
            with overlap.copying():
                snapshot = self._snapshot(job.operation, tensors, overlap.locals, signature, blocking=False)
            tensors.clear()
            return job.finish(snapshot, overlap.confirm)
        finally:
            overlap.stop_watching()

    def _snapshot(
        self, operation: Operation, tensors: list[Held], locals_: list[Any], signature: Signature, blocking: bool
    ) -> Snapshot:
        files, devices = self._agreement.settle(operation, tensors, locals_, signature), signature.devices
        plan = self._agreement.plan if operation.leads else None
        if blocking:
            return Snapshot(files, [streaming(locals_, file, devices) for file in files], gpu_among(devices), plan)
        return Snapshot(files, self._snapshots.take(locals_, files, devices), None, plan)

    def _settle(self) -> None:
        try:
            if self._pending is not None:
                self._pending.settle()
        finally:
            if self._pending is None or self._pending.done():
                if self._overlap is not None:
                    self._overlap.remove_hooks()
                self._pending = self._overlap = None

    def _start_over(self) -> None:
        """In a forked child, which has neither the buffer's memory nor the thread of the save in flight."""
        if self._overlap is not None:
            self._overlap.remove_hooks()
        self._pending = self._overlap = None
        self._agreement, self._snapshots = Agreement(self._cap), Snapshots()

    def close(self) -> None:
        """Wait for the save in flight, and free the buffer."""
        try:
            self._settle()
        finally:
            self._snapshots.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _start_savers_over() -> None:
    for saver in _savers:
        saver._start_over()


os.register_at_fork(after_in_child=_start_savers_over)


def _label(path: Path) -> str:
    try:
        return f"save to {address(path)}"
    except CheckpointError:  # raised again, and on every rank, when the path is opened
        return "save"


def _saver(path: Path, group: "ProcessGroup | None", timeout: float | None, **options: Any) -> Saver:
    """For one save to `path`, which a bad argument on one rank fails on all."""
    try:
        return Saver(group=group, timeout=timeout, **options)
    except CheckpointError:
        with Ranks(group, timeout).begin(_label(path)):
            raise


def save(
    state: Any,
    path: Path,
    *,
    layout: Layout | None = None,
    group: "ProcessGroup | None" = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
    timeout: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> SaveReport:
    """Save `state`, a dict or a module, and return once it is durable. Every rank of `group` calls this.

    With `overwrite`, an earlier checkpoint at `path` stays loadable until the new one has committed.
    """
    saver = _saver(path, group, timeout, layout=layout, max_shard_size=max_shard_size, storage_options=storage_options)
    return saver.save(state, path, overwrite=overwrite)


def async_save(
    state: Any,
    path: Path,
    *,
    layout: Layout | None = None,
    group: "ProcessGroup | None" = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
    timeout: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Future[SaveReport]:
    """Like `save`, but return a future after the snapshot. For repeated saves a `Saver` stalls less."""
    saver = _saver(path, group, timeout, layout=layout, max_shard_size=max_shard_size, storage_options=storage_options)
    return saver.async_save(state, path, overwrite=overwrite)
