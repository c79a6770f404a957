"""A process group, as far as agreeing needs one: who is in it, and a connection to its store."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch.distributed as dist

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.ranks.calls import Calls
from dcheckpoint.ranks.connection import Connection, TimedStore, forked_from_rank
from dcheckpoint.ranks.operation import Operation

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

DEFAULT_TIMEOUT = 600.0


@dataclass
class Shared:
    """What all `Ranks` of one group have in common in this process."""

    connection: Connection
    calls: Calls = field(default_factory=Calls)
    """Those of the main channel."""
    death: str = ""
    """Says which rank's process has ended, while a `Watchdog` knows of one."""


_shared: "weakref.WeakKeyDictionary[ProcessGroup, Shared]" = weakref.WeakKeyDictionary()
_inherited: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()
"""The default groups of the processes that this one was forked from."""


def _note_fork() -> None:
    if dist.is_initialized() and dist.group.WORLD is not None:
        _inherited.add(dist.group.WORLD)


os.register_at_fork(after_in_child=_note_fork)


def _shared_of(group: "ProcessGroup") -> Shared:
    if dist.group.WORLD in _inherited:
        raise forked_from_rank()
    if group in _shared:
        return _shared[group]
    if dist.get_backend(group) == dist.Backend.MPI:
        raise CheckpointError(
            "A process group of the MPI backend has no store, which the ranks need to agree. Start the job with "
            "init_process_group('gloo') or 'nccl', with the rank and the world size that mpirun gives"
        )
    return _shared.setdefault(group, Shared(Connection(group.get_group_store())))


class Ranks:
    """This process among the ranks of `group`: the default group if None, or itself alone if there is none.

    All ranks must begin the operations of one `channel` in the same order, and finish the first round
    of one before they begin the next. Later rounds of different operations may run side by side.

    A named channel is for a background thread, and `connect`s from the start. No request to `store` takes
    longer than `timeout`.
    """

    def __init__(
        self, group: "ProcessGroup | None" = None, timeout: float | None = None, channel: str | None = None
    ) -> None:
        self.timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        if isinstance(self.timeout, bool) or not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise CheckpointError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.storage_timeout = None if timeout is None else timeout / 2
        """Shorter, so that the ranks which wait for a stalled one hear its error and not their own timeout."""
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise CheckpointError(f"group must be a process group that this rank belongs to, not {group!r}")
        self.group = group
        self.rank, self.size = (group.rank(), group.size()) if group is not None else (0, 1)
        try:
            self.global_ranks: Sequence[int] = [0] if group is None else dist.get_process_group_ranks(group)
        except (KeyError, ValueError):
            raise CheckpointError("group has been destroyed, or was not made by torch.distributed") from None
        self.departure = ""
        """Says which rank will begin no further operation on this channel, once a `Watchdog` knows of one."""
        if group is not None and self.size > 1:
            self.shared = _shared_of(group)
        self.move_to(channel)
        if channel is not None:
            self.connect()

    def move_to(self, channel: str | None) -> None:
        """Hold further operations on `channel`, where they cannot meet those of any other."""
        self.channel, self.calls = channel or "main", Calls()
        if self.size > 1:
            self.calls = self.calls if channel else self.shared.calls
            prefix = f"dcheckpoint/{self.channel}/{self.global_ranks[0]}+{self.size}/"
            self.store = TimedStore(self.shared.connection, prefix, self.timeout)

    @property
    def meetings(self) -> int:
        """How many operations of this channel have got past their first round.

        Unlike a count of its own calls, this stays the same on a rank that missed one.
        """
        return self.calls.meetings

    @contextlib.contextmanager
    def keeping_step(self) -> Iterator[None]:
        """For a block that may fail on this rank before an operation that the others go on to begin.

        They then drop out of it when this rank comes to its next, unless that is the same one again.
        """
        calls, before = self.calls, self.calls.number
        try:
            yield
        except BaseException:
            calls.number = max(calls.number, before + 1)
            raise

    def connect(self) -> None:
        """Get ready for requests from a background thread. The first call in a process can take seconds."""
        if self.size > 1:
            self.shared.connection.open_own(self.timeout / 2)

    def begin(self, label: str) -> Operation:
        """A new operation. `label` says what it is, and ranks whose labels differ fail together."""
        if self.size > 1:
            self.shared.connection.check_process()
            self.store.retry()
        return Operation(self, label)

    def loss(self) -> str:
        """Says which rank has departed or died, or is "" while none is known to have."""
        return self.departure or (self.shared.death if self.size > 1 else "")

    def name(self, ranks: Sequence[int]) -> str:
        """Ranks of the group by the numbers that the job knows them by, for a message."""
        return ("rank " if len(ranks) == 1 else "ranks ") + some([self.global_ranks[r] for r in ranks], 8)
