"""The names under a run's root.

A step's folder is named after its step and its place in commit order, and no two saves share one.
Beside the steps is the journal: small files whose names say what else a reader needs, so that two
listings describe a run of any length.
"""

import enum
import math
import re
import time
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import msgspec

from dcheckpoint.errors import CheckpointError, DamagedError, ExistsError, NotFoundError
from dcheckpoint.formats.manifest import JOURNAL
from dcheckpoint.manager.policy import Metrics, Policy
from dcheckpoint.progress import log
from dcheckpoint.sizes import MIB
from dcheckpoint.storage import Store, removal

_ORDER = r"([0-9]{1,18})\.([0-9]{1,18})-([0-9a-f]{6})"
_STEP = re.compile(rf"step-([0-9]{{8,19}})-{_ORDER}")
_CLAIM = re.compile(r"epoch-([1-9][0-9]{0,17})")
_LINE = re.compile(rf"{_CLAIM.pattern}-([0-9a-f]{{6}})-from-([0-9]{{1,19}})(?:-after-{_ORDER})?")
_METRICS = re.compile(r"metrics-([1-9][0-9]{0,17})")

_RIVAL_SECONDS = 5.0
"""How long a job waits for a rival to withdraw a claim that both made at the same moment."""

T = TypeVar("T")


class Order(NamedTuple):
    """A place in commit order. A job takes a new epoch after each restore, and counts its saves."""

    epoch: int
    serial: int
    job: str

    def __str__(self) -> str:
        return f"{self.epoch}.{self.serial}-{self.job}"


@dataclass(frozen=True)
class Step:
    step: int
    order: Order
    abandoned: bool = field(default=False, compare=False)
    """Whether a rollback, or a later save of the same step, left it off the run's current line."""
    replaced: bool = field(default=False, compare=False)
    """Whether it is abandoned only because the same step was saved again."""

    @property
    def folder(self) -> str:
        return f"step-{self.step:08}-{self.order}"


class Line(NamedTuple):
    """Where an epoch branches off: its saves start at step `first`, and go on from the commit `base`."""

    epoch: int
    job: str
    first: int
    base: Order | None

    @property
    def name(self) -> str:
        return f"{claim_name(self.epoch)}-{self.job}-from-{self.first}" + (f"-after-{self.base}" if self.base else "")


class Mark(enum.StrEnum):
    BEGUN = "begun"
    """A save started. A listing of an object store shows no folder that holds only unfinished uploads."""
    COPYING = "copying"
    """The same, for a copy into the archive."""
    DONE = "done"
    """The manifest was written. A step without this mark is committed too, if it has its manifest."""
    ARCHIVED = "archived"
    """The archive has the step."""
    WAIVED = "waived"
    """The archive lacks the step and is not owed it: its own rules have dropped it, or it is too damaged to copy."""
    GONE = "gone"
    """The step was removed, and its folder stays for other people's files."""

    def on(self, step: Step) -> str:
        return f"{step.folder}.{self}"


