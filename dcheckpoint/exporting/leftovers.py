"""The hidden folders and marks of an export that is under way, by which the next one clears up after a kill."""

import contextlib
from collections.abc import Collection, Iterable, Iterator

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.source import Folder
from dcheckpoint.storage import Store, removal

_MARK = ".dcheckpoint-unfinished-"


@contextlib.contextmanager
def staging(target: Store, folder: str) -> Iterator[Store]:
    """Give the empty folder `folder` of `target` to write in, and clear it again after an error."""
    clear_stage(target, folder)
    try:
        yield target.child(folder)
    except BaseException:
        with contextlib.suppress(CheckpointError):
            clear_stage(target, folder)
        raise


def clear_stage(target: Store, folder: str) -> None:
    """Remove a staging folder. Raises `StorageError` if it is a link."""
    removal.remove(target, [entry.name for entry in target.child(folder).list() if not entry.is_folder], folder)
    removal.tidy(target, folder)


@contextlib.contextmanager
def marking(target: Store, present: Collection[str], tags: Iterable[str]) -> Iterator[None]:
    """Mark the files `*-<tag>.safetensors` as an export's, for as long as the block writes or removes them.

    `present` is what `target` holds. When the block succeeds, the marks of killed exports go too, so the block has to
    remove the files that `marked` gives.
    """
    earlier = marks(present)
    own = {_MARK + tag for tag in tags} - earlier
    try:
        for name in own:
            target.put(name, b"\n")
        yield
    except BaseException:
        with contextlib.suppress(CheckpointError):
            removal.remove(target, own)
        raise
    removal.remove(target, own | earlier)


def marks(present: Collection[str]) -> set[str]:
    return {name for name in present if name.startswith(_MARK)}


def marked(present: Collection[str]) -> set[str]:
    """Those of the files `present` that a killed export was writing or removing."""
    endings = tuple(f"-{name.removeprefix(_MARK)}.safetensors" for name in marks(present))
    return {name for name in present if name.endswith(endings)}


def tidy(folder: Folder) -> None:
    """Clear the temporary files and unfinished uploads of a killed export. `folder` was listed before this export."""
    # An unfinished upload does not say whose it is, so those stay unless an export is known to have died here.
    if not folder.store.remote or any(name.startswith(".dcheckpoint-") for name in [*folder.files, *folder.folders]):
        removal.tidy(folder.store)
