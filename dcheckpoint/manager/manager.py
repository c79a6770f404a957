"""`CheckpointManager`: all the checkpoint code that a training job needs."""

import concurrent.futures
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from dcheckpoint.errors import CheckpointError, NotFoundError
from dcheckpoint.loading import Attempts
from dcheckpoint.manager import restoring, workers  # noqa: F401 (importing `workers` shields a fork server)
from dcheckpoint.manager.alarms import Alarms
from dcheckpoint.manager.archive import Archiver, SamePlaceError
from dcheckpoint.manager.arguments import parse_every, parse_metrics, parse_step
from dcheckpoint.manager.closing import PATIENCE, close_together, wait_for_archive
from dcheckpoint.manager.committing import Keeper, StepHooks
from dcheckpoint.manager.events import Event, Events
from dcheckpoint.manager.flight import Flight
from dcheckpoint.manager.journal import Claim
from dcheckpoint.manager.policy import Best, Policy, check_count
from dcheckpoint.manager.position import Position, start_afresh
from dcheckpoint.manager.preemption import SignalHandlers, parse_signals
from dcheckpoint.manager.restoring import RestoreReport
from dcheckpoint.manager.reuse import Offers
from dcheckpoint.manager.schedule import Action, Schedule
from dcheckpoint.manager.steps import find, list_steps, survey
from dcheckpoint.manager.stuck import StuckWatch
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
        signals: str | int | Iterable[str | int] = ("SIGTERM", "SIGUSR1"),
        on_event: Callable[[Event], object] | None = None,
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
        steps, period = parse_every(every)
        taken = parse_signals(signals)
        if on_event is not None and not callable(on_event):
            raise CheckpointError(f"on_event must be a function that takes an event, not a {type(on_event).__name__}")
        policy = Policy(keep_last, keep_every, None if keep_best is None else Best.of(keep_best))
        check_count("archive_keep_last", archive_keep_last, optional=True)
        archive_policy = replace(policy, keep_last=archive_keep_last) if archive_keep_last else Policy()
        self._root = open_store(root, storage_options, ranks.storage_timeout)
        self._places = [self._root]
        self._archive_at_a_glance = None
        if archive is not None:
            self._places.append(open_store(archive, archive_storage_options, ranks.storage_timeout))
            self._archive_at_a_glance = open_store(archive, archive_storage_options, _GLANCE)
            if self._places[1].identity() == self._root.identity():
                raise SamePlaceError(self._root, self._places[1])
        elif archive_keep_last or archive_storage_options:
            raise CheckpointError("archive_keep_last and archive_storage_options need an archive")

        urls = " archived to ".join(place.url for place in self._places)
        with ranks.begin(f"the manager of {urls} with every={steps or period}") as operation:
            operation.meet(last=True)
        self._job = job = operation.id[:6]
        self._alarms = alarms = Alarms(Ranks(ranks.group, timeout, f"alarms/{job}"), period)
        alarms.guard(ranks)
        self._schedule = Schedule(ranks, alarms, steps)
        self._events = events = Events(on_event if ranks.rank == 0 else None)
        claim = Claim(job) if archive is None else Claim(job, self._places[1].url, archive_policy)
        self._keeper = Keeper(self._root, claim, policy, ranks.timeout, lambda: alarms.signalled, events.emit)
        self._offers = Offers(ranks, job, self._root)
        self._archiver = None
        if archive is not None:
            crew = Ranks(ranks.group, timeout, f"archive/{job}")
            self._archiver = Archiver(crew, self._keeper, self._places[1], archive_policy, events.emit)
        self._position: Position | None = None
        self._flight: Flight | None = None
        self._closed = self._catches_up = self._has_waited_for_archive = False
        self._process = os.getpid()
        self._handlers = SignalHandlers(alarms.signal, taken)
        self._stuck_watch = StuckWatch(alarms.signal, self._is_hopeless)
        self._is_unwatched = ranks.size > 1 and signal.SIGTERM in taken
        self._cancel_exit = before_exit(self._at_exit)

    def restore(self, state: Any, step: int | None = None, **load_options: Any) -> int | None:
        """Load the newest good step into `state`, or roll back to `step`, and give its number.

        Steps that are damaged or hold NaN are passed over, and listed in `report.skipped`. None means that the root
        holds no run. `load_options` are those of `load`. Nothing is written: the steps that a rollback abandons stay
        the newest until the next save commits.
        """
        self._check_usable()
        number = None if step is None else parse_step(step)
        self._finish_flight()
        # After a failure the state may be half loaded, and must not be saved over the run.
        self._position = self.report = None
        started, attempts = time.perf_counter(), Attempts(state, **self._load_options | load_options)
        try:
            choice, report = restoring.restore(self._ranks, self._places, number, attempts)
        except CheckpointError as error:
            self._tell(Event("failed", number, error=str(error)))
            raise
        in_root = choice.place == 0
        self._position = Position(choice.epoch, choice.step, None, choice.metrics, choice.revision)
        self.report, self._schedule.previous = report, report.step
        self._keeper.resume(choice.epoch, restored=True, step=choice.step if in_root else None, run=choice.run)
        self._alarms.restart_timer()
        if self._archiver:
            self._archiver.skip(choice.damaged)
            self._catches_up = choice.step is not None
        if report.tier:
            seconds = time.perf_counter() - started
            self._tell(Event("restored", report.step, report.tier, choice.size, seconds, seconds))
        return report.step

    def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None, force: bool = False) -> bool:
        """Save `state` as `step` if that is due or `force` is set, and give whether it was. Returns after the snapshot.

        `metrics` are for `keep_best`. They may also come in a second call, for the step that was just saved. If the job
        has been told to end, this returns when the step is durable and archived, with `preempted` set.
        """
        self._check_usable()
        called, step = time.perf_counter(), parse_step(step)
        self._handlers.install()
        if self._is_unwatched:
            self._is_unwatched = False
            self._stuck_watch.start()
        if self._catches_up and self._archiver:
            self._catches_up = False
            self._archiver.wake()
        with self._ranks.keeping_step():
            action = self._schedule.decide(step, state, force, self._has_saved(step))
        if action is Action.SAVE_AND_STOP:
            self._save_and_stop(step, state, metrics, called)
            return True
        if action is Action.SAVE:
            try:
                with self._after_the_last_save():
                    self._start(step, state, metrics, called, blocking=False)
            finally:
                self._alarms.restart_timer()
            return True
        if action is Action.RAISE_FAILURE:
            self._finish_flight()
        if metrics is not None:
            self._amend(step, metrics)
        return False

    def request_stop(self) -> None:
        """Have all ranks save one more step and set `preempted`, as a signal does. Any rank or thread may call this."""
        self._alarms.signal()

    def wait(self) -> None:
        """Wait until the save in flight is durable and old steps are pruned, or raise its failure."""
        self._check_process()
        try:
            self._finish_flight()
        except CheckpointError:
            self._events.flush(self._ranks.timeout)
            raise
        self._events.flush(self._ranks.timeout)

    def steps(self) -> list[int]:
        """The committed steps in the root, oldest first, without those that a rollback abandoned."""
        return [step.step for step in survey(self._root).live]

    def path(self, step: int) -> str:
        """The checkpoint folder of a step: in the root, or else in the archive. Waits if it is being saved."""
        number, flight = parse_step(step), self._flight
        if flight and flight.step.step == number:
            concurrent.futures.wait([flight.future])
        for place in self._places:
            if found := find(list_steps(place), number):
                return place.child(found.folder).url
        raise NotFoundError(f"{self._root.url} has no step {number}: it was never saved, or has been pruned")

    def close(self) -> None:
        """Finish the save in flight, and wait for the archive for as long as it makes progress.

        Raises that save's failure, or a `StorageError` that names the steps which the archive lacks.
        """
        self._close(failure=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.close()
        try:
            self._close(error)
        except CheckpointError as failure:
            log.error("The last save failed too: %s", failure)
        return None

    def _at_exit(self) -> None:
        failure = getattr(sys, "last_value", None)
        self._close(failure, together=self._archiver is not None)

    def _close(self, failure: BaseException | None, together: bool = True) -> None:
        """After a `failure` this rank leaves alone, since the others may be anywhere."""
        if self._closed or self._process != os.getpid():
            return
        self._closed = True
        self._cancel_exit()
        together = together and failure is None
        with contextlib.ExitStack() as stack:
            stack.callback(self._events.close, self._ranks.timeout if together else PATIENCE)
            stack.callback(self._saver.close)
            stack.callback(self._handlers.close)
            stack.callback(self._stuck_watch.close)
            stack.callback(self._alarms.close, PATIENCE)
            if self._archiver:
                stack.callback(self._archiver.close, 0 if together else PATIENCE)
            stack.callback(self._finish_flight)
            if failure is not None:
                self._alarms.depart(type(failure).__name__)
            try:
                if self._flight:
                    concurrent.futures.wait([self._flight.future])
                if together:
                    parts = self._alarms, self._keeper, self._offers, self._archiver
                    close_together(self._ranks, *parts, self._has_waited_for_archive)
            except KeyboardInterrupt:
                self._alarms.depart("KeyboardInterrupt")
                raise
            finally:
                self.preempted |= together and self._alarms.signalled

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise CheckpointError(
                f"The manager of {self._root.url} belongs to the process that this one was forked from. Call it there"
            )

    def _check_usable(self) -> None:
        self._check_process()
        if self._closed:
            raise CheckpointError(f"The manager of {self._root.url} is closed")

    def _is_hopeless(self) -> bool:
        """Whether a rank is gone before the last save, and nothing of this rank's is still being written."""
        flight = self._flight
        return (
            bool(self._ranks.loss()) and not (self.preempted or self._closed) and (not flight or flight.future.done())
        )

    def _tell(self, event: Event) -> None:
        self._events.emit(event)
        self._events.flush(self._ranks.timeout)

    def _has_saved(self, number: int) -> bool:
        if self._flight:
            return self._flight.step.step == number
        return self._position is not None and self._position.has_saved(number)

    @contextlib.contextmanager
    def _after_the_last_save(self) -> Iterator[None]:
        """Wait for the save in flight. Its failure is all the more reason for the next, and so is raised after that."""
        try:
            with self._ranks.keeping_step():
                self._finish_flight()
        except CheckpointError:
            yield
            raise
        yield

    def _finish_flight(self) -> None:
        if (flight := self._flight) is None:
            return
        concurrent.futures.wait([flight.future])
        self._flight = None
        if error := flight.future.exception():
            flight.tell_of_failure(error)
            raise error
        assert self._position
        position = self._position
        position.base, position.metrics, position.revision = flight.step, flight.metrics, flight.revision
        position.saved = True

    def _save_and_stop(self, number: int, state: Any, metrics: Mapping[str, Any] | None, called: float) -> None:
        """The root may be a disk that goes with the node, so this step is archived before any other, and at once."""
        self.preempted = True
        with self._after_the_last_save():
            with self._archiver.paused() if self._archiver else contextlib.nullcontext():
                self._start(number, state, metrics, called, blocking=True)
                self._finish_flight()
            if self._archiver:
                with self._ranks.begin(f"archive step {number}") as operation:
                    wait_for_archive(operation, self._alarms, self._archiver)
                    operation.meet(last=True)
                self._has_waited_for_archive = True
            self._events.flush(PATIENCE)

    def _start(self, number: int, state: Any, given: Mapping[str, Any] | None, called: float, blocking: bool) -> None:
        position = self._position = self._position or self._start_afresh()
        leads, base = self._ranks.rank == 0, position.base
        step, line = position.advance(number, self._job, self._ranks.meetings)
        try:
            metrics = parse_metrics(given)
        except CheckpointError:
            # In the place of this rank's first message of the save, so that all ranks fail together.
            with self._ranks.begin(f"save step {number}"):
                raise
        if base and base.step == number:
            metrics = {**position.metrics, **metrics}
        if leads and base and number < base.step:
            log.warning("The present state is saved as step %d, so step %d is abandoned", number, base.step)
        flight = Flight(step, metrics, called, self._events.emit)
        hooks = StepHooks(self._keeper, self._offers, step, line, metrics, flight.tell_of_commit)
        flight.start(partial(self._saver.start, state, self._root.child(step.folder), blocking=blocking, hooks=hooks))
        self._flight, self._has_waited_for_archive = flight, False
        if leads:
            flight.future.add_done_callback(partial(self._notice_failure, flight))

    def _amend(self, number: int, given: Mapping[str, Any]) -> None:
        """Add metrics to the step that was saved or restored last, if `number` is that step."""
        latest = self._flight or self._position
        step = self._flight.step if self._flight else self._position.base if self._position else None
        if latest is None or step is None or step.step != number:
            return
        metrics = {**latest.metrics, **parse_metrics(given)}
        if repr(metrics) != repr(latest.metrics):  # unlike ==, this takes NaN to be itself
            latest.metrics, latest.revision = metrics, latest.revision + 1
            if self._ranks.rank == 0:
                self._keeper.amend(step, latest.revision, metrics)

    def _notice_failure(self, flight: Flight, future: concurrent.futures.Future[Any]) -> None:
        if error := future.exception():
            flight.tell_of_failure(error)
            self._alarms.fail()

    def _start_afresh(self) -> Position:
        position = start_afresh(self._ranks, self._root, self._archive_at_a_glance)
        self._keeper.resume(position.epoch, restored=False)
        return position
