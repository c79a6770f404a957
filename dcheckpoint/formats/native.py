"""The native format, as a catalog."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from dcheckpoint import dtypes
from dcheckpoint.errors import DamagedError, MismatchError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.catalog import Boxed, Catalog, Extent, Listed, StoredTensor, StoredValue, Versions
from dcheckpoint.formats.headers import is_shape
from dcheckpoint.formats.manifest import VALUES, File, Manifest, Tensors, Values
from dcheckpoint.formats.native_file import NativeFile
from dcheckpoint.sharding.box import Box, Shape, cover_fault
from dcheckpoint.sharding.parting import Parting
from dcheckpoint.sizes import KIB, round_up
from dcheckpoint.state import values
from dcheckpoint.storage import Store

FORMAT = "native"


class Drifted(Versions):
    """The versions of a DTensor whose `Replicate` copies differed. The lowest rank's can stand for all."""


class _Folder:
    """Finds the files that hold a box, and makes an object only for those that are asked for."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self._by_rank: dict[int, list[File]] = {}
        for entry in manifest.files:
            self._by_rank.setdefault(entry.rank, []).append(entry)
        self._opened: dict[int, list[NativeFile]] = {}
        self._of_box: dict[tuple[int, int, Box], list[NativeFile]] = {}

    def files_of(self, rank: int) -> list[NativeFile]:
        if rank not in self._opened:
            files = [NativeFile(self.store, entry, self.manifest.id) for entry in self._by_rank.get(rank, ())]
            self._opened.setdefault(rank, files)
        return self._opened[rank]

    def all_files(self, most: int) -> list[NativeFile]:
        if len(self.manifest.files) > most:
            return []
        return [file for rank in self._by_rank for file in self.files_of(rank)]

    def files_for(self, group: Tensors, box: Box) -> list[NativeFile]:
        key = (group.tiling, group.writers, box)
        files = self._of_box.get(key)
        if files is None:
            writers = self.manifest.rank_lists[group.writers]
            ranks = {writers[cell] for cell in self.manifest.tilings[group.tiling].cells_in(box)}
            files = self._of_box[key] = [file for rank in sorted(ranks) for file in self.files_of(rank)]
        return files


class _Tensor(Boxed):
    def __init__(self, folder: _Folder, group: Tensors, name: str, number: int) -> None:
        self._folder, self._group, self._name, self._number = folder, group, name, number
        self.shape = folder.manifest.tilings[group.tiling].shape
        self.dtype, self.role, self.placements = dtypes.BY_NAME[group.dtype], group.role, group.placements
        self.seating = group.seating

    def parting(self) -> Parting | None:
        return self._group.parting

    def _candidates(self, box: Box) -> list[NativeFile]:
        return self._folder.files_for(self._group, box)

    def indexes(self, box: Box) -> list[NativeFile]:
        number = self._number
        return [file for file in self._candidates(box) if file.entry.first <= number <= file.entry.last]

    def extents(self, box: Box) -> list[Extent]:
        found: list[Extent] = []
        for file in self.indexes(box):
            file.load()
            if self._name in file.boxes:
                if file.dtypes[self._name] != self.dtype:
                    raise DamagedError(f"{file.url} and the manifest disagree on the dtype of {self._name}")
                found += file.boxes[self._name]
        return found


class _Lowest(_Tensor):
    """A tensor that differed between ranks, made of the lowest holder's version of each cell."""

    def extents(self, box: Box) -> list[Extent]:
        manifest, group = self._folder.manifest, self._group
        tiling, writers = manifest.tilings[group.tiling], manifest.rank_lists[group.writers]
        found = super().extents(box)
        if any(len(extent.box.shape) != len(self.shape) for extent in found):
            raise DamagedError(f"{self._folder.store.url} is damaged: a part of {self._name} has other dimensions")
        return [
            extent
            for extent in found
            if isinstance(extent.file, NativeFile)
            and any(writers[cell] == extent.file.entry.rank for cell in tiling.cells_in(extent.box))
        ]


class _Version(_Tensor):
    """One rank's version of a tensor that differed. If that was whole, it has its own shape and dtype."""

    def __init__(self, folder: _Folder, group: Tensors, name: str, number: int, owner: int) -> None:
        super().__init__(folder, group, name, number)
        self._owner = owner
        if folder.manifest.tilings[group.tiling].count == 1:
            boxes: list[Box] = []
            for file in self.indexes(Box.whole(self.shape)):
                file.load()
                boxes += [extent.box for extent in file.boxes.get(name, ())]
                self.dtype = file.dtypes.get(name, self.dtype)
            if not boxes:
                raise DamagedError(f"{folder.store.url} lacks rank {owner}'s version of {name}")
            self.shape = _bounds(boxes)
            if any(len(box.shape) != len(self.shape) for box in boxes):
                raise DamagedError(f"{folder.store.url} is damaged: a part of {name} has other dimensions")

    def _candidates(self, box: Box) -> list[NativeFile]:
        return self._folder.files_of(self._owner)

    def boxes(self) -> list[Box]:
        whole = Box.whole(self.shape)
        is_whole = self._folder.manifest.tilings[self._group.tiling].count == 1
        return [whole] if is_whole else [extent.box for extent in super().extents(whole)]

    def extents(self, box: Box) -> list[Extent]:
        found = super().extents(box)
        if sum(part.numel for extent in found if (part := extent.box.intersect(box))) != box.numel:
            raise MismatchError(
                f"{self._name} differed between the ranks that saved it, and this rank now holds another part "
                "of it than it did then. Load under the saved layout, or pass replicas='lowest'"
            )
        return found


