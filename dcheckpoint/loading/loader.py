"""`load`: check everything on every rank, read, and only then hand over values and states."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch

from dcheckpoint.dtypes import BITS_AS
from dcheckpoint.errors import CheckpointError, MismatchError, some
from dcheckpoint.formats.catalog import Computed
from dcheckpoint.loading.checks import fit
from dcheckpoint.loading.matching import match_state
from dcheckpoint.loading.placing import DeviceMap, Placing
from dcheckpoint.loading.published import fitted
from dcheckpoint.loading.sharing import fetching
from dcheckpoint.loading.state_dicts import as_state_dicts
from dcheckpoint.loading.stored import Stored
from dcheckpoint.loading.wanted import Target, Wanted
from dcheckpoint.progress import Progress
from dcheckpoint.ranks import Operation, Ranks
from dcheckpoint.reading import Request, read_box
from dcheckpoint.reading.engine import compute
from dcheckpoint.reading.runs import plan_runs
from dcheckpoint.sharding.cut import Placed
from dcheckpoint.sharding.layout import Layout
from dcheckpoint.state.entries import Namer
from dcheckpoint.state.roles import MOMENTS, Role
from dcheckpoint.state.tensors import view_piece
from dcheckpoint.state.walk import walk
from dcheckpoint.storage import Store, open_store
from dcheckpoint.weights import checkpoint as checkpoints
from dcheckpoint.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class LoadReport:
    missing: list[str]
    """What some rank asked for, and the checkpoint lacks."""
    unexpected: list[str]
    """What is stored under the top-level keys that were asked for, and no rank took."""
    skipped: list[str]
    """What this rank passed over on purpose: ignored and stale entries, and per-rank state that it kept."""
    from_lowest: list[str]
    """Entries that differed between the saving ranks, of which this rank took the lowest rank's."""
    notes: list[str]
    bytes: int
    """What this rank loaded."""
    seconds: float


def load(
    state: Any,
    source: str | os.PathLike[str] | Store | Checkpoint,
    *,
    layout: Layout | None = None,
    group: "ProcessGroup | None" = None,
    strict: bool = True,
    cast: bool = False,
    ignore: str | Iterable[str] | None = None,
    replicas: Literal["own", "lowest"] | None = None,
    device_map: DeviceMap | None = None,
    progress: Callable[[int, int], object] | None = None,
    timeout: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> LoadReport:
    """Load a checkpoint of any known format into `state`, in place. Every rank of `group` calls this.

    Names, shapes and dtypes are checked on all ranks before anything changes. Damage that only shows in
    the data is an error too, but may leave tensors partly loaded.

    `ignore` has globs for entries to leave alone, on both sides. `cast` allows casts that lose precision.
    `replicas="lowest"` takes the lowest rank's version of parameters that differed between the saving ranks.
    `device_map` maps module names to devices. `progress` is called with this rank's bytes, done and in all.
    """
    started = time.perf_counter()
    ranks = Ranks(group, timeout)
    with ranks.begin("load") as operation, torch.no_grad():
        if replicas not in (None, "own", "lowest"):
            raise CheckpointError(f"replicas must be 'own' or 'lowest', not {replicas!r}")
        patterns = [ignore] if isinstance(ignore, str) else list(ignore or ())
        placing, live = Placing(device_map), walk(state, Namer(layout))
        if isinstance(source, Checkpoint):
            catalog, label = source.catalog, ""  # ranks may load different views
        else:
            store = open_store(source, storage_options, ranks.storage_timeout)
            catalog = checkpoints.open(store).catalog
            label = f"the checkpoint {catalog.identity}" if catalog.identity else store.url
        catalog = as_state_dicts(catalog, live.root)
        weights = {
            held.name for held in live.entries.tensors if held.role not in MOMENTS and held.role is not Role.STATE
        }
        stored = Stored(fitted(catalog, live.modules, weights), ranks.rank, ranks.size, replicas == "lowest")
        wanted = match_state(live, stored, patterns, cast, placing)
        # This rank answers for these under their fitted names. A stage with no experts, say, has the stored ones.
        wanted.taken |= catalog.tensors.keys() - stored.catalog.tensors.keys()
        found = fit(operation, wanted, live, label, strict)
        size = _read(operation, wanted, found.placed, f"load from {catalog.store.url}", progress)
        for finish in wanted.finishers:
            finish()
        operation.meet(last=True)
    if stored.from_lowest:
        wanted.notes.append(f"took the lowest rank's version of {some(stored.from_lowest)}")
    seconds = time.perf_counter() - started
    return LoadReport(found.missing, found.unexpected, wanted.skipped, stored.from_lowest, wanted.notes, size, seconds)


def _read(
    operation: Operation,
    wanted: Wanted,
    placed: Sequence[Placed],
    label: str,
    report: Callable[[int, int], object] | None,
) -> int:
    requests: list[Request] = []
    padded: list[torch.Tensor] = []
    for target, where in zip(wanted.targets, placed, strict=True):
        local, pieces = target.held.local, where.pieces
        if len(pieces) == 1 and pieces[0].box.shape == local.shape and pieces[0].flat is None:
            requests.append(_request(target, Request(target.stored, pieces[0].box, local)))
        else:
            requests += [_request(target, Request(target.stored, p.box, view_piece(local, p))) for p in pieces]
            if sum(piece.box.numel for piece in pieces) < local.numel():
                padded.append(local)
    runs = plan_runs(requests)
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

    with Progress(label, everyone, shown=operation.leads) as bar:
        operation.on_progress = bar.reach
        with fetching(operation, runs, wanted.stored.catalog.store.remote) as fetch:
            # Raw copies go unseen by autograd, which has to know that these tensors changed.
            torch.autograd.graph.increment_version([target.held.local for target in wanted.targets])
            with torch.inference_mode():
                for local in padded:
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
