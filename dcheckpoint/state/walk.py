"""One walk over the live state, which gives both its tree and its flat entries."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.state import forms, nodes, values
from dcheckpoint.state.entries import Entries, Namer
from dcheckpoint.state.markers import Parts, PerRank, Streams
from dcheckpoint.state.module_entries import describe_module, is_module, parameter_role
from dcheckpoint.state.notes import CLASS
from dcheckpoint.state.optimizers import describe_optimizer, is_optimizer
from dcheckpoint.state.per_rank import describe_per_rank
from dcheckpoint.state.plain import SEQUENCES, is_plain, is_stateful
from dcheckpoint.state.roles import Role
from dcheckpoint.state.schedulers import Path, describe_scheduler, is_scheduler
from dcheckpoint.state.trainable import Trainable


@dataclass(frozen=True)
class Live:
    root: nodes.Container
    entries: Entries
    modules: list[nodes.Module]
    optimizers: list[nodes.Optimizer]
    examples: dict[str, Any]
    """One object of each class that is stored as data, by the name of the class."""


def walk(state: Any, namer: Namer, pause: Callable[[], None] = lambda: None) -> Live:
    """Describe `state`. It is left as it is, except that FSDP2 modules reshard.

    `pause` is called before each use of FSDP1's collectives.
    """
    if isinstance(state.obj if isinstance(state, PerRank) else state, nn.Module | Parts | Trainable):
        state = {"model": state}
    if not isinstance(state, Mapping):
        raise CheckpointError(f"the state must be a dict or a module, not a {type(state).__name__}")
    namer.start_walk()
    walker = Walker(Entries(namer), pause)
    with torch.no_grad():
        root = walker.container("", state, 0, walker.entries.namer.name)
        walker.finish()
    return Live(root, walker.entries, walker.modules, walker.optimizers, walker.examples)


def kind_of(container: Any, name: str) -> Any:
    """What a load needs in order to make this container anew. None for a dict with text keys."""
    if isinstance(container, collections.deque):
        return ["deque", container.maxlen]
    if isinstance(container, SEQUENCES):
        return "list" if isinstance(container, list) else "tuple"
    kinds = set(map(type, container))
    if kinds <= {str}:
        return None
    if len({str(key) for key in container}) < len(container):
        raise CheckpointError(f"{name or 'the state'} has two keys that read the same, such as 1 and '1'")
    return "int dict" if kinds == {int} else ["dict", [key for key in container if type(key) is not str]]


class Walker:
    def __init__(self, entries: Entries, pause: Callable[[], None]) -> None:
        self.entries, self.pause = entries, pause
        self.modules: list[nodes.Module] = []
        self.optimizers: list[nodes.Optimizer] = []
        self.examples: dict[str, Any] = {}
        self._later: list[nodes.Later] = []
        self._met: list[Any] = []
        self.schedulers: dict[str, tuple[dict[str, Any], list[Path]]] = {}

    def node(self, own: str, value: Any, depth: int, rename: Callable[[str], str] | None) -> nodes.Node:
        """`rename` is None below a name that is global already, where the layout has no more to say."""
        entries = self.entries
        if isinstance(value, torch.Tensor):
            role = parameter_role(value) if isinstance(value, nn.Parameter) else Role.LOOSE
            return entries.add_tensor(own, value, role) if rename else entries.hold(own, value, role)
        name = rename(own) if rename else own
        if is_plain(value, name, depth):
            entries.add_value([name], value)
            return nodes.Value(name, value)
        if isinstance(value, PerRank):
            return describe_per_rank(entries, name, value, lambda: self.node(own, value.obj, depth + 1, rename))
        if isinstance(value, Parts):
            return self._parts(own, name, value, depth, rename)
        if is_module(value):
            return describe_module(self, own, name, value, depth, {})
        if is_optimizer(value) or isinstance(value, Streams) or is_scheduler(value):
            self._later.append(nodes.Later(name, value, entries.per_rank))
            return self._later[-1]
        if is_stateful(value):
            return nodes.Object(name, value, self.node(own, value.state_dict(), depth + 1, rename))
        if form := forms.form_of(value):
            return self._instance(own, name, value, form, depth, rename)
        return self.container(own, value, depth, rename)

    def _instance(
        self, own: str, name: str, obj: Any, form: forms.Form, depth: int, rename: Callable[[str], str] | None
    ) -> nodes.Instance:
        try:
            data = form.data(obj)
        except ValueError as error:
            raise CheckpointError(f"{name}, a {type(obj).__name__}, cannot be stored: {error}") from error
        kind = forms.class_name(obj)
        if type(obj) not in values.TYPES:  # the name of such a dict does not say what its factory is
            self.examples.setdefault(kind, obj)
        self.entries.add_value([name + CLASS], kind)
        describe = self.container if form.has_fields else self.node
        return nodes.Instance(name, obj, describe(own, data, depth + 1, rename), form)

    def container(self, own: str, value: Any, depth: int, rename: Callable[[str], str] | None) -> nodes.Container:
        name, prefix = rename(own) if rename else own, own + "/" if depth else ""
        if (kind := kind_of(value, name)) and depth:
            self.entries.add_value([name + names.KIND], kind)
        if not depth and "" in value:
            raise CheckpointError("the state has an empty key. Give each of its top-level entries a name")
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        children = {key: self.node(prefix + names.escape(key), item, depth + 1, rename) for key, item in items}
        return nodes.Container(name, value, children)

    def _parts(self, own: str, name: str, marker: Parts, depth: int, rename: Callable[[str], str] | None) -> nodes.Node:
        used: dict[str, int] = {}
        parts = [
            describe_module(self, own, name, part, depth, used)
            if is_module(part)
            else self.node(own, part, depth + 1, rename)
            for part in marker.parts
        ]
        if not all(isinstance(part, nodes.Module | nodes.Later) for part in parts):
            raise CheckpointError(f"{name}: Parts takes modules, optimizers or schedulers. Put anything else in a list")
        return nodes.Several(name, marker, parts)

    def finish(self) -> None:
        while self._later:
            pending, self._later = self._later, []
            self._met += [later.obj for later in pending]
            for later in sorted(pending, key=nodes.Later.turn):
                self.entries.per_rank = later.per_rank
                describe = (self._optimizer, partial(describe_scheduler, self), lambda name, streams: None)[
                    later.turn()
                ]
                later.node = describe(later.name, later.obj) or nodes.Object(
                    later.name, later.obj, self._global(later.name, later.obj.state_dict())
                )
        self.entries.per_rank = False

    def _global(self, name: str, value: Any) -> nodes.Node:
        return self.node(name, value, 1, None)

    def _optimizer(self, name: str, optimizer: Any) -> nodes.Node | None:
        node = describe_optimizer(self.entries, name, optimizer, self.modules, self._global, self.pause, self._met)
        self.optimizers += [node] if node else []
        return node
