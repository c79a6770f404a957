"""What every kind of storage offers.

Each method raises only `CheckpointError`s: `NotFoundError` when the storage says that a file is not
there, `ExistsError` when an exclusive create loses, `DamagedError` for a read past a file's end, and
`StorageError` for all else (a missing bucket too), once passing faults have been retried. No message
holds a credential. Everything here may be called from any thread.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

ALIGNMENT = 4096
"""Transfers whose buffer address and file offset are multiples of this take the fastest route."""


@dataclass(frozen=True)
class Entry:
    """One item of a listing."""

    name: str
    size: int
    modified: float
    """Seconds since the epoch, or 0 where the storage does not say."""
    is_folder: bool = False


class Reader(ABC):
    """An open file. Opening a remote one costs no request, so a missing file may show at the first read."""

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int, count: int) -> None:
        """Put `count` bytes from `offset` at the start of `buffer`.

        The rest of `buffer` may be overwritten: room up to a multiple of `ALIGNMENT` allows direct I/O.
        """

    @abstractmethod
    def close(self) -> None: ...

    def read(self, offset: int, count: int) -> bytearray:
        data = bytearray(count)
        self.read_into(memoryview(data), offset, count)
        return data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Writer(ABC):
    """A new file of known size, written in parts of `Store.part_size(size)` bytes.

    Parts are started in order, by several threads at once. Only the last may be shorter. A `write`
    may wait for the parts before it, so a thread that fails calls `abort` before it waits for others.
    """

    @abstractmethod
    def write(self, buffer: memoryview, offset: int, count: int) -> None:
        """Write the first `count` bytes of `buffer`, which is free again on return.

        Room in `buffer` up to a multiple of `ALIGNMENT` allows direct I/O.
        """

    @abstractmethod
    def finish(self) -> None:
        """Make the file's bytes durable. Its name is durable after `Store.sync`."""

    @abstractmethod
    def abort(self) -> None:
        """Leave nothing behind, as far as the storage allows, and wake any waiting `write`. Never raises."""


class Store(ABC):
    """A folder, which need not exist yet. Names are relative to it, may hold `/`, and are never globs."""

    url: str
    """The folder's absolute address, safe to print. Equal folders have equal addresses."""

    remote: bool
    """Whether bytes cost so much that ranks should fetch them once and share them."""

    concurrency: int
    """How many reads or writes should be in flight."""

    read_size: int
    """The best size of one read."""

    read_gap: int
    """Unwanted bytes that are cheaper to read than to skip with another request."""

    @abstractmethod
    def part_size(self, size: int) -> int:
        """The size of the parts in which a file of `size` bytes is written: a multiple of 1 MiB."""

    @abstractmethod
    def child(self, name: str) -> "Store":
        """The folder `name` in this one, on the same connections."""

    @abstractmethod
    def parent(self) -> tuple["Store", str]:
        """The folder that holds this path, and this path's name in it. For paths that are files."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None:
        """The file `name`, through symbolic links, or None if there is no such file."""

    @abstractmethod
    def list(self, recursive: bool = False) -> list[Entry]:
        """What the folder holds now, which is nothing if it does not exist. Recursive: files only."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """A whole small file. One of more than `limit` bytes is refused with a `CheckpointError`."""

    @abstractmethod
    def open(self, name: str, shared: bool = False) -> Reader:
        """`shared` says that other processes of this machine are about to read the same bytes."""

    @abstractmethod
    def put(self, name: str, data: bytes, exclusive: bool = False) -> None:
        """Write a small file, all or nothing, and durably, its name included.

        `exclusive` raises `ExistsError` if another writer's file is there. When the outcome is unclear
        the file is read back, so finding exactly `data` there is a success.
        """

    @abstractmethod
    def create(self, name: str, size: int) -> Writer:
        """Start a file, making its folders. An earlier file of that name is replaced, never written into."""

    @abstractmethod
    def sync(self) -> None:
        """Make the names of the files that were finished or linked in this folder durable."""

    @abstractmethod
    def link(self, source: "Store", source_name: str, name: str) -> bool:
        """Give `name` the content of another file without moving its bytes through this process.

        That is a hard link or a server-side copy. Gives False, and leaves nothing, where neither works.
        """

    @abstractmethod
    def delete(self, names: Collection[str]) -> None:
        """Remove files, durably. One that is gone already is no error; any other failure is."""

    @abstractmethod
    def tidy(self, before: float = math.inf) -> None:
        """Clear what dead writers left in this folder beside files: unfinished uploads and temporary
        files of `put`. Then remove the folder if it is empty. Only for a folder that nobody writes to,
        unless `before` is given: what is newer than that time then stays.

        What is being written in the folders below it is left alone.
        """

    def is_link(self, name: str) -> bool:
        """Whether `name` is a symbolic link or a mount point, and so stands for something that lies elsewhere."""
        return False

    def broken_links(self) -> dict[str, str]:
        """Find the symbolic links in this folder that lead to nothing, and where each points."""
        return {}

    def identity(self) -> str:
        """What all the names of this folder have in common, as far as that is known without a request."""
        return self.url

    def bytes_sent(self) -> int:
        """How many bytes this store's connections have sent so far. It shows that a slow upload is still alive."""
        return 0

    def where(self, name: str) -> str:
        """The address of a file, for a message."""
        return f"{self.url.rstrip('/')}/{name}"

    def holds(self, name: str, data: bytes) -> bool:
        """Whether the file `name` is there with exactly these bytes."""
        entry = self.stat(name)
        if entry is None or entry.size != len(data):
            return False
        with self.open(name) as reader:
            return reader.read(0, len(data)) == data