def seating(tensor: StoredTensor | None) -> int | None:
    """Give the digest of the mesh and the splits that a tensor was saved with, if that was recorded."""
    return tensor.seating if isinstance(tensor, _Tensor) else None


def _bounds(boxes: Sequence[Box]) -> Shape:
    return tuple(max(ends) for ends in zip(*([s.stop for s in box.slices] for box in boxes), strict=False))


def _read_value(folder: _Folder, name: str, owner: int) -> Any:
    parts = []
    for file in folder.files_of(owner):
        if file.entry.kind == VALUES:
            file.load()
            for extent in file.boxes.get(name, ()):
                start, stop = extent.start, extent.start + extent.box.numel
                first, last = start - start % file.block, min(round_up(stop, file.block), file.size)
                data = memoryview(file.read_ranges((first, last))[0])
                file.check(data, first)
                parts.append(data[start - first : stop - first])
    if not parts:
        raise DamagedError(f"{folder.store.url} lacks rank {owner}'s version of {name}")
    return values.decode(parts[0] if len(parts) == 1 else b"".join(parts), name)


def _encoded_value(folder: _Folder, name: str, owner: int) -> Listed:
    extents: list[Extent] = []
    for file in folder.files_of(owner):
        if file.entry.kind == VALUES:
            file.load()
            extents += file.boxes.get(name, ())
    shape = (sum(extent.box.numel for extent in extents),)
    if not extents or any(len(e.box.shape) != 1 for e in extents) or cover_fault(shape, [e.box for e in extents]):
        raise DamagedError(f"{folder.store.url} lacks rank {owner}'s version of {name}")
    return Listed(shape, torch.uint8, extents)


def _values(folder: _Folder, group: Values) -> tuple[StoredValue, Versions | None]:
    def of(owner: int) -> StoredValue:
        if group.data is not None:
            return StoredValue(partial(values.decode, group.data, group.names[0]))
        small = all(f.entry.size < 64 * KIB for f in folder.files_of(owner) if f.entry.kind == VALUES)
        place = (folder, group.names[0], owner)
        return StoredValue(partial(_read_value, *place), small, partial(_encoded_value, *place))

    if group.owners is None:
        return of(0), None
    owners = folder.manifest.rank_lists[group.owners]
    distinct = set(owners) - {-1}
    return of(min(distinct, default=0)), Versions(owners, of if len(distinct) > 1 else None)


def catalog_of(store: Store, manifest: Manifest) -> Catalog:
    folder = _Folder(store, manifest)
    groups = {name: group for group in manifest.tensors for name in group.names}
    size = manifest.size
    for group in manifest.tensors:
        shape = manifest.tilings[group.tiling].shape
        if group.dtype not in dtypes.BY_NAME or not is_shape(shape) or math.prod(shape) > size:
            raise DamagedError(f"{store.where(manifests.NAME)} is damaged: it describes an impossible tensor")
    tensors: dict[str, StoredTensor] = {}
    versions: dict[str, Versions] = {}
    for number, name in enumerate(sorted(groups)):
        group = groups[name]
        tensors[name] = (_Lowest if group.differs else _Tensor)(folder, group, name, number)
        if group.owners is not None:
            of: Callable[[int], StoredTensor] = partial(_Version, folder, group, name, number)
            kind = Drifted if group.drifted else Versions
            versions[name] = kind(manifest.rank_lists[group.owners], of if group.differs else None)
    for alias, name in manifest.aliases.items():
        tensors[alias] = tensors[name]
        if name in versions:
            versions[alias] = versions[name]
    stored_values: dict[str, StoredValue] = {}
    for alike in manifest.values:
        value, held = _values(folder, alike)
        stored_values.update(dict.fromkeys(alike.names, value))
        if held is not None:
            versions.update(dict.fromkeys(alike.names, held))
    parts = max((manifest.tilings[group.tiling].count for group in manifest.tensors), default=1)
    layout = f"{manifest.world_size} rank{'s' * (manifest.world_size > 1)}"
    return Catalog(
        FORMAT,
        store,
        tensors,
        stored_values,
        identity=manifest.id,
        world_size=manifest.world_size,
        versions=versions,
        weights_only=manifest.notes.get(manifests.WEIGHTS_ONLY) is True,
        saved_layout=layout + (f", tensors in up to {parts} parts" if parts > 1 else ""),
        files=folder.all_files,
    )
