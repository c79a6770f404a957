"""Ending a manager's background work on all ranks."""

import contextlib
import time

from dcheckpoint.errors import StorageError
from dcheckpoint.manager.alarms import Alarms, poll_interval
from dcheckpoint.manager.archive import Archiver
from dcheckpoint.manager.committing import Keeper
from dcheckpoint.manager.journal import SupersededError
from dcheckpoint.manager.reuse import Offers
from dcheckpoint.progress import log
from dcheckpoint.ranks import Ranks

PATIENCE = 1.0
"""Seconds to wait for a thread that may be stuck in a request, or on a rank that has died."""


def close_together(ranks: Ranks, alarms: Alarms, keeper: Keeper, offers: Offers, archiver: Archiver | None) -> None:
    """Wait for the archive unless a rank is signalled, and leave nothing in the store.

    Afterwards `alarms.signalled` is true on all ranks if it was on any.
    """
    deadline = time.monotonic() + ranks.timeout

    def judge(signalled: list[bool]) -> bool:
        return bool(archiver and archiver.busy and not any(signalled) and time.monotonic() < deadline)

    def conclude(signalled: list[bool]) -> tuple[bool, str | None]:
        alarms.forget()
        if archiver is None:
            return any(signalled), None
        archiver.crew.forget()
        shortfall = archiver.shortfall()
        if keeper.line and keeper.committed and not any(signalled):
            with contextlib.suppress(SupersededError):  # the steps are the other job's to prune
                keeper.prune(keeper.line)
        return any(signalled), shortfall

    alarms.quieten()
    with ranks.begin(f"close the manager of {keeper.root.url}") as operation:
        while operation.agree(alarms.signalled, judge, (bool, bool)):
            time.sleep(poll_interval(ranks))
        alarms.close()
        if archiver:
            archiver.close(PATIENCE)
        offers.forget()
        signalled, shortfall = operation.agree(alarms.signalled, conclude, (bool, tuple[bool, str | None]), last=True)
    alarms.signalled = signalled
    if shortfall and not signalled:
        raise StorageError(shortfall)
    if shortfall and ranks.rank == 0:
        log.warning("%s. The next job with this root and archive goes on with the copy", shortfall)
