"""The live state as a tree. Every node has its global name."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn

from dcheckpoint.state.markers import PerRank, Streams
from dcheckpoint.state.tensors import Held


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
class Module:
    """`entries` has the keys of `state`, the module's own state dict."""

    name: str
    given: Any
    """The module, or the marker around it."""
    module: nn.Module
    state: dict[str, Any]
    entries: "dict[str, Node]"
    extra: frozenset[str]
    """The keys of extra state, which is loaded like an object's."""
    members: dict[str, nn.Module]
    """Every module in it, by its name without wrappers."""
    prefixes: dict[str, str]
    """The clean form of each key prefix that shows a wrapper."""
    is_fsdp1: bool
    has_copies: bool
    """Whether some tensor of the state dict is not the module's own object."""


@dataclass(frozen=True)
class Parameter:
    """One of an optimizer's parameters."""

    name: str
    """The name that its states lie below."""
    held: Held
    """The model's parameter."""
    key: Any
    """What the optimizer's state dict calls it, or None if another rank has its state."""
    tensor: Any
    """What the optimizer updates."""
    master: Held | None
    states: "dict[Any, Node]"


@dataclass(frozen=True)
class Optimizer:
    name: str
    optimizer: torch.optim.Optimizer
    holder: torch.optim.Optimizer
    """The optimizer that has this rank's states: another one only under ZeroRedundancyOptimizer."""
    state: dict[str, Any]
    """The holder's state dict."""
    groups: list[list[Parameter]]
    extra: "Node | None"
    """What its state dict has beside states and groups."""
    fsdp1: nn.Module | None


@dataclass(frozen=True)
class Scheduler:
    name: str
    scheduler: Any
    state: dict[str, Any]
    groups: list[list[str]]
    """The names of the parameters in each of its optimizer's groups."""
    optimizer: Optimizer | None


@dataclass(frozen=True)
class Several:
    """The nodes of a `Parts`, which share one name."""

    name: str
    marker: Any
    parts: "list[Node]"


@dataclass(frozen=True)
class Own:
    name: str
    marker: PerRank
    inner: "Node"


@dataclass
class Later:
    """An optimizer or scheduler, which is described once every parameter has a name, or the random streams."""

    name: str
    obj: Any
    per_rank: bool
    node: "Node | None" = field(default=None, init=False)

    def turn(self) -> int:
        """0 for an optimizer, 1 for a scheduler and 2 for the streams: the order to save and load them in."""
        return 0 if isinstance(self.obj, torch.optim.Optimizer) else 2 if isinstance(self.obj, Streams) else 1


Node: TypeAlias = Held | Value | Container | Object | Module | Optimizer | Scheduler | Several | Own | Later
