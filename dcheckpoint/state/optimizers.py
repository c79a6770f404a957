"""An optimizer's state under the names of its parameters."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from dcheckpoint import names, torch_private
from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.specs import Rows, Specs, Split
from dcheckpoint.state.entries import Entries
from dcheckpoint.state.module_entries import Module
from dcheckpoint.state.modules import sharded_state
from dcheckpoint.state.roles import Role
from dcheckpoint.state.tensors import PLAIN_TYPES, Held, OnMesh, recipe_of

if TYPE_CHECKING:
    from dcheckpoint.state.nodes import Node

NOT_OPTIONS = ("params", "param_names")
EXTRA = "extra_state"
NO_FAMILY = "other"

Describe = Callable[[str, Any], "Node"]
"""Makes the node of anything else, under a name that is global already."""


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
    fsdp1: torch.nn.Module | None


def is_optimizer(value: Any) -> bool:
    return isinstance(value, torch.optim.Optimizer)


def family_of(optimizer: object) -> str:
    """The class of torch's whose states it keeps, such as Adam for AdamW."""
    stock = [kind for kind in type(optimizer).__mro__ if getattr(torch.optim, kind.__name__, None) is kind]
    return stock[-2].__name__ if len(stock) > 1 else NO_FAMILY


def masters_of(entries: Entries) -> dict[int, tuple[torch.Tensor, Held]]:
    """By the `id` of each master weight whose parameter is in the state: the master and that parameter."""
    masters = entries.namer.layout.masters
    by_name = {entries.own_names.get(h.name, h.name): h for h in entries.by_identity.values()} if masters else {}
    found = {}
    for master, parameter in masters.items():
        if not isinstance(master, torch.Tensor):
            raise CheckpointError(f"the keys of a Layout's masters must be tensors, not a {type(master).__name__}")
        held = by_name.get(parameter) if isinstance(parameter, str) else entries.by_identity.get(id(parameter))
        if held is not None:
            found[id(master)] = (master, held)
    return found


def flat_specs(entries: Entries, optimizer: str, parameter: Held, key: str) -> Specs | None:
    """The specs of a state or master that a pattern on its own name makes a flat range of its parameter."""
    layout = entries.namer.layout
    if not layout.has_flats:
        return None
    specs = layout.flat_specs(f"{optimizer}/{entries.own_names.get(parameter.name, parameter.name)}/{key}")
    if specs is None:
        return None
    inherited = Rows if len(specs) > 1 else Rows | Split
    return (*(spec for spec in parameter.specs if isinstance(spec, inherited)), *specs)


def hold_lone_masters(entries: Entries, pairs: Iterable[tuple[torch.Tensor, Held]]) -> Iterator[Held]:
    """Master weights whose optimizer is not in the state. Only the layout's patterns show what that is called."""
    owners = functools.cache(entries.namer.layout.flat_owners)
    apart = Entries(entries.namer)  # or the load would count the optimizer's key as asked for
    apart.own_names = entries.own_names
    for master, parameter in pairs:
        known = owners(names.top_key(entries.own_names.get(parameter.name, parameter.name)))
        owner = next((name for name in known if flat_specs(entries, name, parameter, names.MASTER)), "optimizer")
        yield hold_master(apart, owner, master, parameter)


def hold_master(entries: Entries, optimizer: str, master: torch.Tensor, parameter: Held) -> Held:
    name = f"{optimizer}/{parameter.name}/{names.MASTER}"
    specs = flat_specs(entries, optimizer, parameter, names.MASTER)
    held = entries.hold(name, master, Role.MASTER, specs or parameter.specs, None if specs else parameter.frame)
    if specs is None and held.local.shape != parameter.local.shape:
        raise CheckpointError(
            f"{name} has the shape {list(held.local.shape)}, and its parameter {list(parameter.local.shape)}. "
            "Give a Flat for that name in the Layout's splits"
        )
    return held


