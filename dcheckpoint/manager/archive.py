"""Keeping a second copy of the run, in the background. The archive is a run's root like any other."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, some
from dcheckpoint.exporting.copying import StoppedError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.checksums import check_sizes
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager import retention
from dcheckpoint.manager.committing import Keeper
from dcheckpoint.manager.crew import Crew
from dcheckpoint.manager.events import Emit, Event
from dcheckpoint.manager.journal import Claim, Line, Mark, Step, SupersededError
from dcheckpoint.manager.planning import Retention
from dcheckpoint.manager.policy import Policy
from dcheckpoint.manager.steps import Details, Run, checked_details, survey, was_pruned
from dcheckpoint.progress import log
from dcheckpoint.ranks import Ranks
from dcheckpoint.storage import Store, removal
from dcheckpoint.threads import run_all

_FIRST_PAUSE, _LAST_PAUSE = 0.25, 60.0
_NOT_STARTED = "a job that only restores copies nothing. Any call of save() goes on with the copy"


class SamePlaceError(CheckpointError):
    def __init__(self, root: Store, archive: Store) -> None:
        super().__init__(f"The archive must be another place than the root, but {archive.url} is {root.url}")


class Archiver:
    """A thread on each rank. The first rank's decides what to copy, and only that rank has news of it.

    It works in passes. Each lists both places once, and copies all that is owed, newest first. A new step ends the
    pass after the step in hand.
    """

    def __init__(self, ranks: Ranks, keeper: Keeper, store: Store, policy: Policy, emit: Emit) -> None:
        self.store, self._keeper, self._emit = store, keeper, emit
        self._retention = Retention(policy)
        self._stop, self._wake = threading.Event(), threading.Event()
        self.crew = Crew(ranks, keeper.root, store, self._stop)
        self.started = False
        """Whether it has been woken. Until then it writes nothing."""
        self.failures = 0
        """How many passes in a row have failed."""
        self._asked = self._served = self._newest_served = 0
        self._pause: float | None = None
        self._dropped: set[Step] = set()
        """Steps that the archive's own rules have removed, and that are not to be copied again."""
        self._unfit: set[Step] = set()
        """Steps whose copy in the root is damaged."""
        self._looked_at: set[Step] = set()
        self._torn: set[Step] = set()
        """Steps whose copy in the archive lacks a file, and is to be mended from the root's."""
        self._proven: Step | None = None
        """The newest step of this job's that it has copied, and so knows to be sound in the archive."""
        self._damaged: dict[int, str] = {}
        self._sending: Step | None = None
        self._trouble: str | None = None
        keeper.on_change = self.wake
        work = self._lead if ranks.rank == 0 else self.crew.serve
        self._thread = threading.Thread(target=work, name="dcheckpoint-archive", daemon=True)
        self._thread.start()

    def skip(self, damaged: Iterable[Step]) -> None:
        """Do not try to copy these steps, which a restore has found damaged."""
        self._unfit.update(damaged)

    def wake(self) -> None:
        """Have another look at what is owed."""
        self.started = True
        self._asked += 1
        self._wake.set()

    def hurry(self) -> None:
        """Have a failing copy tried again now, and its failures counted anew."""
        self.failures, self._pause = 0, None
        if self.is_busy():
            self._wake.set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """On all ranks, around a save that is to be archived before any older step."""
        self.crew.pause()
        try:
            yield
        finally:
            self.crew.paused = self._stop.is_set()
            self.wake()

    def is_busy(self, newest_only: bool = False) -> bool:
        """Whether anything is left to do, or with `newest_only`, whether the step to resume from is still owed."""
        return (self._newest_served if newest_only else self._served) < self._asked and not self._keeper.veto

    def close(self, patience: float) -> None:
        """A request that hangs is not waited for. Nothing is committed or removed after it."""
        self._stop.set()
        self.crew.pause()
        self._wake.set()
        self._thread.join(patience)

    def shortfall(self) -> str | None:
        """What could not be archived, in words."""
        keeper, problems = self._keeper, []
        if isinstance(keeper.veto, SamePlaceError):
            return str(keeper.veto)
        if self.is_busy() or keeper.veto or not self.started:
            with keeper.lock:
                owed = [step.step for step in keeper.retention.owed(survey(keeper.root, quick=True))]
            if owed:
                cause = "the copy stopped making progress" if self.started else _NOT_STARTED
                which = f"Step {owed[0]} is" if len(owed) == 1 else f"Steps {some(owed, 20)} are"
                where = f"in {keeper.root.url}, but not archived to {self.store.url}"
                problems.append(f"{which} {where}: {keeper.veto or self._trouble or cause}")
        problems += [f"Step {step} was not archived: {cause}" for step, cause in self._damaged.items()]
        return ". ".join(problems) or None

    def _lead(self) -> None:
        while True:
            self._wake.wait(self._pause)
            self._wake.clear()
            if self._stop.is_set():
                return
            try:
                self._pass(self._asked)
                self._pause, self._trouble, self.failures = None, None, 0
            except StoppedError:
                self._pause = _FIRST_PAUSE
            except (SupersededError, SamePlaceError) as error:
                self._keeper.veto, self._pause = error, None
                self._emit(Event("failed", None, "archive", error=str(error)))
            except Exception as error:
                if self._stop.is_set():
                    return
                self._trouble = str(error) if isinstance(error, CheckpointError) else repr(error)
                self._pause = min(2 * self._pause, _LAST_PAUSE) if self._pause else _FIRST_PAUSE
                self.failures += 1
                log.warning("Archiving to %s failed, and will be tried again: %s", self.store.url, self._trouble)
                step = self._sending.step if self._sending else None
                self._emit(Event("failed", step, "archive", error=self._trouble))
            finally:
                self._keeper.spare, self._sending = [], None

    def _pass(self, asked: int) -> None:
        """Copy what the archive is owed and prune it, unless there is news before that is done."""
        sent = True
        while sent:  # once more after a copy, which may have let older steps go
            owed, urgent = self._look()
            for step in sorted(owed, key=lambda step: (step in urgent, step.order), reverse=True):
                if step not in urgent:
                    self._newest_served = asked
                self._send(step)
                if self._asked != asked:
                    return
            sent = bool(owed)
        self._served = self._newest_served = asked

    def _look(self) -> tuple[list[Step], set[Step | None]]:
        """List both places and prune the archive. Gives the steps that it is owed, and which a resume would need."""
        keeper, line = self._keeper, self._keeper.line
        there = survey(self.store, quick=True)
        self._check_running()
        if line:
            self._claim(there, line)
        self._find_torn(there)
        with keeper.lock:
            here = survey(keeper.root, quick=True)
            if keeper.line != line:
                raise StoppedError("the job has begun a new line, whose steps must wait for its claim on the archive")
            if there.epoch > here.epoch:  # this root holds an older part of the run
                return [], set()
            self._unfit.intersection_update(here.folders)
            self._dropped.intersection_update(here.folders)
            wanted = keeper.retention.wanted(here)
            archived = set(there.steps) - self._torn
            settled = archived | self._dropped | self._unfit
            owed = [step for step in wanted if step not in settled]
            urgent = {*wanted[-1:], keeper.retention.newest_good(here)}
            waived = set(wanted).difference(owed)
            self._mark(here, archived, waived)
        # A step whose folder has vanished from the archive must not look committed while it is copied again.
        vanished = there.journal.marks[Mark.DONE] - there.folders
        journals.erase(self.store, [Mark.DONE.on(step) for step in vanished.intersection(owed)])
        oldest = min((step.order.epoch for step in [*owed, *there.steps]), default=here.epoch + 1)
        for missing in here.journal.lines - there.journal.lines:
            if oldest <= missing.epoch <= (line.epoch if line else here.epoch):
                journals.write(self.store, missing.name)
                there.journal.lines.add(missing)
        for step in {*owed, *there.steps}.intersection(here.journal.metrics):
            if (revision := here.journal.revision(step)) > there.journal.revision(step):
                with contextlib.suppress(DamagedError):
                    metrics = journals.read_metrics(keeper.root, step, revision)
                    journals.write_metrics(self.store, step, revision, metrics)
                    there.journal.metrics.setdefault(step, []).append(revision)
        if line:  # a job that has saved nothing removes nothing
            self._prune(there, owed, here, waived)
        return owed, urgent

    def _claim(self, there: Run, line: Line) -> None:
        claimed = line in there.journal.lines and line.epoch in there.journal.claims
        # The root's claim names the archive and the archive's does not, whatever the two places are called.
        claim = journals.read_claim(self.store, there.journal) if claimed and not self._proven else None
        if claim and claim.archive and claim.job == line.job:
            raise SamePlaceError(self._keeper.root, self.store)
        unseen = not self._keeper.restored and any(step.order.job != line.job for step in there.history)
        if unseen or there.epoch > line.epoch:
            raise SupersededError(self.store)
        if not claimed:
            journals.take(self.store, there.journal, line, Claim(line.job, run=self._keeper.run))
            self._dropped.clear()  # a rollback may have made one of them the newest good step again

    def _find_torn(self, there: Run) -> None:
        """Check, once in a job, that the copies which let the root's steps go have all their files."""

        def look(step: Step, worker: int) -> None:
            if self._keeper.root.child(step.folder).stat(manifests.NAME):
                try:
                    checked_details(self.store.child(step.folder))
                except (DamagedError, NotFoundError):
                    self._torn.add(step)
            self._looked_at.add(step)

        run_all([step for step in there.steps if step not in self._looked_at], look, self.store.concurrency)

    def _mark(self, here: Run, archived: set[Step], waived: set[Step]) -> None:
        """Make the root's marks say which steps the archive has, and which others it is not owed."""
        marks = here.journal.marks
        wanted = {Mark.WAIVED: waived - archived, Mark.ARCHIVED: archived.intersection(here.steps)}
        journals.erase(here.root, [mark.on(step) for mark in wanted for step in marks[mark] - wanted[mark]])
        for mark, steps in wanted.items():
            for step in steps - marks[mark]:
                # On a full disk the copy must go on, for it is what lets steps go.
                with contextlib.suppress(CheckpointError):
                    journals.write(here.root, mark.on(step))
            marks[mark] = steps

    def _prune(self, there: Run, owed: list[Step], here: Run, waived: set[Step]) -> None:
        def tell(step: Step, size: int, seconds: float) -> None:
            self._emit(Event("pruned", step.step, "archive", size, seconds))

        try:
            plan = self._retention.plan(there, self._proven)
            if plan.removed:
                self._dropped.update(plan.removed)
                with self._keeper.lock:
                    self._mark(here, set(plan.kept) - self._torn, waived)
            debris = list(there.unfinished.difference(owed))
            retention.clear(there, replace(plan, debris=debris), self._stop.is_set, tell)
        except CheckpointError as error:
            log.warning("Old steps stay in %s for now: %s", self.store.url, error)

    def _send(self, step: Step) -> None:
        self._check_running()
        root, started = self._keeper.root, time.perf_counter()
        source, target = root.child(step.folder), self.store.child(step.folder)
        self._keeper.spare, self._sending = [step], step
        try:
            data = source.read(manifests.NAME, manifests.SIZE_LIMIT)
            manifest = manifests.decode(data, source.where(manifests.NAME))
            journals.write(self.store, Mark.COPYING.on(step))
            removal.tidy(self.store, step.folder)
            self.crew.copy(step.folder, manifest)
        except (DamagedError, NotFoundError) as error:
            self._unfit.add(step)
            self._keeper.distrust(step)
            if not was_pruned(root, step):
                self._damaged[step.step] = str(error)
                log.error("Step %d cannot be archived: %s", step.step, error)
                self._emit(Event("failed", step.step, "archive", error=str(error)))
            return
        check_sizes(target, manifest)
        self._check_running()
        target.put(manifests.NAME, data)
        journals.write(self.store, Mark.DONE.on(step))
        self._looked_at.add(step)
        self._torn.discard(step)
        self._retention.learn(step, Details.of(manifest))
        line = self._keeper.line
        if line and step.order.epoch == line.epoch and (self._proven is None or self._proven.order < step.order):
            self._proven = step
        self._damaged.pop(step.step, None)
        self._pause, self._trouble, self.failures = None, None, 0
        log.info("Archived step %d to %s", step.step, target.url)
        self._emit(Event("archived", step.step, "archive", manifest.size, time.perf_counter() - started))
        with contextlib.suppress(CheckpointError):  # the next pass makes up for it
            journals.write(root, Mark.ARCHIVED.on(step))

    def _check_running(self) -> None:
        if self._stop.is_set():
            raise StoppedError(f"the copy to {self.store.url} was stopped")
