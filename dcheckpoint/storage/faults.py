"""The errors that all stores share, and keeping credentials out of them."""

import re
from collections.abc import Iterable, Iterator, Mapping

from dcheckpoint.errors import CheckpointError, DamagedError, ExistsError, NotFoundError, StorageError
from dcheckpoint.sizes import format_size

_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|user|sas|connection_string|cookie", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


def not_found(where: str) -> NotFoundError:
    return NotFoundError(f"{where} does not exist")


def taken(where: str) -> ExistsError:
    return ExistsError(f"{where} exists already")


def cut_short(where: str, end: int) -> DamagedError:
    return DamagedError(f"{where} is cut short: it should hold at least {end} bytes")


def too_large(where: str, limit: int) -> CheckpointError:
    return CheckpointError(f"{where} is larger than the limit of {format_size(limit)} for such a file")


def check_whole(where: str, written: int, size: int) -> None:
    if written != size:
        raise StorageError(f"Cannot finish {where}: {written} of its {size} bytes were written")


def front(buffer: memoryview, count: int) -> memoryview:
    """The first `count` bytes of `buffer`. A plain slice would silently give fewer."""
    if not 0 <= count <= buffer.nbytes:
        raise StorageError(f"Cannot move {count} bytes through a buffer of {buffer.nbytes}")
    return buffer.cast("B")[:count] if count else memoryview(b"")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def secrets_in(options: object, secret: bool = False) -> Iterator[str]:
    """The values, at any depth, whose names suggest a credential."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from secrets_in(value, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from secrets_in(value, secret)
    elif secret and options and isinstance(options, str | bytes):
        # A message may quote a value, which spells out the line break that a pasted one often has.
        yield from (str(options).strip(), repr(options).removeprefix("b")[1:-1])


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A very short one is only hidden as a word of its own, or no message would stay readable.
        text = re.sub(re.escape(secret) if len(secret) > 5 else rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return _LOGIN.sub("", text)
