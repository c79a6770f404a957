"""The live state as a tree. Every node has its global name."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dcheckpoint.state.forms import Form
from dcheckpoint.state.markers import Streams
from dcheckpoint.state.module_entries import Module
from dcheckpoint.state.optimizers import Optimizer, Parameter, is_optimizer
from dcheckpoint.state.per_rank import Own
from dcheckpoint.state.schedulers import Scheduler
from dcheckpoint.state.tensors import Held

__all__ = [
    "Container",
    "Instance",
    "Later",
    "Module",
    "Node",
    "Object",
    "Optimizer",
    "Own",
    "Parameter",
    "Scheduler",
    "Several",
    "Value",
]


@dataclass(frozen=True)
class Value:
    """A plain value, or a container of nothing but plain values."""

    name: str
    value: Any


@dataclass(frozen=True)
class Container:
    """A dict, list or tuple that holds tensors or objects."""

    name: str
    container: Any
    children: "dict[Any, Node]"


@dataclass(frozen=True)
class Object:
    """Something with `state_dict` and `load_state_dict`."""

    name: str
    obj: Any
    state: "Node"


@dataclass(frozen=True)
class Instance(Object):
    """An object without those methods, such as a dataclass, whose `state` is what its form gives."""

    form: Form


@dataclass(frozen=True)
class Several:
    """The nodes of a `Parts`, which share one name."""

    name: str
    marker: Any
    parts: "list[Node]"


@dataclass
class Later:
    """An optimizer or scheduler, which is described once every parameter has a name, or the random streams."""

    name: str
    obj: Any
    per_rank: bool
    node: "Node | None" = field(default=None, init=False)

    def turn(self) -> int:
        """0 for an optimizer, 1 for a scheduler and 2 for the streams: the order to save and load them in."""
        return 0 if is_optimizer(self.obj) else 2 if isinstance(self.obj, Streams) else 1


Node: TypeAlias = Held | Value | Container | Object | Module | Optimizer | Scheduler | Several | Own | Later
