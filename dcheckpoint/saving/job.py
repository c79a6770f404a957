"""One save from its snapshot to its commit: the part that can run in the background."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
import torch

from dcheckpoint.errors import StorageError
from dcheckpoint.formats.manifest import NAN, File, Manifest, Values
from dcheckpoint.memory import Buffer
from dcheckpoint.progress import Progress
from dcheckpoint.ranks import Operation
from dcheckpoint.saving import commit
from dcheckpoint.saving.adapters import Adapter, Report, fingerprints, refuse_empty, reports_of
from dcheckpoint.saving.files import FilePlan
from dcheckpoint.saving.hooks import SaveHooks
from dcheckpoint.saving.nans import find_nan
from dcheckpoint.saving.plan import Plan, Tables
from dcheckpoint.saving.values import Claim, Encoded, claims_of, fill_values, plan_values, value_files
from dcheckpoint.saving.writing import Fill, Image, hash_images, write_images
from dcheckpoint.storage import Store
from dcheckpoint.storage.room import is_disk_full

_NAMED_NANS = 3


@dataclass(frozen=True)
class SaveReport:
    path: str
    bytes: int
    """The size of the whole checkpoint."""
    seconds: float
    """From the call until the checkpoint was durable."""
    id: str


@dataclass(frozen=True)
class Snapshot:
    """This rank's files of tensors, and where the bytes of each come from."""

    files: Sequence[FilePlan]
    sources: Sequence[Fill | tuple[Buffer, int]]
    gpu: torch.device | None
    plan: Plan | None
    """On the first rank."""


class _Outcome(msgspec.Struct, array_like=True):
    """What a rank tells the first one when it has tried to write its files."""

    written: list[commit.Written] = []
    nan: list[str] = []
    """Some of the weights in them that hold NaN."""
    disk_full: str = ""
    """The error, if there was no room for them."""


