"""Grouping names by who holds them, so that work and messages grow with ranks plus names, not their product.

A rank describes its entries as bundles: sorted lists of names that are alike on that rank. Most ranks have the
same lists, which therefore travel once, under a digest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import xxhash


def digest_of(names: Sequence[str]) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(names))


@dataclass(frozen=True)
class Kin:
    """Sorted names that are in the same bundles, and each such bundle as its rank and its index there."""

    names: list[str]
    holders: list[tuple[int, int]]


def kin_of(bundles: Sequence[Sequence[int]], lists: Mapping[int, Sequence[str]]) -> list[Kin]:
    """`bundles[rank]` has the digest of each of that rank's bundles, and `lists` the names for each digest."""
    holders: dict[int, list[tuple[int, int]]] = {}
    for rank, digests in enumerate(bundles):
        for index, digest in enumerate(digests):
            holders.setdefault(digest, []).append((rank, index))
    found_in: dict[str, list[int]] = {}
    for digest in holders:
        for name in lists[digest]:
            found_in.setdefault(name, []).append(digest)
    groups: dict[tuple[int, ...], list[str]] = {}
    for name, digests in found_in.items():
        groups.setdefault(tuple(digests), []).append(name)
    return [Kin(names, sorted(h for digest in key for h in holders[digest])) for key, names in groups.items()]


class Selection(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Some of a bundle's names: those at `positions`, or with `rest` all the others."""

    positions: tuple[int, ...]
    rest: bool

    def of(self, members: list[int]) -> list[int]:
        if not self.rest:
            return [members[position] for position in self.positions]
        left_out = set(self.positions)
        return [member for at, member in enumerate(members) if at not in left_out] if left_out else members


class Selector:
    """Makes the shortest `Selection` of some names from any bundle that has them all."""

    def __init__(self, lists: Mapping[int, Sequence[str]]) -> None:
        self._lists = lists
        self._positions: dict[int, dict[str, int]] = {}

    def select(self, digest: int, names: Sequence[str]) -> Selection:
        listed = self._lists[digest]
        if len(names) == len(listed):
            return Selection((), True)
        if 2 * len(names) > len(listed):
            chosen = set(names)
            return Selection(tuple(at for at, name in enumerate(listed) if name not in chosen), True)
        if digest not in self._positions:
            self._positions[digest] = {name: at for at, name in enumerate(listed)}
        return Selection(tuple(self._positions[digest][name] for name in names), False)
