"""`load`: check everything on every rank, read, and only then hand over values and states."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.garbage import uncollected
from dcheckpoint.loading.checks import fit
from dcheckpoint.loading.filling import fill, plan_reads
from dcheckpoint.loading.matching import match_state
from dcheckpoint.loading.placing import DeviceMap, Placing
from dcheckpoint.loading.published import fitted
from dcheckpoint.loading.seating import is_reseated
from dcheckpoint.loading.state_dicts import as_state_dicts
from dcheckpoint.loading.stored import Stored
from dcheckpoint.loading.undo import Undo, live_tensors, worth_a_backup
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.ranks import Operation, Ranks
from dcheckpoint.reading.holding import OpenFiles
from dcheckpoint.sharding.layout import Layout
from dcheckpoint.state.entries import Namer
from dcheckpoint.state.roles import MOMENTS, Role
from dcheckpoint.state.walk import Live, walk
from dcheckpoint.storage import Store, open_store
from dcheckpoint.weights import checkpoint as checkpoints
from dcheckpoint.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Source = str | os.PathLike[str] | Store | Checkpoint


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
    source: Source,
    *,
    layout: Layout | None = None,
    group: "ProcessGroup | None" = None,
    strict: bool = True,
    cast: bool = False,
    ignore: str | Iterable[str] | None = None,
    resize: str | Iterable[str] | None = None,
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
    `resize` has globs for tensors that may differ in shape, such as a grown vocabulary: the overlap is loaded,
    new elements keep their live values, and their optimizer states start at zero.
    `replicas="lowest"` takes the lowest rank's version of parameters that differed between the saving ranks.
    `device_map` maps module names to devices. `progress` is called with this rank's bytes, done and in all.
    """
    attempts = Attempts(
        state,
        layout=layout,
        group=group,
        strict=strict,
        cast=cast,
        ignore=ignore,
        resize=resize,
        replicas=replicas,
        device_map=device_map,
        progress=progress,
        timeout=timeout,
        storage_options=storage_options,
    )
    return attempts.load(source, last=True)


@dataclass(eq=False, repr=False)
class Attempts:
    """Loads of one state, each tried after the one before it failed. The options are those of `load`.

    Once one succeeds, the state is what that load alone would have made it. A load that cannot bring
    this about raises a plain `CheckpointError`, on all ranks, that names the entries.
    """

    state: Any
    _: KW_ONLY
    layout: Layout | None = None
    group: "ProcessGroup | None" = None
    strict: bool = True
    cast: bool = False
    ignore: str | Iterable[str] | None = None
    resize: str | Iterable[str] | None = None
    replicas: Literal["own", "lowest"] | None = None
    device_map: DeviceMap | None = None
    progress: Callable[[int, int], object] | None = None
    timeout: float | None = None
    storage_options: Mapping[str, Any] | None = None
    _undo: Undo = field(default_factory=Undo, init=False)

    def load(self, source: Source, last: bool = False) -> LoadReport:
        """Load `source`. After a `DamagedError` or `NotFoundError`, call this again with another one.

        Every rank makes the same calls. `last` says that no other attempt will follow, which spares a backup.
        Let go of an attempt's error before the next, since its traceback holds the tensors that the attempt made.
        """
        started = time.perf_counter()
        self._undo.free_memory()
        ranks = Ranks(self.group, self.timeout)
        with ranks.begin("load") as operation, torch.no_grad(), contextlib.closing(OpenFiles()) as open_files:
            if self.replicas not in (None, "own", "lowest"):
                raise CheckpointError(f"replicas must be 'own' or 'lowest', not {self.replicas!r}")
            # An iterator would serve the first attempt alone.
            self.ignore, self.resize = _listed(self.ignore), _listed(self.resize)
            placing = Placing(self.device_map)
            catalog, label = self._open(source, ranks)
            open_files.hold_if_few(catalog, ranks.size)
            with uncollected():
                live = walk(self.state, Namer(self.layout), operation.pause)
                tensors = live_tensors(live)
                empty = {name for name, local in tensors if local.is_meta} if self.resize else set()
                wanted = self._match(operation, live, catalog, placing)
                found = fit(operation, wanted, live, label, self.strict, empty)
                reads = plan_reads(wanted.targets, found.placed)
            open_files.hold(run.file for run in reads.runs)
            self._undo.check(tensors, wanted)
            guard = self._undo.filling(wanted, [] if last else worth_a_backup(tensors, wanted, self.strict))
            size = fill(operation, wanted, reads, guard, self.progress)
            open_files.close()  # or a data loader that starts its workers as it loads would hand them the files
            for position, finish in enumerate(wanted.finishers):
                if position in wanted.collective:
                    operation.pause()
                finish()
            operation.meet(last=True)
        from_lowest = wanted.stored.from_lowest
        if from_lowest:
            wanted.notes.append(f"took the lowest rank's version of {some(from_lowest)}")
        seconds = time.perf_counter() - started
        return LoadReport(found.missing, found.unexpected, wanted.skipped, from_lowest, wanted.notes, size, seconds)

    def _open(self, source: Source, ranks: Ranks) -> tuple[Catalog, str]:
        """Give the catalog, and a label by which ranks see that they all have the same checkpoint."""
        if isinstance(source, Checkpoint):
            return source.catalog, ""  # ranks may load different views
        store = open_store(source, self.storage_options, ranks.storage_timeout)
        with uncollected():
            catalog = checkpoints.open(store).catalog
        return catalog, f"the checkpoint {catalog.identity}" if catalog.identity else store.url

    def _match(self, operation: Operation, live: Live, catalog: Catalog, placing: Placing) -> Wanted:
        catalog = as_state_dicts(catalog, live.root)
        weights = {t.name for t in live.entries.tensors if t.role not in MOMENTS and t.role is not Role.STATE}
        ranks, reseated = operation.ranks, is_reseated(operation, live, catalog)
        stored = Stored(
            fitted(catalog, live.modules, weights),
            ranks.rank,
            ranks.size,
            self.replicas == "lowest",
            reseated,
            _listed(self.resize),
        )
        wanted = match_state(live, stored, _listed(self.ignore), self.cast, placing)
        # This rank answers for these under their fitted names. A stage with no experts, say, has the stored ones.
        wanted.taken |= catalog.tensors.keys() - stored.catalog.tensors.keys()
        return wanted


def _listed(patterns: str | Iterable[str] | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())
