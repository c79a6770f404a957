"""The errors that the library raises."""

import difflib
from collections.abc import Collection, Iterable


class CheckpointError(Exception):
    """Base of every error that the library raises."""


class DamagedError(CheckpointError):
    """Stored bytes are missing, cut short or wrong. Trying again will not help."""


class MismatchError(CheckpointError):
    """The checkpoint is sound, but does not fit the state that it is to be loaded into."""


class StorageError(CheckpointError):
    """The storage failed or refused. This says nothing about the checkpoint."""


class NotFoundError(CheckpointError):
    """The storage answered, and the file or checkpoint is not there."""


class ExistsError(CheckpointError):
    """The file or checkpoint is there already."""


class RankTimeoutError(CheckpointError):
    """A rank did not arrive, or stopped answering."""


def some(items: Collection[object], limit: int = 5) -> str:
    """The first few of `items`, and how many more there are, for a message."""
    shown = ", ".join(str(item) for item, _ in zip(items, range(limit), strict=False))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def nearest(name: str, names: Iterable[str]) -> list[str]:
    """Up to three of `names` that the user may have meant by `name`."""
    words = set(name.replace("/", ".").split("."))
    # difflib is slow, so it only sees the names that share most words with this one.
    likely = sorted(names, key=lambda other: -len(words.intersection(other.replace("/", ".").split("."))))
    return difflib.get_close_matches(name, likely[:200], n=3, cutoff=0.4)
