"""Telling a full disk from other failures, and going on once there is room."""

import errno
from collections.abc import Callable
from typing import TypeVar

from dcheckpoint.errors import StorageError

T = TypeVar("T")


def is_disk_full(error: StorageError) -> bool:
    """Whether this error comes from a disk or a quota that has no room left."""
    cause = error.__cause__
    return isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)


def with_room(write: Callable[[], T], make_room: Callable[[], bool]) -> T:
    """Call `write`, and call it again for as long as the disk is full and `make_room` frees some of it."""
    while True:
        try:
            return write()
        except StorageError as error:
            if not (is_disk_full(error) and make_room()):
                raise
