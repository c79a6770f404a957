"""`load`: check everything on every rank, read, and only then hand over values and states."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.garbage import uncollected
from dcheckpoint.loading.checks import fit
from dcheckpoint.loading.filling import fill, plan_reads
from dcheckpoint.loading.matching import match_state
from dcheckpoint.loading.placing import DeviceMap, Placing
from dcheckpoint.loading.published import fitted
from dcheckpoint.loading.state_dicts import as_state_dicts
from dcheckpoint.loading.stored import Stored
from dcheckpoint.ranks import Ranks
from dcheckpoint.sharding.layout import Layout
from dcheckpoint.state.entries import Namer
from dcheckpoint.state.roles import MOMENTS, Role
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
        placing = Placing(device_map)
        if isinstance(source, Checkpoint):
            catalog, label = source.catalog, ""  # ranks may load different views
        else:
            store = open_store(source, storage_options, ranks.storage_timeout)
            with uncollected():
                catalog = checkpoints.open(store).catalog
            label = f"the checkpoint {catalog.identity}" if catalog.identity else store.url
        with uncollected():
            live = walk(state, Namer(layout), operation.pause)
            catalog = as_state_dicts(catalog, live.root)
            weights = {t.name for t in live.entries.tensors if t.role not in MOMENTS and t.role is not Role.STATE}
            stored = Stored(fitted(catalog, live.modules, weights), ranks.rank, ranks.size, replicas == "lowest")
            wanted = match_state(live, stored, patterns, cast, placing)
            # This rank answers for these under their fitted names. A stage with no experts, say, has the stored ones.
            wanted.taken |= catalog.tensors.keys() - stored.catalog.tensors.keys()
            found = fit(operation, wanted, live, label, strict)
            reads = plan_reads(wanted.targets, found.placed)
        size = fill(operation, wanted, reads, f"load from {catalog.store.url}", progress)
        for position, finish in enumerate(wanted.finishers):
            if position in wanted.collective:
                operation.pause()
            finish()
        operation.meet(last=True)
    if stored.from_lowest:
        wanted.notes.append(f"took the lowest rank's version of {some(stored.from_lowest)}")
    seconds = time.perf_counter() - started
    return LoadReport(found.missing, found.unexpected, wanted.skipped, stored.from_lowest, wanted.notes, size, seconds)
