"""What a run's root holds. Nothing here writes, or imports torch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from dcheckpoint.errors import DamagedError, NotFoundError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.checksums import check_sizes
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager.flaws import Flaw, flaws_of, nan_in
from dcheckpoint.manager.journal import Journal, Line, Mark, Order, Step
from dcheckpoint.manager.policy import Metrics
from dcheckpoint.progress import log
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
    def live(self) -> list[Step]:
        """Those of `steps` that are on the run's current line."""
        return [step for step in self.steps if not step.abandoned]

    @property
    def lineage(self) -> list[Step]:
        """Those of `steps` that a job may resume from: the live ones, and earlier saves of the same steps."""
        return [step for step in self.steps if not step.abandoned or step.replaced]

    @property
    def epoch(self) -> int:
        return max([self.journal.epoch, *(step.order.epoch for step in [*self.folders, *self.history])])

    def after(self, step: Step, line: Line) -> "Run":
        """The run as it will be once `step` is committed."""
        history = trace([*self.history, step], self.journal.lines | {line})
        return replace(self, folders=self.folders | {step}, history=history)


@dataclass(frozen=True)
class Details:
    """What a step's manifest says about it."""

    size: int
    metrics: Metrics
    flaws: dict[Flaw, str] = field(default_factory=dict)
    nan: list[str] | None = None
    """Some of the weights that hold NaN, or None if the save did not look."""

    @classmethod
    def of(cls, manifest: manifests.Manifest) -> "Details":
        noted = manifest.notes.get("metrics")
        pairs = noted.items() if isinstance(noted, dict) else ()
        # JSON has no NaN or infinity, so these were written as null.
        metrics = {name: value if isinstance(value, float) else math.nan for name, value in pairs}
        return cls(manifest.size, metrics, flaws_of(manifest), nan_in(manifest))

    @property
    def flaw(self) -> Flaw:
        return Flaw(sum(self.flaws))


def survey(root: Store, quick: bool = False) -> Run:
    """List a root: two listings, and a request for each folder that is not marked as committed.

    `quick` skips the folders of pruned steps that stayed for other people's files, and so misses a step that was
    copied back into one. A storage that fails is an error.
    """
    # In this order, a step that commits between the listings is found by its manifest.
    journal = journals.read(root)
    folders = {step for entry in root.list() if entry.is_folder and (step := journals.parse_folder(entry.name))}
    marks = journal.marks
    committed = set(marks[Mark.DONE])

    def look(step: Step, _: int) -> None:
        if root.child(step.folder).stat(manifests.NAME):
            committed.add(step)

    run_all(list(folders - committed - (marks[Mark.GONE] if quick else set())), look, root.concurrency)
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
        traced.append(replace(step, abandoned=not live, replaced=ancestor and step.step == limit))
        if live:
            bound, limit = order, step.step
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


def details(root: Store, step: Step, revision: int = 0) -> Details:
    """Read a step's manifest, and the metrics that it got later if the journal has a `revision` of them.

    Raises `DamagedError`, or `NotFoundError` if the manifest is gone.
    """
    return amended(root, step, revision, Details.of(manifests.read(root.child(step.folder))))


def checked_details(folder: Store) -> Details:
    """Read a checkpoint's manifest, and raise `DamagedError` unless each of its files is there at its size."""
    manifest = manifests.read(folder)
    check_sizes(folder, manifest)
    return Details.of(manifest)


def amended(root: Store, step: Step, revision: int, found: Details) -> Details:
    """`found`, with the metrics of the journal's `revision` for the step, if there is one."""
    try:
        return replace(found, metrics=journals.read_metrics(root, step, revision)) if revision else found
    except NotFoundError:  # a running job has replaced them since the listing
        latest = journals.read(root).revision(step)
        return amended(root, step, latest, found) if latest > revision else found
    except DamagedError as error:
        log.warning("Step %d goes by the metrics that it was saved with: %s", step.step, error)
        return found


def was_pruned(root: Store, step: Step) -> bool:
    """Whether a step that cannot be read was removed on purpose. Retention takes its mark and its manifest first."""
    marked = root.child(manifests.JOURNAL).stat(Mark.DONE.on(step))
    return not marked and not root.child(step.folder).stat(manifests.NAME)
