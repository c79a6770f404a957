"""Reading and writing one file of an fsspec file system."""

import contextlib
import posixpath
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import fsspec
from fsspec.spec import AbstractBufferedFile

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.storage.base import Reader, Writer
from dcheckpoint.storage.faults import (
    check_whole,
    cut_short,
    describe,
    front,
    not_found,
)
from dcheckpoint.storage.local_files import temporary_beside

if TYPE_CHECKING:
    from dcheckpoint.storage.generic import GenericStore


def is_concurrent(system: Any) -> bool:
    return system.async_impl or system.protocol == "hf"


def remove(system: Any, path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        system.rm_file(path)  # `rm` would expand globs


class GenericReader(Reader):
    def __init__(self, store: "GenericStore", name: str) -> None:
        self._store, self._name = store, name

    def read_into(self, buffer: memoryview, offset: int, count: int) -> None:
        if count == 0:
            return
        where, end = self._store.where(self._name), offset + count

        def fetch(system: Any, path: str) -> bytes:
            if system.async_impl:
                return system.cat_file(path, start=offset, end=end)
            return system.cat_file(path, start=offset, end=end, cache_type="none")

        try:
            data = self._store.run("read", self._name, fetch)
            if len(data) != count:
                raise StorageError(f"Cannot read {where}: asked for {count} bytes and got {len(data)}")
        except StorageError:
            if not (entry := self._store.stat(self._name)):
                raise not_found(where) from None
            if entry.size < end:
                raise cut_short(where, end) from None
            raise
        front(buffer, count)[:] = data

    def close(self) -> None:
        """Nothing is held between reads."""


class GenericWriter(Writer):
    """fsspec's files are written from start to end, so each part waits for those before it."""

    def __init__(self, store: "GenericStore", name: str, size: int) -> None:
        self._store, self._name, self._size = store, name, size
        self._turn = threading.Condition()
        self._position = 0
        self._failure: str | None = None
        self._temporary: str | None = None
        self._file: Any = None
        store.run("write", name, self._open)

    def _open(self, system: Any, path: str) -> None:
        # Object stores show a file once it is whole, and rename by copying. Others need the rename.
        if not is_concurrent(system):
            system.makedirs(posixpath.dirname(path), exist_ok=True)
            self._temporary = temporary_beside(path)
        self._file = system.open(self._temporary or path, "wb")

    def _step(self, work: Callable[[Any, str], object]) -> None:
        if self._failure:
            raise StorageError(self._failure)
        try:
            self._store.run("write", self._name, work)
        except BaseException as error:
            self._failure = str(error) or describe(error)
            raise
        finally:
            self._turn.notify_all()

    def write(self, buffer: memoryview, offset: int, count: int) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._failure or self._position == offset)
            self._step(lambda *_: self._file.write(bytes(front(buffer, count))))
            self._position += count

    def finish(self) -> None:
        def publish(system: Any, path: str) -> None:
            check_whole(self._store.where(self._name), self._position, self._size)
            self._file.close()
            if self._temporary:
                _rename(system, self._temporary, path)

        with self._turn:
            self._step(publish)
            self._file = None

    def abort(self) -> None:
        def discard(system: Any, path: str) -> None:
            if self._temporary:
                with contextlib.suppress(Exception):
                    file.close()
                remove(system, self._temporary)
            elif isinstance(file, AbstractBufferedFile):
                file.closed = True  # or collecting it would publish what it holds
                file.discard()

        with self._turn:
            self._failure = self._failure or f"Cannot write {self._store.where(self._name)}: it was aborted"
            self._turn.notify_all()
            file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(CheckpointError):
                self._store.run("abort", self._name, discard)


def _rename(system: Any, source: str, target: str) -> None:
    if type(system).mv is not fsspec.AbstractFileSystem.mv:
        system.mv(source, target)
    else:  # the inherited one expands globs
        system.cp_file(source, target)
        system.rm_file(source)
