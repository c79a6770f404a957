"""Hearing that a rank has left or died, long before a wait for it would time out.

A rank that leaves says so itself. One that is killed cannot, so a thread on each rank watches its two
neighbours by rank. On the same machine it asks the kernel, which tells a dead process from a slow one.
On another machine it has only heartbeats, which a long call that holds the GIL stops too. So these count
only once the job has been told to end, as launchers do after a crash, and a rank also beats for each
neighbour that the kernel says is alive.

    news            what any rank has found out, which every rank polls
    process/RANK    how to find that rank's process
    beats/RANK      its heartbeats
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch.distributed as dist

from dcheckpoint.ranks.clock import Stopwatch
from dcheckpoint.ranks.group import Ranks

SILENCE = 3.5
"""Seconds without a heartbeat after which a rank on another machine counts as dead."""
_PATIENCE = 1.0
_LONGEST_REASON = 500


class _News(msgspec.Struct, frozen=True, array_like=True):
    """Each field keeps the first value that it is given."""

    ending: bool = False
    departure: str = ""
    death: str = ""


class _Process(msgspec.Struct, frozen=True, array_like=True):
    machine: str
    """The same for processes that see each other's ids, and "" where the system does not say."""
    id: int
    started: str


def _this_process() -> _Process:
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        machine = ""
    started = _start_of(os.getpid())
    return _Process(machine if started else "", os.getpid(), started)


def _start_of(process: int) -> str:
    """When the process with this id started, or "" if none is running."""
    try:
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ""
    return "" if not fields or fields[0] in (b"Z", b"X") else fields[19].decode()


class _Neighbour:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.process: _Process | None = None
        self._beats, self._silence = -1, Stopwatch()

    def silence(self, beats: int, interval: float) -> float:
        """Seconds since the count of its heartbeats last changed."""
        if beats != self._beats:
            self._beats, self._silence = beats, Stopwatch(2 * interval)
        return self._silence.read()


class Watchdog:
    """Ends the waits of `ranks`, which has a channel of its own, for a rank that has left or died.

    `is_ending` says whether this rank has been told to end.
    """

    def __init__(self, ranks: Ranks, is_ending: Callable[[], bool]) -> None:
        self._ranks, self._is_ending = ranks, is_ending
        self._store = ranks.store.with_patience(_PATIENCE)
        self._guarded = [ranks]
        self._process = _this_process()
        self._neighbours = [_Neighbour(rank) for rank in {(ranks.rank + step) % ranks.size for step in (-1, 1)}]
        self._interval = max(0.2, ranks.size * 1e-4)
        self._stop = threading.Event()
        self._store.set(f"process/{ranks.rank}", msgspec.msgpack.encode(self._process))
        self._thread = threading.Thread(target=self._watch, name="dcheckpoint-watchdog", daemon=True)
        self._thread.start()

    def guard(self, ranks: Ranks) -> None:
        """End the waits of `ranks` too."""
        self._guarded.append(ranks)

    def depart(self, reason: str) -> None:
        """Tell the others that this rank will begin no further operation."""
        ranks, reason = self._ranks, reason[:_LONGEST_REASON].encode(errors="backslashreplace").decode()
        with contextlib.suppress(dist.DistError):
            self._announce(_News(departure=f"{ranks.name([ranks.rank])} has left after {reason}"))
            if ranks.global_ranks[ranks.rank] == 0:  # it may host the store, and the others have to hear first
                time.sleep(2 * self._interval)

    def close(self) -> None:
        if self._stop.is_set():
            return
        self._stop.set()
        self._thread.join(_PATIENCE)
        ranks = self._ranks
        keys = [f"process/{ranks.rank}", f"beats/{ranks.rank}"]
        if ranks.rank == 0 and not ranks.loss():  # news of a loss stays for the ranks that have yet to hear it
            keys.append("news")
        ranks.shared.death = ""
        with contextlib.suppress(dist.DistError):
            self._store.remove(keys)

    def _announce(self, new: _News) -> _News:
        """Add `new` to the news, and act on all of it."""

        def merged(data: bytes) -> bytes:
            old = _decoded(data)
            # A rank that leaves after another's death is not the cause.
            departure = old.departure or (new.departure and (old.death or new.departure))
            both = _News(old.ending or new.ending, departure, old.death or new.death)
            return data if both == old else msgspec.msgpack.encode(both)

        news = _decoded(self._store.update("news", merged))
        if news.departure:
            for ranks in self._guarded:
                ranks.departure = news.departure
        if news.death and not self._stop.is_set():
            self._ranks.shared.death = news.death
        return news

    def _watch(self) -> None:
        news = _News()
        while not self._stop.wait(self._interval):
            # A store that is frozen or gone is noticed by those who wait for it.
            with contextlib.suppress(dist.DistError, OSError):
                ending = news.ending or self._is_ending()
                if ending:
                    self._store.increment(f"beats/{self._ranks.rank}")
                deaths = [self._death_of(neighbour, ending) for neighbour in self._neighbours]
                news = self._announce(_News(ending, death=max(deaths)))

    def _death_of(self, neighbour: _Neighbour, ending: bool) -> str:
        """Says that the neighbour has died, or is "" if it may be alive."""
        store, name, beats = self._store, self._ranks.name([neighbour.rank]), f"beats/{neighbour.rank}"
        if neighbour.process is None and (found := store.peek(f"process/{neighbour.rank}")):
            neighbour.process = msgspec.msgpack.decode(found, type=_Process)
        process = neighbour.process
        if process and process.machine and process.machine == self._process.machine:
            if _start_of(process.id) != process.started:
                return f"the process of {name} has ended"
            if ending:
                store.increment(beats)
        elif ending and neighbour.silence(store.count(beats), self._interval) > max(SILENCE, 4 * self._interval):
            return f"{name} has given no sign of life since the job was told to end"
        return ""


def _decoded(data: bytes) -> _News:
    return msgspec.msgpack.decode(data, type=_News) if data else _News()
