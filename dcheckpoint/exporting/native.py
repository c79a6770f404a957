"""Any checkpoint, written again in the native format with all that a load of it knows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import torch

from dcheckpoint import dtypes
from dcheckpoint.errors import MismatchError, some
from dcheckpoint.exporting.filling import Filler, Placed
from dcheckpoint.exporting.selection import dtype_of, ties
from dcheckpoint.exporting.values import as_tensor, encoding_of
from dcheckpoint.formats import native, origin
from dcheckpoint.formats.catalog import Catalog, StoredTensor, StoredValue
from dcheckpoint.formats.manifest import VALUES, Manifest, Tensors, Values
from dcheckpoint.progress import Progress
from dcheckpoint.saving import commit
from dcheckpoint.saving.files import KIND_OF, FilePlan, Item, lay_out
from dcheckpoint.saving.plan import Tables
from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.sharding.box import Box
from dcheckpoint.sharding.tiling import Tiling, tile
from dcheckpoint.sizes import KIB, MIB
from dcheckpoint.storage import Store

_INLINE, _ALL_INLINE = 4 * KIB, 1 * MIB


def write_native(
    catalog: Catalog, dtype: torch.dtype | None, target: Store, *, save_id: str, cap: int, what: str
) -> Manifest:
    """Write the data files, and give the manifest that would commit them. An error leaves none of them."""
    if mixed := sorted(catalog.tensors.keys() & catalog.values.keys()):
        raise MismatchError(
            f"{some(mixed)} was a tensor on some of the saving ranks and a plain value on others, which only a copy "
            "of the whole checkpoint keeps. Leave it out with key or .renamed()"
        )
    contents, filler = _Contents(catalog), Filler()
    stored = {group[0]: group[1:] for group in ties(catalog.tensors)}
    tensors, value_groups = contents.add_tensors(list(stored), dtype), contents.add_values()
    plans = [plan for (kind, rank), items in contents.items.items() for plan in lay_out(kind, rank, items, cap)]
    images = [
        Image(
            plan.file.name(save_id), plan.file.size, plan.header, partial(filler.fill, _placed(plan)), plan.file.block
        )
        for plan in plans
    ]
    try:
        with Progress(what, sum(image.size for image in images)) as progress:
            hashes = write_images(target, images, progress.add)
    except BaseException:
        commit.discard(target, [image.name for image in images])
        raise
    written = [
        (msgspec.structs.replace(plan.file, hash=digest), plan.first, plan.last)
        for plan, digest in zip(plans, hashes, strict=True)
    ]
    return Manifest(
        id=save_id,
        world_size=catalog.world_size,
        tensors=tensors,
        values=value_groups,
        aliases={alias: name for name, aliases in stored.items() for alias in aliases},
        tilings=list(contents.tables.tilings),
        rank_lists=[list(ranks) for ranks in contents.tables.rank_lists],
        files=commit.numbered(written, tensors),
        notes=origin.notes_of(catalog),
    )


class _Contents:
    """Collects what the files will hold. A rank's own version of an entry goes into that rank's files."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.tables = Tables()
        self.items: dict[tuple[str, int], list[Item]] = {}
        """By the kind and the rank of their files."""

    def add_tensors(self, names: Sequence[str], dtype: torch.dtype | None) -> list[Tensors]:
        """Add these tensors, cast to `dtype`, and give the manifest's groups for them."""
        alike: dict[bytes, Tensors] = {}
        for name in names:
            tensor, held = self._catalog.tensors[name], self._versions(name, self._catalog.tensors[name])
            writers: dict[Box, int] = {}
            for rank, version in held.items():
                for box in version.boxes():
                    writers.setdefault(box, rank)
                    item = Item(name, version.shape, dtype_of(name, version, dtype), box, version)
                    self.items.setdefault((KIND_OF[tensor.role], rank), []).append(item)
            if all(version.boxes() == [Box.whole(version.shape)] for version in held.values()):
                tiling, ranks = Tiling(tensor.shape, ((0,),) * len(tensor.shape)), [min(held)]
            else:
                tiling, cells = tile(tensor.shape, writers)
                ranks = [writers[cell] for cell in cells]
            group = Tensors(
                names=[],
                dtype=dtypes.NAME_OF[dtype_of(name, tensor, dtype)],
                role=tensor.role,
                tiling=self.tables.tiling(tiling),
                writers=self.tables.ranks(ranks),
                owners=self._owners(name),
                differs=len(held) > 1,
                placements=tensor.placements,
                parting=tensor.parting(),
                drifted=isinstance(self._catalog.versions.get(name), native.Drifted),
                seating=native.seating(tensor),
            )
            alike.setdefault(msgspec.json.encode(group), group).names.append(name)
        return list(alike.values())

    def add_values(self) -> list[Values]:
        """Add all values, and give the manifest's groups for them. Small ones that no rank disputes lie in those."""
        alike: dict[tuple[int | None, tuple[tuple[int, bytes | StoredTensor], ...]], list[str]] = {}
        known: dict[StoredValue, bytes | StoredTensor] = {}
        for name, value in self._catalog.values.items():
            held = self._versions(name, value)
            known.update((version, encoding_of(name, version)) for version in held.values() if version not in known)
            encoded = tuple((rank, known[version]) for rank, version in held.items())
            alike.setdefault((self._owners(name), encoded), []).append(name)
        groups, room = [], _ALL_INLINE
        for (owners, encoded), names in alike.items():
            data = encoded[0][1]
            if len(encoded) == 1 and isinstance(data, bytes) and len(data) <= min(_INLINE, room):
                room -= len(data)
                groups.append(Values(sorted(names), data, owners))
                continue
            groups.append(Values(sorted(names), None, owners))
            for rank, data in encoded:
                source = as_tensor(data)
                item = Item(min(names), source.shape, source.dtype, Box.whole(source.shape), source)
                self.items.setdefault((VALUES, rank), []).append(item)
        return groups

    def _versions(self, name: str, lowest: StoredTensor | StoredValue) -> dict[int, Any]:
        """Give each distinct version of an entry, by the lowest rank that held it."""
        versions = self._catalog.versions.get(name)
        if versions is None:
            return {0: lowest}
        owners = sorted(set(versions.owners) - {-1})
        return {owner: versions.of(owner) for owner in owners} if versions.of else {owners[0]: lowest}

    def _owners(self, name: str) -> int | None:
        versions = self._catalog.versions.get(name)
        return None if versions is None else self.tables.ranks(versions.owners)


def _placed(plan: FilePlan) -> list[Placed]:
    return [
        Placed(item.name, item.source, item.box, item.dtype, at)
        for item, at in zip(plan.items, plan.starts, strict=False)
    ]
