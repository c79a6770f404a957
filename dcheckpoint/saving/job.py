"""One save from its snapshot to its commit: the part that can run in the background."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
import torch

from dcheckpoint.formats.manifest import File, Manifest, Values
from dcheckpoint.memory import Buffer
from dcheckpoint.progress import Progress
from dcheckpoint.ranks import Operation
from dcheckpoint.saving import commit
from dcheckpoint.saving.files import FilePlan
from dcheckpoint.saving.hooks import SaveHooks
from dcheckpoint.saving.plan import Plan, Tables
from dcheckpoint.saving.values import Claim, Encoded, claims_of, fill_values, plan_values, value_files
from dcheckpoint.saving.writing import Fill, Image, hash_images, write_images
from dcheckpoint.storage import Store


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


@dataclass
class Job:
    operation: Operation
    store: Store
    overwrite: bool
    hooks: SaveHooks
    cap: int
    started: float
    values: Sequence[Encoded]
    _entries: list[Values] = field(default_factory=list)
    _tables: Tables = field(default_factory=Tables)
    _total: int = 0

    def finish(self, snapshot: Snapshot, confirm: Callable[[], None] = lambda: None) -> SaveReport:
        """Write and commit, inside a block of the operation. `confirm` runs in between, and may refuse."""
        operation, store = self.operation, self.store
        claims, lists = claims_of(self.values)
        size = sum(file.file.size for file in snapshot.files)
        types = (tuple[list[Claim], int], list[str], list[tuple[int, str]])
        writes = operation.ask_pooled((claims, size), lists, partial(self._prepare, snapshot.plan), types)
        plain = value_files(self.values, writes, operation.ranks.rank, self.cap)
        files = [*snapshot.files, *plain]
        sources = [*snapshot.sources, *(partial(fill_values, file) for file in plain)]
        images = [
            Image(file.file.name(operation.id), file.file.size, file.header, source, file.file.block)
            for file, source in zip(files, sources, strict=True)
        ]
        built: list[Manifest] = []
        with Progress(operation.label, self._total, shown=operation.leads) as progress:
            operation.on_progress = progress.reach
            try:
                entries = self._write([file.file for file in files], images, snapshot.gpu)
                confirm()
                written = [(entry, file.first, file.last) for entry, file in zip(entries, files, strict=True)]
                operation.agree(
                    written, lambda each: built.append(self._check(snapshot, each)), (list[commit.Written], None)
                )
            except BaseException:
                commit.discard(store, [image.name for image in images])
                raise
            # From here on only the first rank can know whether the files are a checkpoint's.
            progress.total = operation.agree(None, lambda _: self._commit(built[0]), (None, int), last=True)
        return SaveReport(store.url, progress.total, time.perf_counter() - self.started, operation.id)

    def _prepare(
        self, plan: Plan | None, messages: list[tuple[list[Claim], int]], lists: dict[int, list[str]]
    ) -> list[list[tuple[int, str]]]:
        assert plan is not None
        self.hooks.before_write(self.store)
        if not self.overwrite:
            commit.check_vacant(self.store)
        self._total = sum(size for _, size in messages)
        self._tables.rank_lists = dict(plan.tables.rank_lists)
        self._entries, writes = plan_values([claims for claims, _ in messages], lists, self.values, self._tables)
        return writes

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

    def _check(self, snapshot: Snapshot, written: list[list[commit.Written]]) -> Manifest:
        plan = snapshot.plan
        assert plan is not None
        manifest = Manifest(
            self.operation.id,
            len(written),
            plan.tensors,
            self._entries,
            plan.aliases,
            list(plan.tables.tilings),
            [list(ranks) for ranks in self._tables.rank_lists],
            commit.numbered([file for own in written for file in own], plan.tensors),
            self.hooks.notes(),
        )
        commit.check_visible(self.store, manifest)
        return manifest

    def _commit(self, manifest: Manifest) -> int:
        try:
            self.hooks.before_commit(manifest)
        except Exception:
            commit.discard(self.store, [file.name(manifest.id) for file in manifest.files])
            raise
        commit.commit(self.store, manifest, self.overwrite)
        self.hooks.after_commit(manifest)
        return manifest.size
