"""Finding what an optimizer keeps in attributes that its state dict omits, such as `self.steps += 1`.

Settings must stay as the live optimizer has them: `self.world_size` may be another after a resume. So a plain
attribute counts as state only if the class's code writes to it after construction. Tensors and generators always count.
"""

import collections
import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dcheckpoint.state.optimizer_wrappers import groups_of, tensors_in

ATTRIBUTES = "/%attributes"
"""`OPTIMIZER/PARAMETER/%attributes`: the attributes of the parameter's optimizer, by class and name."""

TABLE = re.compile(r"(?P<kind>\w+)\.(?P<attribute>\w+)\[(?P<key>p|id\(p\))\]")
"""The name of a state that lies in a dict of the optimizer's own, under the parameter or its `id`."""

_IN_STATE_DICT = ("param_groups", "defaults")
_MUTATORS = frozenset({"append", "appendleft", "extend", "insert", "pop", "popleft", "setdefault", "update", "clear"})
_LEAVES = (type(None), bool, int, float, complex, str, np.ndarray, np.generic, torch.Tensor)


@dataclass(frozen=True)
class Attributes:
    shared: dict[tuple[str, str], Any] = field(default_factory=dict)
    """Values by the names of their class and attribute."""
    states: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Further states of each parameter, by its `id`. Their names fit `TABLE`."""


def attributes_of(layers: Sequence[Any], state: Any, is_opaque: bool) -> Attributes:
    """Collect what an optimizer and those inside it hold beside `state`, which is its state dict.

    An opaque state dict has a form of its own, and is trusted to hold all the tensors.
    """
    found = Attributes()
    if len(layers) == 1 and _is_torchs(type(layers[0])):
        return found
    parameters = {id(p) for group in groups_of(layers[0]) for p in group["params"]}
    known = parameters | set(map(id, tensors_in(state)))
    for layer in layers:
        kind = type(layer)
        for attribute, value in vars(layer).items():
            if attribute in _IN_STATE_DICT or (attribute == "state" and len(layers) == 1):
                continue
            # States share the tensors of a lookup by name, such as bitsandbytes' code books, only until a load.
            is_lookup = attribute != "state" and isinstance(value, dict) and set(map(type, value)) == {str}
            elsewhere = parameters if is_lookup else known
            is_saved = any(is_opaque or id(tensor) in elsewhere for tensor in tensors_in(value))
            if isinstance(value, torch.Generator):
                found.shared[kind.__name__, attribute] = value.get_state()
            elif is_saved or (_is_torchs(kind) and attribute != "state"):
                continue
            elif isinstance(value, dict) and any(_identity(key) in parameters for key in value):
                for key, item in value.items() if _is_table(attribute, value) and not is_opaque else ():
                    name = f"{kind.__name__}.{attribute}[{'id(p)' if type(key) is int else 'p'}]"
                    found.states.setdefault(_identity(key), {})[name] = item
            elif attribute != "state" and _is_data(value) and _is_state(kind, attribute, value):
                found.shared[kind.__name__, attribute] = value
            known.update(map(id, tensors_in(value)))
    return found


def takes(layer: Any, attribute: str) -> bool:
    """Tell whether a load may set this attribute. A checkpoint cannot add one that the class does not know."""
    if attribute in _IN_STATE_DICT or attribute == "state":
        return False
    if attribute in vars(layer):
        return isinstance(live := vars(layer)[attribute], torch.Generator) or _is_data(live)
    kind: type = type(layer)
    return attribute in _written_by(kind)


def _is_state(kind: type, attribute: str, value: Any) -> bool:
    if isinstance(value, bool) and "init" in attribute:
        return False  # such as bitsandbytes' `initialized`: each process has to do its own setting up
    return attribute in _written_by(kind) or any(True for _ in tensors_in(value))


def _is_table(attribute: str, value: dict[Any, Any]) -> bool:
    """A `state` without tensors cannot be told from the one that the state dict shows."""
    return _is_data(list(value.values())) and (attribute != "state" or any(True for _ in tensors_in(value)))


def _identity(key: Any) -> int:
    return key if type(key) is int else id(key)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _is_data(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, str | int | float | tuple) for key in value) and all(map(_is_data, value.values()))
    if isinstance(value, list | tuple | collections.deque):
        return all(map(_is_data, value))
    return isinstance(value, _LEAVES)


@functools.lru_cache(maxsize=64)
def _written_by(kind: type) -> frozenset[str]:
    """Name the attributes that a class's methods change, except for those methods that only serve construction."""
    methods: dict[str, list[types.CodeType]] = {}
    for base in kind.__mro__:
        for name, member in () if _is_torchs(base) else vars(base).items():
            if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
                methods.setdefault(name, []).append(function.__code__)

    def reached(*start: str) -> set[str]:
        found = list(start)
        for name in found:
            found += {called for code in methods.get(name, ()) for called in code.co_names}.difference(found)
        return set(found)

    building = reached("__init__", "__setstate__", "load_state_dict") - reached("step", "train", "eval")
    return frozenset(
        written for name in methods.keys() - building for code in methods[name] for written in _writes(code)
    )


def _writes(code: types.CodeType) -> Iterator[str]:
    """Yield `x` for each `self.x = ...`, `self.x[key] = ...` and `self.x.append(...)` in a function."""
    loaded: dict[tuple[Any, Any], str] = {}
    for instruction in dis.get_instructions(code):
        position = instruction.positions or dis.Positions()
        start = (position.lineno, position.col_offset)  # `self.x` starts where `self.x[key]` does
        is_load = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if instruction.opname == "STORE_ATTR":
            yield instruction.argval
        elif start in loaded and (
            instruction.opname == "STORE_SUBSCR" or (is_load and instruction.argval in _MUTATORS)
        ):
            yield loaded[start]
        elif is_load:
            loaded.setdefault(start, instruction.argval)
