"""Undoing a load that failed, so that a load of another checkpoint can take its place.

Until all ranks have read everything, a load changes the live state in one way only: it writes into live tensors.
The next load overwrites most of those, and a copy of them all would double the state. So only tensors that another
checkpoint may leave alone are backed up, within a fixed budget. Any other stays dirty after a failure, and the next
load has to overwrite it, or is refused.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.loading.wanted import Target, Wanted
from dcheckpoint.memory import wait_for
from dcheckpoint.sharding.box import Shape
from dcheckpoint.sizes import MIB
from dcheckpoint.state.optimizers import masters_of
from dcheckpoint.state.tensors import unwrap
from dcheckpoint.state.walk import Live

BACKUP_BYTES = 96 * MIB
"""With the buffers of a shared load from S3, this stays under 512 MB a rank."""

Named = tuple[str, torch.Tensor]


def live_tensors(live: Live) -> list[Named]:
    """List the local tensors of the live state. Call this before matching, which gives some of them new memory."""
    masters = [(f"the master weight of {held.name}", master) for master, held in masters_of(live.entries).values()]
    tensors = [(held.name, held.local) for held in live.entries.tensors]
    return tensors + [(name, unwrap(name, master)[0]) for name, master in masters]


class Undo:
    """What the failed loads of one state have left in it."""

    def __init__(self) -> None:
        # The references are weak since a `state_dict` may give copies, and writing into those changed nothing.
        self._dirty: weakref.WeakValueDictionary[tuple[Any, ...], torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._reach: dict[tuple[Any, ...], Shape] = {}
        """For a dirty tensor, the shape of the stored one that was written into it."""
        self._failed = self._handed_over = False

    def free_memory(self) -> None:
        """Free the tensors that a failed load made, which the reference cycles of its error would keep."""
        if self._failed:
            gc.collect()

    def check(self, tensors: Sequence[Named], wanted: Wanted) -> None:
        """Refuse a load after which the live `tensors` would still hold values of a load that failed."""
        if self._handed_over:
            raise _refusal("a load failed while objects were taking their states, which cannot be undone", wanted)
        if not self._dirty:
            return
        written = [target.held.local for target in wanted.targets if self._covers(target)] + wanted.copied
        left = set(self._dirty) - set(map(_memory_of, written))
        unwritten = dict.fromkeys(name for name, local in tensors if _is_dense(local) and _memory_of(local) in left)
        missing = set(wanted.missing)
        names = [name for name in unwritten if _is_below(name, missing) or not _is_below(name, wanted.replaced)]
        if names:
            cause = f"a load that failed may have overwritten {some(names)}, which this checkpoint does not set"
            raise _refusal(f"{cause}, and there is no backup of what they held", wanted)

    def _covers(self, target: Target) -> bool:
        """Whether a target is written wherever a failed load wrote, which a resized one may not be."""
        reach = () if target.padding is None else self._reach.get(_memory_of(target.held.local), ())
        return all(now >= before for now, before in zip(target.stored.shape, reach, strict=False))

    @contextlib.contextmanager
    def filling(self, wanted: Wanted, backed_up: Sequence[torch.Tensor]) -> Iterator[None]:
        """Wrap the writes to the targets. If they fail, `backed_up` get their values back and the rest are dirty."""
        wait_for({local.device for local in backed_up})
        with torch.inference_mode():
            backups = [(view, view.to("cpu", copy=True)) for view in map(_writable, backed_up)]
        try:
            yield
        except Exception:
            self._failed = True
            restored = set(map(id, backed_up))
            for target in wanted.targets:
                local = target.held.local
                if local.numel() and id(local) not in restored:
                    self._dirty[_memory_of(local)] = local.untyped_storage()
                    self._reach[_memory_of(local)] = target.stored.shape
            with torch.inference_mode():
                for view, backup in backups:
                    view.copy_(backup)
            raise
        self._handed_over = True


def worth_a_backup(tensors: Sequence[Named], wanted: Wanted, strict: bool) -> list[torch.Tensor]:
    """Choose the live tensors that this load writes and another may leave alone, the smallest first.

    A strict load sets or replaces every tensor, except a rank's own at another world size, and an object's.
    """
    targets = wanted.targets
    if strict:
        targets = wanted.of_objects + [target for target in targets if target.held.per_rank]
    live = {id(local) for _, local in tensors} if targets else set()
    at_risk = {id(local): local for target in targets if id(local := target.held.local) in live}
    chosen, room = [], BACKUP_BYTES
    for local in sorted(at_risk.values(), key=lambda local: local.nbytes):
        room -= local.nbytes
        if room < 0:
            break
        chosen.append(local)
    return chosen


def _writable(local: torch.Tensor) -> torch.Tensor:
    """A view of all of a tensor's memory that `copy_` accepts."""
    view = local.view(torch.uint8) if local.dtype.itemsize == 1 else local  # some 8-bit types have no strided copy
    if 0 in view.stride() and view.numel():  # it is expanded
        view = view[tuple(slice(None if stride else 1) for stride in view.stride())]
    return view


def _is_dense(local: torch.Tensor) -> bool:
    return local.layout is torch.strided and not local.is_nested


def _memory_of(local: torch.Tensor) -> tuple[Any, ...]:
    return local.device, local.data_ptr(), local.shape, local.stride(), local.dtype


def _is_below(name: str, tops: set[str]) -> bool:
    while name and name not in tops:
        name = name.rpartition("/")[0]
    return bool(name)


def _refusal(cause: str, wanted: Wanted) -> CheckpointError:
    return CheckpointError(
        f"Cannot fall back to {wanted.stored.catalog.url}: {cause}. In a new job, call restore(step=N) with the "
        "number of that step"
    )
