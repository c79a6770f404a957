"""A saved `optimizer.state_dict()` for a live optimizer: its entries are renamed as if the optimizer had been saved."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from dcheckpoint import names
from dcheckpoint.formats import optimizers
from dcheckpoint.formats.catalog import Catalog, StoredTensor, StoredValue
from dcheckpoint.loading.stored import Stored
from dcheckpoint.reading import read_box
from dcheckpoint.sharding.box import Box
from dcheckpoint.state.optimizers import EXTRA


def as_optimizer(catalog: Catalog, name: str) -> Catalog:
    """Give the catalog with the state dict at `name`, if there is one, named after its parameters.

    It stays as it is if the saving ranks had different groups, since a position then means another parameter on each.
    """
    if name + names.KIND in catalog.values:
        return catalog
    catalog = _opened(catalog, name, depth=3)
    stored, top = Stored(catalog, 0, catalog.world_size, lowest=False), name + "/"
    listed = stored.below(top + "param_groups")
    if not listed or any(entry in catalog.versions for entry in listed):
        return catalog
    groups = _read(stored, top + "param_groups")
    if not optimizers.is_state_dict({"param_groups": groups}):
        return catalog
    states = {
        names.unescape(key): {
            level: catalog.tensors.get(f"{top}state/{key}/{level}") for level in stored.children(f"{top}state/{key}")
        }
        for key in stored.children(top + "state")
    }
    keys = [str(key) for group in groups for key in group["params"]]
    saved = {"state": {key: states[key] for key in keys if key in states}, "param_groups": groups}
    resolved = optimizers.resolve(name, saved, _models(catalog, top))
    assert resolved.groups is not None
    parameters = dict(zip(keys, (parameter for group in resolved.groups for parameter in group), strict=True))

    def moved(entry: str) -> str | None:
        if not entry.startswith(top):
            return entry
        section, *below = entry.removeprefix(top).split("/")
        if section == "state" and below and (parameter := parameters.get(names.unescape(below[0]))):
            return "/".join((top + parameter, *below[1:])) if below[1:] else None
        if section == "param_groups" or (section == "state" and (not below or names.is_note("/" + below[0]))):
            return None
        return f"{top}{EXTRA}/{entry.removeprefix(top)}"

    catalog = renamed(catalog, moved)
    options = {id(p.options): constant(p.options) for p in resolved.parameters}
    notes = {top + p.name + names.OPTIONS: options[id(p.options)] for p in resolved.parameters}
    return dataclasses.replace(
        catalog,
        values=catalog.values | notes | {name + names.KIND: constant("optimizer")},
        positions=catalog.positions | {name: resolved.groups},
        by_position=catalog.by_position | ({name} if resolved.by_position else set()),
    )


def renamed(catalog: Catalog, moved: Callable[[str], str | None]) -> Catalog:
    """Rename a catalog's entries, along with each rank's version of them. Those that `moved` gives no name go."""

    def rename(entries: dict[str, Any]) -> dict[str, Any]:
        return {new: entry for old, entry in entries.items() if (new := moved(old)) is not None}

    tensors, values, versions = rename(catalog.tensors), rename(catalog.values), rename(catalog.versions)
    return dataclasses.replace(catalog, tensors=tensors, values=values, versions=versions)


def constant(value: Any) -> StoredValue:
    return StoredValue(lambda: copy.deepcopy(value))


def _opened(catalog: Catalog, name: str, depth: int) -> Catalog:
    """Split the parts of a state dict that were stored as one value, since they held no tensor, into their items."""
    values, pending = dict(catalog.values), [name]
    for _ in range(depth):
        for entry in pending:
            if entry in values and entry not in catalog.versions and isinstance(items := values[entry].read(), dict):
                del values[entry]
                values |= {f"{entry}/{names.escape(key)}": constant(item) for key, item in items.items()}
        pending = [entry for entry in values if entry == f"{name}/state" or entry.rpartition("/")[0] == f"{name}/state"]
        if not any(entry.startswith(f"{name}/param_groups") for entry in values):
            return catalog
    return dataclasses.replace(catalog, values=values)


def _read(stored: Stored, name: str) -> Any:
    """Read a small tree at once, such as groups whose `lr` is a tensor."""
    catalog = stored.catalog
    if name in catalog.tensors:
        return read_box(catalog.tensors[name], Box.whole(catalog.tensors[name].shape))
    if name in catalog.values:
        return catalog.values[name].read()
    items = {names.unescape(level): _read(stored, f"{name}/{level}") for level in stored.children(name)}
    kind = catalog.values[name + names.KIND].read() if name + names.KIND in catalog.values else None
    if kind not in ("list", "tuple"):
        return items
    listed = [items[key] for key in sorted(items, key=int)]
    return listed if kind == "list" else tuple(listed)


def _models(catalog: Catalog, optimizer: str) -> dict[str, dict[str, StoredTensor]]:
    models: dict[str, dict[str, StoredTensor]] = {}
    for entry, tensor in catalog.tensors.items():
        model, _, level = entry.rpartition("/")
        if model and not entry.startswith(optimizer):
            models.setdefault(model, {})[names.unescape(level)] = tensor
    return models
