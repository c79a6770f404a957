"""Matching a `PerRank` to a checkpoint."""

import functools

from dcheckpoint import names
from dcheckpoint.errors import MismatchError
from dcheckpoint.loading.resizing import resize
from dcheckpoint.loading.trees import Match, Within
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import nodes


def match_per_rank(wanted: Wanted, node: nodes.Own, match: Match) -> None:
    stored, name, marker = wanted.stored, node.name, node.marker
    if wanted.ignored(name):
        return
    below = stored.below(name) if stored.resized else []
    if below and (name + names.PER_RANK in stored.catalog.values or any(map(stored.differs, below))):
        sizes = f"was saved by {stored.catalog.world_size} ranks, and {stored.size} are loading"
        if marker.on_resize == "error":
            raise MismatchError(
                f"{name} belongs to each rank, but {sizes}. Give its PerRank on_resize='keep', or a function "
                "that makes this rank's state from the saved ones"
            )
        wanted.taken.update(below)
        if callable(marker.on_resize):
            new = resize(wanted, node.inner, marker.on_resize)
            wanted.finishers.append(functools.partial(setattr, marker, "obj", new))
        else:
            wanted.skipped.append(name)
            wanted.notes.append(f"{name} keeps its live state: it {sizes}")
        return
    note = name + names.PER_RANK
    if not stored.resized and note in stored.catalog.values and not stored.is_mine(note):
        wanted.lack(name)  # only other ranks saved one
        return
    outer, stored.per_rank = stored.per_rank, True
    new = match(node.inner, Within.USER)
    stored.per_rank = outer
    wanted.finishers.append(functools.partial(setattr, marker, "obj", new))
