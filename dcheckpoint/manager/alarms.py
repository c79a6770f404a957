"""Turning what one rank notices, whenever it does, into something that all ranks do in the same call of `save`.

A rank raises an alarm by adding to a counter in the store. Each rank has a thread that watches the
counter. When it moves, the thread holds further calls of `save` and publishes how many there have
been; the alarm then rings in the call after the largest count. The threads need nothing from the
training loop, so it does not matter in which collective a rank is waiting.
"""

import enum
import math
import threading
import time

import torch.distributed as dist

from dcheckpoint.errors import CheckpointError, RankTimeoutError
from dcheckpoint.ranks import Ranks


class Alarm(enum.Enum):
    """Each value is where that alarm's count starts in the counter."""

    TIMER = 0
    FAILURE = 24
    SIGNAL = 44


_COUNTER = "alarms"
_SILENCE: frozenset[Alarm] = frozenset()


def poll_interval(ranks: Ranks) -> float:
    """Seconds between two looks at the store, so that an idle job of any size asks little of it."""
    return max(0.05, ranks.size * 1e-4)


class Alarms:
    """`ranks` has a channel of its own. The first rank's clock rings the timer every `period` seconds."""

    def __init__(self, ranks: Ranks, period: float | None) -> None:
        self._ranks, self._period = ranks, period if period and ranks.rank == 0 else math.inf
        self.signalled = False
        """Whether this rank got the signal, or has heard that another did."""
        self._failed = self._preempting = self._holding = self._closed = False
        self._calls = 0
        self._ringing: dict[int, frozenset[Alarm]] = {}
        self._error: CheckpointError | None = None
        self._turn, self._wake = threading.Condition(), threading.Event()
        self._quiet = False
        self.restart_timer()
        self._thread = threading.Thread(target=self._watch, name="dcheckpoint-alarms", daemon=True)
        if ranks.size > 1:
            self._thread.start()

    def signal(self) -> None:
        self.signalled = True

    def fail(self) -> None:
        self._failed = True

    def restart_timer(self) -> None:
        self._deadline = time.monotonic() + self._period

    def ring(self) -> frozenset[Alarm]:
        """Count a call of `save`, and give the alarms that ring in it. They are the same on all ranks."""
        if self._ranks.size == 1:
            alarms = self._noticed()
            self._preempting |= Alarm.SIGNAL in alarms
            return alarms
        with self._turn:
            while not self._error and (self._holding or (self.signalled and not self._preempting)):
                self._wake.set()
                self._turn.wait(1)
            if self._error:
                raise type(self._error)(f"The ranks cannot agree when to save: {self._error}")
            self._calls += 1
            return self._ringing.pop(self._calls, _SILENCE)

    def quieten(self) -> None:
        """Raise no more alarms. Once all ranks have, `close` leaves none waiting for another."""
        with self._turn:
            self._quiet = True

    def close(self, patience: float | None = None) -> None:
        self.quieten()
        self._closed = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(patience)

    def forget(self) -> None:
        """On one rank, when all have closed."""
        if self._ranks.size > 1:
            self._ranks.store.delete_key(_COUNTER)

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
            while True:
                closed = self._closed
                with self._turn:
                    raised = 0 if self._quiet else sum(1 << alarm.value for alarm in self._noticed())
                    # Under the lock, so that nothing is raised after `quieten` returns.
                    count = self._ranks.store.add(_COUNTER, raised) if raised else None
                count = count or self._ranks.store.add(_COUNTER, 0)
                if count != heard:
                    heard = self._agree(heard, count)
                elif closed:
                    return
                elif self._wake.wait(poll_interval(self._ranks)):
                    self._wake.clear()
        except (CheckpointError, dist.DistError) as error:
            with self._turn:
                lost = RankTimeoutError("the job's store is gone, so its host (rank 0 or torchrun) has ended")
                self._error = error if isinstance(error, CheckpointError) else lost
                self._turn.notify_all()

    def _agree(self, heard: int, count: int) -> int:
        def latest(messages: list[tuple[int, int]]) -> tuple[int, int]:
            return max(calls for calls, _ in messages), max(seen for _, seen in messages)

        with self._turn:
            self._holding, calls = True, self._calls
        with self._ranks.begin("agreeing on a step") as operation:
            calls, count = operation.agree((calls, count), latest, (tuple[int, int], tuple[int, int]), last=True)
        alarms = {alarm for alarm in Alarm if (count - heard) >> alarm.value & 0x7FFFF}
        with self._turn:
            if Alarm.SIGNAL in alarms:
                alarms -= {Alarm.SIGNAL} if self._preempting else set()
                self.signalled = self._preempting = True
            self._ringing[calls + 1] = self._ringing.get(calls + 1, _SILENCE) | alarms
            self._holding = False
            self._turn.notify_all()
        return count
