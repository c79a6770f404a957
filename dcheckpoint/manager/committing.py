"""What the manager does around each save, in the saving thread: claim the root, reuse files, commit, prune."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.manifest import File, Manifest
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager import retention
from dcheckpoint.manager.journal import Claim, Line, Mark, Step, SupersededError
from dcheckpoint.manager.policy import Metrics, Policy
from dcheckpoint.manager.reuse import Donors, Offer, Offers
from dcheckpoint.manager.steps import Run, survey
from dcheckpoint.progress import log
from dcheckpoint.saving.hooks import SaveHooks
from dcheckpoint.storage import Store

_HURRIED = 2.0
"""Seconds for which a preempted job prunes."""


class Keeper:
    """The first rank's hold on the root. `hurried` says whether the job has been told to end."""

    def __init__(self, root: Store, claim: Claim, policy: Policy, timeout: float, hurried: Callable[[], bool]) -> None:
        self.root, self.claim, self._timeout, self._hurried = root, claim, timeout, hurried
        self.retention = retention.Retention(policy, claim.archive_policy)
        self.lock = threading.Lock()
        """Guards `retention` and `spare`, and is held from a listing to the removals that follow from it."""
        self.spare: list[Step] = []
        """Steps that are being read, and so must stay."""
        self.line: Line | None = None
        """The line whose epoch this job holds."""
        self.committed = False
        """Whether that line has a step yet. Until then, the root's newest step may be a damaged one."""
        self.restored = False
        self.on_commit: Callable[[], object] = lambda: None
        self.veto: CheckpointError | None = None
        """Why this job may save no more."""
        self._known_epoch = 0
        self._donors = Donors(root)

    def resume(self, epoch: int, restored: bool) -> None:
        """Note that the job has seen what the epochs up to `epoch` saved, and so may supersede them."""
        self._known_epoch, self.restored = epoch, restored
        self.line, self.committed, self.veto = None, False, None

    def begin(self, step: Step, line: Line, metrics: Metrics) -> list[Offer]:
        """Make sure that the root is this job's, and give the files that the step may reuse."""
        if self.veto:
            raise CheckpointError(str(self.veto))
        run = survey(self.root)
        if run.epoch > self._known_epoch and run.epoch != line.epoch:
            raise SupersededError(self.root)
        if line not in run.journal.lines:
            run = self._claim(line)
        self.line = line
        if self.root.remote:
            journals.write(self.root, Mark.BEGUN.on(step))
        with self.lock:
            self.retention.metrics[step] = metrics
            future = run.after(step, line)
            kept = self.retention.plan(future, self.spare).kept
        neighbour = next((s for s in reversed(kept) if not s.abandoned and s != step), None)
        ancestors = [s for s in future.steps if not s.abandoned and s != step]
        candidates = sorted({*run.steps[-3:], *ancestors[-2:]}, key=lambda s: s.order, reverse=True)
        return self._donors.offers(candidates, neighbour)

    def check(self, epoch: int, line: Line) -> None:
        if epoch > line.epoch:
            raise SupersededError(self.root)

    def finish(self, step: Step, line: Line, manifest: Manifest) -> None:
        journals.write(self.root, Mark.DONE.on(step))
        self.committed = True
        self._donors.add(step, manifest)
        self.on_commit()
        self.prune(line)

    def prune(self, line: Line) -> None:
        """Check the epoch again, and prune. A removal that fails, or comes too late, is left for the next time."""
        started = time.monotonic()

        def late() -> bool:
            # The other ranks are waiting, and give up after the timeout.
            return time.monotonic() - started > (_HURRIED if self._hurried() else self._timeout / 2)

        with self.lock:
            run = survey(self.root)
            self.check(run.epoch, line)
            try:
                retention.clear(run, self.retention.plan(run, self.spare), late)
            except CheckpointError as error:
                log.warning("Old steps stay in %s for now: %s", self.root.url, error)

    def _claim(self, line: Line) -> Run:
        journals.take(self.root, line.epoch, self.claim)
        self._known_epoch = line.epoch
        journals.write(self.root, line.name)
        run = survey(self.root)
        self.check(run.epoch, line)
        # Before the first save, since a job that keeps dying may have filled the disk.
        try:
            for step in retention.dead(run):
                retention.remove(run, step)
        except CheckpointError as error:
            log.warning("The debris of dead saves stays in %s for now: %s", self.root.url, error)
        return run


@dataclass
class StepHooks(SaveHooks):
    keeper: Keeper
    offers: Offers
    step: Step
    line: Line
    metrics: Metrics

    def notes(self) -> dict[str, Any]:
        return {"step": self.step.step, "metrics": self.metrics}

    def before_write(self, store: Store) -> None:
        self.offers.post(self.step, self.keeper.begin(self.step, self.line, self.metrics))

    def may_reuse(self, file: File) -> bool:
        return self.offers.find(self.step, file) is not None

    def reuse(self, store: Store, file: File, name: str) -> bool:
        return self.offers.take(self.step, store, file, name)

    def before_commit(self, manifest: Manifest) -> None:
        self.keeper.check(journals.read(self.keeper.root).epoch, self.line)

    def after_commit(self, manifest: Manifest) -> None:
        self.keeper.finish(self.step, self.line, manifest)
