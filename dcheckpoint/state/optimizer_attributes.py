"""Finding what an optimizer keeps in attributes that its state dict omits, such as `self.steps += 1`.

Settings must stay as the live optimizer has them: `self.world_size` may be another after a resume. So a plain
attribute counts as state only if the class's code writes to it after construction. Tensors and generators always count.

Caches stay too: a copy of a view is no view, and an `id` means nothing to another process. So do flags that guard them.
"""

import collections
import dis
import functools
import inspect
import re
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dcheckpoint.state.optimizer_wrappers import groups_of, memory_of, tensors_in

ATTRIBUTES = "/%attributes"
"""`OPTIMIZER/PARAMETER/%attributes`: the attributes of the parameter's optimizer, by class and name."""

TABLE = re.compile(r"(?P<kind>\w+)\.(?P<attribute>\w+)\[(?P<key>p|id\(p\))\]")
"""The name of a state that lies in a dict of the optimizer's own, under the parameter or its `id`."""

_IN_STATE_DICT = ("param_groups", "defaults")
_MUTATORS = ("add", "append", "appendleft", "extend", "insert", "pop", "popleft", "setdefault", "update", "clear")
_TEST = re.compile(r"(TO_BOOL |LOAD_(CONST|SMALL_INT) (COMPARE|IS)_OP )?(EXTENDED_ARG )?POP_JUMP")
_LEAVES = (type(None), bool, int, float, complex, str, np.ndarray, np.generic, torch.Tensor)


@dataclass(frozen=True)
class Attributes:
    shared: dict[tuple[str, str], Any] = field(default_factory=dict)
    """Values by the names of their class and attribute."""
    states: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Further states of each parameter, by its `id`. Their names fit `TABLE`."""


def attributes_of(layers: Sequence[Any], state: Any, is_opaque: bool, model: Iterable[torch.Tensor]) -> Attributes:
    """Collect what an optimizer and those inside it hold beside `state`, which is its state dict.

    An opaque state dict has a form of its own, and is trusted to hold all the tensors. `model` is the modules' tensors.
    """
    found = Attributes()
    if len(layers) == 1 and _is_torchs(type(layers[0])):
        return found
    own = [p for layer in layers for group in groups_of(layer) for p in group["params"]]
    parameters, shapes = {id(p) for group in groups_of(layers[0]) for p in group["params"]}, {p.shape for p in own}
    weights = [*own, *(p.grad for p in own if p.is_leaf and p.grad is not None), *model]
    in_model = _memory_in(weights)
    addresses = in_model | set(map(id, weights))
    known = in_model | _memory_in(state)
    # States share code books, such as bitsandbytes', with a lookup by name only until a load.
    not_books = in_model | _memory_in([t for t in tensors_in(state) if t.ndim != 1 or t.shape in shapes])
    holders = collections.Counter(
        memory
        for layer in layers
        for name, value in vars(layer).items()
        if name != "state"
        for memory in _memory_in(value)
    )
    for layer in layers:
        kind, shared, tables = type(layer), {}, set()
        for attribute, value in vars(layer).items():
            if attribute in _IN_STATE_DICT or (attribute == "state" and len(layers) == 1):
                continue
            memory = _memory_in(value)
            is_lookup = attribute != "state" and isinstance(value, dict) and set(map(type, value)) == {str}
            is_elsewhere = memory if is_opaque else memory & (not_books if is_lookup else known)
            if isinstance(value, torch.Generator):
                shared[attribute] = value.get_state()
            elif is_elsewhere or (_is_torchs(kind) and attribute != "state"):
                continue
            elif isinstance(value, dict) and any(_identity(key) in parameters for key in value):
                if _is_table(attribute, value) and not is_opaque and not _mentions(list(value.values()), addresses):
                    tables.add(attribute)
                    known |= memory
                    for key, item in value.items():
                        name = f"{kind.__name__}.{attribute}[{'id(p)' if type(key) is int else 'p'}]"
                        found.states.setdefault(_identity(key), {})[name] = item
            elif attribute != "state" and _is_data(value) and _is_state(kind, attribute, value):
                is_cache = any(holders[each] > 1 for each in memory) or _mentions(value, addresses)
                shared |= {} if is_cache else {attribute: value}
        unsaved = vars(layer).keys() - {*shared, *tables, *_IN_STATE_DICT, "state"}
        for attribute, value in shared.items():
            if not _guards(kind, attribute, value, unsaved):
                found.shared[kind.__name__, attribute] = value
    return found


def takes(layer: Any, attribute: str) -> bool:
    """Tell whether a load may set this attribute. A checkpoint cannot add one that the class does not know."""
    if attribute in _IN_STATE_DICT or attribute == "state":
        return False
    if attribute in vars(layer):
        return isinstance(live := vars(layer)[attribute], torch.Generator) or _is_data(live)
    kind: type = type(layer)
    return attribute in _code_of(kind).written


def _is_state(kind: type, attribute: str, value: Any) -> bool:
    if isinstance(value, bool) and "init" in attribute:
        return False  # such as bitsandbytes' `initialized`: each process has to do its own setting up
    return attribute in _code_of(kind).written or any(True for _ in tensors_in(value))


def _guards(kind: type, attribute: str, value: Any, unsaved: set[str]) -> bool:
    """Tell whether this is a flag that may say that one of the `unsaved` attributes has been set up."""
    code = _code_of(kind)
    is_flag = isinstance(value, bool) or attribute in code.tested
    return is_flag and not unsaved.isdisjoint(code.written.get(attribute, ()))


def _memory_in(value: Any) -> set[int]:
    return set(map(memory_of, tensors_in(value)))


def _mentions(value: Any, addresses: set[int]) -> bool:
    """Tell whether any key or item of nested containers is one of these addresses."""
    if isinstance(value, Mapping):
        return _mentions(list(value.items()), addresses)
    if isinstance(value, list | tuple | collections.deque):
        return any(_mentions(item, addresses) for item in value)
    return type(value) is int and value in addresses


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


@dataclass(frozen=True)
class _Code:
    """What the methods of a class do, except for those that only serve construction."""

    written: dict[str, set[str]]
    """For each attribute that a method changes, all that this method and those it calls change."""
    tested: set[str]
    """The attributes that decide a branch."""


@functools.lru_cache(maxsize=64)
def _code_of(kind: type) -> _Code:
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
    writes = {name: {x for code in methods[name] for x in _writes(code)} for name in methods.keys() - building}
    written: dict[str, set[str]] = {}
    for name, attributes in writes.items():
        together = {x for called in reached(name) for x in writes.get(called, ())}
        for attribute in attributes:
            written.setdefault(attribute, set()).update(together)
    return _Code(written, {x for name in writes for code in methods[name] for x in _tests(code)})


def _tests(code: types.CodeType) -> Iterator[str]:
    """Yield `x` for each `if self.x`, `if self.x is None` and `if self.x == 0` in a function."""
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        following = " ".join(each.opname for each in instructions[index + 1 : index + 5])
        if instruction.opname == "LOAD_ATTR" and _TEST.match(following):
            yield instruction.argval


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
