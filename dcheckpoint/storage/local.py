"""A folder on a local or mounted file system."""

import contextlib
import errno
import math
import os
import stat
from collections.abc import Collection, Iterator

from dcheckpoint.errors import StorageError, some
from dcheckpoint.sizes import KIB, MIB
from dcheckpoint.storage import posix
from dcheckpoint.storage.base import Entry, Reader, Store, Writer
from dcheckpoint.storage.faults import taken, too_large
from dcheckpoint.storage.local_files import LocalReader, LocalWriter, is_temporary, temporary_beside

_ABSENT = (FileNotFoundError, NotADirectoryError)


class LocalStore(Store):
    remote = False
    concurrency = 8
    read_size = 8 * MIB
    read_gap = 256 * KIB

    def __init__(self, path: str) -> None:
        self.url = path

    def part_size(self, size: int) -> int:
        return 8 * MIB

    def child(self, name: str) -> "LocalStore":
        return LocalStore(self.where(name).rstrip("/") or "/")

    def parent(self) -> tuple["LocalStore", str]:
        folder, name = os.path.split(self.url)
        return LocalStore(folder), name

    def stat(self, name: str) -> Entry | None:
        with posix.explained("look up", self.where(name)):
            entry = _entry(self.where(name), name)
        return None if entry is None or entry.is_folder else entry

    def is_link(self, name: str) -> bool:
        return os.path.islink(self.where(name)) or os.path.ismount(self.where(name))

    def broken_links(self) -> dict[str, str]:
        with posix.explained("list", self.url):
            paths = {name: self.where(name) for name in sorted(_names(self.url))}
            return {n: os.readlink(path) for n, path in paths.items() if os.path.islink(path) and not _entry(path, n)}

    def identity(self) -> str:
        return os.path.realpath(self.url)

    def list(self, recursive: bool = False) -> list[Entry]:
        with posix.explained("list", self.url):
            return sorted(self._entries("", recursive, frozenset()), key=lambda entry: entry.name)

    def _entries(self, prefix: str, recursive: bool, above: frozenset[str]) -> Iterator[Entry]:
        folder = os.path.realpath(self.where(prefix))
        if folder in above:  # a symbolic link that leads back up
            return
        for name in _names(folder):
            if is_temporary(name) or not (entry := _entry(f"{folder}/{name}", prefix + name)):
                continue
            if recursive and entry.is_folder:
                yield from self._entries(f"{entry.name}/", recursive, above | {folder})
            else:
                yield entry

    def read(self, name: str, limit: int) -> bytes:
        with LocalReader(self.where(name), shared=True) as reader:
            if reader.size > limit:
                raise too_large(self.where(name), limit)
            return bytes(reader.read(0, reader.size))

    def open(self, name: str, shared: bool = False) -> Reader:
        return LocalReader(self.where(name), shared)

    def put(self, name: str, data: bytes, exclusive: bool = False) -> None:
        def publish(temporary: str, path: str) -> None:
            try:
                (posix.claim if exclusive else os.replace)(temporary, path)
            except FileExistsError:
                # NFS may report a link that it made, but had to ask for twice, as existing.
                if not self.holds(name, data):
                    raise taken(path) from None

        writer = LocalWriter(self.where(name), len(data), publish)
        try:
            writer.write(memoryview(data), 0, len(data))
            writer.finish()
        finally:
            writer.abort()
        with posix.explained("write", self.where(name)):
            posix.sync_folder(os.path.dirname(self.where(name)))

    def create(self, name: str, size: int) -> Writer:
        return LocalWriter(self.where(name), size, self._publish)

    def _publish(self, temporary: str, path: str) -> None:
        os.replace(temporary, path)
        if (folder := os.path.dirname(path)) != self.url:  # out of the reach of `sync`
            posix.sync_folder(folder)

    def sync(self) -> None:
        with posix.explained("sync", self.url), contextlib.suppress(FileNotFoundError):
            posix.sync_folder(self.url)

    def link(self, source: Store, source_name: str, name: str) -> bool:
        if not isinstance(source, LocalStore) or not source.stat(source_name):
            return False
        path = self.where(name)
        temporary = temporary_beside(path)
        with posix.explained("write", path):
            posix.make_folders(os.path.dirname(path))
            try:
                os.link(os.path.realpath(source.where(source_name)), temporary)
            except OSError:
                return False
            try:
                self._publish(temporary, path)
            finally:
                # A rename does nothing if both names are one file already.
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(temporary)
        return True

    def delete(self, names: Collection[str]) -> None:
        failures = []
        for name in names:
            try:
                os.unlink(self.where(name))
            except _ABSENT:
                pass
            except OSError as error:
                failures.append(f"{name} ({error.strerror})")
        for folder in {os.path.dirname(self.where(name)) for name in names}:
            with posix.explained("sync", folder), contextlib.suppress(*_ABSENT):
                posix.sync_folder(folder)
        if failures:
            raise StorageError(f"Cannot delete from {self.url}: {some(failures)}")

    def tidy(self, before: float = math.inf) -> None:
        with posix.explained("tidy", self.url):
            left = [_entry(self.where(name), name) for name in _names(self.url) if is_temporary(name)]
        self.delete([entry.name for entry in left if entry and entry.modified < before])
        with posix.explained("remove", self.url):
            if _holds_only_folders(self.url):
                for folder, _, _ in os.walk(self.url, topdown=False):
                    _remove_if_empty(folder)


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except _ABSENT:
        return []


def _entry(path: str, name: str) -> Entry | None:
    try:
        status = os.stat(path)
    except OSError as error:
        if isinstance(error, _ABSENT) or error.errno == errno.ELOOP:
            return None
        raise
    if stat.S_ISDIR(status.st_mode):
        return Entry(name, 0, status.st_mtime, is_folder=True)
    return Entry(name, status.st_size, status.st_mtime) if stat.S_ISREG(status.st_mode) else None


def _holds_only_folders(path: str) -> bool:
    return not any(files for _, _, files in os.walk(path))


def _remove_if_empty(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError as error:
        # Beside a folder in use: a mount point, or a symbolic link to a folder.
        if error.errno not in {errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, errno.ENOTDIR}:
            raise
