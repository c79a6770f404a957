"""Finding out whether the ranks hold their tensors on the meshes, and with the splits, that they saved them with."""

import contextlib

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.ranks import Operation
from dcheckpoint.sharding.cut import seating_of
from dcheckpoint.state.roles import MOMENTS, Role
from dcheckpoint.state.walk import Live

_Seats = list[tuple[int, int]]
"""For each kind of tensor on a rank: its saved seating, and this rank's seat now."""


def is_reseated(operation: Operation, live: Live, catalog: Catalog) -> bool:
    """Tell all ranks whether any tensor's mesh or splits have changed. False where nothing depends on that."""
    seats = set()
    if operation.ranks.size == catalog.world_size and _depends_on_seating(catalog):
        for held in live.entries.tensors:
            saved = native.seating(catalog.tensors.get(held.name))
            # Optimizer states follow their parameters, and may not exist yet.
            if saved is not None and held.role not in MOMENTS and held.role is not Role.STATE:
                with contextlib.suppress(CheckpointError):  # a tensor with no cut is refused later, unless ignored
                    seats.add((saved, live.entries.cuts.of(held).seat))
    return operation.agree(list(seats), _differ, (_Seats, bool))


def _depends_on_seating(catalog: Catalog) -> bool:
    drifted = any(isinstance(versions, native.Drifted) for versions in catalog.versions.values())
    return drifted or any(name.endswith(names.PER_RANK) for name in catalog.values)


def _differ(reports: list[_Seats]) -> bool:
    holders: dict[int, list[tuple[int, int]]] = {}
    for rank, seats in enumerate(reports):
        for saved, seat in seats:
            holders.setdefault(saved, []).append((rank, seat))
    return any(seating_of(now) != saved for saved, now in holders.items())
