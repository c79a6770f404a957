"""A series of rounds in which ranks decide together, and fail together."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import torch.distributed as dist

from dcheckpoint.errors import CheckpointError, RankTimeoutError
from dcheckpoint.ranks.mail import fault_of, store_errors
from dcheckpoint.ranks.rounds import Follower, Leader

if TYPE_CHECKING:
    from dcheckpoint.ranks.group import Ranks

M = TypeVar("M")
R = TypeVar("R")
T = TypeVar("T")


class Operation:
    """One rank's side of a series of rounds, which all happen inside `with operation:` blocks.

    An error inside such a block takes the place of this rank's next message, and so is raised on every
    rank. After an interrupt this rank goes at once, and the others get an error that says so. The round with
    `last=True` ends the operation, and errors after it are this rank's own.
    """

    def __init__(self, ranks: "Ranks", label: str) -> None:
        self.ranks, self.label = ranks, label.encode(errors="backslashreplace").decode()
        self.leads = ranks.rank == 0
        self._side = Leader(ranks, self.label) if self.leads else Follower(ranks, self.label)
        self._met = False
        self._beat_lock = threading.Lock()
        self._beaten, self._unreported = time.monotonic(), 0

    @property
    def id(self) -> str:
        """The same on all ranks, from the first round on."""
        return self._side.id

    @property
    def on_progress(self) -> Callable[[int], object] | None:
        """Called now and then with the bytes that all ranks have passed to `beat`."""
        return self._side.on_progress

    @on_progress.setter
    def on_progress(self, report: Callable[[int], object]) -> None:
        self._side.on_progress = report

    def __enter__(self) -> "Operation":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            return
        side, fault = self._side, fault_of(error)
        untold = not side.over and self.ranks.size > 1
        try:
            if untold and isinstance(error, Exception):
                with self._in_round():
                    side.fail(fault)
            elif untold:
                self.leave(error)
        except CheckpointError as agreed:
            if isinstance(agreed, RankTimeoutError) and fault[1] not in str(agreed):
                raise RankTimeoutError(f"{agreed}. This rank had failed: {fault[1]}") from error
            raise agreed from error
        finally:
            side.over = True
        if isinstance(error, Exception) and not isinstance(error, CheckpointError):
            raise CheckpointError(f"{self.label} failed: {fault[1]}") from error

    def leave(self, error: BaseException) -> None:
        """Drop out at once because of `error`, which the others hear of when they come."""
        side, (kind, text) = self._side, fault_of(error)
        if not side.over and self.ranks.size > 1:
            side.leave((kind, text if isinstance(error, Exception) else f"{self.label} was interrupted by {text}"))
        side.over = True

    def ask(
        self, message: M, decide: Callable[[list[M]], Sequence[R]], types: tuple[Any, Any], last: bool = False
    ) -> R:
        """One round. `decide` runs on the first rank alone, and gives a reply for each rank's message.

        `types` are those of a message and of a reply, as msgspec takes them.
        """
        reply = self._exchange(message, decide, types, last)
        if not self._met:
            self._met = True
            self.ranks.calls.meetings += 1
        return reply

    def _exchange(self, message: M, decide: Callable[[list[M]], Sequence[R]], types: tuple[Any, Any], last: bool) -> R:
        side = self._side
        if self.ranks.size == 1:
            return decide([message])[0]
        if isinstance(side, Leader):
            with self._in_round():
                return side.exchange(message, decide, types[0], last)
        body = msgspec.msgpack.encode(message)
        with self._in_round():
            reply = side.exchange(body, last)
        return msgspec.msgpack.decode(reply, type=types[1])

    @contextlib.contextmanager
    def _in_round(self) -> Iterator[None]:
        """An error from a round is every rank's already, or else can reach no other until the store wakes."""
        side = self._side
        try:
            with store_errors(self.ranks.loss):
                try:
                    if side.round == 0 and (loss := side.loss()):
                        raise RankTimeoutError(f"{self.label}: {loss}")
                    yield
                except dist.DistError as error:
                    self.leave(RankTimeoutError(f"{self.label}: {error}"))
                    raise
        except Exception:
            side.over = True
            raise

    def agree(self, message: M, decide: Callable[[list[M]], R], types: tuple[Any, Any], last: bool = False) -> R:
        """One round in which every rank gets the same reply."""
        return self.ask(message, lambda messages: [decide(messages)] * len(messages), types, last)

    def meet(self, last: bool = False) -> None:
        """A round that only shows that no rank has failed."""
        self.agree(None, lambda messages: None, (None, None), last)

    def pause(self) -> None:
        """Raise the failure of any rank so far, before a collective in which that rank would be missed.

        Unlike a round, this is only for the ranks of that collective to call. The others answer from their next round.
        """
        if self.ranks.size > 1:
            with self._in_round():
                self._side.pause()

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
        side, alone = self._side, self.ranks.size == 1
        with self._beat_lock:
            self._unreported += count
            if alone or (side.id and not side.over and time.monotonic() - self._beaten > side.pulse):
                total = self._unreported
                if not alone:
                    if loss := side.loss():
                        raise RankTimeoutError(f"{self.label}: {loss}")
                    with store_errors(self.ranks.loss):
                        total = self.ranks.store.add(f"{side.id}/work", total)
                    self._beaten, self._unreported = time.monotonic(), 0
                if side.on_progress:
                    side.on_progress(total)

    def wait_until(self, ready: Callable[[], bool]) -> bool:
        """Wait for something that other ranks bring about. False if none made progress for `timeout`."""
        with store_errors(self.ranks.loss):
            polls = self._side.watch(self.ranks.timeout, "work")
            while not ready():
                if next(polls):
                    return False
        return True
