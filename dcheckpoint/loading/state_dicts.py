"""Fitting stored optimizers to a live state that holds their state dicts, as DCP's wrappers do, and the reverse."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from dcheckpoint import names
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog, StoredValue
from dcheckpoint.formats.optimizers import is_state_dict
from dcheckpoint.loading.raw_optimizers import as_optimizer, constant, renamed
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import nodes


def as_state_dicts(catalog: Catalog, root: nodes.Node) -> Catalog:
    """Name each stored optimizer as `root` holds it: as a state dict, or as the optimizer itself."""
    live_optimizers = [node for node in _nodes(root) if isinstance(node, nodes.Optimizer) and not node.is_opaque]
    for name, count in collections.Counter(node.name for node in live_optimizers).items():
        if count == 1:  # positions cannot tell the optimizers of a Parts apart
            catalog = as_optimizer(catalog, name)
    for name, live in _state_dicts(root):
        kind = catalog.values.get(name + names.KIND)
        if kind and kind.read() == "optimizer" and (name in catalog.positions or "param_groups" not in live):
            catalog = _as_state_dict(catalog, name, live)
    return catalog


def refuse_state_dict(wanted: Wanted, name: str) -> None:
    """Refuse to give the live optimizer `name` a saved state dict whose positions `as_optimizer` could not trust."""
    stored = wanted.stored
    if name + names.KIND in stored.catalog.values:
        return
    unstepped = stored.catalog.values.get(name)
    if stored.has(f"{name}/param_groups") or (unstepped and is_state_dict(unstepped.read())):
        raise MismatchError(
            f"{name} is an optimizer here, but its state_dict() was saved, which knows parameters only by position, "
            "and its groups differed between the ranks or are now those of a Parts. Put optimizer.state_dict() in its "
            "place, load, and pass what that entry then holds to optimizer.load_state_dict. Save the optimizer itself "
            "from then on, so that it can be resharded"
        )


def refuse_optimizers(wanted: Wanted, root: nodes.Node) -> None:
    """The reverse, for the state dicts that `as_state_dicts` could not serve."""
    catalog = wanted.stored.catalog
    for name, _ in _state_dicts(root) if catalog.format == native.FORMAT else ():
        kind = catalog.values.get(name + names.KIND)
        if kind and kind.read() == "optimizer" and not wanted.ignored(name):
            raise MismatchError(
                f"{name} is an optimizer's state_dict() here, but the optimizer itself was saved. Put the optimizer "
                "and its model in the state: the load fills them in place, with no call of load_state_dict"
            )


def _nodes(node: nodes.Node | None) -> Iterator[nodes.Node]:
    """Yield the nodes at and below `node` that may be an optimizer or its state dict."""
    if isinstance(node, nodes.Object):
        yield from _nodes(node.state)
    elif isinstance(node, nodes.Own):
        yield from _nodes(node.inner)
    elif isinstance(node, nodes.Later):
        yield from _nodes(node.node)
    elif isinstance(node, nodes.Optimizer) and node.is_opaque:
        yield from _nodes(node.extra)
    elif isinstance(node, nodes.Several):
        yield from itertools.chain.from_iterable(map(_nodes, node.parts))
    elif isinstance(node, nodes.Container) and not is_state_dict(node.container):
        yield from itertools.chain.from_iterable(map(_nodes, node.children.values()))
    elif node is not None:
        yield node


def _state_dicts(root: nodes.Node) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for node in _nodes(root):
        if isinstance(node, nodes.Value) and is_state_dict(node.value):
            yield node.name, node.value
        elif isinstance(node, nodes.Container):
            yield node.name, node.container


def _as_state_dict(catalog: Catalog, name: str, live: Mapping[str, Any]) -> Catalog:
    top, flat = name + "/", "param_groups" not in live
    options = {
        note[len(top) : -len(names.OPTIONS)]: value
        for note, value in catalog.values.items()
        if note.startswith(top) and note.endswith(names.OPTIONS)
    }
    groups = catalog.positions.get(name, [])
    numbered = not flat and any(type(key) is int for group in live["param_groups"] for key in group["params"])
    keys: dict[str, Any] = {parameter: names.unescape(parameter.rpartition("/")[2]) for parameter in options}
    if numbered and catalog.format == "deepspeed":  # ZeRO reorders a group, so its positions are not torch's numbers
        return catalog
    if numbered:
        keys.update((parameter, n) for n, parameter in enumerate(p for group in groups for p in group))

    def moved(entry: str) -> str | None:
        if entry.startswith(top) and names.is_note(entry):
            return None
        parameter, _, state = entry.removeprefix(top).rpartition("/")
        if not entry.startswith(top) or parameter not in keys:
            return entry
        return top + ("." if flat else "/").join(("state", names.escape(keys[parameter]), state))

    def param_groups() -> list[dict[str, Any]]:
        return [(options[group[0]].read() if group else {}) | {"params": [keys[p] for p in group]} for group in groups]

    catalog = renamed(catalog, moved)
    values = dict(catalog.values)
    if flat:
        for parameter, stored in options.items():
            for option, setting in stored.read().items():
                values[top + names.escape(f"param_groups.{keys[parameter]}.{option}")] = constant(setting)
    else:
        values[top + "param_groups"] = StoredValue(param_groups)
        values[top + "state" + names.KIND] = constant("int dict" if numbered else None)
    return dataclasses.replace(catalog, values=values)
