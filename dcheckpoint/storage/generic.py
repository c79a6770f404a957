"""A folder on any other fsspec file system."""

import contextlib
import datetime
import math
import posixpath
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import fsspec

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.sizes import MIB
from dcheckpoint.storage.base import Entry, Reader, Store, Writer
from dcheckpoint.storage.faults import (
    describe,
    not_found,
    redact,
    secrets_in,
    taken,
    too_large,
)
from dcheckpoint.storage.generic_files import GenericReader, GenericWriter, is_concurrent, remove
from dcheckpoint.storage.local_files import is_temporary
from dcheckpoint.storage.location import Location

T = TypeVar("T")

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def open_generic(location: Location, options: Mapping[str, Any]) -> "GenericStore":
    return GenericStore(_System(location, options), location.url, "")


class _System:
    """The file system, made at its first use, since some connect when they are made."""

    def __init__(self, location: Location, options: Mapping[str, Any]) -> None:
        self._location, self._options = location, options
        self._lock = threading.Lock()
        self._opened: tuple[Any, str] | None = None
        self.turns = threading.RLock()

    def _open(self) -> tuple[Any, str]:
        with self._lock:
            if self._opened is None:
                options = {"skip_instance_cache": True, **self._options}
                self._opened = fsspec.core.url_to_fs(self._location.path, **options)
            return self._opened

    def _forget(self) -> None:
        """Have the next request make a cloud's file system anew, since only then does it look for credentials."""
        with self._lock:
            if self._opened and is_concurrent(self._opened[0]):
                self._opened = None

    def run(self, task: str, relative: str, work: Callable[[Any, str], T]) -> T:
        """Call `work(file system, path)`. Any error becomes a `StorageError`, "Cannot `task`"."""
        try:
            system, root = self._open()
            # Blocking file systems (FTP, archives) tend to have one connection or one file position.
            with contextlib.nullcontext() if is_concurrent(system) else self.turns:
                return work(system, _join(root, relative))
        except CheckpointError as error:
            failure = type(error)(*error.args)
        except Exception as error:
            reason = "this storage cannot do that" if isinstance(error, NotImplementedError) else describe(error)
            secrets = [*self._location.secrets, *secrets_in(self._options)]
            failure = StorageError(f"Cannot {task}: {redact(reason, secrets)}")
            self._forget()
        # Raised out here so that the original, which may hold a credential, is not chained to it.
        raise failure


def _join(root: str, relative: str) -> str:
    """`root` followed by `relative`, which may lead up first. A web address keeps its query."""
    root, mark, query = root.partition("?") if root.startswith(("http://", "https://")) else (root, "", "")
    for level in filter(None, relative.split("/")):
        root = posixpath.dirname(root.rstrip("/")) if level == ".." else posixpath.join(root, level)
    return root + mark + query


class GenericStore(Store):
    remote = True
    concurrency = 8
    read_size = 8 * MIB
    read_gap = MIB

    def __init__(self, system: _System, url: str, relative: str) -> None:
        self._system, self.url, self._relative = system, url, relative

    def run(self, action: str, name: str, work: Callable[[Any, str], T]) -> T:
        return self._system.run(f"{action} {self.where(name) if name else self.url}", f"{self._relative}/{name}", work)

    def where(self, name: str) -> str:
        return self.url + name if self.url.endswith("/") else f"{self.url}/{name}"

    def part_size(self, size: int) -> int:
        return 8 * MIB

    def child(self, name: str) -> "GenericStore":
        return GenericStore(self._system, self.where(name).rstrip("/"), f"{self._relative}/{name}")

    def parent(self) -> tuple["GenericStore", str]:
        scheme, _, rest = self.url.partition("://")
        rest, chain, outer = rest.partition("::")
        folder, name = posixpath.split(rest)
        return GenericStore(self._system, f"{scheme}://{folder}{chain}{outer}", f"{self._relative}/.."), name

    def stat(self, name: str) -> Entry | None:
        def work(system: Any, path: str) -> Entry | None:
            system.invalidate_cache(path)
            try:
                entry = _entry(name, system.info(path))
            except _ABSENT as error:
                _confirm_absence(error)
                return None
            return None if entry.is_folder else entry

        return self.run("look up", name, work)

    def list(self, recursive: bool = False) -> list[Entry]:
        entries = []
        for entry in self.run("list", "", _listing):
            if recursive and entry.is_folder:
                below = self.child(entry.name).list(recursive=True)
                entries += [Entry(f"{entry.name}/{e.name}", e.size, e.modified) for e in below]
            elif not is_temporary(entry.name):
                entries.append(entry)
        return sorted(entries, key=lambda entry: entry.name)

    def read(self, name: str, limit: int) -> bytes:
        if not (entry := self.stat(name)):
            raise not_found(self.where(name))
        if entry.size <= limit:
            data = self.run("read", name, lambda system, path: system.cat_file(path))
            if len(data) <= limit:
                return data
        raise too_large(self.where(name), limit)

    def open(self, name: str, shared: bool = False) -> Reader:
        return GenericReader(self, name)

    def put(self, name: str, data: bytes, exclusive: bool = False) -> None:
        with self._system.turns:
            if not (exclusive and self.stat(name)):
                writer = self.create(name, len(data))
                try:
                    writer.write(memoryview(data), 0, len(data))
                    writer.finish()
                finally:
                    writer.abort()
            # fsspec has no portable exclusive create, so look again for a rival that wrote meanwhile.
            if exclusive and not self.holds(name, data) and self.stat(name):
                raise taken(self.where(name))

    def create(self, name: str, size: int) -> Writer:
        return GenericWriter(self, name, size)

    def sync(self) -> None:
        """fsspec offers nothing beyond closing a file."""

    def link(self, source: Store, source_name: str, name: str) -> bool:
        return False

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            self.run("delete", name, remove)

    def tidy(self, before: float = math.inf) -> None:
        entries = self.run("list", "", _listing)
        self.delete([entry.name for entry in entries if is_temporary(entry.name) and entry.modified < before])
        if not self.list(recursive=True):
            for entry in entries:
                if entry.is_folder:
                    self.child(entry.name).tidy()
            self.run("remove", "", _remove_folder)


def _confirm_absence(error: OSError) -> None:
    """Some file systems call any failure "not found", and keep the true one as its cause."""
    cause = error.__cause__
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    broken = isinstance(cause, OSError) and not isinstance(cause, _ABSENT) and (cause.errno or not cause.args)
    if cause and (status not in (404, 410) if status else broken):
        raise cause


def _entry(name: str, info: dict[str, Any]) -> Entry:
    time = next((info[key] for key in ("mtime", "LastModified", "last_modified", "created") if key in info), 0)
    time = time.timestamp() if isinstance(time, datetime.datetime) else time
    folder = info["type"] == "directory"
    return Entry(name, 0 if folder else info.get("size") or 0, time if isinstance(time, int | float) else 0, folder)


def _listing(system: Any, path: str) -> list[Entry]:
    system.invalidate_cache(path)
    try:
        items = system.ls(path, detail=True)
    except _ABSENT as error:
        _confirm_absence(error)
        return []
    # The listing of a file is that file.
    inside = (item for item in items if item["name"].strip("/") != path.strip("/"))
    return [_entry(posixpath.basename(item["name"].rstrip("/")), item) for item in inside]


def _remove_folder(system: Any, path: str) -> None:
    # On object stores, which have no folders, `rmdir` is for deleting a bucket.
    if not system.async_impl:
        with contextlib.suppress(OSError, NotImplementedError):
            system.rmdir(path)
