"""The one check that every removal passes: nothing is deleted through a link.

`top` is always the folder that the user named, which may itself be a link. A link or a mount point below it leads to
files that belong to somebody else, such as another run. Callers name the exact files that they wrote, so there is no
recursive removal here. Outside `storage/`, nothing calls `Store.delete` or `Store.tidy`.
"""

import math
from collections.abc import Collection

from dcheckpoint.errors import StorageError
from dcheckpoint.storage.base import Store


def leads_outside(top: Store, folder: str) -> bool:
    """Whether the way from `top` down to `folder`, a relative path, passes a link or a mount point."""
    levels = [level for level in folder.split("/") if level]
    return ".." in levels or any(top.is_link("/".join(levels[:depth])) for depth in range(1, len(levels) + 1))


def remove(top: Store, names: Collection[str], folder: str = "") -> None:
    """Delete the files `names` from `folder` below `top`, durably. A file that is a link loses only that link.

    Raises `StorageError`, before it deletes anything, if one of them lies behind a link.
    """
    if names:
        for parent in {f"{folder}/{name}".rpartition("/")[0] for name in names}:
            _check(top, parent)
        (top.child(folder) if folder else top).delete(names)


def tidy(top: Store, folder: str = "", before: float = math.inf) -> None:
    """Clear what dead writers left in `folder` below `top`, as `Store.tidy` does, unless it lies behind a link."""
    _check(top, folder)
    (top.child(folder) if folder else top).tidy(before)


def _check(top: Store, folder: str) -> None:
    if leads_outside(top, folder):
        raise StorageError(f"Nothing is deleted in {top.where(folder.strip('/'))}, since a link leads there")
