"""Agreement between ranks, through the c10d store.

An operation is a fixed series of rounds. In each, every rank sends one message to the group's first
rank, which decides and sends each a reply. No collective runs on the process group, so an operation
may go on in a background thread while the group trains, and needs no particular backend.

The store outlives restarts of the job, so nothing in it is trusted to be new: the first rank makes up
an id for each operation, and each other rank a token under which it expects its replies.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import torch.distributed as dist

from dcheckpoint import errors
from dcheckpoint.errors import CheckpointError, DamagedError, RankTimeoutError, some
from dcheckpoint.sizes import MIB

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

M = TypeVar("M")
R = TypeVar("R")
T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0

_PART = 4 * MIB  # the store drops the connection for good at 8 MiB
_BATCH = 256
_ABSENT = b"-"


class Ranks:
    """This process among the ranks of `group`: the default group if None, or itself alone if there is none.

    All ranks must begin the operations of one `channel` in the same order, and finish the first round
    of one before they begin the next. Later rounds of different operations may run side by side.
    """

    def __init__(
        self, group: "ProcessGroup | None" = None, timeout: float | None = None, channel: str = "main"
    ) -> None:
        self.timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        if isinstance(self.timeout, bool) or not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise CheckpointError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise CheckpointError(f"group must be a process group that this rank belongs to, not {group!r}")
        self.group = group
        self.rank, self.size = (group.rank(), group.size()) if group is not None else (0, 1)
        self.global_ranks: Sequence[int] = [0] if group is None else dist.get_process_group_ranks(group)
        if group is not None and self.size > 1:
            # The first handle may own the server, which has to outlive `destroy_process_group`.
            self._server = group.get_group_store()
            prefix = f"dcheckpoint/{channel}/{self.global_ranks[0]}+{self.size}"
            with _store_errors():
                self.store = dist.PrefixStore(prefix, self._server.clone())

    def begin(self, label: str) -> "Operation":
        """A new operation. `label` says what it is, and ranks whose labels differ fail together."""
        return Operation(self, label)

    def name(self, ranks: Sequence[int]) -> str:
        """Ranks of the group by the numbers that the job knows them by, for a message."""
        return ("rank " if len(ranks) == 1 else "ranks ") + some([self.global_ranks[r] for r in ranks], 8)


class _Letter(msgspec.Struct, array_like=True):
    body: msgspec.Raw = msgspec.Raw(b"\xc0")
    error: tuple[str, str] | None = None
    token: str = ""
    label: str = ""


class Operation:
    """One rank's side of a series of rounds, which all happen inside `with operation:` blocks.

    An error inside such a block takes the place of this rank's next message, and so is raised on every
    rank. The round with `last=True` ends the operation, and errors after it are this rank's own.
    """

    def __init__(self, ranks: Ranks, label: str) -> None:
        self.ranks, self.label = ranks, label
        self.leads = ranks.rank == 0
        self.id = secrets.token_hex(6) if self.leads else ""
        """The same on all ranks, from the first round on."""
        self.undecided = False
        """Whether this rank gave up on a round whose outcome it never heard."""
        self._token = secrets.token_hex(6)
        self._tokens: dict[int, str] = {}
        self._round = 0
        self._over = False
        self._pulse = min(0.5, ranks.timeout / 8) * max(1, ranks.size / 1024)
        self._beat_lock = threading.Lock()
        self._beaten, self._unreported = time.monotonic(), 0
        self.on_progress: Callable[[int], object] | None = None
        """Called now and then, on the first rank, with the bytes that all ranks have passed to `beat`."""

    def __enter__(self) -> "Operation":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not isinstance(error, Exception):
            return
        if not self._over and self.ranks.size > 1:
            try:
                self._exchange(None, None, Any, Any, last=True, error=error)
            except CheckpointError as agreed:
                raise agreed from error
        self._over = True
        if not isinstance(error, CheckpointError):
            raise CheckpointError(f"{self.label} failed: {_describe(error)[1]}") from error

    def ask(
        self, message: M, decide: Callable[[list[M]], Sequence[R]], types: tuple[Any, Any], last: bool = False
    ) -> R:
        """One round. `decide` runs on the first rank alone, and gives a reply for each rank's message.

        `types` are those of a message and of a reply, as msgspec takes them.
        """
        if self.ranks.size == 1:
            return decide([message])[0]
        return self._exchange(message, decide, *types, last=last)

    def agree(self, message: M, decide: Callable[[list[M]], R], types: tuple[Any, Any], last: bool = False) -> R:
        """One round in which every rank gets the same reply."""
        return self.ask(message, lambda messages: [decide(messages)] * len(messages), types, last)

    def meet(self, last: bool = False) -> None:
        """A round that only shows that no rank has failed."""
        self.agree(None, lambda messages: None, (None, None), last)

    def ask_pooled(
        self,
        message: M,
        items: Mapping[int, T],
        decide: Callable[[list[M], dict[int, T]], Sequence[R]],
        types: tuple[Any, Any, Any],
    ) -> R:
        """Like `ask`, with large `items` that many ranks share. Each is keyed by a digest, and sent once."""

        def share_out(held: list[list[int]]) -> list[list[int]]:
            senders: dict[int, int] = {}
            return [[k for k in keys if senders.setdefault(k, rank) == rank] for rank, keys in enumerate(held)]

        def pool(sent: list[tuple[M, dict[int, T]]]) -> Sequence[R]:
            return decide([m for m, _ in sent], {key: item for _, own in sent for key, item in own.items()})

        message_type, item_type, reply_type = types
        mine = self.ask(list(items), share_out, (list[int], list[int]))
        letter_type = tuple[message_type, dict[int, item_type]]  # type: ignore[valid-type]
        return self.ask((message, {key: items[key] for key in mine}), pool, (letter_type, reply_type))

    def beat(self, count: int = 1) -> None:
        """Report `count` bytes of work, from any thread. No rank times out while some rank makes progress."""
        with self._beat_lock:
            self._unreported += count
            alone = self.ranks.size == 1
            if alone or (self.id and not self._over and time.monotonic() - self._beaten > self._pulse):
                total = self._unreported
                if not alone:
                    with _store_errors():
                        total = self.ranks.store.add(f"{self.id}/work", total)
                    self._beaten, self._unreported = time.monotonic(), 0
                if self.on_progress:
                    self.on_progress(total)

    def _exchange(
        self,
        message: Any,
        decide: Callable[[list[Any]], Sequence[Any]] | None,
        message_type: Any,
        reply_type: Any,
        last: bool,
        error: Exception | None = None,
    ) -> Any:
        letter = _Letter(error=error and _describe(error), token=self._token, label=self.label)
        if not self.leads:
            letter.body = msgspec.Raw(msgspec.msgpack.encode(message))
        self._over = self.undecided = True
        with _store_errors():
            if self.leads:
                reply = self._lead(letter, message, decide, message_type, last)
            else:
                reply = msgspec.msgpack.decode(self._follow(letter, last), type=reply_type)
        self._round += 1
        self._over = last
        return reply

    def _lead(
        self,
        own: _Letter,
        message: Any,
        decide: Callable[[list[Any]], Sequence[Any]] | None,
        kind: Any,
        last: bool,
    ) -> Any:
        ranks, store = self.ranks, self.ranks.store
        letters = {0: own} | self._gather()
        failure = self._failure(letters)
        if failure is None:
            assert decide is not None
            try:
                decode = msgspec.msgpack.Decoder(kind).decode
                replies = decide([message, *(decode(letters[r].body) for r in range(1, ranks.size))])
                encode = msgspec.msgpack.Encoder().encode
                answers = {r: _Letter(msgspec.Raw(encode(replies[r]))) for r in range(1, ranks.size)}
            except Exception as error:
                failure = _rebuild(*_describe(error))
                failure.__cause__ = error
        if failure is not None:
            answers = dict.fromkeys(self._tokens, _Letter(error=_describe(failure)))
        self.undecided = False
        self._post({self._reply_key(self._tokens[r]): answer for r, answer in answers.items()})
        if last or failure is not None:
            # This process may host the store, and so must not leave before the others have their replies.
            started = time.monotonic()
            for _ in self._polls():
                waited = time.monotonic() - started
                if store.add(f"{self.id}/left", 0) >= len(letters) - 1 or waited > min(ranks.timeout, 30):
                    break
            for key in ("left", "work", "alive"):
                store.delete_key(f"{self.id}/{key}")
        if failure is not None:
            raise failure
        return replies[0]

    def _gather(self) -> dict[int, _Letter]:
        """The other ranks' letters, or as many as came in time."""
        store, first = self.ranks.store, self._round == 0
        if first:
            store.set("current", self.id)
        letters: dict[int, _Letter] = {}
        pending = list(range(1, self.ranks.size))

        def take(batch: list[int]) -> bool:
            keys = [self._message_key(rank) for rank in batch]
            if not store.check(keys):
                return False
            for rank, key, data in zip(batch, keys, store.multi_get(keys), strict=True):
                letter = self._open(key, data)
                if first and letter.label != self.label and letter.label.encode() == self._peek("abandoned"):
                    # Left in, it would pair each of its operations with the others' next one, for ever.
                    store.delete_key(key)
                    late = RankTimeoutError(f"{letter.label}: the other ranks gave up waiting for this one")
                    self._post({self._reply_key(letter.token): _Letter(error=_describe(late), token="late")})
                else:
                    letters[rank], self._tokens[rank] = letter, letter.token
            return True

        for expired in self._watch("work"):
            while pending and take(pending[:_BATCH]):
                pending = [rank for rank in pending[:_BATCH] if rank not in letters] + pending[_BATCH:]
            if expired:
                for rank in pending:
                    take([rank])
            if expired or not pending:
                break
        if first:
            store.delete_key("current")
            if len(letters) < self.ranks.size - 1:
                store.set("abandoned", self.label)
            else:
                store.delete_key("abandoned")
        return letters

    def _failure(self, letters: dict[int, _Letter]) -> CheckpointError | None:
        ranks = self.ranks
        absent = [rank for rank in range(ranks.size) if rank not in letters]
        missed = f"{ranks.name(absent)} did not {'answer' if self._round else 'arrive'} within {ranks.timeout:g} s"
        failed = {rank: letter.error for rank, letter in sorted(letters.items()) if letter.error}
        if failed:
            # Damage lets a caller fall back to an older checkpoint, so any other cause comes first.
            cause = min(failed.values(), key=lambda error: error[0] == DamagedError.__name__)
            alike = [rank for rank, error in failed.items() if error == cause]
            others = [rank for rank, error in failed.items() if error != cause]
            text = f"{ranks.name(alike)}: {cause[1]}" + (f" ({ranks.name(others)} failed too)" if others else "")
            return RankTimeoutError(f"{text}; {missed}") if absent else _rebuild(cause[0], text)
        if absent:
            return RankTimeoutError(f"{self.label}: {missed}. Every rank of the group must make this call")
        for rank, letter in letters.items():
            if letter.label != self.label:
                return CheckpointError(
                    f"the ranks were given different paths or calls: {ranks.name([0])} came to {self.label}, "
                    f"but {ranks.name([rank])} to {letter.label}"
                )
        return None

    def _follow(self, letter: _Letter, last: bool) -> msgspec.Raw:
        ranks, store = self.ranks, self.ranks.store
        reply_key, posted = self._reply_key(self._token), 0
        if self._round:
            posted = self._post({self._message_key(ranks.rank): letter})
        for expired in self._watch("work", "alive"):
            current = self._peek("current").decode() if self._round == 0 else self.id
            if posted and store.check([reply_key]):
                break
            if current not in (self.id, _ABSENT.decode()):
                if posted:
                    self._remove(self._message_key(ranks.rank), posted)
                self.id = current
                posted = self._post({self._message_key(ranks.rank): letter})
            elif expired:
                verb = "answer" if self._round else "arrive"
                raise RankTimeoutError(f"{self.label}: {ranks.name([0])} did not {verb} within {ranks.timeout:g} s")
        data = store.get(reply_key)
        answer = self._open(reply_key, data)
        self.undecided = False
        self._remove(reply_key, 1 + _parts_in(data))
        self._remove(self._message_key(ranks.rank), posted)
        if (last or answer.error) and answer.token != "late":
            with contextlib.suppress(dist.DistError):  # the store's host is free to leave from here on
                store.add(f"{self.id}/left", 1)
        if answer.error:
            raise _rebuild(*answer.error)
        return answer.body

    def _watch(self, *counters: str) -> Iterator[bool]:
        """Poll for ever, saying each time whether `timeout` has passed with no change in `counters`."""
        changed = looked = time.monotonic()
        seen = [_ABSENT] * len(counters)
        for _ in self._polls():
            now = time.monotonic()
            if now - looked > self._pulse:
                looked = now
                if self.leads:
                    self.ranks.store.add(f"{self.id}/alive", 1)
                counts = [self._peek(f"{self.id}/{counter}") for counter in counters]
                if counts != seen:
                    seen, changed = counts, now
                    if self.on_progress and counts[0] != _ABSENT:
                        self.on_progress(int(counts[0]))
            yield now - changed > self.ranks.timeout + (0 if self.leads else 2 * self._pulse)

    def _polls(self) -> Iterator[None]:
        """The store's own `wait` watches one thing, cannot be interrupted and prints when it times out."""
        started, size = time.monotonic(), self.ranks.size
        while True:
            yield
            pause = min((time.monotonic() - started) / 16, max(0.01, size * 5e-5))
            time.sleep(max(pause, 5e-5, size * 5e-6))

    def _message_key(self, rank: int) -> str:
        return f"{self.id}/{self._round}/{rank}"

    def _reply_key(self, token: str) -> str:
        return f"reply/{token}/{self._round}"

    def _peek(self, key: str) -> bytes:
        """Unlike `get`, this does not wait for a key that is not there."""
        return self.ranks.store.compare_set(key, _ABSENT.decode(), _ABSENT.decode())

    def _post(self, letters: dict[str, _Letter]) -> int:
        """Store letters, long ones in parts. Gives the number of keys that they took."""
        items = []
        for key, letter in letters.items():
            data = msgspec.msgpack.encode(letter)
            if len(data) > _PART:
                parts = [data[start : start + _PART] for start in range(0, len(data), _PART)]
                items += [(f"{key}/{index}", part) for index, part in enumerate(parts)]
                data = b"#%d" % len(parts)
            items.append((key, data))
        for start in range(0, len(items), _BATCH):
            keys, values = zip(*items[start : start + _BATCH], strict=True)
            self.ranks.store.multi_set(list(keys), list(values))
        return len(items)

    def _open(self, key: str, data: bytes) -> _Letter:
        if parts := _parts_in(data):
            data = b"".join(self.ranks.store.get(f"{key}/{index}") for index in range(parts))
        return msgspec.msgpack.decode(data, type=_Letter)

    def _remove(self, key: str, count: int) -> None:
        for name in [key, *(f"{key}/{index}" for index in range(count - 1))]:
            self.ranks.store.delete_key(name)


def _parts_in(data: bytes) -> int:
    return int(data[1:]) if data[:1] == b"#" else 0


def _describe(error: Exception) -> tuple[str, str]:
    """An error as the name of its nearest class in `errors`, and its text."""
    text = str(error).encode(errors="backslashreplace").decode()
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return kind.__name__, text
    return CheckpointError.__name__, f"{type(error).__name__}: {text}"


def _rebuild(kind: str, text: str) -> CheckpointError:
    return getattr(errors, kind)(text)


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise RankTimeoutError(
            f"the job's store is gone, so its host (rank 0 or torchrun) has ended: {cause}"
        ) from None
