"""Keeping an export from replacing the files that it reads."""

import os
from collections.abc import Collection, Iterator

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats import manifest
from dcheckpoint.formats.catalog import Boxed, Catalog, Computed, StoredTensor
from dcheckpoint.sharding.box import Box
from dcheckpoint.storage import Store
from dcheckpoint.storage.local import LocalStore


def spare_source(catalog: Catalog, target: Store, doomed: Collection[str]) -> None:
    """Refuse to replace or delete a file of `target` that `catalog` reads."""
    if not doomed:
        return
    read = {(catalog.store, name) for name in (catalog.file, manifest.NAME) if name}
    for tensor in catalog.tensors.values():
        read.update(_files_of(tensor, Box.whole(tensor.shape)))
    addresses = {address for store, name in read for address in _addresses(store, name)}
    for name in doomed:
        if _addresses(target, name)[0] in addresses:
            raise CheckpointError(f"{target.where(name)} is part of the export's own source: choose another path")


def _files_of(tensor: StoredTensor, box: Box) -> Iterator[tuple[Store, str]]:
    if 0 in box.shape:
        return
    if isinstance(tensor, Boxed):
        yield from ((extent.file.store, extent.file.name) for extent in tensor.extents(box))
    elif isinstance(tensor, Computed):
        for source, part in tensor.inputs(box):
            yield from _files_of(source, part)


def _addresses(store: Store, name: str) -> list[str]:
    """Where the name itself lies, and where it leads if it is a symbolic link."""
    path = store.where(name)
    if not isinstance(store, LocalStore):
        return [path]
    return [os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)), os.path.realpath(path)]
