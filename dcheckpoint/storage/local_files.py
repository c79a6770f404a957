"""Reading and writing one local file, past the page cache where that is faster."""

import contextlib
import errno
import io
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator

from dcheckpoint.errors import StorageError
from dcheckpoint.sizes import KIB, round_up
from dcheckpoint.storage import posix
from dcheckpoint.storage.base import ALIGNMENT, Reader, Writer
from dcheckpoint.storage.faults import check_whole, cut_short, front, not_found

DIRECT_FROM = 256 * KIB
"""Smaller transfers gain more from the kernel's read-ahead and write-back than they lose by its copy."""

is_temporary = re.compile(r"\.dcheckpoint-[0-9a-f]{16}\.tmp").fullmatch


def temporary_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".dcheckpoint-{os.urandom(8).hex()}.tmp")


class _File:
    """An open file, with a second descriptor for direct I/O from the first transfer that can use one."""

    def __init__(self, path: str, flags: int, direct: bool) -> None:
        self.plain = io.FileIO(path, opener=lambda name, _: os.open(name, flags, 0o666))
        self._path, self._access = path, flags & os.O_ACCMODE
        self._direct: io.FileIO | None = None
        self._try_direct = direct
        self._idle = threading.Condition()
        self._transfers = 0

    @contextlib.contextmanager
    def _descriptors(self, direct: bool) -> Iterator[tuple[int, int | None]]:
        """Holds off `close`: a closed descriptor's number soon stands for another file."""
        with self._idle:
            if self.plain.closed:
                raise OSError(errno.EBADF, "it is closed already")
            if direct and self._try_direct and self._direct is None:
                descriptor = posix.open_direct(self._path, self._access, self.plain.fileno())
                self._direct = None if descriptor is None else io.FileIO(descriptor)
                self._try_direct = descriptor is not None
            second = self._direct.fileno() if self._direct and direct and self._try_direct else None
            self._transfers += 1
        try:
            yield self.plain.fileno(), second
        finally:
            with self._idle:
                self._transfers -= 1
                self._idle.notify_all()

    def transfer(
        self, move: Callable[[int, list[memoryview], int], int], buffer: memoryview, offset: int, count: int
    ) -> bool:
        """Run `os.preadv` or `os.pwritev` over `count` bytes. False if it comes to an end first."""
        if count == 0:
            return True
        wanted, buffer = front(buffer, count), buffer.cast("B")
        padded = round_up(count, ALIGNMENT)
        span = padded if padded <= len(buffer) else count - count % ALIGNMENT
        fits = count >= DIRECT_FROM and offset % ALIGNMENT == 0 and posix.is_aligned(buffer)
        done = 0
        with self._descriptors(fits) as (plain, direct):
            try:
                while direct is not None and done < span and done % ALIGNMENT == 0:
                    if not (moved := move(direct, [buffer[done:span]], offset + done)):
                        break
                    done += moved
            except OSError as error:
                # EFAULT: memory that the kernel cannot pin, such as some that a GPU driver maps.
                if error.errno not in {*posix.UNSUPPORTED, errno.EFAULT}:
                    raise
                self._try_direct = False
            while done < count:
                if not (moved := move(plain, [wanted[done:]], offset + done)):
                    return False
                done += moved
        return True

    def close(self) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._transfers)
            with contextlib.closing(self.plain):
                if self._direct:
                    self._direct.close()


class LocalReader(Reader):
    def __init__(self, path: str, shared: bool = False) -> None:
        self._path = path
        with posix.explained("open", path):
            try:
                # Without O_NONBLOCK, opening a named pipe would wait for ever.
                self._file = _File(path, os.O_RDONLY | os.O_NONBLOCK, direct=not shared)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise not_found(path) from None
            status = os.fstat(self._file.plain.fileno())
            if not stat.S_ISREG(status.st_mode):
                self._file.close()
                raise not_found(path)
            os.set_blocking(self._file.plain.fileno(), True)
        self.size = status.st_size

    def read_into(self, buffer: memoryview, offset: int, count: int) -> None:
        with posix.explained("read", self._path):
            try:
                if count and (offset + count > self.size or not self._file.transfer(os.preadv, buffer, offset, count)):
                    raise cut_short(self._path, offset + count)
            except OSError as error:
                if error.errno != errno.ESTALE:  # how NFS says that another machine has deleted the file
                    raise
                raise not_found(self._path) from None

    def close(self) -> None:
        with posix.explained("close", self._path):
            self._file.close()


class LocalWriter(Writer):
    """Writes under a temporary name, which `publish(temporary, path)` turns into the real one."""

    def __init__(self, path: str, size: int, publish: Callable[[str, str], None]) -> None:
        self._path, self._size, self._publish = path, size, publish
        self._temporary = temporary_beside(path)
        self._written: dict[int, int] = {}
        self._writing, self._idle = 0, threading.Condition()
        with posix.explained("write", path):
            posix.make_folders(os.path.dirname(path))
            self._file = _File(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, direct=True)
            try:
                if size >= DIRECT_FROM:
                    posix.reserve(self._file.plain.fileno(), round_up(size, ALIGNMENT))
            except BaseException:
                self.abort()
                raise

    def write(self, buffer: memoryview, offset: int, count: int) -> None:
        with self._idle:
            self._writing += 1
        try:
            with posix.explained("write", self._path):
                if not self._file.transfer(os.pwritev, buffer, offset, count):
                    raise StorageError(f"Cannot write {self._path}: the file system takes no more bytes")
        finally:
            with self._idle:
                self._writing -= 1
                self._idle.notify_all()
        self._written[offset] = count

    def finish(self) -> None:
        if self._file.plain.closed:
            raise StorageError(f"Cannot finish {self._path}: it is closed already")
        check_whole(self._path, sum(self._written.values()), self._size)
        with posix.explained("write", self._path):
            descriptor = self._file.plain.fileno()
            if os.fstat(descriptor).st_size != self._size:
                os.ftruncate(descriptor, self._size)
            posix.sync(descriptor)
            self._file.close()
            self._publish(self._temporary, self._path)

    def abort(self) -> None:
        # A descriptor that is closed under a write may by then belong to another file.
        with self._idle, contextlib.suppress(OSError):
            self._idle.wait_for(lambda: not self._writing)
            self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._temporary)
