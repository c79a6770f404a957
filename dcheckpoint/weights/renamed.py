"""A catalog under other names."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.catalog import Catalog

_HOLDER = re.compile(r"/%(?!25|2F)")


def renamed(catalog: Catalog, rename: Callable[[str], str | None]) -> Catalog:
    new_names = {name: rename(name) for name in (*catalog.tensors, *catalog.values) if not names.is_note(name)}
    owners = {
        n.removesuffix(note) for n in catalog.values for note in (names.OPTIONS, names.SCHEDULE) if n.endswith(note)
    }
    moved: dict[str, str | None] = {}
    for owner in owners:
        moved[owner] = rename(owner)
        holder, parameter = "", owner
        while "/" in parameter and parameter not in catalog.tensors:
            level, parameter = parameter.split("/", 1)
            holder += level + "/"
        if parameter in catalog.tensors and moved[owner] == owner:
            moved[owner] = (new := new_names[parameter]) and holder + new
    for name in (*catalog.tensors, *catalog.values):
        owner = name
        while owner and owner not in moved:
            owner = owner.rpartition("/")[0]
        if owner and new_names.get(name, name) == name:
            new_names[name] = (new := moved[owner]) and new + name.removeprefix(owner)
    new_names |= _notes_renamed(catalog, new_names, moved.keys(), rename)
    seen: dict[str, str] = {}
    for old, new in new_names.items():
        if new is not None and seen.setdefault(new, old) != old:
            raise CheckpointError(f"both {seen[new]} and {old} would be renamed to {new}")

    def rekeyed(entries: dict[str, Any]) -> dict[str, Any]:
        return {new: entry for old, entry in entries.items() if (new := new_names[old]) is not None}

    positions, by_position = {}, set()
    for old, groups in catalog.positions.items():
        if kind := new_names.get(old + names.KIND):
            new = kind.removesuffix(names.KIND)
            positions[new] = [[(moved.get(f"{old}/{p}") or "").removeprefix(new + "/") for p in g] for g in groups]
            if old in catalog.by_position:
                by_position.add(new)
    return dataclasses.replace(
        catalog,
        tensors=rekeyed(catalog.tensors),
        values=rekeyed(catalog.values),
        versions=rekeyed(catalog.versions),
        positions=positions,
        by_position=frozenset(by_position),
        optional=frozenset(rekeyed(dict.fromkeys(catalog.optional & new_names.keys()))),
    )


def _notes_renamed(
    catalog: Catalog,
    new_names: Mapping[str, str | None],
    parameters: Collection[str],
    rename: Callable[[str], str | None],
) -> dict[str, str | None]:
    """Give each note its new name. It goes where the entries that it speaks of went, whatever `rename` makes of it.

    The notes of an optimizer's or scheduler's `parameters` are in `new_names` already.
    """
    holders = {note: _HOLDER.split(note)[0] for note in catalog.values if names.is_note(note)}
    places: dict[str, set[str | None]] = {holder: set() for holder in holders.values() if holder not in parameters}
    for old, new in new_names.items() if places else ():
        holder = "" if names.is_note(old) else old
        while new is not None and holder:
            if holder in places:
                rest = old.removeprefix(holder)
                places[holder].add(new.removesuffix(rest) if new.endswith(rest) else None)
            holder = holder.rpartition("/")[0]

    def place_of(holder: str) -> str | None:
        if holder in new_names:
            return new_names[holder]
        if len(places[holder]) == 1 and None not in places[holder]:
            return next(iter(places[holder]))
        new = rename(holder + "/")
        return new and new.removesuffix("/")

    return {
        note: (new := place_of(holder)) and new + note.removeprefix(holder)
        for note, holder in holders.items()
        if holder in places
    }
