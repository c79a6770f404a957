"""The two sides of a round: the first rank's, and each other rank's.

The store outlives restarts of the job, so nothing in it is trusted to be new: the first rank makes up
an id for each operation, and each other rank a token under which it expects its replies.

    current              the id of the operation whose first round is open
    abandoned/...        the calls that some rank left before all had come (see `calls`)
    ID/ROUND/RANK        a rank's message
    reply/TOKEN/ROUND    the reply to it
    ID/work, ID/alive    counters of the bytes that ranks have moved, and of the first rank's waiting
    ID/left              how many ranks need the store no more
    ID/unheard/CALL      there if a rank gave up waiting for the last reply
"""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import torch.distributed as dist

from dcheckpoint.errors import CheckpointError, DamagedError, RankTimeoutError
from dcheckpoint.ranks.calls import Call, abandon, is_late, why_abandoned
from dcheckpoint.ranks.clock import polls
from dcheckpoint.ranks.mail import BATCH, Fault, Letter, error_of, fault_of, opened, post

if TYPE_CHECKING:
    from dcheckpoint.ranks.group import Ranks

Decide = Callable[[list[Any]], Sequence[Any]]

_PARTING_SECONDS = 1.0
_LONGEST_FAREWELL = 30.0
_LAST_WORDS = 0.4
"""Seconds to go on waiting after a rank is known to be lost, for letters that are on their way."""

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
        if ranks.size > 1:
            self.store, self.call = ranks.store, ranks.calls.begin(label, ranks.group)

    def loss(self) -> str:
        """Says which rank this operation would wait for in vain. One that departs finishes what it has begun."""
        return self.ranks.loss() if self.round == 0 or self.ranks.shared.death else ""

    def watch(self, patience: float, *counters: str) -> Iterator[bool]:
        """Poll for ever, saying each time whether to give up.

        That is when `patience` has passed with no change in `counters`, or a rank is known not to come.
        The store's own `wait` watches one thing, cannot be interrupted and prints when it times out.
        """
        changed = looked = whole = 0.0
        seen = dict.fromkeys(counters, 0)
        for now in polls(self.ranks.size):
            if counters and now - looked > self.pulse:
                looked = now
                if self.ranks.rank == 0:
                    self.store.increment(f"{self.id}/alive")
                counts = {counter: self.store.count(f"{self.id}/{counter}") for counter in counters}
                if counts != seen:
                    seen, changed = counts, now
                    if self.on_progress and counts["work"]:
                        self.on_progress(counts["work"])
                if self._is_abandoned():
                    patience = -1
            if not self.loss():
                whole = now
            yield now - changed > patience or now - whole > _LAST_WORDS

    def leave(self, fault: Fault) -> None:
        """Tell the others that this rank is going, without waiting for them or for a frozen store."""
        self.store = self.store.with_patience(_PARTING_SECONDS)
        with contextlib.suppress(dist.DistError):
            if self.round == 0:
                abandon(self.store, self.call, f"{self.ranks.name([self.ranks.rank])}: {fault[1]}")
            self._say_farewell(fault)

    def _say_farewell(self, fault: Fault) -> None:
        raise NotImplementedError

    def _too_late(self, call: Call) -> RankTimeoutError:
        reason = why_abandoned(self.store, call)
        cause = f" ({reason})" if reason else ""
        return RankTimeoutError(f"{call.label}: the other ranks gave up waiting for this one{cause}")

    def _is_abandoned(self) -> bool:
        """Whether another rank has left this call before all had come."""
        return self.round == 0 and bool(self.call.job and why_abandoned(self.store, self.call))

    def _message_key(self, rank: int, later: int = 0) -> str:
        return f"{self.id}/{self.round + later}/{rank}"

    def _reply_key(self, token: str, later: int = 0) -> str:
        return f"reply/{token}/{self.round + later}"

    def _unheard_key(self) -> str:
        return f"{self.id}/unheard/{self.call.number}"

    def _missed(self, ranks: Sequence[int]) -> str:
        verb = "answer" if self.round else "arrive"
        return f"{self.ranks.name(ranks)} did not {verb} within {self.ranks.timeout:g} s"


