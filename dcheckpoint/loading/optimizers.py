"""Matching an optimizer to a checkpoint. Its state is built from what is stored, and nothing calls `step`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dcheckpoint import dtypes, names, torch_private
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.loading.installing import install
from dcheckpoint.loading.state_dicts import refuse_state_dict
from dcheckpoint.loading.subclasses import empty_state, match_subclass, other_boxes
from dcheckpoint.loading.trees import Match, Within, create
from dcheckpoint.loading.wanted import Target, Wanted, as_dtensor
from dcheckpoint.sharding.specs import Flat
from dcheckpoint.state import nodes
from dcheckpoint.state.entries import Entries
from dcheckpoint.state.optimizers import EXTRA, NO_FAMILY, NOT_OPTIONS, family_of, flat_specs
from dcheckpoint.state.roles import MOMENTS, Role
from dcheckpoint.state.tensors import PLAIN_TYPES, Held, OneShard, OnMesh


def stored_names(wanted: Wanted, node: nodes.Optimizer, entries: Entries) -> dict[str, list[str]]:
    """For each live parameter, the stored names below which its states lie. Only a tied one can have several."""
    stored, catalog, top = wanted.stored, wanted.stored.catalog, node.name + "/"
    positions = catalog.positions.get(node.name, [])
    if node.name in catalog.by_position and list(map(len, positions)) == list(map(len, node.groups)):
        pairs = zip(node.groups, positions, strict=True)
        return {p.name: [top + name] for group, saved in pairs for p, name in zip(group, saved, strict=True)}
    found = {}
    for parameter in (parameter for group in node.groups for parameter in group):
        aliases = dict.fromkeys([parameter.held.name, *entries.aliases.get(id(parameter.held.tensor), ())])
        listed = [top + name for name in aliases if top + name + names.OPTIONS in catalog.values]
        if not listed:
            twins = [n for name in aliases if name in catalog.tensors for n in stored.names_of(catalog.tensors[name])]
            listed = [top + name for name in twins if top + name + names.OPTIONS in catalog.values][:1]
        found[parameter.name] = listed
    return found


def match_optimizer(wanted: Wanted, node: nodes.Optimizer, entries: Entries, match: Match) -> set[int]:
    """Gives the `id` of each master weight that it sees to."""
    if wanted.ignored(node.name):
        return set()
    family, saved = family_of(node.holder), wanted.stored.children(node.name + names.FAMILY)
    if saved and family not in saved and NO_FAMILY not in (family, *saved):
        raise MismatchError(
            f"{node.name} is {type(node.holder).__name__} here, which cannot use the states of the saved "
            f"{' and '.join(saved)}. Leave it out of the state to start it afresh"
        )
    refuse_state_dict(wanted, node.name)
    where = stored_names(wanted, node, entries)
    states: dict[Any, tuple[Any, dict[Any, Any]]] = {}
    options, masters = [], set()
    for index, group in enumerate(node.groups):
        present = [p for p in group if where[p.name] and not wanted.ignored(p.name)]
        for parameter in group:
            if not where[parameter.name]:
                wanted.lack(parameter.name)
        options.append(_group_options(wanted, node.name, index, [where[p.name][0] for p in present]))
        for parameter in present:
            builder = _States(wanted, entries, node, parameter, index, options[-1])
            if builder.match_master(where[parameter.name]):
                masters.add(id(parameter.tensor))
            if parameter.key is not None:
                states[parameter.key] = (parameter.tensor, builder.match(where[parameter.name]))
                wanted.replaced.update(state.name for state in parameter.states.values())
    extra = {}
    if node.extra is not None:
        extra = match(node.extra, Within.OBJECT)
    elif wanted.stored.has(f"{node.name}/{EXTRA}") and not wanted.ignored(f"{node.name}/{EXTRA}"):
        extra = create(wanted, f"{node.name}/{EXTRA}")
    wanted.finish_with(lambda: install(node, states, options, extra), node.fsdp1 is not None)
    return masters


def same(one: Any, other: Any) -> bool:
    """Equality that also serves tensors, arrays and NaN."""
    if isinstance(one, torch.Tensor | np.ndarray) or isinstance(other, torch.Tensor | np.ndarray):
        return np.array_equal(one, other, equal_nan=True)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return bool(one == other or (one != one and other != other))


def _group_options(wanted: Wanted, optimizer: str, index: int, parameters: Sequence[str]) -> dict[str, Any]:
    notes = [name + names.OPTIONS for name in parameters]
    # Parameters of one saved group share one stored value, which is read once.
    distinct = {id(wanted.stored.catalog.values[note]): note for note in notes if not wanted.ignored(note)}
    options: dict[str, tuple[str, Any]] = {}
    for note in distinct.values():
        value, name = wanted.stored.value(note), note.removesuffix(names.OPTIONS)
        assert value is not None
        for option, setting in value.read().items():
            first, known = options.setdefault(option, (name, setting))
            if option not in NOT_OPTIONS and not same(known, setting):
                raise MismatchError(
                    f"group {index} of {optimizer} has parameters that were saved with conflicting options: {option} "
                    f"was {known!r} for {first} and {setting!r} for {name}. Put them in separate groups"
                )
    return {option: setting for option, (_, setting) in options.items() if option not in NOT_OPTIONS}


class _States:
    """Builds one parameter's states."""

    def __init__(
        self,
        wanted: Wanted,
        entries: Entries,
        node: nodes.Optimizer,
        parameter: nodes.Parameter,
        group: int,
        options: dict[str, Any],
    ) -> None:
        self._wanted, self._entries, self._node, self._parameter = wanted, entries, node, parameter
        self._like = parameter.master or parameter.held
        self._options, self._group = options, group

    def match_master(self, stored_as: list[str]) -> bool:
        """Whether the live master weight, if there is one, is loaded."""
        wanted, parameter, name = self._wanted, self._parameter, f"{stored_as[0]}/{names.MASTER}"
        listed = wanted.stored.catalog.tensors.get(name)
        if listed is None or listed.role is not Role.MASTER or wanted.ignored(name):
            return False
        found = wanted.stored.tensor(name)
        assert found is not None
        if parameter.master is not None:
            wanted.want(name, found, parameter.master, parameter.held.name)
            self._take_twins(wanted.targets[-1], stored_as, names.MASTER)
            return True
        target = wanted.target_of(parameter.held)
        if parameter.tensor is parameter.held.tensor and target and dtypes.holds(target.held.local.dtype, found.dtype):
            # The parameter is its own master now, and can take the precise values.
            target.name, target.stored = name, found
            wanted.taken.add(name)
            self._take_twins(target, stored_as, names.MASTER)
        return False

    def _take_twins(self, target: Target, stored_as: list[str], level: str) -> None:
        """Pipeline stages that share an embedding each saved its states."""
        for name in (f"{twin}/{level}" for twin in stored_as[1:]):
            if not self._wanted.ignored(name) and (found := self._wanted.stored.tensor(name)) is not None:
                self._wanted.twin(target, name, found)

    def match(self, stored_as: list[str]) -> dict[Any, Any]:
        wanted, stored = self._wanted, self._wanted.stored
        live = {names.escape(key): (key, node) for key, node in self._parameter.states.items()}
        states = {}
        for level in stored.children(stored_as[0]):
            name = f"{stored_as[0]}/{level}"
            key, node = live.get(level) or (names.unescape(level), None)
            listed = stored.catalog.tensors.get(name)
            if wanted.ignored(name) or (listed is not None and listed.role is Role.MASTER):
                continue
            if listed is None and not (isinstance(node, Held) and node.inner):
                node = self._wrapper(name)
            if isinstance(node, Held) and node.inner is not None:
                match_subclass(wanted, node, name)
                states[key] = node.tensor
            elif listed is not None:
                states[key] = self._tensor(name, key, node if isinstance(node, Held) else None)
                if len(stored_as) > 1:
                    self._take_twins(wanted.targets[-1], stored_as, level)
            else:
                self._check_plain(stored.below(name), None)
                states[key] = create(wanted, name, self._like.local.device)
        for level, (key, _) in live.items() if wanted.ignores else ():
            if wanted.ignored(f"{stored_as[0]}/{level}"):
                states[key] = self._node.state["state"][self._parameter.key][key]
        return states

    def _wrapper(self, name: str) -> Held | None:
        like = self._like
        local = empty_state(self._wanted, name, like, self._node.holder)
        if local is None:
            return None
        tensor = as_dtensor(local, like.frame) if isinstance(like.frame, OnMesh) else local
        return Entries(self._entries.namer).hold(name, tensor, Role.MOMENT, like.specs)

    def _tensor(self, name: str, key: Any, live: Held | None) -> Any:
        wanted, like = self._wanted, self._like
        found = wanted.stored.tensor(name)
        assert found is not None
        foreign = wanted.stored.catalog.format != native.FORMAT and key != "step" and found.shape == like.shape
        if found.role in MOMENTS or foreign:
            return self._moment(name, key, found, live)
        if live is not None and (found.shape, found.dtype) == (live.shape, live.local.dtype) and not live.specs:
            if live.frame is None and key != "step":
                self._check_plain([name], live)
            wanted.want_new(name, found, live)
            return live.tensor
        device = like.local.device
        if key == "step":
            options = self._node.optimizer.param_groups[self._group] | self._options
            on_device = options.get("capturable") or options.get("fused")
            return wanted.create(name, found, device if on_device else "cpu", like=_PLAIN)
        was_whole = name + names.BOXES not in wanted.stored.catalog.values and not wanted.stored.differs(name)
        if not like.specs and was_whole and (found.placements is not None or found.shape):
            return wanted.create(name, found, device, like=like)
        self._check_plain([name], None)
        return wanted.create(name, found, device, like=_PLAIN)

    def _check_plain(self, entries: list[str], live: Held | None) -> None:
        """Refuse states that belong to another part of the parameter than this rank now holds."""
        wanted = self._wanted
        for name in entries:
            listed = wanted.stored.catalog.tensors.get(name)
            # One that was equal on all ranks fits any part if it is a scalar, or has the live state's shape.
            doubtful = listed is not None and (wanted.stored.differs(name) or (listed.shape and live is None))
            if doubtful and not wanted.same_anchor(name, self._like):
                raise other_boxes(name, self._parameter.held.name)

    def _moment(self, name: str, key: Any, found: StoredTensor, live: Held | None) -> Any:
        like, parameter = self._like, self._parameter
        if live is None or live.role not in MOMENTS or live.local.dtype != found.dtype or live.local.is_meta:
            specs = flat_specs(self._entries, self._node.name, parameter.held, key)
            if specs and isinstance(flat := specs[-1], Flat):
                local = torch.empty(flat.stop - flat.start, dtype=found.dtype, device=like.local.device)
                live = Held(name, local, local, Role.MOMENT, specs)
            else:
                model = like.inner[0].local if like.inner and like.meaning is None else like.local
                if type(model) in PLAIN_TYPES:  # which keeps a memory format such as channels_last
                    local = torch.empty_like(model, dtype=found.dtype)
                else:
                    local = torch.empty(model.shape, dtype=found.dtype, device=model.device)
                live = Held(name, _wrapped(local, like, found.role), local, Role.MOMENT, like.specs, like.frame)
        self._wanted.want_new(name, found, live, parameter.held.name)
        return live.tensor


_PLAIN = Held("", None, torch.empty(0, device="meta"), Role.LOOSE)
"""As the model of a new tensor, this asks for one that is not a DTensor."""


def _wrapped(local: torch.Tensor, like: Held, role: Role) -> Any:
    if like.frame is None or type(like.tensor) in PLAIN_TYPES or role is Role.LOCAL_MOMENT:
        return local
    if isinstance(like.frame, OneShard):
        return torch_private.sharded_like(like.tensor, local)
    assert isinstance(like.frame, OnMesh)
    if local.dtype == like.local.dtype:
        return torch_private.dtensor_like(like.tensor, local)
    return as_dtensor(local, like.frame)
