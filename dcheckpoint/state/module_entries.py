"""A module as entries of the live state."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from dcheckpoint import names, torch_private
from dcheckpoint.state import modules
from dcheckpoint.state.frozen import Frozen
from dcheckpoint.state.roles import Role
from dcheckpoint.state.trainable import Trainable

if TYPE_CHECKING:
    from dcheckpoint.state.nodes import Node
    from dcheckpoint.state.walk import Walker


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
    frozen: Frozen | None
    """For a `Trainable`, the parameters that `entries` leaves out."""


def is_module(value: Any) -> bool:
    return isinstance(value, nn.Module | Trainable)


def describe_module(
    walker: "Walker", own: str, name: str, given: nn.Module | Trainable, depth: int, used: dict[str, int]
) -> Module:
    """Add the entries of a module's state dict.

    `used` has, for each numbered container, how many numbers the earlier chunks of a `Parts` took.
    """
    entries, partial = walker.entries, isinstance(given, Trainable)
    module = given.module if isinstance(given, Trainable) else given
    found = modules.survey(module)
    if found.is_fsdp1:
        walker.pause()
    state = modules.read_state(module, found.is_fsdp1, skip_quantizers=partial)
    members, prefixes, is_fsdp1, _ = modules.confirmed(found, module, state)
    cleaned = [modules.clean_key(key, prefixes) for key in state] if prefixes else list(state)
    if is_fsdp1:
        modules.retie(state, cleaned, members)
    owns = [f"{own}/{names.escape(key)}" for key in cleaned]
    if entries.namer.layout.indices:
        owns = _numbered_on(walker, owns, used)
    held: dict[str, Node] = {}
    extra, has_copies = set(), False
    strays, frozen = (
        _Strays(module, members, cleaned, is_fsdp1),
        Frozen(members, walker.optimizers) if partial else None,
    )
    for (key, value), clean, entry in zip(state.items(), cleaned, owns, strict=True):
        if not isinstance(value, torch.Tensor) or key.endswith(torch_private.EXTRA_STATE):
            held[key] = walker.node(entry, value, depth + 1, entries.namer.name)
            extra.add(key)
            continue
        live = value if type(value) is nn.Parameter else modules.live_tensor(members, clean)
        if live is None:
            role = strays.role(clean, value)
        else:
            role = parameter_role(live) if isinstance(live, nn.Parameter) else Role.BUFFER
        has_copies = has_copies or live is not value
        if frozen is not None and role is Role.FROZEN:
            tensor = frozen.tensors[clean] = entries.name_frozen(entry, value if live is None or is_fsdp1 else live)
            frozen.keys[clean] = key
        else:
            tensor = held[key] = entries.add_tensor(entry, value, role)
            if frozen is not None and role is Role.PARAMETER:
                frozen.trainable.append(clean)
        if live is not value and live is not None:
            entries.by_identity.setdefault(id(live), tensor)
    node = Module(name, given, module, state, held, frozenset(extra), members, prefixes, is_fsdp1, has_copies, frozen)
    walker.modules.append(node)
    return node


@dataclass
class _Strays:
    """Tells the role of an entry whose key names no parameter or buffer, such as a metric's or one that a hook made."""

    module: nn.Module
    members: dict[str, nn.Module]
    keys: list[str]
    is_fsdp1: bool

    def role(self, key: str, value: torch.Tensor) -> Role:
        owner, _, leaf = key.rpartition(".")
        member = self.members.get(owner)
        if self.is_fsdp1 and (needs_gradient := self._flattened.get((id(member), leaf))) is not None:
            return Role.PARAMETER if needs_gradient else Role.FROZEN
        # A quantizer's scales lie below the name of their weight.
        whole = value if isinstance(value, nn.Parameter) else self._parameter_above(key)
        if whole is not None:
            return parameter_role(whole)
        is_attribute = member is not None and leaf in vars(member)
        return Role.PARAMETER if not is_attribute and self._hides_parameters else Role.BUFFER

    def _parameter_above(self, key: str) -> nn.Parameter | None:
        while key := key.rpartition(".")[0]:
            if isinstance(live := modules.live_tensor(self.members, key), nn.Parameter):
                return live
        return None

    @cached_property
    def _flattened(self) -> dict[tuple[int, str], bool]:
        return torch_private.flattened_parameters(self.module)

    @cached_property
    def _hides_parameters(self) -> bool:
        """Whether the state dict has some parameter under another key than its own, which may be any stray one."""
        shown = {id(modules.live_tensor(self.members, key)) for key in self.keys}
        return not shown.issuperset(map(id, self.module.parameters()))


def _numbered_on(walker: "Walker", owns: list[str], used: dict[str, int]) -> list[str]:
    numbers = [walker.entries.namer.first_number(own) for own in owns]
    seen: dict[str, set[int]] = {}
    for number in filter(None, numbers):
        seen.setdefault(number.string[: number.start()], set()).add(int(number[0]))
    shifts = {key: used.get(key, 0) if min(found) < used.get(key, 0) else 0 for key, found in seen.items()}
    used.update({key: max(found) + shifts[key] + 1 for key, found in seen.items()})
    if not any(shifts.values()):
        return owns
    return [
        own if n is None else f"{own[: n.start()]}{int(n[0]) + shifts[own[: n.start()]]}{own[n.end() :]}"
        for own, n in zip(owns, numbers, strict=True)
    ]


def parameter_role(parameter: torch.Tensor) -> Role:
    return Role.PARAMETER if parameter.requires_grad else Role.FROZEN
