"""What the manager does around each save, in the saving thread: claim the root, reuse files, commit, prune."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.formats.manifest import File, Manifest
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager import retention
from dcheckpoint.manager.events import Emit, Event
from dcheckpoint.manager.journal import Claim, Line, Mark, Step, SupersededError
from dcheckpoint.manager.planning import Plan, Retention, dead
from dcheckpoint.manager.policy import Metrics, Policy
from dcheckpoint.manager.reuse import Donors, Offer, Offers
from dcheckpoint.manager.steps import Details, Run, survey
from dcheckpoint.progress import log
from dcheckpoint.saving.hooks import SaveHooks
from dcheckpoint.storage import Store
from dcheckpoint.storage.room import with_room

_HURRIED = 2.0
"""Seconds for which a preempted job prunes."""


class Keeper:
    """The first rank's hold on the root. `hurried` says whether the job has been told to end."""

    def __init__(
        self, root: Store, claim: Claim, policy: Policy, timeout: float, hurried: Callable[[], bool], emit: Emit
    ) -> None:
        self.root, self._own_claim, self._timeout, self._hurried, self._emit = root, claim, timeout, hurried, emit
        self.retention = Retention(policy, claim)
        self.lock = threading.RLock()
        """Guards `retention`, and is held from a listing to the removals that follow from it."""
        self.spare: list[Step] = []
        """Steps that are being read, and so should stay."""
        self.line: Line | None = None
        """The line whose epoch this job holds."""
        self.committed = False
        """Whether that line has a step yet."""
        self.restored = False
        self.run: str | None = None
        """The run's id."""
        self._saving: Step | None = None
        self.on_change: Callable[[], object] = lambda: None
        """Is called when the root has a new step, or a step has new metrics."""
        self.veto: CheckpointError | None = None
        """Why this job may save no more."""
        self._proven: Step | None = None
        """The step that this job last wrote or restored, and so knows to be sound."""
        self._known_epoch = 0
        self._has_tensors = False
        self._donors = Donors(root)
        self._unrecorded: dict[Step, tuple[int, Metrics]] = {}
        self._warned: set[str] = set()

    def resume(self, epoch: int, restored: bool, step: Step | None = None, run: str | None = None) -> None:
        """Note that the job has seen what the epochs up to `epoch` saved, and so may supersede them.

        `step` is the one that it has loaded, if that came from the root, and `run` the id that it found.
        """
        self._known_epoch, self.restored, self._proven = epoch, restored, step
        self.line, self.committed, self.veto, self.run = None, False, None, run

    def begin(self, step: Step, line: Line, metrics: Metrics) -> list[Offer]:
        """Make sure that the root is this job's, and give the files that the step may reuse."""
        if self.veto:
            raise CheckpointError(str(self.veto))
        self._saving, run = step, survey(self.root, quick=True)
        if run.epoch > self._known_epoch and run.epoch != line.epoch:
            raise SupersededError(self.root)
        if line not in run.journal.lines or self._known_epoch < line.epoch:
            run = self._claim(run, line)
        self.line = line
        if self.root.remote:
            journals.write(self.root, Mark.BEGUN.on(step))
        with self.lock:
            self.retention.learn(step, Details(0, metrics))
            future = run.after(step, line)
            kept = self.retention.plan(future, step, self.spare).kept
        neighbour = next((s for s in reversed(kept) if not s.abandoned and s != step), None)
        ancestors = [s for s in future.live if s != step]
        candidates = sorted({*run.steps[-3:], *ancestors[-2:]}, key=lambda s: s.order, reverse=True)
        return self._donors.offers(candidates, neighbour)

    def check(self, epoch: int, line: Line) -> None:
        if epoch > line.epoch:
            raise SupersededError(self.root)

    def record(self, step: Step, manifest: Manifest) -> None:
        """Note that a step has been committed."""
        details = Details.of(manifest)
        self._has_tensors |= bool(manifest.tensors)
        with self.lock:
            self.retention.learn(step, details)
            self._proven, self.committed = step, True
        with_room(lambda: journals.write(self.root, Mark.DONE.on(step)), self.make_room)
        self._donors.add(step, manifest)
        self.on_change()
        if details.flaws and self._has_tensors:  # a run of plain values alone lacks nothing
            flaws = " and ".join(details.flaws.values())
            self._warn_once(flaws, f"Step {step.step} {flaws}. It is saved, but takes the place of no better step")

    def distrust(self, step: Step) -> None:
        """Note that a step has been found damaged, so that no other is removed for its sake."""
        if self._proven == step:
            self._proven = None

    def amend(self, step: Step, revision: int, metrics: Metrics) -> None:
        """Give a step new metrics, from the training thread. If that fails, it is tried again before any pruning."""
        self._unrecorded[step] = revision, metrics
        try:
            self.record_metrics()
        except CheckpointError as error:
            log.warning("The metrics of step %d could not be recorded yet: %s", step.step, error)

    def record_metrics(self) -> None:
        for step, pending in list(self._unrecorded.items()):
            journals.write_metrics(self.root, step, *pending)
            if self._unrecorded.get(step) is pending:
                self._unrecorded.pop(step, None)
            self.on_change()

    def prune(self, line: Line) -> None:
        """Check the epoch again, and prune. A removal that fails, or comes too late, is left for the next time."""
        started = time.monotonic()

        def late() -> bool:
            # The other ranks are waiting, and give up after the timeout.
            return time.monotonic() - started > (_HURRIED if self._hurried() else self._timeout / 2)

        with self.lock:
            try:
                self.record_metrics()
                run = survey(self.root, quick=True)
                self.check(run.epoch, line)
                plan = self.retention.plan(run, self._proven, self.spare)
                self._check_metric(run, plan)
                retention.clear(run, plan, late, self._tell_of_pruning)
            except SupersededError:
                raise
            except CheckpointError as error:
                log.warning("Old steps stay in %s for now: %s", self.root.url, error)

    def make_room(self) -> bool:
        """Free some of the root's disk, and give whether that was possible.

        The files of dead saves go first, then a step that nothing keeps, then the oldest that the archive is owed.
        """
        with self.lock:
            run = survey(self.root, quick=True)
            if run.epoch > max(self._known_epoch, self.line.epoch if self.line else 0):
                return False
            # The claim of this job, which may be what needs the room, ends any save that has not ended yet.
            if debris := dead(run, horizon=self._saving.order if self._saving else None):
                retention.clear(run, Plan(run.steps, [], [], debris))
                return True
            owed = set(self.retention.owed(run))
            plan = self.retention.plan(run, self._proven, keep_owed=False)
            if not plan.removed:
                return False
            step = min(plan.removed, key=lambda step: (step in owed, step.order))
            retention.clear(run, replace(plan, removed=[step], debris=[]), pruned=self._tell_of_pruning)
        if step in owed:
            text = f"{self.root.url} is full, so step {step.step} was removed before the archive got it"
            log.error(text)
            self._emit(Event("failed", step.step, "archive", error=text))
        return True

    def _tell_of_pruning(self, step: Step, size: int, seconds: float) -> None:
        self._emit(Event("pruned", step.step, "root", size, seconds))

    def _check_metric(self, run: Run, plan: Plan) -> None:
        """Say so if `keep_best` has matched no step by the time that it could matter."""
        if (best := self.retention.policy.keep_best) and len(run.steps) > 1:
            given = self.retention.metric_names(run, run.steps)
            if best.metric not in given and (given or plan.removed):
                remedy = (
                    f"They have {some(sorted(given))}, so for now the best by each of those stay"
                    if given
                    else "Pass metrics= to save(), and force=True if its step is not due"
                )
                self._warn_once("keep_best", f"keep_best goes by {best.metric!r}, which no saved step has. {remedy}")

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            log.warning(text)

    def _claim(self, run: Run, line: Line) -> Run:
        earlier, claim = journals.read_claim(self.root, run.journal), self._own_claim
        self.run = self.run or (earlier and earlier.run) or claim.job
        with self.lock:
            if earlier and not claim.archive:
                claim = self._inherit_debt(run, earlier)
            seen = line.epoch if self._own_claim.archive else earlier.archive_seen if earlier else None
            claim = self.retention.claim = msgspec.structs.replace(claim, run=self.run, archive_seen=seen)
        with_room(lambda: journals.take(self.root, run.journal, line, claim), self.make_room)
        self._known_epoch = line.epoch
        run = survey(self.root, quick=True)
        self.check(run.epoch, line)
        # Before the first save, since a job that keeps dying may have filled the disk.
        try:
            with self.lock:
                retention.clear(run, self.retention.plan(run, proven=None))
        except CheckpointError as error:
            log.warning("The debris of dead saves stays in %s for now: %s", self.root.url, error)
        return run

    def _inherit_debt(self, run: Run, earlier: Claim) -> Claim:
        """The claim of a job with no archive. It passes on what an earlier job's archive is still owed."""
        if not (owed := Retention(Policy(), earlier).owed(run)):
            return self._own_claim
        self._warn_once(
            "debt",
            f"This job has no archive, but {earlier.archive} is still owed these steps, which therefore stay: "
            f"{some([step.step for step in owed], 10)}. Pass archive= again to copy them, or remove them with "
            "`dcheckpoint prune --drop-owed`",
        )
        until = max(step.step for step in run.live) if earlier.owed_until is None else earlier.owed_until
        return msgspec.structs.replace(earlier, job=self._own_claim.job, owed_until=until)


@dataclass
class StepHooks(SaveHooks):
    """One step's save. `on_commit` is called with the manifest once the step exists, before any pruning."""

    keeper: Keeper
    offers: Offers
    step: Step
    line: Line
    metrics: Metrics
    on_commit: Callable[[Manifest], object]
    looks_for_nan: bool = field(default=True, init=False)

    def notes(self) -> dict[str, Any]:
        return {"step": self.step.step, "metrics": self.metrics}

    def before_write(self, store: Store) -> None:
        self.offers.post(self.step, self.keeper.begin(self.step, self.line, self.metrics))

    def may_reuse(self, file: File) -> bool:
        return self.offers.find(self.step, file) is not None

    def reuse(self, store: Store, file: File, name: str) -> bool:
        return self.offers.take(self.step, store, file, name)

    def make_room(self) -> bool:
        return self.keeper.make_room()

    def before_commit(self, manifest: Manifest) -> None:
        self.keeper.check(journals.read(self.keeper.root).epoch, self.line)

    def after_commit(self, manifest: Manifest) -> None:
        self.on_commit(manifest)
        self.keeper.record(self.step, manifest)
        self.keeper.prune(self.line)
