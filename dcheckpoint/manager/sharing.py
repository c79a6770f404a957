"""Files that several steps hold as hard links. Two neighbouring steps never share one."""

import os
from collections.abc import Callable, Iterator

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError
from dcheckpoint.formats import checksums
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.manifest import File
from dcheckpoint.manager.journal import Step
from dcheckpoint.progress import log
from dcheckpoint.storage import Store, removal
from dcheckpoint.storage.local import LocalStore

Files = dict[str, tuple[File, str]]
"""A step's files and their names, by their place in the save and their content hash."""


def files_of(folder: Store) -> Files:
    """A damaged step has none."""
    try:
        return index(manifests.read(folder))
    except (DamagedError, NotFoundError):
        return {}


def index(manifest: manifests.Manifest) -> Files:
    return {f"{f.kind}-{f.rank}-{f.part}-{f.hash}": (f, f.name(manifest.id)) for f in manifest.files}


def inode(folder: Store, name: str) -> int | None:
    """What the names of one file have in common. None where each name has bytes of its own, or is missing."""
    try:
        return os.stat(folder.where(name)).st_ino if isinstance(folder, LocalStore) else None
    except OSError:
        return None


def is_sound(folder: Store, file: File, name: str) -> bool:
    """Whether every byte of `name` is as `file` says."""
    match = manifests.DATA_FILE.fullmatch(name)
    assert match
    return checksums.is_sound(folder, file, match["id"])


def separate(root: Store, earlier: list[Step], older: Step, newer: Step, stop: Callable[[], bool]) -> None:
    """Before `older` and `newer` become neighbours, give `older` other copies of the files that they share.

    `earlier` are the steps that stay before `older`. A failure is only logged: on a full disk, the
    removals that follow are the cure.
    """
    folder, after = root.child(older.folder), root.child(newer.folder)
    if not isinstance(root, LocalStore) or removal.leads_outside(root, older.folder):
        return
    try:
        taken = set(_inodes(after)) - {None}
        if taken.isdisjoint(_inodes(folder)):
            return
        avoid = taken.union(*(_inodes(root.child(step.folder)) for step in earlier[-1:]))
        # Steps that stay for good then take turns between two copies, as the recent ones do.
        donors = [(donor, files_of(donor)) for donor in (root.child(step.folder) for step in earlier[-3:-1])]
        for key, (file, name) in files_of(folder).items():
            if inode(folder, name) not in taken or stop():
                continue
            spares = ((donor, files[key][1]) for donor, files in donors if key in files)
            if not any(
                inode(donor, other) not in avoid and is_sound(donor, file, other) and folder.link(donor, other, name)
                for donor, other in spares
            ):
                _rewrite(folder, name, file.size)
        folder.sync()
    except CheckpointError as error:
        log.warning("Steps %d and %d may share a file: %s", older.step, newer.step, error)


def _inodes(folder: Store) -> Iterator[int | None]:
    return (inode(folder, entry.name) for entry in folder.list() if manifests.DATA_FILE.fullmatch(entry.name))


def _rewrite(folder: Store, name: str, size: int) -> None:
    part = folder.part_size(size)
    buffer = memoryview(bytearray(part))
    with folder.open(name) as reader:
        writer = folder.create(name, size)
        try:
            for offset in range(0, size, part):
                count = min(part, size - offset)
                reader.read_into(buffer, offset, count)
                writer.write(buffer, offset, count)
            writer.finish()
        finally:
            writer.abort()