class Leader(Side):
    def __init__(self, ranks: "Ranks", label: str) -> None:
        super().__init__(ranks, label)
        self._tokens: dict[int, str] = {}
        self._overtaken = False
        self._common: Call | None = None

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
            self._check_heard()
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
            if self.round == 0 and len(letters) < self.ranks.size and not self._overtaken:
                abandon(self.store, self.call, str(error))
            self._refuse(letters, fault_of(error), self.ranks.timeout)
            raise
        return letters

    def _say_farewell(self, fault: Fault) -> None:
        letters: dict[int, Letter] = {}
        with contextlib.suppress(dist.DistError):  # a frozen store still delivers the replies when it wakes
            letters = self._gather(fault, self.watch(_PARTING_SECONDS))
        self._refuse(letters, (fault[0], f"{self.ranks.name([0])}: {fault[1]}"), _PARTING_SECONDS)

    def _gather(self, own: Fault | None, polls: Iterator[bool]) -> dict[int, Letter]:
        """The ranks' letters, or as many as came in time."""
        store, first = self.store, self.round == 0
        if first:
            store.set("current", self.id)
        letters = {0: Letter(error=own, call=self.call)}
        ahead: set[int] = set()
        late: set[tuple[int, Call]] = set()
        pending = list(range(1, self.ranks.size))

        def take(batch: list[int]) -> list[int]:
            """Read the letters of `batch` if all are there, and give the ranks that are still to come."""
            keys = [self._message_key(rank) for rank in batch]
            for rank, key, data in zip(batch, keys, store.get_all(keys) or (), strict=False):
                letter = opened(store, key, data)[0]
                call = letter.call or self.call
                if (rank, call) in late:
                    continue
                if first and is_late(store, call, self.call):
                    late.add((rank, call))
                    if letter.token:
                        refusal = Letter(error=fault_of(self._too_late(call)), late=True)
                        post(store, {self._reply_key(letter.token): refusal})
                elif first and is_late(store, self.call, call):
                    ahead.add(rank)
                else:
                    letters[rank] = letter
                    self._note(rank, letter)
            return [rank for rank in batch if rank not in letters and rank not in ahead]

        for expired in polls:
            while pending:
                pending[:BATCH] = missing = take(pending[:BATCH])
                if missing:
                    break
            if expired:
                for rank in pending:
                    take([rank])
            if expired or not pending:
                break
        if first:
            store.remove(["current"], wait=False)
            complete = len(letters) == self.ranks.size
            self._overtaken = bool(ahead) or (not complete and self._is_abandoned())
            if complete:
                self._common = self.ranks.calls.common([letter.call for letter in letters.values() if letter.call])
                self.ranks.calls.go_on_from(self._common)
        elif any(letter.call for rank, letter in letters.items() if rank):
            # They left before the first reply reached them, so they did not count this meeting.
            self.ranks.calls.meetings = self.call.meetings
        return letters

    def _check_heard(self) -> None:
        """Fail too if the others gave up while this rank was deciding, so that all go on from the same belief."""
        with contextlib.suppress(dist.DistError):
            if self.store.check([self._unheard_key()]):
                raise RankTimeoutError(f"{self._too_late(self.call)}. The call may have taken effect all the same")

    def _note(self, rank: int, letter: Letter) -> None:
        if letter.token:
            self._tokens[rank] = letter.token
        elif token := self._tokens.pop(rank, None):
            self.store.delete_key(self._reply_key(token, -1))

    def _check(self, letters: dict[int, Letter]) -> None:
        ranks = self.ranks
        absent = [rank for rank in range(ranks.size) if rank not in letters]
        if absent and (loss := self.loss()):
            raise RankTimeoutError(f"{self.label}: {loss}")
        if self._overtaken:
            ranks.calls.drop_out(self.store, self.call)
            raise self._too_late(self.call)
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
            if letter.call and letter.call.label != self.label:
                raise CheckpointError(
                    f"the ranks were given different paths or calls: {ranks.name([0])} came to {self.label}, "
                    f"but {ranks.name([rank])} to {letter.call.label}"
                )

    def _answer(self, answers: dict[int, Letter]) -> None:
        if self.round == 0:
            for answer in answers.values():
                answer.call = self._common
        post(self.store, {self._reply_key(self._tokens[rank]): answer for rank, answer in answers.items()})
        self.round += 1

    def _refuse(self, letters: dict[int, Letter], fault: Fault, patience: float) -> None:
        """Ranks that are still at work find the reply when they come."""
        gone = [rank for rank in letters if rank and rank not in self._tokens]
        self.store.remove([self._message_key(rank, later) for rank in gone for later in (-1, 0, 1)])
        self._answer({rank: Letter(error=fault, awaited=rank in letters) for rank in self._tokens})
        self._end(letters, patience)

    def _end(self, letters: dict[int, Letter], patience: float) -> None:
        """This process may host the store, and so must not leave before the others have their replies."""
        self.over, store = True, self.store
        for expired in self.watch(min(patience, _LONGEST_FAREWELL)):
            if expired or store.count(f"{self.id}/left") >= len(letters) - 1:
                break
        store.remove([f"{self.id}/{counter}" for counter in ("left", "work", "alive")])


