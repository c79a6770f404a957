"""The files of a foreign checkpoint, none of which is trusted."""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import xxhash

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, some
from dcheckpoint.formats.catalog import DataFile
from dcheckpoint.sizes import KIB, MIB, format_size
from dcheckpoint.storage import Store
from dcheckpoint.threads import run_all

T = TypeVar("T")
R = TypeVar("R")

METADATA_LIMIT = 512 * MIB
"""The largest pickle, zip directory or index."""

MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
"""What Python raises when data does not have the structure that its format promises."""

_EDGE = 16 * KIB
_LFS = b"version https://git-lfs"


@contextlib.contextmanager
def parsing(where: str) -> Iterator[None]:
    """Report malformed data, and files that it names in vain, as damage to `where`."""
    try:
        yield
    except NotFoundError as error:
        raise DamagedError(f"{where} is incomplete: {error}") from error
    except MALFORMED as error:
        raise DamagedError(f"{where} is damaged: {type(error).__name__}: {str(error)[:200]}") from error


def too_large(where: str) -> CheckpointError:
    return CheckpointError(f"{where} has more metadata than the limit of {format_size(METADATA_LIMIT)}")


def inside(name: object, where: str) -> str:
    """`name`, which the file `where` gave, if it is a path that stays in that file's folder."""
    if (
        not isinstance(name, str)
        or not name.isprintable()
        or len(name) > 1024
        or any(mark in name for mark in ("\\", "::"))
        or any(level in ("", "..") for level in name.split("/"))
    ):
        raise DamagedError(f"{where} names the file {name!r:.200}, which is outside its folder")
    return name.removeprefix("./")


def refuse_pointer(head: bytes, where: str) -> None:
    if head.startswith(_LFS):
        raise DamagedError(f"{where} is a Git LFS pointer, and not the file itself: run `git lfs pull`")


def refuse_broken_links(store: Store, matters: Callable[[str], object]) -> None:
    """Refuse a folder in which a file whose name `matters` is a link to nothing. Listings leave such links out."""
    if broken := [f"{name} -> {target}" for name, target in store.broken_links().items() if matters(name)]:
        raise DamagedError(
            f"{store.url} has symbolic links that lead nowhere ({some(broken, 2)}). If it is a snapshot from a hub's "
            "cache, copy it again with `cp -rL`, or mount the cache's blobs folder too"
        )


class Folder:
    """A store with its listing."""

    def __init__(self, store: Store) -> None:
        entries = store.list()
        self.store, self.url = store, store.url
        self.files = {entry.name: entry.size for entry in entries if not entry.is_folder}
        self.folders = [entry.name for entry in entries if entry.is_folder]

    def file(self, name: object, named_by: str | None = None) -> DataFile:
        """A file that must be there, because the file `named_by` or the format says so."""
        where = self.store.where(named_by) if named_by else self.url
        name = inside(name, where)
        size = self.files.get(name)
        if size is None and "/" in name and (entry := self.store.stat(name)):
            size = entry.size
        if size is None:
            refuse_broken_links(self.store, name.__eq__)
            other = self.any_case(name)
            hint = f": rename {other}, whose name differs in case" if other else ""
            raise DamagedError(f"{where} needs the file {name}, which is missing{hint}")
        return DataFile(self.store, name, size)

    def any_case(self, name: str) -> str | None:
        """Find the file of this name, or else one whose name differs from it in case alone."""
        return name if name in self.files else next((n for n in self.files if n.lower() == name.lower()), None)

    def text(self, name: str) -> str:
        return text_of(Span(self.file(name)))

    def each(self, items: Sequence[T], read: Callable[[T], R]) -> list[R]:
        """`read` of each item, side by side where that saves waiting."""
        results: dict[int, R] = {}
        workers = self.store.concurrency if self.store.remote else 2
        run_all(range(len(items)), lambda n, _: results.__setitem__(n, read(items[n])), workers)
        return [results[n] for n in range(len(items))]


class Span(io.RawIOBase):
    """A range of a file. It keeps its first and last bytes, where formats put their metadata."""

    def __init__(self, file: DataFile, start: int = 0, size: int | None = None, head: bytes | None = None) -> None:
        self.file, self.start, self.size = file, start, file.size if size is None else size
        self._position = 0
        self.head = self._fetch(0, min(self.size, _EDGE)) if head is None else head
        self._tail = b""

    def _fetch(self, offset: int, count: int) -> bytes:
        if count > METADATA_LIMIT:
            raise too_large(self.file.url)
        if not count:
            return b""
        data = io.BytesIO(bytes(count))  # which hands over its buffer as bytes with no copy
        with self.file.open(shared=True) as reader, data.getbuffer() as buffer:
            reader.read_into(buffer, self.start + offset, count)
        return data.getvalue()

    def at(self, offset: int, count: int) -> bytes:
        stop = offset + count
        if offset < 0 or count < 0 or stop > self.size:
            raise DamagedError(
                f"{self.file.url} is cut short or damaged: it has {self.size} bytes, and {stop} are needed"
            )
        if stop <= len(self.head):
            return self.head[offset:stop]
        edge = max(0, self.size - _EDGE)
        if offset < edge:
            return self._fetch(offset, count)
        self._tail = self._tail or self._fetch(edge, self.size - edge)
        return self._tail[offset - edge : stop - edge]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, self.size)
        self._position = self.size if size < 0 else min(start + size, self.size)
        return self.at(start, self._position - start)


def digest_of(file: DataFile, start: int, count: int) -> bytes:
    """Hash a range of a file."""
    digest, step = xxhash.xxh3_128(), 8 * MIB
    with file.open(shared=True) as reader:
        for at in range(start, start + count, step):
            digest.update(reader.read(at, min(step, start + count - at)))
    return digest.digest()


def text_of(span: Span) -> str:
    refuse_pointer(span.head, span.file.url)
    with parsing(span.file.url):
        return span.at(0, span.size).decode("utf-8-sig")
