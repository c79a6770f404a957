"""Messages of any size, and errors, as values of the c10d store."""

import contextlib
from collections.abc import Callable, Iterator

import msgspec
import torch.distributed as dist

from dcheckpoint import errors
from dcheckpoint.errors import CheckpointError, RankTimeoutError
from dcheckpoint.ranks.calls import Call
from dcheckpoint.ranks.connection import TimedStore, UnansweredError
from dcheckpoint.sizes import KIB, MIB

BATCH = 256
"""Keys in one request."""

_PART = 4 * MIB  # the store drops the connection for good at 8 MiB
# The store begins a request anew for each piece that arrives. A long one takes quadratic time, and sets
# its first keys again after their readers have removed them.
_BATCH_BYTES = 32 * KIB
_PREFIX = 64

Fault = tuple[str, str]
"""An error as the name of its nearest class in `errors`, and its text."""


class Letter(msgspec.Struct, array_like=True):
    body: msgspec.Raw = msgspec.Raw(b"\xc0")
    error: Fault | None = None
    call: Call | None = None
    """In the first round: the sender's call, or in a reply where the ranks go on counting from."""
    token: str = ""
    """Where the sender expects the reply. A rank that has left the operation gives none."""
    awaited: bool = False
    """In a reply: whether the first rank waits to hear that it arrived."""
    pause: bool = False
    """In a message: the sender only asks whether any rank has failed. In a reply: none has, and nothing was decided."""
    late: bool = False
    """In a reply: the others are at a later call, and the first rank is still waiting for this rank there."""


def fault_of(error: BaseException) -> Fault:
    text = str(error).encode(errors="backslashreplace").decode()
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return kind.__name__, text
    return CheckpointError.__name__, f"{type(error).__name__}: {text}".removesuffix(": ")


def error_of(fault: Fault) -> CheckpointError:
    return getattr(errors, fault[0])(fault[1])


def post(store: TimedStore, letters: dict[str, Letter]) -> list[str]:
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
        store.multi_set(list(batch), list(batch.values()))
    return [key for key, _ in items]


def opened(store: TimedStore, key: str, data: bytes) -> tuple[Letter, list[str]]:
    """The letter whose `key` holds `data`, and the keys that it takes."""
    parts = [f"{key}/{index}" for index in range(int(data[1:]))] if data[:1] == b"#" else []
    whole = b"".join(map(store.peek, parts)) if parts else data
    return msgspec.msgpack.decode(whole, type=Letter), [key, *parts]


@contextlib.contextmanager
def store_errors(loss: Callable[[], str]) -> Iterator[None]:
    """Raise the store's errors as the library's. A rank that `loss` names is the likelier cause of its end."""
    try:
        yield
    except UnansweredError as error:
        raise RankTimeoutError(str(error)) from None
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise RankTimeoutError(
            loss() or f"the job's store is gone, so its host (rank 0 or torchrun) has ended: {cause}"
        ) from None