@dataclass
class Job:
    operation: Operation
    store: Store
    overwrite: bool
    hooks: SaveHooks
    cap: int
    started: float
    values: Sequence[Encoded]
    adapters: Sequence[Adapter]
    _entries: list[Values] = field(default_factory=list)
    _tables: Tables = field(default_factory=Tables)
    _total: int = 0
    _manifest: Manifest | None = None
    _nan: set[str] = field(default_factory=set)

    def finish(self, snapshot: Snapshot, confirm: Callable[[], None] = lambda: None) -> SaveReport:
        """Write and commit, inside a block of the operation. `confirm` runs in between, and may refuse."""
        operation, store = self.operation, self.store
        claims, lists = claims_of(self.values)
        reports, lines = reports_of(self.adapters)
        size = sum(file.file.size for file in snapshot.files)
        types = (tuple[list[Claim], int, list[Report]], list[str], list[tuple[int, str]])
        writes = operation.ask_pooled(
            (claims, size, reports), lists | lines, partial(self._prepare, snapshot.plan), types
        )
        plain = value_files(self.values, writes, operation.ranks.rank, self.cap)
        files = [*snapshot.files, *plain]
        sources = [*snapshot.sources, *(partial(fill_values, file) for file in plain)]
        images = [self._image(file, source) for file, source in zip(files, sources, strict=True)]
        with Progress(operation.label, self._total, shown=operation.leads) as progress:
            operation.on_progress = progress.reach
            total = None
            while total is None:  # a second time only if the disk was full, and the hooks have made room
                try:
                    outcome = self._try_write(files, images, snapshot.gpu)
                    confirm()
                    whole = operation.agree(outcome, partial(self._check, snapshot), (_Outcome, bool))
                except BaseException:
                    commit.discard(store, [image.name for image in images])
                    raise
                if whole:
                    # From here on only the first rank can know whether the files are a checkpoint's.
                    total = operation.agree(None, lambda _: self._commit(), (None, int), last=True)
                else:
                    commit.discard(store, [image.name for image in images])
                    operation.meet()
            progress.total = total
        return SaveReport(store.url, total, time.perf_counter() - self.started, operation.id)

    def _image(self, file: FilePlan, source: Fill | tuple[Buffer, int]) -> Image:
        inspect = partial(find_nan, file, self._nan) if self.hooks.looks_for_nan and file.weight_runs else None
        return Image(file.file.name(self.operation.id), file.file.size, file.header, source, file.file.block, inspect)

    def _prepare(
        self, plan: Plan | None, messages: list[tuple[list[Claim], int, list[Report]]], lists: dict[int, list[str]]
    ) -> list[list[tuple[int, str]]]:
        assert plan is not None
        reports = [report for _, _, own in messages for report in own]
        refuse_empty(reports)
        self.hooks.before_write(self.store)
        if not self.overwrite:
            commit.check_vacant(self.store)
        self._total = sum(size for _, size, _ in messages)
        self._tables.rank_lists = dict(plan.tables.rank_lists)
        claims, notes = [own for own, _, _ in messages], fingerprints(reports, lists)
        more, more_lists = claims_of(notes)
        self.values, claims[0] = [*self.values, *notes], claims[0] + more  # the first rank saves them as its own
        self._entries, writes = plan_values(claims, lists | more_lists, self.values, self._tables)
        return writes

    def _try_write(self, files: list[FilePlan], images: list[Image], gpu: torch.device | None) -> _Outcome:
        try:
            entries = self._write([file.file for file in files], images, gpu)
        except StorageError as error:
            if not is_disk_full(error):
                raise
            return _Outcome(disk_full=str(error))
        written = [(entry, file.first, file.last) for entry, file in zip(entries, files, strict=True)]
        return _Outcome(written, sorted(self._nan)[:_NAMED_NANS])

    def _write(self, files: list[File], images: list[Image], gpu: torch.device | None) -> list[File]:
        hashes: dict[int, str] = {}
        offered = [index for index, file in enumerate(files) if self.hooks.may_reuse(file)]
        for index, content in zip(offered, hash_images([images[i] for i in offered], gpu), strict=True):
            if self.hooks.reuse(self.store, msgspec.structs.replace(files[index], hash=content), images[index].name):
                hashes[index] = content
                self.operation.beat(files[index].size)
        rest = [index for index in range(len(files)) if index not in hashes]
        if files:
            found = write_images(self.store, [images[index] for index in rest], self.operation.beat, gpu)
            hashes.update(zip(rest, found, strict=True))
        return [msgspec.structs.replace(file, hash=hashes[index]) for index, file in enumerate(files)]

    def _check(self, snapshot: Snapshot, outcomes: list[_Outcome]) -> bool:
        """Make the manifest. Gives False if the ranks are to write again."""
        if full := [rank for rank, outcome in enumerate(outcomes) if outcome.disk_full]:
            if self.hooks.make_room():
                return False
            who = f"{self.operation.ranks.name(full)}: " if len(outcomes) > 1 else ""
            raise StorageError(who + outcomes[full[0]].disk_full)
        plan = snapshot.plan
        assert plan is not None
        nan = sorted({name for outcome in outcomes for name in outcome.nan})[:_NAMED_NANS]
        self._manifest = Manifest(
            id=self.operation.id,
            world_size=len(outcomes),
            tensors=plan.tensors,
            values=self._entries,
            aliases=plan.aliases,
            tilings=list(plan.tables.tilings),
            rank_lists=[list(ranks) for ranks in self._tables.rank_lists],
            files=commit.numbered([file for outcome in outcomes for file in outcome.written], plan.tensors),
            notes=self.hooks.notes() | ({NAN: nan} if self.hooks.looks_for_nan else {}),
        )
        commit.check_visible(self.store, self._manifest)
        return True

    def _commit(self) -> int:
        manifest = self._manifest
        assert manifest is not None
        try:
            self.hooks.before_commit(manifest)
        except Exception:
            commit.discard(self.store, [file.name(manifest.id) for file in manifest.files])
            raise
        commit.commit(self.store, manifest, self.overwrite, self.hooks.make_room)
        self.hooks.after_commit(manifest)
        return manifest.size
