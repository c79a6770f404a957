"""Waiting for the archive, and ending a manager's background work on all ranks."""

import contextlib
import time

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.manager.alarms import Alarms, poll_interval
from dcheckpoint.manager.archive import Archiver
from dcheckpoint.manager.committing import Keeper
from dcheckpoint.manager.journal import SupersededError
from dcheckpoint.manager.reuse import Offers
from dcheckpoint.progress import log
from dcheckpoint.ranks import Operation, Ranks

PATIENCE = 1.0
"""Seconds to wait for a thread that may be stuck in a request, or on a rank that has died."""

# A job that has been told to end gives up on the archive after this many seconds, or failures, with no progress.
_HURRIED_SECONDS = 20.0
_HURRIED_FAILURES = 3


def wait_for_archive(operation: Operation, alarms: Alarms, archiver: Archiver) -> None:
    """Wait on all ranks for as long as the copy makes progress.

    Once any rank has been told to end, this waits only for the step that the next job will resume from.
    """
    ranks = operation.ranks
    archiver.hurry()
    furthest, since, failures = -1, 0.0, 0

    def goes_on(reports: list[tuple[bool, int]]) -> bool:
        nonlocal furthest, since, failures
        hurried, progress = any(signalled for signalled, _ in reports), sum(count for _, count in reports)
        if progress > furthest:
            furthest, since, failures = progress, time.monotonic(), archiver.failures
        idle = time.monotonic() - since
        if hurried and (idle > _HURRIED_SECONDS or archiver.failures - failures >= _HURRIED_FAILURES):
            return False
        return idle <= ranks.timeout and archiver.is_busy(newest_only=hurried)

    while operation.agree((alarms.signalled, archiver.crew.progress()), goes_on, (tuple[bool, int], bool)):
        time.sleep(poll_interval(ranks))


def close_together(
    ranks: Ranks, alarms: Alarms, keeper: Keeper, offers: Offers, archiver: Archiver | None, has_waited: bool
) -> None:
    """Wait for the archive, unless a preempted job `has_waited` for it already, and leave nothing in the store.

    Afterwards `alarms.signalled` is true on all ranks if it was on any.
    """

    def conclude(signalled: list[bool]) -> tuple[bool, str | None]:
        alarms.forget()
        keeper.record_metrics()
        if archiver is None:
            return any(signalled), None
        archiver.crew.forget()
        if not archiver.started:
            with contextlib.suppress(CheckpointError):  # a job that only restored has lost nothing
                if keeper.restored and (shortfall := archiver.shortfall()):
                    log.warning(shortfall)
            return any(signalled), None
        shortfall = archiver.shortfall()
        if keeper.line and keeper.committed and not any(signalled):
            with contextlib.suppress(SupersededError):  # the steps are the other job's to prune
                keeper.prune(keeper.line)
        return any(signalled), shortfall

    alarms.quieten()
    with ranks.begin(f"close the manager of {keeper.root.url}") as operation:
        operation.meet()
        if archiver and not has_waited:
            wait_for_archive(operation, alarms, archiver)
        alarms.finish()
        if archiver:
            archiver.close(PATIENCE)
        offers.forget()
        signalled, shortfall = operation.agree(alarms.signalled, conclude, (bool, tuple[bool, str | None]), last=True)
    alarms.signalled = signalled
    if shortfall and not signalled:
        raise StorageError(shortfall)
    if shortfall and ranks.rank == 0:
        log.warning("%s. The next job with this root and archive goes on with the copy", shortfall)
