"""A process group, as far as agreeing needs one: who is in it, and a connection to its store."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.ranks.operation import Operation

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

DEFAULT_TIMEOUT = 600.0


class Ranks:
    """This process among the ranks of `group`: the default group if None, or itself alone if there is none.

    All ranks must begin the operations of one `channel` in the same order, and finish the first round
    of one before they begin the next. Later rounds of different operations may run side by side.

    A named channel is for a background thread, and has its own connection from the start.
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
        self._connected = self.size == 1
        if group is not None and self.size > 1:
            # The first handle may own the server, which has to outlive `destroy_process_group`.
            self._server = group.get_group_store()
            self._prefix = f"dcheckpoint/{channel or 'main'}/{self.global_ranks[0]}+{self.size}"
            self.store = dist.PrefixStore(self._prefix, self._server)
            if channel is not None:
                self.connect()

    def connect(self) -> None:
        """Leave the group's connection, on which a wait of the training thread holds up all other threads.

        Only background work needs this, and it can take seconds: the store looks up each connection's host name.
        """
        if not self._connected:
            with contextlib.suppress(dist.DistError):  # the next request says that the store is gone
                own = self._server.clone()  # type: ignore[attr-defined]
                self.store, self._connected = dist.PrefixStore(self._prefix, own), True

    def begin(self, label: str) -> Operation:
        """A new operation. `label` says what it is, and ranks whose labels differ fail together."""
        return Operation(self, label)

    def name(self, ranks: Sequence[int]) -> str:
        """Ranks of the group by the numbers that the job knows them by, for a message."""
        return ("rank " if len(ranks) == 1 else "ranks ") + some([self.global_ranks[r] for r in ranks], 8)