def describe_optimizer(
    entries: Entries,
    name: str,
    optimizer: Any,
    modules: Sequence[Module],
    describe: Describe,
    pause: Callable[[], None],
) -> Optimizer | None:
    """None if its state dict is not of the usual kind, in which case it is an object like any other."""
    zero = isinstance(optimizer, torch_private.imported("torch.distributed.optim", "ZeroRedundancyOptimizer"))
    holder = optimizer.optim if zero else optimizer
    fsdp1 = _fsdp1_owner(optimizer, modules)
    if fsdp1 is not None:
        pause()
    state = holder.state_dict() if fsdp1 is None else _fsdp1_state(fsdp1.module, holder)
    if not isinstance(state.get("state"), dict) or len(state.get("param_groups", ())) != len(optimizer.param_groups):
        return None
    masters, states = masters_of(entries), dict(state["state"])
    groups = []
    for index, listed in enumerate(state["param_groups"]):
        if fsdp1 is None:
            keys = dict(zip(map(id, holder.param_groups[index]["params"]), listed["params"], strict=True))
            members = [(tensor, keys.get(id(tensor))) for tensor in optimizer.param_groups[index]["params"]]
        else:
            members = [(fsdp1.state[key], key) for key in listed["params"]]
        group = []
        for position, (tensor, key) in enumerate(members):
            held, master = entries.by_identity.get(id(tensor)), None
            if id(tensor) in masters:
                held = masters[id(tensor)][1]
                master = None if key is None else hold_master(entries, name, tensor, held)
            if held is None:
                raise CheckpointError(
                    f"{name}: parameter {position} of group {index}, of shape {list(tensor.shape)}, is not in the "
                    "state, so its states have no name. Pass its module too, or declare it in Layout(masters=...)"
                )
            parameter = Parameter(f"{name}/{held.name}", held, key, tensor, master, {})
            for state_key, value in states.pop(key, {}).items():
                parameter.states[state_key] = _describe_state(entries, name, parameter, state_key, value, describe)
            group.append(parameter)
        source = optimizer.param_groups[index] if zero else listed
        options = {option: value for option, value in source.items() if option not in NOT_OPTIONS}
        entries.add_value([parameter.name + names.OPTIONS for parameter in group], options)
        groups.append(group)
    entries.add_value([name + names.KIND, f"{name}{names.FAMILY}/{family_of(holder)}"], "optimizer")
    rest = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
    rest |= {"state": states} if states else {}
    extra = describe(f"{name}/{EXTRA}", rest) if rest else None
    return Optimizer(name, optimizer, holder, state, groups, extra, fsdp1.module if fsdp1 else None)


def _describe_state(
    entries: Entries, optimizer: str, parameter: Parameter, key: Any, value: Any, describe: Describe
) -> "Node":
    name = f"{parameter.name}/{names.escape(key)}"
    like = parameter.master or parameter.held
    if key == names.MASTER and parameter.master is not None:
        raise CheckpointError(f"{name} is the name of both a master weight and one of the optimizer's own states")
    if not isinstance(value, torch.Tensor):
        first = len(entries.tensors)
        node = describe(name, value)
        for held in entries.tensors[first:]:
            held.role, held.anchor = Role.STATE, like if like.is_sharded and not held.is_sharded else None
        return node
    if key == "step":
        return entries.hold(name, value, Role.STATE)
    plain = type(value) in PLAIN_TYPES
    if plain and value.shape == like.local.shape:
        role = (
            Role.LOCAL_MOMENT
            if isinstance(like.frame, OnMesh) and type(like.tensor) not in PLAIN_TYPES
            else Role.MOMENT
        )
        return entries.hold(name, value, role, like.specs, like.frame)
    if not plain and value.size() == like.shape:
        held = entries.hold(name, value, Role.MOMENT, like.specs)
        if held.meaning is not None and (recipe := recipe_of(held.local, entries.cuts.of(like))):
            entries.add_value([name + names.RECIPE], tuple(recipe))
        return held
    if value.ndim == 1 and (specs := flat_specs(entries, optimizer, parameter.held, key)):
        return entries.hold(name, value, Role.MOMENT, specs)
    held = entries.hold(name, value, Role.STATE)
    if like.specs or (like.frame and not held.frame):
        held.anchor = like
    return held


def _fsdp1_owner(optimizer: Any, modules: Sequence[Module]) -> Module | None:
    first = next((id(p) for group in optimizer.param_groups for p in group["params"]), 0)
    return next((m for m in modules if m.is_fsdp1 and first in map(id, m.module.parameters())), None)


def _fsdp1_state(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    with sharded_state(module):
        return FullyShardedDataParallel.optim_state_dict(module, optimizer)
