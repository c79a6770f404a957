"""A `PerRank` as entries of the live state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dcheckpoint import names
from dcheckpoint.state.entries import Entries
from dcheckpoint.state.markers import PerRank

if TYPE_CHECKING:
    from dcheckpoint.state.nodes import Node


@dataclass(frozen=True)
class Own:
    name: str
    marker: PerRank
    inner: "Node"


def describe_per_rank(entries: Entries, name: str, marker: PerRank, describe_inner: Callable[[], "Node"]) -> Own:
    """Add what `marker` wraps as this rank's own."""
    outer, entries.per_rank = entries.per_rank, False
    entries.add_value([name + names.PER_RANK], True)
    entries.per_rank = True
    inner = describe_inner()
    entries.per_rank = outer
    return Own(name, marker, inner)
