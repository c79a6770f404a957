"""Copying a native checkpoint byte for byte, checked on the way."""

import threading
from collections.abc import Callable

from dcheckpoint.errors import CheckpointError, DamagedError, ExistsError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.native_file import NativeFile, content_hash
from dcheckpoint.memory import Buffer
from dcheckpoint.progress import Progress
from dcheckpoint.storage import Store
from dcheckpoint.threads import run_all
from dcheckpoint.weights.verify import check_file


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

    Its name is durable after `target.sync()`. `progress` gets byte counts that add up to the file's size.
    Raises `DamagedError` only for a fault of the source, and `StoppedError` soon after `stop` is set.
    """

    def go_on(count: int = 0) -> None:
        if stop is not None and stop.is_set():
            raise StoppedError(f"the copy to {target.url} was stopped")

    go_on()
    if _is_sound(NativeFile(target, file, save_id), go_on):
        progress(file.size)
        return False
    original = NativeFile(source, file, save_id)
    original.load()
    step = target.part_size(file.size)
    buffers: dict[int, Buffer] = {}
    with original.open() as reader:
        sums = reader.read(original.size, file.size - original.size)
        if content_hash(reader.read(0, file.header), sums) != file.hash:
            raise DamagedError(f"{original.url} changed while it was being copied")
        writer = target.create(original.name, file.size)

        def copy_part(start: int, worker: int) -> None:
            try:
                go_on()
                if worker not in buffers:
                    buffers[worker] = Buffer(min(step, file.size))
                view, count = buffers[worker].view, min(step, file.size - start)
                data = max(0, min(count, original.size - start))
                if data:
                    reader.read_into(view, start, data)
                    original.check(view[:data], start)
                first = max(0, start - original.size)
                view[data:count] = sums[first : first + count - data]
                writer.write(view, start, count)
                progress(count)
            except BaseException as error:
                errors.append(error)
                writer.abort()
                raise errors[0] from None

        errors: list[BaseException] = []
        try:
            run_all(range(0, file.size, step), copy_part, target.concurrency)
            writer.finish()
        except BaseException:
            writer.abort()
            raise
    return True


def _is_sound(file: NativeFile, progress: Callable[[int], object]) -> bool:
    found = file.store.stat(file.name)
    if found is None or found.size != file.entry.size:
        return False
    try:
        check_file(file, progress)
    except DamagedError:
        return False
    return True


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
    data = source.read(manifests.NAME, manifests.SIZE_LIMIT)
    manifest = manifests.decode(data, source.where(manifests.NAME))
    committed = target.holds(manifests.NAME, data)
    if not committed and not overwrite and target.stat(manifests.NAME):
        raise ExistsError(f"{target.url} holds another checkpoint: choose another path, or overwrite it")
    with Progress(f"copy {source.url} to {target.url}", manifest.size, shown) as progress:
        for file in manifest.files:
            copy_file(source, target, file, manifest.id, progress.add, stop)
        target.sync()
        if not committed:
            target.put(manifests.NAME, data, exclusive=not overwrite)
    matches = (manifests.DATA_FILE.fullmatch(entry.name) for entry in target.list())
    target.delete([match[0] for match in matches if match and match["id"] != manifest.id])
    return manifest
