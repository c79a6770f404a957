"""What a run's root holds. Nothing here writes, or imports torch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from dcheckpoint.errors import DamagedError, NotFoundError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager.journal import Journal, Line, Mark, Order, Step
from dcheckpoint.manager.policy import Metrics
from dcheckpoint.storage import Store
from dcheckpoint.threads import run_all


@dataclass(frozen=True)
class Run:
    """A root as it was at one moment."""

    root: Store
    journal: Journal
    folders: set[Step]
    history: list[Step]
    """Every commit in order, with those whose folder has vanished."""
    unfinished: set[Step]
    """Saves, copies and removals that are under way, or died."""

    @property
    def steps(self) -> list[Step]:
        """The committed steps that are there, in commit order."""
        return [step for step in self.history if step in self.folders]

    @property
    def epoch(self) -> int:
        return max([self.journal.epoch, *(step.order.epoch for step in [*self.folders, *self.history])])

    def after(self, step: Step, line: Line) -> "Run":
        """The run as it will be once `step` is committed."""
        history = trace([*self.history, step], self.journal.lines | {line})
        return replace(self, folders=self.folders | {step}, history=history)


@dataclass(frozen=True)
class Details:
    size: int
    metrics: Metrics


def survey(root: Store) -> Run:
    """Two listings, and one request for each unfinished save. A storage that fails is an error."""
    # In this order, a step that commits between the listings is found by its manifest.
    journal = journals.read(root)
    folders = {step for entry in root.list() if entry.is_folder and (step := journals.parse_folder(entry.name))}
    marks = journal.marks
    committed = set(marks[Mark.DONE])

    def look(step: Step, _: int) -> None:
        if root.child(step.folder).stat(manifests.NAME):
            committed.add(step)

    run_all(list(folders - committed - marks[Mark.GONE]), look, root.concurrency)
    unfinished = (folders | marks[Mark.BEGUN] | marks[Mark.COPYING]) - committed - marks[Mark.GONE]
    return Run(root, journal, folders, trace(committed, journal.lines), unfinished)


def trace(commits: Iterable[Step], lines: Iterable[Line]) -> list[Step]:
    """`commits` in order, with all but the newest one's ancestors marked as abandoned."""
    ordered = sorted(commits, key=lambda step: step.order, reverse=True)
    branches = {(line.epoch, line.job): line for line in lines}
    bound: Order | None = ordered[0].order if ordered else None
    limit = math.inf
    traced = []
    for step in ordered:
        order = step.order
        while bound and bound.epoch > order.epoch and (line := branches.get((bound.epoch, bound.job))):
            bound, limit = line.base, min(limit, line.first)
        # An epoch whose line is unknown is taken to go on from the one before it.
        ancestor = bound is not None and (order.epoch < bound.epoch or (order.job == bound.job and order <= bound))
        live = ancestor and step.step < limit
        if live:
            bound, limit = order, step.step
        traced.append(replace(step, abandoned=not live))
    return traced[::-1]


def list_steps(root: Store) -> list[Step]:
    """The committed steps in commit order. The last one that is not `abandoned` is where a job resumes."""
    return survey(root).steps


def is_run(root: Store) -> bool:
    """Whether a manager has saved here, or archived to here."""
    return survey(root).epoch > 0


def archive_of(root: Store) -> str | None:
    """The address of the archive that the run's latest job used. It holds no credentials."""
    claim = journals.read_claim(root, journals.read(root))
    return claim.archive if claim else None


def find(steps: list[Step], number: int) -> Step | None:
    """The commit that a step's number stands for: the one on the current line, or else the latest."""
    return max((s for s in steps if s.step == number), key=lambda s: (not s.abandoned, s.order), default=None)


def details(root: Store, step: Step) -> Details:
    """From the step's manifest. Raises `DamagedError`, or `NotFoundError` if the manifest is gone."""
    manifest = manifests.read(root.child(step.folder))
    noted = manifest.notes.get("metrics")
    pairs = noted.items() if isinstance(noted, dict) else ()
    # JSON has no NaN or infinity, so these were written as null.
    return Details(manifest.size, {name: value if isinstance(value, float) else math.nan for name, value in pairs})


def metrics_of(root: Store, step: Step) -> Metrics:
    """A step's metrics. A damaged step has none."""
    try:
        return details(root, step).metrics
    except (DamagedError, NotFoundError):
        return {}
