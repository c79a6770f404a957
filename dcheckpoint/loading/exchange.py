"""Which ranges the ranks of a cohort share, and passing those between them."""

import collections
import datetime
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from dcheckpoint.memory import Buffer, finish_copies, gpu_among, wait_for
from dcheckpoint.reading.fetch import Readers, deliver, devices_of
from dcheckpoint.reading.runs import Run
from dcheckpoint.sizes import MIB

_ARRIVING_BYTES = 96 * MIB
_MOST_SENT = 2
_LEAST_SAVING = 0.05

Wants = dict[str, tuple[int, list[tuple[int, int]]]]
"""By a file's address: the size of its windows, and the ranges that a rank wants of it."""


@dataclass(frozen=True)
class Shared:
    """A range that `fetcher` reads, and each rank's own ranges within it."""

    url: str
    start: int
    stop: int
    fetcher: int
    wanted: list[tuple[int, int, int]]


def schedule(wants: Sequence[Wants]) -> list[Shared]:
    """The ranges worth sharing, with the fetchers taking turns. Pure, and the same on every rank."""
    ranges: dict[tuple[str, int], list[tuple[int, int, int]]] = {}
    for rank, own in enumerate(wants):
        for url, (window, spans) in own.items():
            for start, stop in spans:
                ranges.setdefault((url, start // window), []).append((start, stop, rank))
    load = [0] * len(wants)
    queues: list[list[Shared]] = [[] for _ in wants]
    for (url, _), wanted in ranges.items():
        for joined in _overlapping(sorted(wanted)):
            start, stop = joined[0][0], max(stop for _, stop, _ in joined)
            if sum(b - a for a, b, _ in joined) > (stop - start) * (1 + _LEAST_SAVING):
                fetcher = min({rank for _, _, rank in joined}, key=lambda rank: (load[rank], rank))
                queues[fetcher].append(Shared(url, start, stop, fetcher, [(r, a, b) for a, b, r in joined]))
                load[fetcher] += stop - start
    return [queue[turn] for turn in range(max(map(len, queues))) for queue in queues if turn < len(queue)]


def _overlapping(spans: list[tuple[int, int, int]]) -> Iterator[list[tuple[int, int, int]]]:
    joined, end = [spans[0]], spans[0][1]
    for span in spans[1:]:
        if span[0] >= end:
            yield joined
            joined = []
        joined.append(span)
        end = max(end, span[1])
    yield joined


def _steps(shared: Sequence[Shared], size: int) -> Iterator[list[tuple[int, Shared]]]:
    """The numbered ranges in lots that bound what any rank has in flight. Each takes a buffer of `size`."""
    step: list[tuple[int, Shared]] = []
    arriving: collections.Counter[int] = collections.Counter()
    fetched: collections.Counter[int] = collections.Counter()
    for number, item in enumerate(shared):
        step.append((number, item))
        fetched[item.fetcher] += 1
        arriving.update({rank: size * (rank != item.fetcher) for rank, _, _ in item.wanted})
        if fetched[item.fetcher] >= _MOST_SENT or max(arriving.values()) >= _ARRIVING_BYTES:
            yield step
            step, arriving, fetched = [], collections.Counter(), collections.Counter()
    if step:
        yield step


class Exchange:
    """One rank's part in a schedule. It takes the runs that it serves out of `runs`.

    A rank whose read fails goes on to the end, so that nobody waits for it, and then has a `failure`.
    The others leave such a range in `runs`. Only an error of the group itself is raised.
    """

    def __init__(
        self,
        group: Any,
        timeout: datetime.timedelta,
        runs: dict[tuple[str, int, int], list[Run]],
        progress: Callable[[int], object],
    ) -> None:
        self._group, self._timeout, self._runs, self._progress = group, timeout, runs, progress
        self._rank = group.rank()
        self._files = {url: alike[0].file for (url, _, _), alike in runs.items()}
        self._devices = devices_of([run for alike in runs.values() for run in alike])
        self._spare: list[Buffer] = []
        self._readers = Readers()
        self.failure: Exception | None = None

    def run(self, shared: Sequence[Shared]) -> None:
        if not shared or not self._files:
            return
        wait_for(self._devices)
        self._size = max(item.stop - item.start for item in shared)
        ahead = max(_MOST_SENT, *(file.store.concurrency for file in self._files.values()))
        waiting = collections.deque(item for item in shared if item.fetcher == self._rank)
        reading: collections.deque[Future[Buffer | None]] = collections.deque()
        try:
            with ThreadPoolExecutor(ahead, "dcheckpoint-worker") as pool:
                for step in _steps(shared, self._size):
                    while waiting and len(reading) < ahead:
                        reading.append(pool.submit(self._read, waiting.popleft(), self._buffer()))
                    self._step(step, reading)
        finally:
            self._spare.clear()
            self._readers.close()

    def _buffer(self) -> Buffer:
        return self._spare.pop() if self._spare else Buffer(self._size, gpu_among(self._devices))

    def _read(self, item: Shared, buffer: Buffer) -> Buffer | None:
        try:
            if self.failure is None:
                self._readers.read(self._files[item.url], item.start, item.stop, buffer.view)
                return buffer
        except Exception as error:
            self.failure = self.failure or error
        self._spare.append(buffer)
        return None

    def _step(self, step: list[tuple[int, Shared]], reading: collections.deque[Future[Buffer | None]]) -> None:
        group, arriving, sends, busy = self._group, [], [], []
        for tag, item in step:
            own = [(start, stop) for rank, start, stop in item.wanted if rank == self._rank]
            if own and item.fetcher != self._rank:
                busy.append(buffer := self._buffer())
                sound = torch.zeros(1, dtype=torch.uint8, device="cpu")
                parts = [sound, *(buffer.tensor[start - item.start : stop - item.start] for start, stop in own)]
                arriving.append((item, buffer, sound, [group.recv([part], item.fetcher, tag) for part in parts]))
        for tag, item in step:
            if item.fetcher == self._rank:
                fetched = reading.popleft().result()
                busy.append(buffer := fetched or self._buffer())
                sound = torch.tensor([fetched is not None], dtype=torch.uint8, device="cpu")
                for rank in dict.fromkeys(rank for rank, _, _ in item.wanted if rank != self._rank):
                    spans = [(start - item.start, stop - item.start) for r, start, stop in item.wanted if r == rank]
                    for part in (sound, *(buffer.tensor[start:stop] for start, stop in spans)):
                        sends.append((part, group.send([part], rank, tag)))
                if fetched is not None:
                    self._deliver(item, buffer, arrived=False)
        for item, buffer, sound, receipts in arriving:
            for receipt in receipts:
                receipt.wait(self._timeout)
            if sound.item():
                self._deliver(item, buffer, arrived=True)
        for _, send in sends:
            send.wait(self._timeout)
        finish_copies(self._devices)
        self._spare += busy

    def _deliver(self, item: Shared, buffer: Buffer, arrived: bool) -> None:
        try:
            for rank, start, stop in item.wanted:
                for run in self._runs.pop((item.url, start, stop), ()) if rank == self._rank else ():
                    if arrived:
                        run.file.check(buffer.view[start - item.start : stop - item.start], start)
                    deliver(run.copies, buffer, -item.start)
                    self._progress(stop - start)
        except Exception as error:
            self.failure = self.failure or error
