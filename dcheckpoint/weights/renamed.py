"""A catalog under other names."""

import dataclasses
from collections.abc import Callable
from typing import Any

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.catalog import Catalog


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
        elif name not in new_names:
            above, _, note = name.rpartition("/")
            new = rename(above + "/")
            new_names[name] = new and f"{new.removesuffix('/')}/{note}"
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
