"""The two sides of a round: the first rank's, and each other rank's.

The store outlives restarts of the job, so nothing in it is trusted to be new: the first rank makes up
an id for each operation, and each other rank a token under which it expects its replies.

    current              the id of the operation whose first round is open
    abandoned            the label of the last operation that some rank gave up before all had come
    ID/ROUND/RANK        a rank's message
    reply/TOKEN/ROUND    the reply to it
    ID/work, ID/alive    counters of the bytes that ranks have moved, and of the first rank's waiting
    ID/left              how many ranks need the store no more
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import torch.distributed as dist

from dcheckpoint.errors import CheckpointError, DamagedError, RankTimeoutError
from dcheckpoint.ranks.mail import BATCH, Fault, Letter, error_of, fault_of, opened, peek, post, remove

if TYPE_CHECKING:
    from dcheckpoint.ranks.group import Ranks

Decide = Callable[[list[Any]], Sequence[Any]]

_PARTING_SECONDS = 1.0
_LONGEST_FAREWELL = 30.0

# Damage lets a caller fall back to an older checkpoint, so any other cause comes first. A timeout is mostly an echo.
_PRECEDENCE = {RankTimeoutError.__name__: 1, DamagedError.__name__: 2}


class Side:
    def __init__(self, ranks: "Ranks", label: str) -> None:
        self.ranks, self.label = ranks, label
        self.id = secrets.token_hex(6) if ranks.rank == 0 else ""
        self.round = 0
        self.over = False
        self.pulse = min(0.5, ranks.timeout / 8) * max(1, ranks.size / 1024)
        self.on_progress: Callable[[int], object] | None = None

    def watch(self, patience: float, *counters: str) -> Iterator[bool]:
        """Poll for ever, saying each time whether `patience` has passed with no change in `counters`.

        The store's own `wait` watches one thing, cannot be interrupted and prints when it times out.
        """
        store, size = self.ranks.store, self.ranks.size
        started = changed = looked = time.monotonic()
        seen = dict.fromkeys(counters, "")
        while True:
            now = time.monotonic()
            if counters and now - looked > self.pulse:
                looked = now
                if self.ranks.rank == 0:
                    store.add(f"{self.id}/alive", 1)
                counts = {counter: peek(store, f"{self.id}/{counter}") for counter in counters}
                if counts != seen:
                    seen, changed = counts, now
                    if self.on_progress and counts["work"]:
                        self.on_progress(int(counts["work"]))
            yield now - changed > patience
            time.sleep(max(min((now - started) / 16, max(0.01, size * 5e-5)), 5e-5, size * 5e-6))

    def _message_key(self, rank: int, later: int = 0) -> str:
        return f"{self.id}/{self.round + later}/{rank}"

    def _reply_key(self, token: str, later: int = 0) -> str:
        return f"reply/{token}/{self.round + later}"

    def _missed(self, ranks: Sequence[int]) -> str:
        verb = "answer" if self.round else "arrive"
        return f"{self.ranks.name(ranks)} did not {verb} within {self.ranks.timeout:g} s"


def _too_late(label: str) -> RankTimeoutError:
    return RankTimeoutError(f"{label}: the other ranks gave up waiting for this one")


class Leader(Side):
    def __init__(self, ranks: "Ranks", label: str) -> None:
        super().__init__(ranks, label)
        self._tokens: dict[int, str] = {}
        self._overtaken = False

    def exchange(self, message: Any, decide: Decide, kind: Any, last: bool) -> Any:
        letters = self._collect(None)
        while any(letter.pause for letter in letters.values()):
            self._answer(dict.fromkeys(self._tokens, Letter(pause=True)))
            letters = self._collect(None)
        try:
            decode, encode = msgspec.msgpack.Decoder(kind).decode, msgspec.msgpack.Encoder().encode
            replies = decide([message, *(decode(letters[rank].body) for rank in range(1, self.ranks.size))])
            bodies = {rank: msgspec.Raw(encode(replies[rank])) for rank in self._tokens}
        except Exception as error:
            self._refuse(letters, fault_of(error), self.ranks.timeout)
            if isinstance(error, CheckpointError):
                raise
            raise error_of(fault_of(error)) from error
        self._answer({rank: Letter(body, awaited=last) for rank, body in bodies.items()})
        if last:
            self._end(letters, self.ranks.timeout)
        return replies[0]

    def pause(self) -> None:
        self._collect(None)
        self._answer(dict.fromkeys(self._tokens, Letter(pause=True)))

    def fail(self, fault: Fault) -> None:
        """Send `fault` in the place of a message, and raise what all ranks then raise."""
        self._collect(fault)

    def _collect(self, own: Fault | None) -> dict[int, Letter]:
        """Every rank's letter, unless one has failed or is absent."""
        letters = self._gather(own, self.watch(self.ranks.timeout, "work"))
        try:
            self._check(letters)
        except CheckpointError as error:
            self._refuse(letters, fault_of(error), self.ranks.timeout)
            raise
        return letters

    def leave(self, fault: Fault) -> None:
        """Tell the others that this rank is going, without waiting for them."""
        letters = self._gather(fault, self.watch(_PARTING_SECONDS))
        self._refuse(letters, (fault[0], f"{self.ranks.name([0])}: {fault[1]}"), _PARTING_SECONDS)

    def _gather(self, own: Fault | None, polls: Iterator[bool]) -> dict[int, Letter]:
        """The ranks' letters, or as many as came in time."""
        store, first = self.ranks.store, self.round == 0
        if first:
            store.set("current", self.id)
        letters = {0: Letter(error=own, label=self.label)}
        ahead: set[int] = set()
        pending = list(range(1, self.ranks.size))

        def take(batch: list[int]) -> bool:
            keys = [self._message_key(rank) for rank in batch]
            if not store.check(keys):
                return False
            for rank, key, data in zip(batch, keys, store.multi_get(keys), strict=True):
                letter = opened(store, key, data)[0]
                # A rank that came late must drop out, or it would for ever meet the others' next operation.
                abandoned = peek(store, "abandoned") if first and letter.label != self.label else None
                if abandoned == letter.label:
                    store.delete_key(key)
                    if letter.token:
                        post(store, {self._reply_key(letter.token): Letter(error=fault_of(_too_late(letter.label)))})
                elif abandoned == self.label:
                    ahead.add(rank)
                else:
                    letters[rank] = letter
                    self._note(rank, letter)
            return True

        for expired in polls:
            while pending and take(pending[:BATCH]):
                pending[:BATCH] = [rank for rank in pending[:BATCH] if rank not in letters and rank not in ahead]
            if expired:
                for rank in pending:
                    take([rank])
            if expired or not pending:
                break
        if first:
            store.delete_key("current")
            self._overtaken = bool(ahead)
            if len(letters) + len(ahead) < self.ranks.size:
                store.set("abandoned", self.label)
            else:
                store.delete_key("abandoned")
        return letters

    def _note(self, rank: int, letter: Letter) -> None:
        if letter.token:
            self._tokens[rank] = letter.token
        elif token := self._tokens.pop(rank, None):
            self.ranks.store.delete_key(self._reply_key(token, -1))

    def _check(self, letters: dict[int, Letter]) -> None:
        ranks = self.ranks
        if self._overtaken:
            raise _too_late(self.label)
        absent = [rank for rank in range(ranks.size) if rank not in letters]
        if failed := {rank: letter.error for rank, letter in sorted(letters.items()) if letter.error}:
            cause = min(failed.values(), key=lambda fault: _PRECEDENCE.get(fault[0], 0))
            alike = [rank for rank, fault in failed.items() if fault == cause]
            others = [rank for rank, fault in failed.items() if fault != cause]
            text = f"{ranks.name(alike)}: {cause[1]}" + (f" ({ranks.name(others)} failed too)" if others else "")
            raise RankTimeoutError(f"{text}; {self._missed(absent)}") if absent else error_of((cause[0], text))
        if absent:
            hint = "" if self.round else ". Every rank of the group must make this call"
            raise RankTimeoutError(f"{self.label}: {self._missed(absent)}{hint}")
        for rank, letter in letters.items():
            if letter.label != self.label:
                raise CheckpointError(
                    f"the ranks were given different paths or calls: {ranks.name([0])} came to {self.label}, "
                    f"but {ranks.name([rank])} to {letter.label}"
                )

    def _answer(self, answers: dict[int, Letter]) -> None:
        post(self.ranks.store, {self._reply_key(self._tokens[rank]): answer for rank, answer in answers.items()})
        self.round += 1

    def _refuse(self, letters: dict[int, Letter], fault: Fault, patience: float) -> None:
        """Ranks that are still at work find the reply when they come."""
        gone = [rank for rank in letters if rank and rank not in self._tokens]
        remove(self.ranks.store, [self._message_key(rank, later) for rank in gone for later in (-1, 0, 1)])
        self._answer({rank: Letter(error=fault, awaited=rank in letters) for rank in self._tokens})
        self._end(letters, patience)

    def _end(self, letters: dict[int, Letter], patience: float) -> None:
        """This process may host the store, and so must not leave before the others have their replies."""
        self.over, store = True, self.ranks.store
        for expired in self.watch(min(patience, _LONGEST_FAREWELL)):
            if expired or store.add(f"{self.id}/left", 0) >= len(letters) - 1:
                break
        remove(store, [f"{self.id}/{counter}" for counter in ("left", "work", "alive")])


