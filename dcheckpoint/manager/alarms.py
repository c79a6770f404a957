"""Turning what one rank notices, whenever it does, into something that all ranks do in the same call of `save`.

A rank raises an alarm by adding to a counter in the store. Each rank has a thread that watches the
counter. When it moves, the thread holds further calls of `save` and publishes which call was its last;
the alarm then rings in the call after the latest of these. The threads need nothing from the training
loop, so it does not matter in which collective a rank is waiting.

The outcome of an agreement is one key, which is written once, so ranks cannot differ on it. The last
rank to arrive writes the call. A rank that has held a call for `timeout` writes that the agreement is
void, and the ranks try again once all are back.

    alarms       the counter
    latest/N     the latest call and the highest count of the ranks that have come to agreement N
    arrived/N    how many have come, and the sum of their ranks
    outcome/N
"""

import contextlib
import enum
import math
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import torch.distributed as dist

from dcheckpoint.errors import RankTimeoutError
from dcheckpoint.progress import log
from dcheckpoint.ranks import Ranks
from dcheckpoint.ranks.clock import polls, wait_for
from dcheckpoint.ranks.connection import forked_from_rank
from dcheckpoint.ranks.mail import store_errors
from dcheckpoint.ranks.watchdog import Watchdog


class Alarm(enum.Enum):
    """Each value is where that alarm's count starts in the counter."""

    TIMER = 0
    FAILURE = 24
    SIGNAL = 44


class _Call(NamedTuple):
    """A call of `save`. Calls sort in the order in which they are made, even on a rank that missed one."""

    rollbacks: int = 0
    step: int = -1
    repeats: int = 0

    def followed_by(self, step: int) -> "_Call":
        if step == self.step:
            return _Call(self.rollbacks, step, self.repeats + 1)
        return _Call(self.rollbacks + (step < self.step), step)


_COUNTER = "alarms"
_VOID = b"void"
_RANK_SUM = 1 << 24
"""Where the sum of the ranks starts in the counter of arrivals."""
_VOIDING_SECONDS = 1.0
_SILENCE: frozenset[Alarm] = frozenset()


def poll_interval(ranks: Ranks) -> float:
    """Seconds between two looks at the store, so that an idle job of any size asks little of it."""
    return max(0.05, ranks.size * 1e-4)


def _keys(agreement: int) -> list[str]:
    return [f"{name}/{agreement}" for name in ("latest", "arrived", "outcome")]


class _StoppedError(Exception):
    """Nobody waits for the agreement any more."""


