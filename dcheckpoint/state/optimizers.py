"""An optimizer's state under the names of its parameters."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from dcheckpoint import names, torch_private
from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.specs import Rows, Specs, Split
from dcheckpoint.state.entries import Entries
from dcheckpoint.state.module_entries import Module
from dcheckpoint.state.modules import sharded_state
from dcheckpoint.state.optimizer_attributes import ATTRIBUTES, attributes_of
from dcheckpoint.state.optimizer_tensors import note_dim_orders, sparse_parts
from dcheckpoint.state.optimizer_wrappers import cores_of, groups_of, layers_of, leaves_in, memory_of, tensors_in
from dcheckpoint.state.optimizer_wrappers import is_optimizer as is_optimizer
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
    optimizer: Any
    """What the state holds, which may be a wrapper."""
    holder: Any
    """The optimizer that has this rank's states: another one only under ZeroRedundancyOptimizer."""
    state: dict[str, Any]
    """The holder's state dict."""
    groups: list[list[Parameter]]
    extra: "Node | None"
    """What its state dict has beside states and groups."""
    fsdp1: torch.nn.Module | None
    layers: list[Any]
    """The holder and the optimizers inside it."""
    is_opaque: bool = False
    """Whether its state dict has a form of its own. Then `extra` is all of that, and there are no `groups`."""


def families_of(optimizer: object) -> set[str]:
    """Name the family of each optimizer that does the work in this one."""
    return set(map(family_of, cores_of(optimizer)))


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
    others: Sequence[Any] = (),
) -> Optimizer:
    """Add an optimizer's states and options to the entries, under the names of its parameters.

    `others` are objects that the state holds, among which may be an optimizer that this one wraps.
    """
    zero = isinstance(optimizer, torch_private.imported("torch.distributed.optim", "ZeroRedundancyOptimizer"))
    holder = optimizer.optim if zero else optimizer
    fsdp1 = _fsdp1_owner(optimizer, modules)
    if fsdp1 is not None:
        pause()
    state = holder.state_dict() if fsdp1 is None else _fsdp1_state(fsdp1.module, holder)
    layers, masters = layers_of(holder), masters_of(entries)
    is_opaque = fsdp1 is None and not _is_usual(state, holder, layers, entries.by_identity.keys(), masters.keys())
    model = (held.tensor for held in entries.by_identity.values())
    attributes = attributes_of(layers, state if fsdp1 is None else list(holder.state.values()), is_opaque, model)
    entries.add_value([f"{name}{names.FAMILY}/{family}" for family in sorted(families_of(holder))], "optimizer")
    if is_opaque:
        _check_whole(entries, name, holder, state, modules, others)
        entries.add_value([name + ATTRIBUTES] if attributes.shared else [], attributes.shared)
        return Optimizer(
            name, optimizer, holder, state, [], _describe_rest(entries, name, state, describe), None, layers, True
        )
    states, groups = dict(state["state"]), []
    own_groups, all_groups = groups_of(holder), groups_of(optimizer)
    for index, listed in enumerate(state["param_groups"]):
        if fsdp1 is None:
            keys = dict(zip(map(id, own_groups[index]["params"]), listed["params"], strict=True))
            members = [(tensor, keys.get(id(tensor))) for tensor in all_groups[index]["params"]]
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
            first = len(entries.tensors)
            for state_key, value in {**states.pop(key, {}), **attributes.states.get(id(tensor), {})}.items():
                parameter.states[state_key] = _describe_state(entries, name, parameter, state_key, value, describe)
            note_dim_orders(entries, entries.tensors[first:], master or held)
            group.append(parameter)
        source = all_groups[index] if zero else listed
        options = {option: value for option, value in source.items() if option not in NOT_OPTIONS}
        entries.add_value([parameter.name + names.OPTIONS for parameter in group], options)
        groups.append(group)
    entries.add_value([name + names.KIND], "optimizer")
    if attributes.shared:
        entries.add_value([parameter.name + ATTRIBUTES for group in groups for parameter in group], attributes.shared)
    rest = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
    rest |= {"state": states} if states else {}
    extra = _describe_rest(entries, f"{name}/{EXTRA}", rest, describe) if rest else None
    return Optimizer(name, optimizer, holder, state, groups, extra, fsdp1.module if fsdp1 else None, layers)


def _is_usual(state: Any, optimizer: Any, layers: list[Any], held: Set[int], masters: Set[int]) -> bool:
    """Tell whether a state dict has torch's form, so that its states can be named after their parameters."""
    groups = groups_of(optimizer)
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), dict):
        return False
    if len(state.get("param_groups", ())) != len(groups):
        return False
    # A wrapper may keep master weights of its own, which have no names.
    return len(layers) == 1 or all(id(p) in held or id(p) in masters for group in groups for p in group["params"])


def _check_whole(
    entries: Entries, name: str, optimizer: Any, state: Any, modules: Sequence[Module], others: Sequence[Any]
) -> None:
    """Refuse a state dict with less in it than the optimizer holds. It may hold copies, so elements are counted."""
    inner = set(map(id, layers_of(optimizer)[1:]))
    saved_apart = [core for other in (*others, *leaves_in(state)) if id(other) in inner for core in cores_of(other)]
    cores = [core for core in cores_of(optimizer) if core not in saved_apart]
    hidden = [p for core in cores for g in core.param_groups for p in g["params"] if id(p) not in entries.by_identity]
    if hidden:
        in_modules = {id(p) for module in modules for p in module.module.parameters()}
        in_memory = {memory_of(held.local) for held in entries.tensors}
        hidden = [p for p in hidden if id(p) not in in_modules and memory_of(p) not in in_memory]
    moments = _elements([getattr(core, "state", None) for core in cores])
    if _elements(state) < moments + _elements(hidden):
        raise CheckpointError(
            f"{name} cannot be saved or loaded whole: the state_dict() of this {type(optimizer).__name__} has "
            f"{_elements(state)} tensor elements, but it keeps {moments} in its states, and updates "
            f"{_elements(hidden)} in tensors that are not in the state, such as master weights. Pass the model and "
            "the torch optimizer inside it, and declare any masters in Layout(masters=...)"
        )


def _elements(value: Any) -> int:
    """Count the elements of all tensors but scalars, which a state dict may hold as numbers."""
    return sum(math.prod(tensor.size()) for tensor in tensors_in(value) if tensor.size())


def _describe_rest(entries: Entries, name: str, value: Any, describe: Describe) -> "Node":
    first = len(entries.tensors)
    node = describe(name, value)
    note_dim_orders(entries, entries.tensors[first:], None)
    return node


def _describe_state(
    entries: Entries, optimizer: str, parameter: Parameter, key: Any, value: Any, describe: Describe
) -> "Node":
    name = f"{parameter.name}/{names.escape(key)}"
    like = parameter.master or parameter.held
    if key == names.MASTER and parameter.master is not None:
        raise CheckpointError(f"{name} is the name of both a master weight and one of the optimizer's own states")
    if isinstance(value, torch.Tensor) and type(value) in PLAIN_TYPES and value.is_sparse:
        value = sparse_parts(entries, name, value)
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
    first = next((id(p) for group in groups_of(optimizer) for p in group["params"]), 0)
    return next((m for m in modules if m.is_fsdp1 and first in map(id, m.module.parameters())), None)


def _fsdp1_state(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    with sharded_state(module):
        return FullyShardedDataParallel.optim_state_dict(module, optimizer)
