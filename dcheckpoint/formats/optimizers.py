"""Finding which parameter each state of a stored optimizer belongs to."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dcheckpoint import names
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.formats.plain import plain
from dcheckpoint.sharding.box import Shape

Models = Mapping[str, Mapping[str, StoredTensor]]
"""The dicts of tensors in a checkpoint, by their names."""

_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
_STATISTICS = ("running_mean", "running_var")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Parameter:
    name: str
    options: Mapping[str, Any]
    states: Mapping[str, Any]
    shape: Shape | None
    """None if neither a model nor the states tell."""

    def is_moment(self, key: str, state: StoredTensor) -> bool:
        return state.shape == self.shape and key not in _COUNTERS


@dataclass(frozen=True)
class Optimizer:
    parameters: Sequence[Parameter]
    groups: list[list[str]] | None = None
    by_position: bool = False


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def is_state_dict(node: Any) -> bool:
    """Whether this is what `Optimizer.state_dict` gives, or the flattened form of that which DCP offers."""
    if not isinstance(node, dict) or not node:
        return False
    if "param_groups" not in node:
        flat = all(type(key) is str and key.startswith(("state.", "param_groups.")) for key in node)
        return flat and any(key.startswith("param_groups.") for key in node)
    groups, states = node["param_groups"], node.get("state", {})
    return (
        node.keys() <= {"state", "param_groups"}
        and isinstance(groups, list)
        and all(isinstance(group, dict) and "params" in group for group in groups)
        and isinstance(states, dict)
        and all(isinstance(state, dict) for state in states.values())
    )


def resolve(name: str, saved: Mapping[str, Any], models: Models) -> Optimizer:
    """The optimizer whose state dict is `saved`. Its parameters get the full names that they have in `models`."""
    if "param_groups" not in saved:
        return _from_flattened(name, saved, models)
    states = {str(plain(key)): state for key, state in saved.get("state", {}).items()}
    groups = saved["param_groups"]
    members = [list(plain(group["params"])) for group in groups]
    keys = [[str(member) for member in group] for group in members]
    options = {key: each for group, each in zip(keys, map(options_of, groups), strict=True) for key in group}
    # Pipeline stages that each saved `param_groups` under one key have left only one stage's.
    strays = [key for key in states if key not in options]
    options.update(dict.fromkeys(strays, options_of(groups[0]) if len(groups) == 1 else {}))
    numbered = not any(isinstance(member, str) for group in members for member in group)
    by_position = numbered and (bool(strays) or not all("param_names" in group for group in groups))
    if by_position:
        model, labels = (None, {}) if strays else _infer(keys, states, models)
    else:
        labels = dict(zip(options, options, strict=True))
        if numbered:
            for group, numbers in zip(groups, keys, strict=True):
                labels.update(zip(numbers, map(str, plain(group["param_names"])), strict=True))
        model = _owner(name, labels.values(), models)
    parameters = {
        key: _parameter(model, labels.get(key, key), each, states.get(key, {}), models) for key, each in options.items()
    }
    order = None if strays else [[parameters[key].name for key in group] for group in keys]
    return Optimizer(list(parameters.values()), order, by_position)


def _from_flattened(name: str, saved: Mapping[str, Any], models: Models) -> Optimizer:
    parts: dict[str, dict[str, dict[str, Any]]] = {}
    for key, node in saved.items():
        section, _, rest = key.partition(".")
        label, _, field = rest.rpartition(".")
        parts.setdefault(label, {"state": {}, "param_groups": {}})[section][field] = node
    model = _owner(name, parts, models)
    return Optimizer(
        [_parameter(model, label, options_of(p["param_groups"]), p["state"], models) for label, p in parts.items()]
    )


def _parameter(
    model: str | None, label: str, options: Mapping[str, Any], states: Mapping[str, Any], models: Models
) -> Parameter:
    weight = models.get(model, {}).get(label) if model else None
    name = f"{model}/{names.escape(label)}" if model else names.escape(label)
    return Parameter(name, options, states, weight.shape if weight else _shape_from(states))


def _shape_from(states: Mapping[str, Any]) -> Shape | None:
    shapes = {s.shape for key, s in states.items() if isinstance(s, StoredTensor) and key not in _COUNTERS}
    if len(shapes) > 1:
        shapes.discard(())
    return shapes.pop() if len(shapes) == 1 else None


def _owner(optimizer: str, labels: Iterable[str], models: Models) -> str:
    """The model that holds parameters of these names. A wrong choice only makes a load miss them."""
    wanted = set(labels)
    held = {model: len(wanted & tensors.keys()) for model, tensors in models.items()}
    most = max(held.values(), default=0)
    likely = _without_averages([model for model, count in held.items() if count and count == most])
    return max(likely, key=lambda model: difflib.SequenceMatcher(None, model, optimizer).ratio(), default="model")


def _without_averages(models: list[str]) -> list[str]:
    return [model for model in models if not _AVERAGE.search(model)] or models


def _infer(
    groups: list[list[str]], states: Mapping[str, Mapping[str, Any]], models: Models
) -> tuple[str | None, dict[str, str]]:
    """The model, and a name for each number, if the shapes fit one model in its own order in just one way."""
    shapes = [[_shape_from(states.get(key, {})) for key in group] for group in groups]
    fits = {}
    for model, tensors in models.items():
        weights = _trainable(tensors)
        first = [_fit(group, weights) for group in shapes]
        if None not in first:
            fits[model] = (weights, first)
    likely = _without_averages(list(fits))
    if len(likely) != 1:
        return None, {}
    weights, first = fits[likely[0]]
    labels: dict[str, str] = {}
    for keys, group, found in zip(groups, shapes, first, strict=True):
        assert found is not None
        if _fit(group[::-1], dict(reversed(weights.items()))) != found[::-1]:
            return None, {}
        # Code that builds several groups often sorts each by name.
        if len(groups) > 1 and found != sorted(found) and _fit(group, {key: weights[key] for key in sorted(found)}):
            return None, {}
        labels.update(zip(keys, found, strict=True))
    return (likely[0], labels) if len(set(labels.values())) == len(labels) else (None, {})


def _trainable(tensors: Mapping[str, StoredTensor]) -> dict[str, Shape]:
    first_names: dict[int, str] = {}
    for key, tensor in tensors.items():
        if (tensor.dtype.is_floating_point or tensor.dtype.is_complex) and not key.endswith(_STATISTICS):
            first_names.setdefault(id(tensor), key)
    return {key: tensors[key].shape for key in first_names.values()}


def _fit(shapes: Sequence[Shape | None], weights: Mapping[str, Shape]) -> list[str] | None:
    """The earliest of `weights` that have these shapes in this order. None fits any shape."""
    rest, found = iter(weights.items()), []
    for shape in shapes:
        key = next((key for key, other in rest if shape in (None, other)), None)
        if key is None:
            return None
        found.append(key)
    return found