class Follower(Side):
    def __init__(self, ranks: "Ranks", label: str) -> None:
        super().__init__(ranks, label)
        self._token = secrets.token_hex(6)
        self._posted: list[str] = []
        self._last = False

    def exchange(self, body: bytes, last: bool) -> msgspec.Raw:
        while (answer := self._send(Letter(msgspec.Raw(body), token=self._token), last)).pause:
            pass
        return answer.body

    def pause(self) -> None:
        self._send(Letter(token=self._token, pause=True), last=False)

    def fail(self, fault: Fault) -> None:
        """Send `fault` in the place of a message, and raise what all ranks then raise."""
        self._send(Letter(error=fault, token=self._token), last=True)

    def _say_farewell(self, fault: Fault) -> None:
        if not self.id:
            for expired in self.watch(_PARTING_SECONDS):
                self.id = self.store.peek("current").decode()
                if self.id or expired:
                    break
        self._post_farewell(fault)

    def _post_farewell(self, fault: Fault) -> None:
        """Replace this rank's message, which cannot be removed while the first rank may be reading it."""
        if self.id:
            # The first rank may have read this round's message already.
            rounds = (0, 1) if self._posted and not self._last else (0,)
            letter = Letter(error=fault, call=None if self.round else self.call)
            if self._last and fault[0] == RankTimeoutError.__name__:
                self.store.set(self._unheard_key(), "")
            self.store.increment(f"{self.id}/left")
            post(self.store, {self._message_key(self.ranks.rank, later): letter for later in rounds})

    def _send(self, letter: Letter, last: bool) -> Letter:
        store, reply_key = self.store, self._reply_key(self._token)
        self._last = last
        letter.call = None if self.round else self.call
        for expired in self.watch(self.ranks.timeout + 2 * self.pulse, "work", "alive"):
            if self._posted and (reply := store.peek(reply_key)):
                break
            current = self.id if self.round else store.peek("current").decode()
            if self._posted and current not in ("", self.id) and (reply := store.peek(reply_key)):
                break  # the first rank answered, and began its next operation, between the two looks
            if current and (current != self.id or not self._posted):
                store.remove(self._posted)
                self.id = current
                self._posted = post(store, {self._message_key(self.ranks.rank): letter})
            elif expired:
                raise self._give_up()
        answer, keys = opened(store, reply_key, reply)
        keys, self._posted = keys + ([] if answer.late else self._posted), []
        self.over = (last and not answer.pause) or answer.error is not None
        self.round += 1
        if answer.call:
            self.ranks.calls.go_on_from(answer.call)
        elif answer.late:
            self.ranks.calls.drop_out(store, self.call)
        store.remove(keys, wait=self.over)
        if answer.awaited:
            with contextlib.suppress(dist.DistError):  # the store's host is free to leave from here on
                store.increment(f"{self.id}/left")
        elif answer.error and self.round > 1:  # this rank may have counted work since the first rank cleared up
            store.delete_key(f"{self.id}/work")
        if answer.error:
            raise error_of(answer.error)
        return answer

    def _give_up(self) -> RankTimeoutError:
        if loss := self.loss():
            error = RankTimeoutError(f"{self.label}: {loss}")
        elif self._is_abandoned():
            self.ranks.calls.drop_out(self.store, self.call)
            error = self._too_late(self.call)
        elif self.round:
            hint = "It may be waiting for the storage, which it uses on behalf of all: see its own error"
            error = RankTimeoutError(f"{self.label}: {self._missed([0])}. {hint}")
        else:
            error = RankTimeoutError(f"{self.label}: {self._missed([0])}, or had given up waiting for this one")
            abandon(self.store, self.call, str(error))
        self._post_farewell(fault_of(error))
        return error
