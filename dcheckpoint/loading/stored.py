"""A catalog as one rank sees it: which version of each entry is its own, and what lies below each name."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from dcheckpoint import names
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats.catalog import Catalog, StoredTensor, StoredValue
from dcheckpoint.formats.native import Drifted
from dcheckpoint.state.roles import MOMENTS, PARAMETERS, Role
from dcheckpoint.weights.checkpoint import diverged

Entry = TypeVar("Entry", StoredTensor, StoredValue)


@dataclass(frozen=True)
class Owner:
    """The saved rank whose state a `PerRank` gets. None stands for the loading rank's own number."""

    rank: int | None


class Stored:
    def __init__(
        self, catalog: Catalog, rank: int, size: int, lowest: bool, reseated: bool = False, resize: Sequence[str] = ()
    ) -> None:
        self.catalog, self._rank, self.size, self.lowest = catalog, rank, size, lowest
        self.reseated = reseated
        """Whether the meshes or the splits are not the saved ones, although the world size is."""
        self.resize = resize
        """Globs for the entries that may be loaded into tensors of another shape."""
        self.per_rank: Any = False
        """An `Owner` while the entries being asked for are below a `PerRank`, and otherwise False."""
        self.from_lowest: list[str] = []

    @property
    def rank(self) -> int:
        """The saved rank whose versions are this rank's, unless `resized`."""
        return self.per_rank.rank if self._has_owner else self._rank

    @property
    def resized(self) -> bool:
        return self.size != self.catalog.world_size and not self._has_owner

    @property
    def _has_owner(self) -> bool:
        return bool(self.per_rank) and self.per_rank.rank is not None

    def seen_by(self, rank: int) -> "Stored":
        """The catalog as it is to one of the ranks that saved it."""
        other = copy.copy(self)
        other.per_rank = Owner(rank)
        return other

    def tensor(self, name: str) -> StoredTensor | None:
        found = self.catalog.tensors.get(name)
        return self._version(name, found, found.role) if found and name in self.catalog.versions else found

    def value(self, name: str) -> StoredValue | None:
        found = self.catalog.values.get(name)
        return self._version(name, found, Role.LOOSE) if found and name in self.catalog.versions else found

    def differs(self, name: str) -> bool:
        """Whether the saving ranks had versions of an entry of which none can stand for the others."""
        versions = self.catalog.versions.get(name)
        return versions is not None and versions.of is not None and not isinstance(versions, Drifted)

    def _version(self, name: str, lowest: Entry, role: Role) -> Entry:
        versions = self.catalog.versions[name]
        if versions.of is None:
            return lowest
        drifted = isinstance(versions, Drifted)
        if role in PARAMETERS and not (self.per_rank or self.lowest or drifted):
            raise diverged(name)
        follows_parameters = self.lowest and not self.per_rank and role in PARAMETERS | MOMENTS | {Role.STATE}
        if not (self.resized or follows_parameters or (drifted and self.reseated and not self._has_owner)):
            if versions.owners[self.rank] >= 0:
                return versions.of(versions.owners[self.rank])  # type: ignore[return-value]
            if drifted:
                return lowest  # this rank's shard is empty
        if not (self.lowest or drifted) and role is not Role.BUFFER:
            raise self.ambiguous(name)
        self.from_lowest.append(name)
        return lowest

    def ambiguous(self, name: str) -> MismatchError:
        now = f"{self.size} are loading" if self.resized else "this rank was not one of those that held it"
        return MismatchError(
            f"{name} differed between the {self.catalog.world_size} ranks that saved it, and {now}. If it is a shard, "
            "save it with a Layout. If each rank has its own, wrap it in PerRank(..., on_resize=...). "
            "replicas='lowest' takes the lowest rank's"
        )

    def has(self, name: str) -> bool:
        return name in self.catalog.tensors or name in self.catalog.values or name in self._children

    def children(self, name: str) -> list[str]:
        """The levels directly below `name`, less notes."""
        return [key for key in self._children.get(name, ()) if not names.is_note("/" + key)]

    def below(self, name: str) -> list[str]:
        """Every entry at or below `name`, less notes."""
        found = [name] if name in self.catalog.tensors or name in self.catalog.values else []
        return found + [entry for key in self.children(name) for entry in self.below(f"{name}/{key}")]

    def is_mine(self, name: str) -> bool:
        """Whether this rank gets the entry at `name` although its live state does not ask for it."""
        versions = self.catalog.versions.get(name)
        if versions is None or isinstance(versions, Drifted):
            return name in self.catalog.tensors or name in self.catalog.values
        if self.resized:
            return self.size == 1 or -1 not in versions.owners
        return versions.owners[self.rank] >= 0

    def any_mine(self, name: str) -> bool:
        return self.is_mine(name) or any(self.any_mine(f"{name}/{key}") for key in self.children(name))

    def names_of(self, tensor: StoredTensor) -> list[str]:
        """Every name of a tied tensor, and none for one that is not tied."""
        return self._tied.get(id(tensor), [])

    @cached_property
    def _tied(self) -> dict[int, list[str]]:
        tensors = self.catalog.tensors
        if len(set(map(id, tensors.values()))) == len(tensors):
            return {}
        by_identity: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            by_identity.setdefault(id(tensor), []).append(name)
        return {key: found for key, found in by_identity.items() if len(found) > 1}

    @cached_property
    def _children(self) -> dict[str, dict[str, None]]:
        children: dict[str, dict[str, None]] = {}
        for name in (*self.catalog.tensors, *self.catalog.values):
            while name:
                name, _, key = name.rpartition("/")
                if name in children:
                    children[name][key] = None
                    break
                children[name] = {key: None}
        return children
