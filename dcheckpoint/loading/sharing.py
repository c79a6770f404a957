"""Fetching a range of remote storage once for all the ranks that want it.

Ranks that want the same files form cohorts, each with a gloo group of its own. So this needs no CPU backend
in the job's group, and a failure here cannot break that.
"""

import collections
import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from dcheckpoint import torch_private
from dcheckpoint.errors import RankTimeoutError
from dcheckpoint.loading.exchange import Exchange, Wants, schedule
from dcheckpoint.memory import view_of
from dcheckpoint.progress import log
from dcheckpoint.ranks import Operation
from dcheckpoint.reading.fetch import fetch
from dcheckpoint.reading.runs import Run
from dcheckpoint.sharding.kin import digest_of

COHORT = 16
_CONNECT_SECONDS = 30
_NEVER_SENT = 2**31 - 1

Progress = Callable[[int], object]


def cohorts(messages: Sequence[tuple[bool, int, int, int]]) -> list[tuple[list[int], bool]]:
    """For each rank, its cohort, and whether others read the same bytes of its local files.

    A message says whether the rank would share its reads, gives the digest of its files, the bytes that it wants
    of them, and their size.
    """
    remote = sorted((rank for rank, message in enumerate(messages) if message[0]), key=lambda rank: messages[rank][1])
    found = {
        rank: sorted(remote[at : at + COHORT])
        for at in range(0, len(remote), COHORT)
        for rank in remote[at : at + COHORT]
    }
    wanted: collections.Counter[int] = collections.Counter()
    for _, files, count, _ in messages:
        wanted[files] += count
    return [(found.get(rank, [rank]), wanted[files] > 2.5 * size) for rank, (_, files, _, size) in enumerate(messages)]


@contextlib.contextmanager
def fetching(
    operation: Operation, runs: Sequence[Run], shares: bool
) -> Iterator[Callable[[Sequence[Run], Progress], None]]:
    """Gives the function that carries out reads. Entering takes a round, which shows that no rank has failed."""
    files = {run.file.url: run.file.size for run in {run.file: run for run in runs}.values()}
    message = (shares, digest_of(sorted(files)), sum(run.stop - run.start for run in runs), sum(files.values()))
    members, cached = operation.ask(message, cohorts, (tuple[bool, int, int, int], tuple[list[int], bool]))
    group, prefix = None, f"{operation.id}/cohort{members[0]}"
    if len(members) > 1:
        ranks = operation.ranks
        store = dist.PrefixStore(prefix, ranks.store)
        timeout = datetime.timedelta(seconds=min(ranks.timeout, _CONNECT_SECONDS))
        try:
            group = torch_private.gloo_group(store, members.index(ranks.rank), len(members), timeout)
        except RuntimeError as error:
            log.warning("ranks cannot reach each other over gloo, so each fetches its own bytes: %s", error)
    connected = operation.agree(group is not None or len(members) == 1, all, (bool, bool))
    if group is None or not connected:
        yield lambda runs, progress: fetch(runs, progress, cached)
        return
    cohort = _Cohort(group, operation, f"{prefix}/arrivals")
    try:
        yield cohort.fetch
    except Exception:
        with contextlib.suppress(RankTimeoutError):
            cohort.leave()
        raise
    cohort.leave()


class _Cohort:
    def __init__(self, group: Any, operation: Operation, key: str) -> None:
        self._group, self._operation, self._key = group, operation, key
        self._timeout = datetime.timedelta(seconds=operation.ranks.timeout)
        self._size, self._meetings = group.size(), 0
        self._broken = False

    def fetch(self, runs: Sequence[Run], progress: Progress) -> None:
        """Every rank of the cohort calls this equally often, if need be through `leave`."""
        wants: Wants = {}
        for run in runs:
            wants.setdefault(run.file.url, (run.file.store.read_size, []))[1].append((run.start, run.stop))
        with self._talking():
            shared = schedule([own or {} for own in self._gather(wants)])
        by_range: dict[tuple[str, int, int], list[Run]] = {}
        for run in runs:
            by_range.setdefault((run.file.url, run.start, run.stop), []).append(run)
        exchange = Exchange(self._group, self._timeout, by_range, progress)
        with self._talking():
            exchange.run(shared)
        if exchange.failure is not None:
            raise exchange.failure
        fetch([run for alike in by_range.values() for run in alike], progress)

    def leave(self) -> None:
        """Keep the others company until each has done all its reads."""
        while not self._broken:
            with self._talking():
                if all(wants is None for wants in self._gather(None)):
                    self._operation.ranks.store.delete_key(self._key)
                    return

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._hang_up()
            if not isinstance(error, RuntimeError):
                raise
            cause = str(error).partition("\n")[0]
            raise RankTimeoutError(f"a rank that shares its reads with this one is gone: {cause}") from error

    def _hang_up(self) -> None:
        """End the others' waits for this rank: at the store, and in gloo, where a timeout closes the connections."""
        self._broken = True
        with contextlib.suppress(RuntimeError):
            self._operation.ranks.store.add(self._key, 1 << 40)
        for peer in set(range(self._size)) - {self._group.rank()}:
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                self._group.recv([nothing], peer, _NEVER_SENT).wait(datetime.timedelta(milliseconds=1))

    def _meet(self) -> None:
        """Wait for as long as some rank makes progress. Gloo's timeout would end a long read that goes well."""
        store, self._meetings = self._operation.ranks.store, self._meetings + 1
        store.add(self._key, 1)
        if not self._operation.wait_until(lambda: store.add(self._key, 0) >= self._meetings * self._size):
            raise RuntimeError(f"no rank made progress for {self._timeout.total_seconds():g} s")

    def _gather(self, wants: Wants | None) -> list[Wants | None]:
        self._meet()
        data = bytearray(msgspec.msgpack.encode(wants))
        sizes = self._all_gather(torch.tensor([len(data)], device="cpu"))
        padded = torch.frombuffer(data.ljust(int(max(sizes))), dtype=torch.uint8)
        pairs = zip(self._all_gather(padded), sizes, strict=True)
        return [msgspec.msgpack.decode(view_of(own)[: int(size)], type=Wants | None) for own, size in pairs]

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self._size)]
        self._group.allgather(gathered, tensor, self._timeout).wait()
        return gathered
