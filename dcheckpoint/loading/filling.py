"""Filling the tensors that a load has matched and checked."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from dcheckpoint.dtypes import BITS_AS
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats.catalog import Computed
from dcheckpoint.loading.sharing import fetching
from dcheckpoint.loading.wanted import Target, Wanted
from dcheckpoint.progress import Progress
from dcheckpoint.ranks import Operation
from dcheckpoint.reading import Request, read_box
from dcheckpoint.reading.engine import compute
from dcheckpoint.reading.runs import Run, plan_runs
from dcheckpoint.sharding.cut import Placed
from dcheckpoint.state.tensors import view_piece


@dataclass(frozen=True)
class Reads:
    requests: list[Request]
    runs: list[Run]
    padded: list[torch.Tensor]
    """Tensors, or parts of them, to be zeroed since they hold more than their pieces."""


def plan_reads(targets: Sequence[Target], placed: Sequence[Placed]) -> Reads:
    requests: list[Request] = []
    padded: list[torch.Tensor] = []
    for target, where in zip(targets, placed, strict=True):
        local, pieces = target.held.local, where.pieces
        if len(pieces) == 1 and pieces[0].box.shape == local.shape and pieces[0].flat is None:
            requests.append(_request(target, Request(target.stored, pieces[0].box, local)))
        else:
            requests += [_request(target, Request(target.stored, p.box, view_piece(local, p))) for p in pieces]
            if target.padding is not None:
                padded += [view_piece(local, piece) for piece in target.padding]
            elif sum(piece.box.numel for piece in pieces) < local.numel():
                padded.append(local)
    return Reads(requests, plan_runs(requests), padded)


def fill(
    operation: Operation,
    wanted: Wanted,
    reads: Reads,
    guard: AbstractContextManager[None],
    report: Callable[[int, int], object] | None,
) -> int:
    """Carry out the reads, and give the bytes that this rank loaded.

    `guard` is entered once all ranks have come this far, and left once all have read everything or one has failed.
    """
    requests, runs = reads.requests, reads.runs
    total = sum(run.stop - run.start for run in runs)
    total += sum(r.box.numel * r.tensor.dtype.itemsize for r in requests if isinstance(r.tensor, Computed))
    everyone = operation.agree(total, sum, (int, int))
    lock, done = threading.Lock(), 0

    def count(size: int) -> None:
        nonlocal done
        operation.beat(size)
        if report is not None:
            with lock:
                done += size
                report(done, total)

    store = wanted.stored.catalog.store
    worth_sharing = store.remote and total > store.read_gap  # less comes sooner than ranks can connect
    with guard, Progress(f"load from {store.url}", everyone, shown=operation.leads) as bar:
        operation.on_progress = bar.reach
        with fetching(operation, runs, worth_sharing) as fetch:
            # Raw copies go unseen by autograd, which has to know that these tensors changed.
            torch.autograd.graph.increment_version([target.held.local for target in wanted.targets])
            with torch.inference_mode():
                for local in reads.padded:
                    local.view(BITS_AS[local.dtype.itemsize]).zero_()
            fetch(runs, count)
            compute(requests, lambda inputs: fetch(inputs, lambda size: None), count)
        operation.meet()
    return sum(request.box.numel * request.tensor.dtype.itemsize for request in requests)


def _request(target: Target, request: Request) -> Request:
    """An expanded tensor has one element for many, so it can only take values that are equal where it repeats."""
    into = request.into
    if into.is_contiguous() or 0 not in into.stride():
        return request
    box, saved = request.box, read_box(request.tensor, request.box)
    for dim, stride in enumerate(into.stride()):
        if not stride:
            box, into = box.along(dim, box.offset[dim], 1), into.narrow(dim, 0, 1)
    if not torch.equal(saved, saved[box.within(request.box).slices].expand_as(saved)):
        raise MismatchError(f"{target.name} is an expanded view here, and the saved values do not repeat as it does")
    return Request(request.tensor, box, into)
