"""Giving an optimizer back what it keeps in attributes that its state dict omits."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dcheckpoint import names
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import nodes
from dcheckpoint.state.optimizer_attributes import ATTRIBUTES, TABLE, takes
from dcheckpoint.state.optimizer_wrappers import groups_of, tensors_in


def match_attributes(wanted: Wanted, node: nodes.Optimizer, owners: Iterable[str]) -> None:
    """Have the load set the attributes that were saved below the names `owners`. Call it after the states' turn."""
    listed, saved = wanted.stored.catalog.values, dict[tuple[str, str], Any]()
    notes = (owner + ATTRIBUTES for owner in owners)
    for note in {id(listed[note]): note for note in notes if note in listed and not wanted.ignored(note)}.values():
        value = wanted.stored.value(note)
        assert value is not None
        saved |= value.read()
    device = next((p.device for group in groups_of(node.optimizer) for p in group["params"]), torch.device("cpu"))
    for (kind, attribute), value in saved.items():
        layer = _layer(node, kind)
        if layer is not None and takes(layer, attribute) and not is_named(wanted, node.name, attribute):
            wanted.finishers.append(functools.partial(_set, layer, attribute, value, device))


def is_named(wanted: Wanted, owner: str, setting: str) -> bool:
    """Tell whether `ignore` covers an option or attribute by its very name. `*weight*` does not mean `weight_decay`."""
    literal = [pattern for pattern in wanted.ignored.patterns if pattern.rpartition("/")[2] == setting]
    return names.matcher(literal)(f"{owner}/{setting}") and wanted.ignored(f"{owner}/{setting}")


def table_of(node: nodes.Optimizer, state: str) -> dict[Any, Any] | None:
    """Find the dict that a state of this name belongs in. None if the live optimizer has no such dict."""
    parts = TABLE.fullmatch(state)
    layer = parts and _layer(node, parts["kind"])
    table = vars(layer).get(parts["attribute"]) if parts and layer is not None else None
    return table if isinstance(table, dict) else None


def is_in_table(state: Any) -> bool:
    return type(state) is str and state.endswith("]") and TABLE.fullmatch(state) is not None


def put_in_table(node: nodes.Optimizer, parameter: torch.Tensor, state: str, value: Any) -> None:
    table = table_of(node, state)
    assert table is not None
    table[parameter if state.endswith("[p]") else id(parameter)] = value


def _layer(node: nodes.Optimizer, kind: str) -> Any:
    return next((layer for layer in node.layers if type(layer).__name__ == kind), None)


def _set(layer: Any, attribute: str, value: Any, device: torch.device) -> None:
    live = vars(layer).get(attribute)
    if isinstance(live, torch.Generator):
        live.set_state(value)
        return
    device = next((tensor.device for tensor in tensors_in(live)), device)
    with trainable_tensors():
        vars(layer)[attribute] = _moved(value, device)


def _moved(value: Any, device: torch.device) -> Any:
    """Move the tensors of a value that was just read."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, tuple):
        return tuple(_moved(item, device) for item in value)
    if isinstance(value, dict | list | collections.deque):
        for key in value if isinstance(value, dict) else range(len(value)):
            value[key] = _moved(value[key], device)
    return value


@contextlib.contextmanager
def trainable_tensors() -> Iterator[None]:
    """Make tensors that a later step may change, even if the load runs under `inference_mode`."""
    with torch.inference_mode(False), torch.no_grad():
        yield
