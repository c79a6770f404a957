"""A checkpoint's entries as the nested dicts and lists that a training script would have saved."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.catalog import Catalog, StoredTensor, StoredValue
from dcheckpoint.state.optimizers import EXTRA

_KIND, _OPTIONS = names.KIND[1:], names.OPTIONS[1:]


class _Branch(dict[str, Any]):
    """Levels of names, as opposed to a dict that is a value."""


def below(catalog: Catalog, key: str) -> Catalog:
    """Keep the entries at and below `key`, under the names that they had. The empty key keeps all."""

    def wanted(name: str) -> bool:
        return not key or name == key or name.startswith(key + "/")

    tensors = {name: tensor for name, tensor in catalog.tensors.items() if wanted(name)}
    values = {name: value for name, value in catalog.values.items() if wanted(name)}
    return dataclasses.replace(catalog, tensors=tensors, values=values)


def nested(
    catalog: Catalog,
    key: str,
    leaf: Callable[[str, StoredTensor], Any],
    read: Callable[[str, StoredValue], Any] = lambda name, value: value.read(),
) -> Any:
    """Build what lies at `key` from the entries `below` it. `leaf` and `read` give what stands for each entry."""
    root = _Branch()
    entries = [(name, leaf(name, tensor)) for name, tensor in catalog.tensors.items()]
    entries += [
        (name, read(name, value))
        for name, value in catalog.values.items()
        if not names.is_note(name) or name.endswith((names.KIND, names.OPTIONS))
    ]
    for name, entry in entries:
        *above, last = name.split("/")
        branch = root
        for level in above:
            branch = branch.setdefault(level, _Branch())
            if not isinstance(branch, _Branch):
                break
        if not isinstance(branch, _Branch) or last in branch:
            raise CheckpointError(f"{name} cannot be nested: one name is both an entry and a level above others")
        branch[last] = entry
    for level in key.split("/") if key else ():
        root = root.get(level, _Branch())
    return _built(root, key, catalog)


def _built(node: Any, name: str, catalog: Catalog) -> Any:
    if not isinstance(node, _Branch):
        return node
    kind = node.get(_KIND)
    if kind == "optimizer":
        return _optimizer(node, name, catalog)
    items = {
        names.unescape(level): _built(child, f"{name}/{level}" if name else level, catalog)
        for level, child in node.items()
        if not names.is_note(f"/{level}")
    }
    match kind:
        case "list" | "tuple" | ["deque", _] if items.keys() == set(map(str, range(len(items)))):
            listed = [items[str(index)] for index in range(len(items))]
            return (
                listed if kind == "list" else tuple(listed) if kind == "tuple" else collections.deque(listed, kind[1])
            )
        case "int dict" if all(level.removeprefix("-").isdecimal() for level in items):
            return {int(level): child for level, child in items.items()}
        case ["dict", list(keys)]:
            originals = {str(key): key for key in keys}
            return {originals.get(level, level): child for level, child in items.items()}
    return items


def _parameters(node: _Branch, path: str) -> dict[str, _Branch]:
    if _OPTIONS in node:
        return {path: node}
    found: dict[str, _Branch] = {}
    for level, child in node.items():
        if isinstance(child, _Branch):
            found |= _parameters(child, f"{path}/{level}" if path else level)
    return found


def _optimizer(node: _Branch, name: str, catalog: Catalog) -> Mapping[str, Any]:
    """The form of `torch.distributed.checkpoint.state_dict.get_optimizer_state_dict`: keyed by name.

    An optimizer that was stored by position stays so.
    """
    parameters = _parameters(node, "")
    keys: dict[str, str | int] = {path: names.unescape(path.rpartition("/")[2]) for path in parameters}
    if len(set(keys.values())) < len(keys):
        keys = {path: names.unescape(path.replace("/", ".")) for path in parameters}
    # `Optimizer.load_state_dict` pairs parameters by position. Where that is unknown, a group for each
    # parameter makes it refuse, and not hand one parameter's moments to another.
    groups = catalog.positions.get(name, [])
    if sorted(path for group in groups for path in group) != sorted(parameters):
        groups = [[path] for path in parameters]
    elif name in catalog.by_position:
        keys = {path: number for number, path in enumerate(path for group in groups for path in group)}
    states = {keys[path]: _built(branch, f"{name}/{path}", catalog) for path, branch in parameters.items()}
    extra = _built(node.get(EXTRA, {}), f"{name}/{EXTRA}", catalog)
    return extra | {
        "state": extra.get("state", {}) | {key: state for key, state in states.items() if state},
        "param_groups": [
            {**(parameters[group[0]][_OPTIONS] if group else {}), "params": [keys[path] for path in group]}
            for group in groups
        ],
    }
