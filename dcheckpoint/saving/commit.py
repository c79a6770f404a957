"""Turning written files into a checkpoint. All of this runs on the first rank."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence

import msgspec

from dcheckpoint.errors import CheckpointError, DamagedError, ExistsError, NotFoundError, StorageError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.manifest import DATA_FILE, VALUES, File, Manifest, Tensors
from dcheckpoint.progress import log
from dcheckpoint.storage import Store, open_store, removal
from dcheckpoint.storage.room import with_room

_DEBRIS_AGE = 24 * 3600
_STEP_FOLDER = re.compile(r"step-\d{8,}-.+")

Written = tuple[File, str, str]
"""A file, and the least and greatest name in it."""


def _exists(store: Store) -> ExistsError:
    return ExistsError(f"{store.url} already holds a checkpoint. Pass overwrite=True to replace it")


def check_vacant(store: Store) -> None:
    if store.stat(manifests.NAME) is not None:
        raise _exists(store)


def numbered(written: Sequence[Written], tensors: Sequence[Tensors]) -> list[File]:
    """The files, each with its range of tensors."""
    numbers = {name: number for number, name in enumerate(sorted(n for group in tensors for n in group.names))}
    return [
        file if file.kind == VALUES else msgspec.structs.replace(file, first=numbers[first], last=numbers[last])
        for file, first, last in written
    ]


def check_visible(store: Store, manifest: Manifest) -> None:
    """Refuse to commit files that this rank, and so a later load, cannot see."""
    others = [file for file in manifest.files if file.rank]
    listed = {entry.name: entry.size for entry in store.list()} if others else {}
    for file in others:
        name = file.name(manifest.id)
        # A network file system may list from its cache, but it asks its server about a new name.
        if listed.get(name) != file.size and ((found := store.stat(name)) is None or found.size != file.size):
            raise StorageError(
                f"the first rank cannot see {store.where(name)} as rank {file.rank} wrote it. All ranks must share "
                "the folder: use a network file system or S3, not a disk of each node"
            )


def commit(store: Store, manifest: Manifest, overwrite: bool, make_room: Callable[[], bool] = lambda: False) -> None:
    """Write the manifest, then remove what it replaced. The files go too if it surely was not written."""
    try:
        replaced = replaced_id(store) if overwrite else None
        data = manifests.encode(manifest)
    except Exception:
        discard(store, [file.name(manifest.id) for file in manifest.files])
        raise
    try:
        with_room(lambda: store.put(manifests.NAME, data, exclusive=not overwrite), make_room)
    except CheckpointError as error:
        # A request to a remote store may yet arrive, however it failed.
        if isinstance(error, ExistsError) or not (store.remote or _may_hold(store, data)):
            discard(store, [file.name(manifest.id) for file in manifest.files])
        if isinstance(error, ExistsError):
            raise _exists(store) from None
        raise
    if overwrite:
        _remove_replaced(store, manifest.id, replaced)


def replaced_id(store: Store) -> str | None:
    """The id of the checkpoint that an overwrite would replace. Refuses a run's step that is named through a link."""
    folder, name = store.parent()
    if name and folder.is_link(name) and store.identity() != f"{folder.identity().rstrip('/')}/{name}":
        root, step = open_store(store.identity()).parent()
        if _STEP_FOLDER.fullmatch(step) and root.child(manifests.JOURNAL).list():
            raise ExistsError(
                f"{store.url} is a link to {step} of the run in {root.url}, which an overwrite would destroy. "
                "Remove the link, or choose another path"
            )
    try:
        return manifests.read(store).id
    except (NotFoundError, DamagedError):
        return None


def _may_hold(store: Store, data: bytes) -> bool:
    try:
        return store.read(manifests.NAME, manifests.SIZE_LIMIT) == data
    except CheckpointError as error:
        return not isinstance(error, NotFoundError)


def _remove_replaced(store: Store, current: str, replaced: str | None) -> None:
    """Recent files of other saves stay: one of those may be about to commit."""
    try:
        old = time.time() - _DEBRIS_AGE
        found = [(entry, match["id"]) for entry in store.list() if (match := DATA_FILE.fullmatch(entry.name))]
        active = {save for entry, save in found if not 0 < entry.modified < old} - {replaced} | {current}
        removal.remove(store, [entry.name for entry, save in found if save not in active])
        removal.tidy(store, before=old)
    except CheckpointError as error:
        log.warning("the checkpoint is saved, but files of earlier saves remain: %s", error)


def discard(store: Store, files: Sequence[str]) -> None:
    """Remove the files of a save that failed. The failure's own cause is what the caller reports."""
    with contextlib.suppress(CheckpointError):
        removal.remove(store, files)
