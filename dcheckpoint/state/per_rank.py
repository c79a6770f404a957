"""A `PerRank` as entries of the live state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dcheckpoint import names
from dcheckpoint.state.entries import Entries
from dcheckpoint.state.markers import PerRank

if TYPE_CHECKING:
    from dcheckpoint.state.nodes import Node

PLACE = "/%place"
"""`NAME/%place`: the rank's number in the group of the `PerRank` at NAME, and the size of that group."""


@dataclass(frozen=True)
class Own:
    name: str
    marker: PerRank
    inner: "Node"


def place_in(group: Any) -> list[int]:
    return [group.rank(), group.size()]


def describe_per_rank(entries: Entries, name: str, marker: PerRank, describe_inner: Callable[[], "Node"]) -> Own:
    """Add what `marker` wraps as this rank's own."""
    outer, entries.per_rank = entries.per_rank, False
    entries.add_value([name + names.PER_RANK], True)
    entries.per_rank = True
    if marker.group is not None:
        entries.add_value([name + PLACE], place_in(marker.group))
    inner = describe_inner()
    entries.per_rank = outer
    return Own(name, marker, inner)
