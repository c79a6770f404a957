"""Matching a `PerRank` to a checkpoint."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from dcheckpoint import names
from dcheckpoint.errors import MismatchError
from dcheckpoint.loading.resizing import resize
from dcheckpoint.loading.stored import Owner, Stored
from dcheckpoint.loading.trees import Match, Within
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import nodes
from dcheckpoint.state.per_rank import PLACE, place_in


class _Resize(NamedTuple):
    """No saved rank's state is this rank's. `ranks` are those whose states an `on_resize` function gets."""

    reason: str
    ranks: Sequence[int]


def match_per_rank(wanted: Wanted, node: nodes.Own, match: Match) -> None:
    stored, name, marker = wanted.stored, node.name, node.marker
    if wanted.ignored(name):
        return
    is_placed = marker.group is not None and name + PLACE in stored.catalog.values
    source = _by_place(wanted, node) if is_placed else _by_rank(stored, name)
    if isinstance(source, _Resize):
        _match_resized(wanted, node, source)
        return
    note = name + names.PER_RANK
    outer, stored.per_rank = stored.per_rank, source
    if not stored.resized and note in stored.catalog.values and not stored.is_mine(note):
        wanted.lack(name)  # only other ranks saved one
    else:
        wanted.finishers.append(functools.partial(setattr, marker, "obj", match(node.inner, Within.USER)))
    stored.per_rank = outer


def _match_resized(wanted: Wanted, node: nodes.Own, change: _Resize) -> None:
    name, marker = node.name, node.marker
    if marker.on_resize == "error":
        raise MismatchError(
            f"{name} belongs to each rank, but {change.reason}. Give its PerRank on_resize='keep', or a function "
            "that makes this rank's state from the saved ones"
        )
    wanted.taken.update(wanted.stored.below(name))
    if callable(marker.on_resize):
        new = resize(wanted, node.inner, marker.on_resize, change.ranks)
        wanted.finishers.append(functools.partial(setattr, marker, "obj", new))
    else:
        wanted.skipped.append(name)
        wanted.notes.append(f"{name} keeps its live state: it {change.reason}")


def _by_rank(stored: Stored, name: str) -> Owner | _Resize:
    """Each rank gets its own state back if the world size, the meshes and the splits are the saved ones."""
    if stored.per_rank and stored.per_rank.rank is not None:
        return Owner(stored.rank)  # a `PerRank` around this one has chosen
    below = stored.below(name) if stored.resized or stored.reseated else []
    if not below or not (name + names.PER_RANK in stored.catalog.values or any(map(stored.differs, below))):
        return Owner(None)
    saved = stored.catalog.world_size
    if stored.resized:
        return _Resize(f"was saved by {saved} ranks, and {stored.size} are loading", range(saved))
    return _Resize("was saved under another mesh or other splits", range(saved))


def _by_place(wanted: Wanted, node: nodes.Own) -> Owner | _Resize:
    """Each rank gets the state of a saved rank that had its place in a group of the same size."""
    stored, note, place = wanted.stored, node.name + PLACE, place_in(node.marker.group)
    if not (stored.resized or stored.reseated) and stored.is_mine(note) and wanted.own_note(note) == place:
        return Owner(stored.rank)
    versions = stored.catalog.versions.get(note)
    owners = versions.owners if versions else [0] * stored.catalog.world_size
    firsts = sorted(set(owners) - {-1})

    @functools.cache
    def saved_place(rank: int) -> Any:
        value: Any = versions.of(rank) if versions and versions.of else stored.catalog.values[note]
        return value.read()

    if not stored.lowest and (entry := _unequal_in_one_place(stored, node.name, owners)):
        if node.marker.on_resize == "keep":
            return _Resize("differed between ranks that had the same place in its group", ())
        raise MismatchError(
            f"{entry} differed between ranks that had the same place in the group of its PerRank, so it only loads "
            "under the saved layout. replicas='lowest' takes the lowest such rank's"
        )
    index, size = place
    if saved_place(firsts[0])[1] == size:
        # Places nearly always rise with the rank, which spares reading every note.
        for rank in (*firsts[index : index + 1], *firsts):
            if saved_place(rank) == place:
                return Owner(rank)
    reason = f"was saved in a group of {saved_place(firsts[0])[1]} ranks, and this is rank {index} of {size}"
    return _Resize(reason, sorted(firsts, key=saved_place) if callable(node.marker.on_resize) else ())


def _unequal_in_one_place(stored: Stored, name: str, firsts: Sequence[int]) -> str | None:
    """Find an entry that some rank held otherwise than the first rank of its place, which `firsts` gives."""
    versions = stored.catalog.versions
    distinct = {id(versions[entry].owners): entry for entry in stored.below(name) if entry in versions}
    for entry in distinct.values():
        owners = versions[entry].owners
        if any(first >= 0 and owners[rank] != owners[first] for rank, first in enumerate(firsts)):
            return entry
    return None
