"""The flat lists of tensors and values that a walk over the live state fills."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.layout import Layout
from dcheckpoint.sharding.specs import Specs
from dcheckpoint.state.roles import Role
from dcheckpoint.state.tensors import PLAIN_TYPES, Cuts, Frame, Held, flatten, unwrap


class Namer:
    """A layout, with its answers remembered for as long as the same names keep coming."""

    def __init__(self, layout: Layout | None) -> None:
        if not isinstance(layout, Layout | None):
            raise CheckpointError(f"layout must be a Layout, not a {type(layout).__name__}")
        self.layout = (layout or Layout()).unused()
        self.is_identity = not (self.layout.splits or self.layout.indices or self.layout.rename)
        self._now: dict[str, tuple[str, Specs]] = {}
        self._before: dict[str, tuple[str, Specs]] = {}
        self._numbers: dict[str, re.Match[str] | None] = {}
        self._numbered: dict[str, re.Match[str] | None] = {}

    def start_walk(self) -> None:
        self._numbered, self._numbers = self._numbers, {}
        self._before, self._now = self._now, {}

    def place(self, own: str) -> tuple[str, Specs]:
        if self.is_identity:
            return own, ()
        found = self._now[own] = self._before.get(own) or (self.layout.global_name(own), self.layout.specs(own))
        return found

    def first_number(self, own: str) -> re.Match[str] | None:
        found = self._numbers[own] = self._numbered[own] if own in self._numbered else self.layout.first_number(own)
        return found

    def name(self, own: str) -> str:
        return own if self.is_identity or not own else self.layout.global_name(own)


@dataclass(frozen=True)
class Plain:
    """One value under one or more names."""

    names: list[str]
    value: Any
    per_rank: bool


class Entries:
    def __init__(self, namer: Namer) -> None:
        self.namer = namer
        self.tensors: list[Held] = []
        """Those whose `local` is a plain tensor."""
        self.values: list[Plain] = []
        self.by_identity: dict[int, Held] = {}
        """The first name of each live tensor, by the `id` of the object."""
        self.aliases: dict[int, list[str]] = {}
        """The further names of those that are tied."""
        self.cuts = Cuts()
        self.own_names: dict[str, str] = {}
        self.per_rank = False

    def add_tensor(self, own: str, tensor: torch.Tensor, role: Role) -> Held:
        name, specs = self.namer.place(own)
        return self._named(own, self.hold(name, tensor, role, specs))

    def name_frozen(self, own: str, tensor: torch.Tensor) -> Held:
        """Name a parameter, as an optimizer that lists it needs, without looking into it or making it an entry."""
        name, specs = self.namer.place(own)
        local, frame = (tensor, None) if type(tensor) in PLAIN_TYPES else unwrap(name, tensor)
        return self._named(own, Held(name, tensor, local, Role.FROZEN, specs, frame, self.per_rank))

    def _named(self, own: str, held: Held) -> Held:
        if held.name is not own:
            self.own_names[held.name] = own
        if self.by_identity.setdefault(id(held.tensor), held) is not held:
            self.aliases.setdefault(id(held.tensor), []).append(held.name)
        return held

    def hold(self, name: str, tensor: torch.Tensor, role: Role, specs: Specs = (), frame: Frame = None) -> Held:
        """`frame` is for a tensor that has none of its own."""
        if type(tensor) in PLAIN_TYPES:
            held = Held(name, tensor, tensor, role, specs, frame, self.per_rank)
            self.tensors.append(held)
            return held
        local, own_frame = unwrap(name, tensor)
        held = Held(name, tensor, local, role, specs, own_frame or frame, self.per_rank)
        self.add(held)
        return held

    def add(self, held: Held) -> None:
        if type(held.local) in PLAIN_TYPES:
            self.tensors.append(held)
            return
        held.inner, held.meaning = flatten(held)
        if held.meaning is not None:
            self.add_value([held.name + names.SUBCLASS], held.meaning)
        for inner in held.inner:
            self.add(inner)

    def add_value(self, under: list[str], value: Any) -> None:
        if under:
            self.values.append(Plain(under, value, self.per_rank))
