"""`CheckpointManager`: all the checkpoint code that a training job needs."""

import concurrent.futures
import contextlib
import itertools
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from dcheckpoint.errors import CheckpointError, NotFoundError
from dcheckpoint.loading import load
from dcheckpoint.manager import restoring
from dcheckpoint.manager.alarms import Alarm, Alarms
from dcheckpoint.manager.archive import Archiver
from dcheckpoint.manager.arguments import parse_every, parse_metrics, parse_step
from dcheckpoint.manager.closing import PATIENCE, close_together
from dcheckpoint.manager.committing import Keeper, StepHooks
from dcheckpoint.manager.journal import Claim, Step
from dcheckpoint.manager.policy import Best, Metrics, Policy, check_count
from dcheckpoint.manager.position import Position, start_afresh
from dcheckpoint.manager.preemption import SignalHandler
from dcheckpoint.manager.restoring import RestoreReport
from dcheckpoint.manager.reuse import Offers
from dcheckpoint.manager.steps import find, list_steps
from dcheckpoint.progress import log
from dcheckpoint.ranks import Ranks
from dcheckpoint.saving import Saver
from dcheckpoint.saving.exit import before_exit
from dcheckpoint.storage import Store, open_store

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from dcheckpoint.sharding.layout import Layout

_GLANCE = 1.0
"""Seconds that a job which never restored gives the archive to say that it holds a run."""


