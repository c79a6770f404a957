"""Copying a native checkpoint byte for byte, checked on the way."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.checksums import is_sound
from dcheckpoint.formats.native_file import NativeFile
from dcheckpoint.memory import Buffer
from dcheckpoint.progress import Progress
from dcheckpoint.reading.fetch import Readers
from dcheckpoint.saving import commit
from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.storage import Entry, Store
from dcheckpoint.threads import run_all

_FILES_AT_ONCE = 32
"""Enough to keep small files flowing, and few enough that their headers take little memory."""


class StoppedError(CheckpointError):
    """A copy was asked to stop."""


def copy_file(
    source: Store,
    target: Store,
    file: manifests.File,
    save_id: str,
    progress: Callable[[int], object] = lambda count: None,
    stop: threading.Event | None = None,
) -> bool:
    """Copy one data file, unless `target` holds it already with every byte right. Gives whether it copied.

    The file is durable on return. `progress` gets byte counts that add up to the file's size.
    Raises `DamagedError` only for a fault of the source, and `StoppedError` soon after `stop` is set.
    """

    return bool(_copy_files(source, target, [file], save_id, progress, stop))


def _copy_files(
    source: Store,
    target: Store,
    files: Sequence[manifests.File],
    save_id: str,
    progress: Callable[[int], object],
    stop: threading.Event | None,
) -> int:
    def go_on(count: int = 0) -> None:
        if stop is not None and stop.is_set():
            raise StoppedError(f"the copy to {target.url} was stopped")

    go_on()
    found: dict[manifests.File, Entry | None] = {}
    run_all(files, lambda file, _: found.setdefault(file, target.stat(file.name(save_id))), target.concurrency)
    originals = []
    for file in files:
        if found[file] and is_sound(target, file, save_id, go_on):
            progress(file.size)
        else:
            originals.append(NativeFile(source, file, save_id))
    run_all(originals, lambda original, _: original.load(), source.concurrency)
    readers = Readers()

    def fill(original: NativeFile, buffer: Buffer, shift: int, start: int, stop: int) -> None:
        go_on()
        readers.read(original, start, stop, buffer.view[start + shift :])

    # The header comes through `fill` as well, since only whole blocks can be checked.
    images = [Image(file.name, file.entry.size, b"", partial(fill, file), file.block) for file in originals]
    try:
        write_images(target, images, progress)
    finally:
        readers.close()
    return len(images)


def copy_checkpoint(
    source: Store,
    target: Store,
    *,
    overwrite: bool = False,
    shown: bool = True,
    stop: threading.Event | None = None,
) -> manifests.Manifest:
    """Make `target` hold the native checkpoint at `source`. Run again, it goes on from where it stopped.

    The manifest is written last. Another checkpoint at `target` is an `ExistsError`, or with `overwrite`
    stays loadable until the copy is whole. `shown` says whether progress is drawn or logged.
    """
    manifest = manifests.read(source)
    committed = target.holds(manifests.NAME, manifests.encode(manifest))
    if not committed and not overwrite:
        commit.check_vacant(target)
    with Progress(f"copy to {target.url}", manifest.size, shown) as progress:
        for at in range(0, len(manifest.files), _FILES_AT_ONCE):
            _copy_files(source, target, manifest.files[at : at + _FILES_AT_ONCE], manifest.id, progress.add, stop)
        if not committed:
            commit.commit(target, manifest, overwrite)
    return manifest
