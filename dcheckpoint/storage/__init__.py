"""Bytes on local disks, on S3 and on any other fsspec file system, behind one interface."""

import concurrent.futures.thread  # noqa: F401 (fsspec needs it, and it cannot be imported during exit)
import os
from collections.abc import Mapping
from typing import Any

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.storage.base import ALIGNMENT, Entry, Reader, Store, Writer
from dcheckpoint.storage.local import LocalStore
from dcheckpoint.storage.location import locate

__all__ = ["ALIGNMENT", "Entry", "Reader", "Store", "Writer", "address", "open_store"]


def open_store(
    path: str | os.PathLike[str] | Store,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> Store:
    """The folder at `path`. Opening does no I/O, and a store needs no closing.

    `storage_options` go to the fsspec file system. `timeout` caps the seconds for which one request
    may stall or be retried.
    """
    if isinstance(path, Store):
        return path
    if not isinstance(storage_options, Mapping | None):
        raise CheckpointError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    location = locate(path)
    if location.protocol == "file":
        return LocalStore(location.path)
    if location.protocol == "s3":
        try:
            from dcheckpoint.storage.s3 import open_s3
        except ImportError as error:
            raise StorageError(f"Cannot open {location.url}: {error}. Install s3fs") from error
        return open_s3(location, storage_options or {}, timeout)
    from dcheckpoint.storage.generic import open_generic

    return open_generic(location, storage_options or {})


def address(path: str | os.PathLike[str] | Store) -> str:
    """What `open_store(path).url` is, without a connection."""
    return path.url if isinstance(path, Store) else locate(path).url