class CheckpointManager:
    """Saves a run's steps under `root`, resumes from them, prunes them and archives them.

    Every rank of `group` makes the manager, and calls `restore`, `save` and `close` in the same order.
    docs/manager.md describes the arguments.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | Store,
        *,
        every: int | str | timedelta | None = 1,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: tuple[str, str] | tuple[str, str, int] | None = None,
        archive: str | os.PathLike[str] | Store | None = None,
        archive_keep_last: int | None = None,
        layout: "Layout | None" = None,
        group: "ProcessGroup | None" = None,
        max_shard_size: int | str = "2GB",
        overlap: bool = False,
        timeout: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        archive_storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.preempted = False
        """Whether the job was told to end. It turns true in the same call on all ranks."""
        self.report: RestoreReport | None = None
        """What the latest `restore` loaded and passed over."""
        self._saver = Saver(
            layout=layout,
            group=group,
            max_shard_size=max_shard_size,
            timeout=timeout,
            storage_options=storage_options,
            overlap=overlap,
        )
        self._ranks = ranks = self._saver.ranks
        self._load_options: dict[str, Any] = {"layout": layout, "group": ranks.group, "timeout": timeout}
        self._every, period = parse_every(every)
        policy = Policy(keep_last, keep_every, None if keep_best is None else Best.of(keep_best))
        check_count("archive_keep_last", archive_keep_last, optional=True)
        archive_policy = replace(policy, keep_last=archive_keep_last) if archive_keep_last else Policy()
        self._root = open_store(root, storage_options, ranks.storage_timeout)
        self._places = [self._root]
        self._archive_at_a_glance = None
        if archive is not None:
            self._places.append(open_store(archive, archive_storage_options, ranks.storage_timeout))
            self._archive_at_a_glance = open_store(archive, archive_storage_options, _GLANCE)
            if self._places[1].url == self._root.url:
                raise CheckpointError(f"The archive must be another place than the root, {self._root.url}")
        elif archive_keep_last or archive_storage_options:
            raise CheckpointError("archive_keep_last and archive_storage_options need an archive")

        urls = " archived to ".join(place.url for place in self._places)
        with ranks.begin(f"the manager of {urls} with every={self._every or period}") as operation:
            operation.meet(last=True)
        self._job = job = operation.id[:6]
        self._alarms = alarms = Alarms(Ranks(ranks.group, timeout, f"alarms/{job}"), period)
        claim = Claim(job) if archive is None else Claim(job, self._places[1].url, archive_policy)
        self._keeper = Keeper(self._root, claim, policy, ranks.timeout, lambda: alarms.signalled)
        self._offers = Offers(ranks, job, self._root)
        self._archiver = None
        if archive is not None:
            crew = Ranks(ranks.group, timeout, f"archive/{job}")
            self._archiver = Archiver(crew, self._keeper, self._places[1], archive_policy)
        self._position: Position | None = None
        self._flight: tuple[concurrent.futures.Future[Any], Step, Metrics] | None = None
        self._previous: int | None = None
        self._serials = itertools.count(1)
        self._closed = False
        self._handler = SignalHandler(alarms.signal)
        self._cancel_exit = before_exit(self._at_exit)

    def restore(self, state: Any, step: int | None = None, **load_options: Any) -> int | None:
        """Load the newest sound step, or roll back to `step`, and give its number.

        None means that nothing was ever committed. `load_options` are those of `load`. Nothing is
        written: the steps that a rollback abandons stay the newest until the next save commits.
        """
        self._check_open()
        number = None if step is None else parse_step(step)
        self.wait()
        # After a failure the state may be half loaded, and must not be saved over the run.
        self._position = self.report = None
        options = self._load_options | load_options
        choice, self.report = restoring.restore(
            self._ranks, self._places, number, lambda folder: load(state, folder, **options)
        )
        self._position, self._previous = Position(choice.epoch, choice.step), self.report.step
        self._keeper.resume(choice.epoch, restored=True)
        self._alarms.restart_timer()
        if self._archiver and choice.step:
            self._archiver.wake(choice.damaged)
        return self.report.step

    def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None, force: bool = False) -> bool:
        """Save `state` as `step` if that is due, and give whether it was. Returns after the snapshot.

        If the job has been told to end, this returns when the step is durable, with `preempted` set.
        """
        self._check_open()
        step, every, previous = parse_step(step), self._every, self._previous
        alarms = self._alarms.ring()
        self._previous = step
        due = every is not None and (
            (step % every == 0 and (step != previous or not self._has_saved(step)))
            or (previous is not None and step // every > previous // every)
        )
        if Alarm.SIGNAL in alarms:
            self.preempted = True
            try:
                self.wait()
            finally:  # an earlier save's failure is all the more reason for this one
                self._start(step, state, metrics, blocking=True)
                self.wait()
            return True
        if due or force or Alarm.TIMER in alarms:
            try:
                self.wait()
                self._start(step, state, metrics, blocking=False)
            finally:
                self._alarms.restart_timer()
            return True
        if Alarm.FAILURE in alarms:
            self.wait()
        return False

    def wait(self) -> None:
        """Wait until the save in flight is durable and old steps are pruned, or raise its failure."""
        if self._flight is None:
            return
        future, step, metrics = self._flight
        concurrent.futures.wait([future])
        self._flight = None
        future.result()
        assert self._position
        self._position.base, self._position.metrics = step, metrics

    def steps(self) -> list[int]:
        """The committed steps in the root, oldest first, without those that a rollback abandoned."""
        return [step.step for step in list_steps(self._root) if not step.abandoned]

    def path(self, step: int) -> str:
        """The checkpoint folder of a step: in the root, or else in the archive. Waits if it is being saved."""
        number = parse_step(step)
        if self._flight and self._flight[1].step == number:
            concurrent.futures.wait([self._flight[0]])
        for place in self._places:
            if found := find(list_steps(place), number):
                return place.child(found.folder).url
        raise NotFoundError(f"{self._root.url} has no step {number}: it was never saved, or has been pruned")

    def close(self) -> None:
        """Finish the save in flight and, unless preempted, give the archive up to `timeout` to catch up.

        Raises that save's failure, or a `StorageError` that names the steps which the archive lacks.
        """
        self._close(together=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.close()
        try:
            self._close(together=False)  # the other ranks may be anywhere
        except CheckpointError as failure:
            log.error("The last save failed too: %s", failure)
        return None

    def _at_exit(self) -> None:
        self._close(together=self._archiver is not None and not hasattr(sys, "last_value"))

    def _close(self, together: bool) -> None:
        if self._closed:
            return
        self._closed = True
        self._cancel_exit()
        with contextlib.ExitStack() as stack:
            stack.callback(self._saver.close)
            stack.callback(self._handler.close)
            stack.callback(self._alarms.close, PATIENCE)
            if self._archiver:
                stack.callback(self._archiver.close, 0 if together else PATIENCE)
            stack.callback(self.wait)
            if self._flight:
                concurrent.futures.wait([self._flight[0]])
            if together:
                try:
                    close_together(self._ranks, self._alarms, self._keeper, self._offers, self._archiver)
                finally:
                    self.preempted |= self._alarms.signalled

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError(f"The manager of {self._root.url} is closed")

    def _has_saved(self, number: int) -> bool:
        if self._flight:
            return self._flight[1].step == number
        return self._position is not None and self._position.has_saved(number)

    def _start(self, number: int, state: Any, given: Mapping[str, Any] | None, blocking: bool) -> None:
        position = self._position = self._position or self._start_afresh()
        leads, base = self._ranks.rank == 0, position.base
        step, line = position.advance(number, self._job, next(self._serials))
        try:
            metrics: Metrics = parse_metrics(given)
        except CheckpointError:
            # In the place of this rank's first message of the save, so that all ranks fail together.
            with self._ranks.begin(f"save step {number}"):
                raise
        if base and base.step == number:
            metrics = {**(position.metrics or {}), **metrics}
        if leads and base and number < base.step:
            log.warning("Step %d is saved after step %d, which is thereby abandoned", number, base.step)
        best = self._keeper.retention.policy.keep_best
        if leads and best and metrics and best.metric not in metrics and step.order.serial == 1:
            log.warning("keep_best goes by %r, but step %d has only %s", best.metric, number, list(metrics))
        hooks = StepHooks(self._keeper, self._offers, step, line, metrics)
        future = self._saver.start(state, self._root.child(step.folder), blocking=blocking, hooks=hooks)
        self._flight = future, step, metrics
        if leads:
            future.add_done_callback(self._tell_of_failure)

    def _tell_of_failure(self, future: concurrent.futures.Future[Any]) -> None:
        if future.exception():
            self._alarms.fail()

    def _start_afresh(self) -> Position:
        position = start_afresh(self._ranks, self._root, self._archive_at_a_glance)
        self._keeper.resume(position.epoch, restored=False)
        return position
