"""Putting an export's files in a folder, so that it looks complete only when it is."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats import manifest
from dcheckpoint.formats.catalog import Boxed, Catalog, Computed, StoredTensor
from dcheckpoint.memory import Buffer
from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.sharding.box import Box
from dcheckpoint.storage import Store
from dcheckpoint.storage.local import LocalStore

_STAGE = ".dcheckpoint-export"


def publish(
    target: Store,
    images: Sequence[Image],
    texts: Mapping[str, bytes],
    last: str,
    replaced: Sequence[str],
    progress: Callable[[int], object],
) -> None:
    """Write the large files `images` and the small files `texts`. The one named `last` marks them as complete.

    The files `replaced` go, in that order, once all the new bytes are stored: until then these lie in a hidden
    folder. After an error up to that point, `target` is as it was.
    """
    stage = target.child(_STAGE)
    order = sorted([*texts, *(image.name for image in images)], key=lambda name: name == last)
    staged = [name for name in order if name in replaced or (replaced and name == last)]
    direct = [name for name in order if name not in staged]
    by_name = {image.name: image for image in images}

    def write(store: Store, wanted: Collection[str]) -> None:
        write_images(store, [by_name[name] for name in wanted if name in by_name], progress)
        for name in wanted:
            if name in texts:
                store.put(name, texts[name])

    try:
        _clear(stage)
        write(stage, staged)
        write(target, [name for name in direct if name != last])
        write(target, [name for name in direct if name == last])
    except BaseException:
        with contextlib.suppress(CheckpointError):
            target.delete(direct[::-1])
            _clear(stage)
        raise
    # Where one file replaces one file, there is no moment without a model.
    target.delete([name for name in replaced if name != last or len(staged) > 1])
    for name in staged:
        if not target.link(stage, name, name):
            _copy(stage, target, name, by_name[name].size if name in by_name else len(texts[name]))
    target.sync()
    _clear(stage)


def _clear(stage: Store) -> None:
    stage.delete([entry.name for entry in stage.list(recursive=True)])
    if isinstance(stage, LocalStore):
        stage.tidy()


def _copy(source: Store, target: Store, name: str, size: int) -> None:
    with source.open(name) as reader:

        def fill(buffer: Buffer, shift: int, start: int, stop: int) -> None:
            reader.read_into(buffer.view[start + shift :], start, stop - start)

        write_images(target, [Image(name, size, b"", fill)], lambda count: None)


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
