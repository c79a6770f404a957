"""System calls that make local files fast and durable, each with a route for where it is missing."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.storage.base import ALIGNMENT

try:
    import fcntl
except ModuleNotFoundError:
    raise CheckpointError("dcheckpoint needs a POSIX system, such as Linux. On Windows, run it under WSL") from None

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})

_LIBC = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_NOREPLACE = -100, 1


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {action} {path}: {error.strerror or error}") from error
    except ValueError as error:  # a name that no file can have
        raise StorageError(f"Cannot {action} {path!r}: {error}") from error


def is_aligned(buffer: memoryview) -> bool:
    return not buffer.readonly and ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % ALIGNMENT == 0


def open_direct(path: str, flags: int, same_as: int) -> int | None:
    """A descriptor for direct I/O on the file that is open as `same_as`, or None if there is none."""
    if not hasattr(os, "O_DIRECT"):
        return None
    try:
        descriptor = os.open(path, flags | os.O_DIRECT)
    except OSError:
        return None
    if os.path.sameopenfile(descriptor, same_as):
        return descriptor
    os.close(descriptor)
    return None


def _check(result: int) -> bool:
    """Whether a C call worked. False means that this file system does not have it."""
    if result and (code := ctypes.get_errno()) not in {*UNSUPPORTED, errno.EINTR}:
        raise OSError(code, os.strerror(code))
    return not result


def reserve(descriptor: int, size: int) -> None:
    """Allocate a file's blocks. Direct writes that extend a file run one at a time on ext4."""
    # Where the file system lacks this call, os.posix_fallocate writes to every block instead.
    if hasattr(_LIBC, "fallocate"):
        _check(_LIBC.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)))


def sync(descriptor: int) -> None:
    """Wait until the content of an open file or folder would survive a power cut."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS, whose fsync leaves it in the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in {*UNSUPPORTED, errno.ENOTTY, errno.ENODEV}:
                raise
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:  # a folder that we may write to but not read
        return
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def make_folders(path: str) -> None:
    """Make a folder and those above it, durably."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    make_folders(parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a folder") from None
    sync_folder(parent)


def claim(source: str, target: str) -> None:
    """Give a file the name `target` in one step, or raise FileExistsError. `source` may remain."""
    try:
        return os.link(source, target)
    except OSError as error:
        if error.errno not in {*UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EMLINK, errno.EXDEV}:
            raise
    if not _rename_if_absent(source, target):
        _rename_under_lock(source, target)
    return None


def _rename_if_absent(source: str, target: str) -> bool:
    return hasattr(_LIBC, "renameat2") and _check(
        _LIBC.renameat2(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), _RENAME_NOREPLACE)
    )


def _rename_under_lock(source: str, target: str) -> None:
    # Unlike a lock file, this lock ends with its holder.
    folder = os.open(os.path.dirname(target), os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        if os.path.lexists(target):
            raise FileExistsError(target)
        os.rename(source, target)
    finally:
        os.close(folder)