class Claim(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the job that holds an epoch says about itself."""

    job: str
    archive: str | None = None
    archive_policy: Policy | None = None
    run: str | None = None
    """The same in a root and its archive, from job to job. It is the id of the first job that gave one."""
    archive_seen: int | None = None
    """In a root: the latest epoch whose job had an archive, and so knew of all that was in it."""
    owed_until: int | None = None
    """Set by a job that has no archive itself: the last step that an earlier job still owes to `archive`."""


class SupersededError(CheckpointError):
    def __init__(self, root: Store) -> None:
        super().__init__(
            f"Another job has started saving to {root.url}, so this one is superseded and saves no more. "
            "Stop one of them, or give each its own root"
        )


@dataclass
class Journal:
    claims: set[int] = field(default_factory=set)
    lines: set[Line] = field(default_factory=set)
    marks: dict[Mark, set[Step]] = field(default_factory=lambda: {mark: set() for mark in Mark})
    metrics: dict[Step, list[int]] = field(default_factory=dict)
    """For each step that got metrics after it was saved, the numbers of their files. The highest counts."""

    def revision(self, step: Step) -> int:
        """The number of the step's latest file of metrics, or 0 if its manifest has them all."""
        return max(self.metrics.get(step, ()), default=0)

    def rivals(self, line: Line) -> list[str]:
        """The other jobs that say they hold the epoch of `line`."""
        return [other.job for other in self.lines if other.epoch == line.epoch and other.job != line.job]

    @property
    def epoch(self) -> int:
        return max([0, *self.claims, *(line.epoch for line in self.lines)])


def parse_folder(name: str) -> Step | None:
    match = _STEP.fullmatch(name)
    step = Step(int(match[1]), Order(int(match[2]), int(match[3]), match[4])) if match else None
    return step if step and step.folder == name else None


def claim_name(epoch: int) -> str:
    return f"epoch-{epoch}"


def metrics_name(step: Step, revision: int) -> str:
    return f"{step.folder}.metrics-{revision}"


def read(root: Store) -> Journal:
    journal = Journal()
    for entry in root.child(JOURNAL).list():
        folder, _, mark = entry.name.rpartition(".")
        if mark in journal.marks and (step := parse_folder(folder)):
            journal.marks[Mark(mark)].add(step)
        elif (match := _METRICS.fullmatch(mark)) and (step := parse_folder(folder)):
            journal.metrics.setdefault(step, []).append(int(match[1]))
        elif match := _CLAIM.fullmatch(entry.name):
            journal.claims.add(int(match[1]))
        elif match := _LINE.fullmatch(entry.name):
            base = Order(int(match[4]), int(match[5]), match[6]) if match[4] else None
            if base is None or base.epoch < int(match[1]):
                journal.lines.add(Line(int(match[1]), match[2], int(match[3]), base))
    return journal


def write(root: Store, name: str) -> None:
    root.child(JOURNAL).put(name, b"\n")


def erase(root: Store, names: list[str]) -> None:
    removal.remove(root, names, JOURNAL)


def write_metrics(root: Store, step: Step, revision: int, metrics: Metrics) -> None:
    root.child(JOURNAL).put(metrics_name(step, revision), msgspec.json.encode(dict(metrics)))


def read_metrics(root: Store, step: Step, revision: int) -> Metrics:
    found = _read_json(root, metrics_name(step, revision), dict[str, float | None])
    return {name: math.nan if value is None else value for name, value in found.items()}


def take(root: Store, journal: Journal, line: Line, claim: Claim) -> None:
    """Claim the epoch of `line` and record the line, or raise `SupersededError`. A job may do so again.

    An exclusive create decides between two jobs. Some servers ignore that it is exclusive, so each job also looks for
    the other's line after it has written its own. At most one of them can then see none.
    """
    if journal.rivals(line):
        raise SupersededError(root)
    try:
        root.child(JOURNAL).put(claim_name(line.epoch), msgspec.json.encode(claim), exclusive=True)
    except ExistsError:
        raise SupersededError(root) from None
    write(root, line.name)
    deadline = time.monotonic() + _RIVAL_SECONDS
    while rivals := read(root).rivals(line):
        # If each has seen the other, the job with the lesser id waits for the other one to withdraw.
        if min(rivals) < line.job or time.monotonic() > deadline:
            erase(root, [line.name])
            raise SupersededError(root)
        time.sleep(0.1)


def read_claim(root: Store, journal: Journal) -> Claim | None:
    """The claim of the job that saved here last, or if that is damaged, of the one before."""
    for epoch in sorted(journal.claims, reverse=True):
        try:
            return _read_json(root, claim_name(epoch), Claim)
        except (DamagedError, NotFoundError) as error:
            log.warning("Going by an earlier job's record of the archive: %s", error)
    return None


def _read_json(root: Store, name: str, kind: type[T]) -> T:
    folder = root.child(JOURNAL)
    try:
        return msgspec.json.decode(folder.read(name, MIB).decode("utf-8-sig"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{folder.where(name)} is damaged: {error}") from error
