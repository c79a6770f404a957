"""The names under a run's root.

A step's folder is named after its step and its place in commit order, and no two saves share one.
Beside the steps is the journal: small files whose names say what else a reader needs, so that two
listings describe a run of any length.
"""

import contextlib
import enum
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from dcheckpoint.errors import CheckpointError, DamagedError, ExistsError
from dcheckpoint.formats.manifest import JOURNAL
from dcheckpoint.manager.policy import Policy
from dcheckpoint.sizes import MIB
from dcheckpoint.storage import Store

_ORDER = r"([0-9]{1,18})\.([0-9]{1,18})-([0-9a-f]{6})"
_STEP = re.compile(rf"step-([0-9]{{8,19}})-{_ORDER}")
_CLAIM = re.compile(r"epoch-([1-9][0-9]{0,17})")
_LINE = re.compile(rf"{_CLAIM.pattern}-([0-9a-f]{{6}})-from-([0-9]{{1,19}})(?:-after-{_ORDER})?")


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
    """The step is no longer owed to the archive."""
    GONE = "gone"
    """The step was removed, and its folder stays for other people's files."""

    def on(self, step: Step) -> str:
        return f"{step.folder}.{self}"


class Claim(msgspec.Struct, frozen=True):
    """What the job that holds an epoch says about itself."""

    job: str
    archive: str | None = None
    archive_policy: Policy | None = None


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

    @property
    def epoch(self) -> int:
        return max([0, *self.claims, *(line.epoch for line in self.lines)])


def parse_folder(name: str) -> Step | None:
    match = _STEP.fullmatch(name)
    step = Step(int(match[1]), Order(int(match[2]), int(match[3]), match[4])) if match else None
    return step if step and step.folder == name else None


def claim_name(epoch: int) -> str:
    return f"epoch-{epoch}"


def read(root: Store) -> Journal:
    journal = Journal()
    for entry in root.child(JOURNAL).list():
        folder, _, mark = entry.name.rpartition(".")
        if mark in journal.marks and (step := parse_folder(folder)):
            journal.marks[Mark(mark)].add(step)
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
    if names:
        root.child(JOURNAL).delete(names)


def take(root: Store, epoch: int, claim: Claim) -> None:
    """Claim an epoch, or raise `SupersededError`. A job may claim its own epoch again."""
    with contextlib.suppress(ExistsError):
        return root.child(JOURNAL).put(claim_name(epoch), msgspec.json.encode(claim), exclusive=True)
    raise SupersededError(root)


def read_claim(root: Store, journal: Journal) -> Claim | None:
    """The claim of the job that saved here last."""
    if not journal.claims:
        return None
    folder, name = root.child(JOURNAL), claim_name(max(journal.claims))
    try:
        return msgspec.json.decode(folder.read(name, MIB).decode("utf-8-sig"), type=Claim)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{folder.where(name)} is damaged: {error}") from error