class Follower(Side):
    def __init__(self, ranks: "Ranks", label: str) -> None:
        super().__init__(ranks, label)
        self._token = secrets.token_hex(6)
        self._posted: list[str] = []
        self._last = False

    def exchange(self, body: bytes, last: bool) -> msgspec.Raw:
        while (answer := self._send(Letter(msgspec.Raw(body), None, self.label, self._token), last)).pause:
            pass
        return answer.body

    def pause(self) -> None:
        self._send(Letter(label=self.label, token=self._token, pause=True), last=False)

    def fail(self, fault: Fault) -> None:
        """Send `fault` in the place of a message, and raise what all ranks then raise."""
        self._send(Letter(error=fault, label=self.label, token=self._token), last=True)

    def leave(self, fault: Fault) -> None:
        """Tell the others that this rank is going, without waiting for them."""
        store, rank = self.ranks.store, self.ranks.rank
        if not self.id:
            for expired in self.watch(_PARTING_SECONDS):
                if expired:
                    return store.set("abandoned", self.label)
                self.id = peek(store, "current")
                if self.id:
                    break
        # The first rank may have read this round's message already.
        rounds = (0, 1) if self._posted and not self._last else (0,)
        store.add(f"{self.id}/left", 1)
        post(store, {self._message_key(rank, later): Letter(error=fault, label=self.label) for later in rounds})
        return None

    def _send(self, letter: Letter, last: bool) -> Letter:
        store, reply_key = self.ranks.store, self._reply_key(self._token)
        self._last = last
        for expired in self.watch(self.ranks.timeout + 2 * self.pulse, "work", "alive"):
            current = self.id if self.round else peek(store, "current")
            if self._posted and store.check([reply_key]):
                break
            if current and (current != self.id or not self._posted):
                remove(store, self._posted)
                self.id = current
                self._posted = post(store, {self._message_key(self.ranks.rank): letter})
            elif expired:
                raise self._give_up()
        answer, keys = opened(store, reply_key, store.get(reply_key))
        keys, self._posted = keys + self._posted, []
        self.over = (last and not answer.pause) or answer.error is not None
        self.round += 1
        remove(store, keys)
        if answer.awaited:
            with contextlib.suppress(dist.DistError):  # the store's host is free to leave from here on
                store.add(f"{self.id}/left", 1)
        elif answer.error and self.round > 1:  # this rank may have counted work since the first rank cleared up
            store.delete_key(f"{self.id}/work")
        if answer.error:
            raise error_of(answer.error)
        return answer

    def _give_up(self) -> RankTimeoutError:
        store, text = self.ranks.store, f"{self.label}: {self._missed([0])}"
        if self.round:
            text += ". It may be waiting for the storage, which it uses on behalf of all: see its own error"
            self.leave(fault_of(RankTimeoutError(text)))
            return RankTimeoutError(text)
        remove(store, self._posted)
        if peek(store, "abandoned") == self.label:
            text += ", or had given up waiting for this one"
        store.set("abandoned", self.label)
        return RankTimeoutError(text)
