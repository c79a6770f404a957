"""Messages of any size, and errors, as values of the c10d store."""

import contextlib
from collections.abc import Iterator

import msgspec
import torch.distributed as dist

from dcheckpoint import errors
from dcheckpoint.errors import CheckpointError, RankTimeoutError
from dcheckpoint.sizes import KIB, MIB

BATCH = 256
"""Keys in one request."""

_PART = 4 * MIB  # the store drops the connection for good at 8 MiB
# The store begins a request anew for each piece that arrives. A long one takes quadratic time, and sets
# its first keys again after their readers have removed them.
_BATCH_BYTES = 32 * KIB
_PREFIX = 64
_ABSENT = "-"

Fault = tuple[str, str]
"""An error as the name of its nearest class in `errors`, and its text."""


class Letter(msgspec.Struct, array_like=True):
    body: msgspec.Raw = msgspec.Raw(b"\xc0")
    error: Fault | None = None
    label: str = ""
    token: str = ""
    """Where the sender expects the reply. A rank that has left the operation gives none."""
    awaited: bool = False
    """In a reply: whether the first rank waits to hear that it arrived."""
    pause: bool = False
    """In a message: the sender only asks whether any rank has failed. In a reply: none has, and nothing was decided."""


def fault_of(error: BaseException) -> Fault:
    text = str(error).encode(errors="backslashreplace").decode()
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return kind.__name__, text
    return CheckpointError.__name__, f"{type(error).__name__}: {text}".removesuffix(": ")


def error_of(fault: Fault) -> CheckpointError:
    return getattr(errors, fault[0])(fault[1])


def peek(store: dist.Store, key: str) -> str:
    """The text under `key`, or "". Unlike `get`, this does not wait for a key that is not there."""
    found = store.compare_set(key, _ABSENT, _ABSENT).decode()
    return "" if found == _ABSENT else found


def post(store: dist.Store, letters: dict[str, Letter]) -> list[str]:
    """Store letters, long ones in parts. Gives the keys that they took."""
    items = []
    for key, letter in letters.items():
        data = msgspec.msgpack.encode(letter)
        if len(data) > _PART:
            parts = [data[start : start + _PART] for start in range(0, len(data), _PART)]
            items += [(f"{key}/{index}", part) for index, part in enumerate(parts)]
            data = b"#%d" % len(parts)
        items.append((key, data))
    batches: list[dict[str, bytes]] = []
    room = 0
    for key, data in items:
        size = len(key) + len(data) + _PREFIX
        if size > room:
            batches.append({})
            room = _BATCH_BYTES
        batches[-1][key] = data
        room -= size
    for batch in batches:
        store.multi_set(list(batch), list(batch.values()))  # type: ignore[attr-defined]
    return [key for key, _ in items]


def opened(store: dist.Store, key: str, data: bytes) -> tuple[Letter, list[str]]:
    """The letter whose `key` holds `data`, and the keys that it takes."""
    parts = [f"{key}/{index}" for index in range(int(data[1:]))] if data[:1] == b"#" else []
    whole = b"".join(map(store.get, parts)) if parts else data
    return msgspec.msgpack.decode(whole, type=Letter), [key, *parts]


def remove(store: dist.Store, keys: list[str]) -> None:
    for key in keys:
        store.delete_key(key)


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise RankTimeoutError(
            f"the job's store is gone, so its host (rank 0 or torchrun) has ended: {cause}"
        ) from None
