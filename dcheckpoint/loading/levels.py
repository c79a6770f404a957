"""Opening up stored values, so that the live objects inside a dict or list each find an entry of their own.

A container of plain values is stored as one value. A list of schedulers' state dicts is such a container, and the
live list holds the schedulers themselves.
"""

import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from dcheckpoint import names
from dcheckpoint.formats.catalog import Catalog, StoredValue, Versions
from dcheckpoint.state import nodes
from dcheckpoint.state.forms import NAMESPACES
from dcheckpoint.state.plain import SEQUENCES
from dcheckpoint.state.tensors import Held
from dcheckpoint.state.walk import kind_of


def opened(catalog: Catalog, root: nodes.Node) -> Catalog:
    """The catalog, with an entry for each item of the values in whose place `root` has objects."""
    catalog = dataclasses.replace(catalog, values=dict(catalog.values), versions=dict(catalog.versions))
    _visit(catalog, root)
    return catalog


def _visit(catalog: Catalog, node: nodes.Node | None) -> None:
    if isinstance(node, nodes.Container):
        if node.name in catalog.values and not _is_loose(node):
            _open(catalog, node.name)
        for child in node.children.values():
            if not isinstance(child, Held | nodes.Value):
                _visit(catalog, child)
    elif isinstance(node, nodes.Object):
        if isinstance(node, nodes.Instance) and node.form.has_fields:
            _open(catalog, node.name)
        _visit(catalog, node.state)
    elif isinstance(node, nodes.Module):
        _open(catalog, node.name)
        for key in node.extra & node.entries.keys():
            _visit(catalog, node.entries[key])
    elif isinstance(node, nodes.Own):
        _visit(catalog, node.inner)
    elif isinstance(node, nodes.Later):
        _visit(catalog, node.node)


def _is_loose(node: nodes.Node) -> bool:
    """Whether it holds only tensors and plain values, which a saved value may replace as a whole."""
    if isinstance(node, nodes.Container):
        return all(map(_is_loose, node.children.values()))
    return isinstance(node, Held | nodes.Value)


def _levels(value: Any, name: str) -> dict[str, StoredValue] | None:
    """The entries that would have been stored for a container that held tensors. None for any other value."""
    value = vars(value) if isinstance(value, NAMESPACES) else value
    if not isinstance(value, (Mapping, *SEQUENCES)):
        return None
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    levels = {f"{name}/{names.escape(key)}": item for key, item in items} | {name + names.KIND: kind_of(value, name)}
    return {level: StoredValue(partial(copy.deepcopy, item)) for level, item in levels.items()}


def _open(catalog: Catalog, name: str) -> None:
    """Put the items of the value `name` in its place, in each rank's version that is a container."""
    if name not in catalog.values or name in catalog.tensors:
        return
    versions = catalog.versions.get(name)
    owners = versions.owners if versions else [0]
    held: dict[str, dict[int, StoredValue]] = {}
    for owner in sorted(set(owners) - {-1}):
        value = versions.of(owner) if versions and versions.of else catalog.values[name]
        assert isinstance(value, StoredValue)
        for level, item in (_levels(value.read(), name) or {name: value}).items():
            held.setdefault(level, {})[owner] = item
    del catalog.values[name]
    catalog.versions.pop(name, None)
    for level, by_owner in held.items():
        catalog.values[level] = by_owner[min(by_owner)]
        if versions:
            holders = [owner if owner in by_owner else -1 for owner in owners]
            catalog.versions[level] = Versions(holders, by_owner.__getitem__ if len(by_owner) > 1 else None)
