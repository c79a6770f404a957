"""Reading a whole checkpoint to see that it is sound."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dcheckpoint.errors import DamagedError, NotFoundError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Boxed, Catalog
from dcheckpoint.formats.checksums import check_file
from dcheckpoint.formats.detect import open_catalog
from dcheckpoint.progress import Progress
from dcheckpoint.reading import Request, read
from dcheckpoint.sharding.box import Box, cover_fault, slabs
from dcheckpoint.sizes import MIB
from dcheckpoint.storage import Store, open_store

_BATCH_BYTES = 128 * MIB


@dataclass(frozen=True)
class Verdict:
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(path: str | os.PathLike[str] | Store, *, storage_options: Mapping[str, Any] | None = None) -> Verdict:
    """Read every byte of a checkpoint, and list what is wrong with it.

    Only the native format has checksums. Of others, this shows that every tensor is there and can be
    read. A storage that fails says nothing about the checkpoint, and so is an error and not a problem.
    Nor is it a problem if the checkpoint is removed or replaced meanwhile: that raises `NotFoundError`.
    """
    store = open_store(path, storage_options)
    problems: list[str] = []

    def attempt(check: Callable[..., object], *arguments: Any) -> None:
        try:
            check(*arguments)
        except DamagedError as error:
            problems.append(str(error))

    try:
        catalog = open_catalog(store)
    except (DamagedError, NotFoundError) as error:
        return Verdict([str(error)])
    if catalog.file_format != native.FORMAT:
        attempt(_read_all, catalog)
        return Verdict(problems)
    manifest = manifests.reread(catalog.store, catalog.identity)
    with Progress(f"verify {store.url}", manifest.size) as progress:
        for entry in manifest.files:
            attempt(check_file, catalog.store, entry, manifest.id, progress.add)
    if not problems:
        attempt(_check_entries, catalog)
    return Verdict(problems)


def _check_entries(catalog: Catalog) -> None:
    for name, tensor in catalog.tensors.items():
        assert isinstance(tensor, Boxed)
        boxes = [extent.box for extent in tensor.extents(Box.whole(tensor.shape))]
        if fault := cover_fault(tensor.shape, boxes):
            raise DamagedError(f"{name} is damaged: {fault}")
    for value in {id(value): value for value in catalog.values.values()}.values():
        value.read()


def _read_all(catalog: Catalog) -> None:
    tensors = {id(tensor): tensor for tensor in catalog.tensors.values()}.values()
    with Progress(f"verify {catalog.url}", sum(tensor.nbytes for tensor in tensors)) as progress:
        batch: list[Request] = []
        size = 0
        for tensor in tensors:
            for box in slabs(Box.whole(tensor.shape), _BATCH_BYTES // tensor.dtype.itemsize):
                batch.append(Request(tensor, box, torch.empty(box.shape, dtype=tensor.dtype, device="cpu")))
                size += batch[-1].into.nbytes
                if size >= _BATCH_BYTES:
                    read(batch)
                    progress.add(size)
                    batch, size = [], 0
        read(batch)
    for value in catalog.values.values():
        value.read()


def holds_nan(store: Store, name: str) -> bool:
    """Whether the checkpoint in `store` has a tensor `name` with NaN in it."""
    if (tensor := open_catalog(store).tensors.get(name)) is None:
        return False
    for box in slabs(Box.whole(tensor.shape), _BATCH_BYTES // tensor.dtype.itemsize):
        part = torch.empty(box.shape, dtype=tensor.dtype, device="cpu")
        read([Request(tensor, box, part)])
        if part.isnan().any():
            return True
    return False