class Alarms:
    """`ranks` has a channel of its own. The first rank's clock rings the timer every `period` seconds."""

    def __init__(self, ranks: Ranks, period: float | None) -> None:
        self._ranks, self._period = ranks, period if period and ranks.rank == 0 else math.inf
        self.signalled = False
        """Whether this rank got the signal, or has heard that another did."""
        self._failed = self._preempting = self._quiet = self._raising = False
        self._holding = self._impatient = self._closed = self._stopped = False
        self._last = _Call()
        self._unfinished: _Call | None = None
        """The first call since `_last` that ended in an error or an interrupt."""
        self._ringing: dict[_Call, frozenset[Alarm]] = {}
        """The alarms that ring in the call after each of these."""
        self._agreement = 0
        self._absent = "some rank"
        self._store_error: dist.DistError | None = None
        self._process = os.getpid()
        self._turn, self._wake, self._ended = threading.Condition(), threading.Event(), threading.Event()
        self.restart_timer()
        self._watchdog: Watchdog | None = None
        if ranks.size > 1:
            self._watchdog = Watchdog(ranks, lambda: self.signalled)
            # The thread must not lose track of a request, so it outwaits a frozen store. `ring` does not.
            self._store = ranks.store.with_patience(math.inf)
            threading.Thread(target=self._watch, name="dcheckpoint-alarms", daemon=True).start()

    def signal(self) -> None:
        self.signalled = True

    def fail(self) -> None:
        self._failed = True

    def restart_timer(self) -> None:
        self._deadline = time.monotonic() + self._period

    def guard(self, ranks: Ranks) -> None:
        """Have the operations of `ranks` fail when a rank departs. All ranks call this once, between operations.

        They move to a channel of their own, so that a rank which has left does not meet them with its next call.
        """
        ranks.move_to(f"{self._ranks.channel}/guarded")
        if self._watchdog:
            self._watchdog.guard(ranks)

    def depart(self, reason: str) -> None:
        """Tell the others that this rank has left after `reason`, so that they stop waiting for it.

        A save that it has in flight goes on. Call this before `close`.
        """
        if self._watchdog and self._is_threaded():
            self._watchdog.depart(reason)

    def ring(self, step: int = 0) -> frozenset[Alarm]:
        """Count a call of `save`, and give the alarms that ring in it. They are the same on all ranks.

        With the call's `step`, a rank that missed a call or made one twice is in line again at the next step.
        """
        if self._ranks.size == 1:
            alarms = self._noticed()
            self._preempting |= Alarm.SIGNAL in alarms
            return alarms
        if not self._is_threaded():
            raise forked_from_rank()
        with self._turn:
            call, missed = self._last.followed_by(step), self._unfinished
            self._unfinished = missed or call
            if self._must_wait():
                self._wait_for_agreement()
            self._last, self._unfinished = call, None
            alarms = _SILENCE
            for after in [after for after in self._ringing if after < call]:
                due = self._ringing.pop(after)
                if missed and after < missed < call:
                    # The others acted in a call that this rank dropped out of. Only a signal is worth acting on late.
                    due &= {Alarm.SIGNAL}
                    self.restart_timer()
                alarms |= due
            return alarms

    def quieten(self) -> None:
        """Raise no more alarms. Once all ranks have, `finish` leaves none waiting for another."""
        self._quiet = True
        if self._is_threaded():
            with self._turn:
                self._wait_until(lambda: not self._raising, self._ranks.timeout)

    def finish(self, patience: float | None = None) -> None:
        """End the thread, after the agreement that is under way. Lost ranks are still noticed until `close`."""
        self._quiet = self._closed = True
        if self._is_threaded() and not self._stopped:
            self._wake.set()
            ranks = self._ranks
            try:
                wait_for(lambda seconds: self._ended.wait(seconds) or bool(ranks.loss()), patience or ranks.timeout)
            finally:
                self._stopped = True

    def close(self, patience: float | None = None) -> None:
        try:
            self.finish(patience)
        finally:
            if self._watchdog and self._is_threaded():
                self._watchdog.close()

    def forget(self) -> None:
        """On one rank, when all have finished."""
        if self._is_threaded():
            self._ranks.store.remove([_COUNTER, *_keys(self._agreement)])

    def _is_threaded(self) -> bool:
        """False for a single rank, and in a forked child, which has the locks but not the thread."""
        return self._ranks.size > 1 and self._process == os.getpid()

    def _must_wait(self) -> bool:
        return self._holding or (self.signalled and not self._preempting) or self._store_error is not None

    def _wait_until(self, ready: Callable[[], bool], patience: float) -> bool:
        return wait_for(lambda seconds: self._turn.wait_for(ready, seconds), patience)

    def _wait_for_agreement(self) -> None:
        ranks = self._ranks

        def is_over() -> bool:
            return not self._must_wait() or bool(ranks.loss() or self._store_error)

        self._wake.set()
        if not self._wait_until(is_over, ranks.timeout):
            self._impatient = self._holding
            self._wait_until(lambda: not self._holding, _VOIDING_SECONDS)
        if not self._must_wait():
            return
        try:
            with store_errors(ranks.loss):
                raise self._store_error or RankTimeoutError(ranks.loss() or self._missed())
        except RankTimeoutError as error:
            raise RankTimeoutError(f"The ranks cannot agree when to save: {error}") from None

    def _missed(self) -> str:
        who = "the job's store, whose host is rank 0 or torchrun," if self._holding or self._raising else self._absent
        return f"{who} did not answer within {self._ranks.timeout:g} s"

    def _noticed(self) -> frozenset[Alarm]:
        alarms = _SILENCE
        if self.signalled and not self._preempting:
            alarms |= {Alarm.SIGNAL}
        if self._failed:
            self._failed, alarms = False, alarms | {Alarm.FAILURE}
        if time.monotonic() >= self._deadline and not self._ringing:
            self._deadline, alarms = math.inf, alarms | {Alarm.TIMER}
        return alarms

    def _watch(self) -> None:
        heard = 0
        try:
            with contextlib.suppress(_StoppedError):
                while not self._stopped:
                    closed = self._closed
                    count = self._raise_alarms() or self._store.count(_COUNTER)
                    if count != heard:
                        heard = self._agree(heard, count)
                    elif closed:
                        return
                    elif self._wake.wait(poll_interval(self._ranks)):
                        self._wake.clear()
        except dist.DistError as error:
            with self._turn:
                self._store_error = error
                self._turn.notify_all()
        finally:
            self._ended.set()

    def _raise_alarms(self) -> int:
        """Add what this rank has noticed to the counter, and give the new count, or 0 if there was nothing."""
        with self._turn:
            raised = 0 if self._quiet else sum(1 << alarm.value for alarm in self._noticed())
            self._raising = raised > 0
        try:
            return self._store.add(_COUNTER, raised) if raised else 0
        finally:
            with self._turn:
                self._raising = False
                self._turn.notify_all()

    def _agree(self, heard: int, count: int) -> int:
        """Settle where the alarms since `heard` ring, and give the count up to which that is settled."""
        with self._turn:
            self._holding, self._impatient, last = True, False, self._last
        self._agreement += 1
        self._arrive(last, count)
        outcome = self._await_outcome()
        if outcome == _VOID:
            self._await_absent_ranks()
            return heard
        last, count = msgspec.json.decode(outcome, type=tuple[_Call, int])
        alarms = {alarm for alarm in Alarm if (count - heard) >> alarm.value & 0x7FFFF}
        with self._turn:
            if Alarm.SIGNAL in alarms:
                alarms -= {Alarm.SIGNAL} if self._preempting else set()
                self.signalled = self._preempting = True
            self._ringing[last] = self._ringing.get(last, _SILENCE) | alarms
            self._holding = False
            self._turn.notify_all()
        return count

    def _arrive(self, last: _Call, count: int) -> None:
        def with_own(data: bytes) -> bytes:
            call, seen = msgspec.json.decode(data, type=tuple[_Call, int]) if data else (last, count)
            return msgspec.json.encode((max(call, last), max(seen, count)))

        store, (latest, arrived, outcome) = self._store, _keys(self._agreement)
        store.update(latest, with_own)
        if store.add(arrived, 1 + self._ranks.rank * _RANK_SUM) % _RANK_SUM == self._ranks.size:
            store.compare_set(outcome, "", store.peek(latest))
            store.remove(_keys(self._agreement - 1))

    def _await_outcome(self) -> bytes:
        store, key, looks = self._store, _keys(self._agreement)[2], polls(self._ranks.size)
        while not (outcome := store.compare_set(key, "", _VOID) if self._impatient else store.peek(key)):
            if self._stopped:
                raise _StoppedError
            next(looks)
        return outcome

    def _await_absent_ranks(self) -> None:
        """After a void agreement, let the calls go on until all ranks are back for another."""
        ranks, key = self._ranks, _keys(self._agreement)[1]
        rank_sum, arrived = divmod(self._store.count(key), _RANK_SUM)
        missing, missing_sum = ranks.size - arrived, sum(range(ranks.size)) - rank_sum
        with self._turn:
            self._absent = ranks.name([missing_sum]) if missing == 1 else "some ranks"
            self._holding = False
            self._turn.notify_all()
            if self._impatient:
                log.warning("The ranks cannot agree when to save, and will try again: %s", self._missed())
        while self._store.count(key) % _RANK_SUM < ranks.size:
            if self._stopped:
                raise _StoppedError
            time.sleep(poll_interval(ranks))
