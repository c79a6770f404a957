"""Matching an optimizer to a checkpoint. Its state is built from what is stored, and nothing calls `step`."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dcheckpoint import dtypes, names, torch_private
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.loading.installing import install
from dcheckpoint.loading.optimizer_attributes import (
    is_in_table,
    is_named,
    match_attributes,
    put_in_table,
    table_of,
    trainable_tensors,
)
from dcheckpoint.loading.state_dicts import refuse_state_dict
from dcheckpoint.loading.subclasses import empty_state, match_subclass, other_boxes
from dcheckpoint.loading.trees import Match, Within, create
from dcheckpoint.loading.wanted import Target, Wanted, as_dtensor
from dcheckpoint.sharding.specs import Flat
from dcheckpoint.state import nodes
from dcheckpoint.state.entries import Entries
from dcheckpoint.state.optimizer_tensors import DIM_ORDER, SPARSE, Sparse, dim_order, reorder
from dcheckpoint.state.optimizer_wrappers import cores_of, groups_of
from dcheckpoint.state.optimizers import EXTRA, NO_FAMILY, NOT_OPTIONS, families_of, flat_specs
from dcheckpoint.state.roles import MOMENTS, Role
from dcheckpoint.state.tensors import PLAIN_TYPES, Held, OneShard, OnMesh

_FROM_LR = ("initial_lr", "max_lr", "min_lr")
"""Options that a scheduler derives from the learning rate, and that stay live if that does."""

States = dict[Any, tuple[Any, dict[Any, Any]]]
"""By a parameter's key in the state dict: the parameter and its states."""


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


@trainable_tensors()
def match_optimizer(wanted: Wanted, node: nodes.Optimizer, entries: Entries, match: Match) -> set[int]:
    """Plan the load of an optimizer. Gives the `id` of each master weight that this loads."""
    if wanted.ignored(node.name):
        return set()
    _check_family(wanted, node)
    first, masters = len(wanted.targets), set[int]()
    if node.is_opaque:
        _match_opaque(wanted, node, match)
    else:
        masters = _match_by_name(wanted, node, entries, match)
    _reorder(wanted, wanted.targets[first:], entries)
    return masters


def _check_family(wanted: Wanted, node: nodes.Optimizer) -> None:
    families, saved = families_of(node.holder), wanted.stored.children(node.name + names.FAMILY)
    if saved and families.isdisjoint(saved) and NO_FAMILY not in (*families, *saved):
        kinds = sorted({type(core).__name__ for core in cores_of(node.holder)})
        raise MismatchError(
            f"{node.name} is {' and '.join(kinds)} here, which cannot use the states of the saved "
            f"{' and '.join(saved)}. Leave it out of the state to start it afresh"
        )


def _reorder(wanted: Wanted, targets: Sequence[Target], entries: Entries) -> None:
    """Give the tensors that the load makes the order in memory that the saved ones had."""
    noted = [target for target in targets if target.name + DIM_ORDER in wanted.stored.catalog.values]
    live = {id(held.local) for held in entries.tensors} if noted else set()
    for target in noted:
        if target.held.tensor is target.held.local and id(target.held.local) not in live:
            reorder(target.held.local, wanted.own_note(target.name + DIM_ORDER))


def _match_opaque(wanted: Wanted, node: nodes.Optimizer, match: Match) -> None:
    """Hand an optimizer whose state dict has a form of its own the saved one."""
    assert node.extra is not None
    state = match(node.extra, Within.OBJECT)
    if node.name in wanted.missing:
        return
    kept = [
        {option: copy.deepcopy(group[option]) for option in group if stays_live(wanted, node, option)}
        for group in groups_of(node.optimizer)
    ]

    @trainable_tensors()
    def finish() -> None:
        node.holder.load_state_dict(state)
        for group, options in zip(groups_of(node.optimizer), kept, strict=False):
            group.update(options)

    wanted.finishers.append(finish)
    match_attributes(wanted, node, [node.name])


def stays_live(wanted: Wanted, node: nodes.Optimizer, option: str, parameters: Sequence[str] = ()) -> bool:
    """Tell whether `ignore` covers a group's option, as `OPTIMIZER/OPTION` or below each of its `parameters`."""
    if not wanted.ignores or option in NOT_OPTIONS:
        return False
    if option in _FROM_LR and stays_live(wanted, node, "lr", parameters):
        return True
    by_parameter = bool(parameters) and all(is_named(wanted, name, option) for name in parameters)
    return is_named(wanted, node.name, option) or by_parameter


def _match_by_name(wanted: Wanted, node: nodes.Optimizer, entries: Entries, match: Match) -> set[int]:
    refuse_state_dict(wanted, node.name)
    where = stored_names(wanted, node, entries)
    positions = wanted.stored.catalog.positions.get(node.name, [])
    if node.name in wanted.stored.catalog.by_position and any(
        name.isdecimal() for group in positions for name in group
    ):
        saved_sizes, sizes = list(map(len, positions)), list(map(len, node.groups))
        if saved_sizes != sizes:
            raise MismatchError(
                f"{node.name} was saved by position, in groups of {saved_sizes} parameters, and has groups of {sizes} "
                "here. Build it with the saved groups, or leave it out with ignore=... to start it afresh"
            )
    states: States = {}
    options, masters = [], set()
    for index, group in enumerate(node.groups):
        present = [p for p in group if where[p.name] and not wanted.ignored(p.name)]
        for parameter in group:
            if not where[parameter.name]:
                wanted.lack(parameter.name)
        options.append(_group_options(wanted, node, index, [where[p.name][0] for p in present]))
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
    wanted.finish_with(lambda: _hand_over(node, states, options, extra), node.fsdp1 is not None)
    match_attributes(wanted, node, (saved[0] for saved in where.values() if saved))
    return masters


@trainable_tensors()
def _hand_over(node: nodes.Optimizer, states: States, options: list[dict[str, Any]], extra: Any) -> None:
    in_tables = []
    for parameter, own in states.values():
        for key, value in list(own.items()):
            if isinstance(value, Sparse):
                own[key] = value.build()
            if is_in_table(key):
                in_tables.append((parameter, key, own.pop(key)))
    install(node, states, options, extra)
    for parameter, key, value in in_tables:
        put_in_table(node, parameter, key, value)


def same(one: Any, other: Any) -> bool:
    """Equality that also serves tensors, arrays and NaN."""
    # NumPy has no bfloat16.
    one, other = (each.tolist() if isinstance(each, torch.Tensor) else each for each in (one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(item, other[key]) for key, item in one.items())
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other, equal_nan=True)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return bool(one == other or (one != one and other != other))


def _group_options(wanted: Wanted, node: nodes.Optimizer, index: int, parameters: Sequence[str]) -> dict[str, Any]:
    notes = [name + names.OPTIONS for name in parameters]
    # Parameters of one saved group share one stored value, which is read once.
    distinct = {id(wanted.stored.catalog.values[note]): note for note in notes if not wanted.ignored(note)}
    options: dict[str, tuple[str, Any]] = {}
    for note in distinct.values():
        value, name = wanted.stored.value(note), note.removesuffix(names.OPTIONS)
        assert value is not None
        for option, setting in value.read().items():
            if option in NOT_OPTIONS or stays_live(wanted, node, option, parameters):
                continue
            first, known = options.setdefault(option, (name, setting))
            if not same(known, setting):
                raise MismatchError(
                    f"group {index} of {node.name} has parameters that were saved with conflicting options: {option} "
                    f"was {known!r} for {first} and {setting!r} for {name}. Put them in separate groups"
                )
    return {option: setting for option, (_, setting) in options.items()}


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
            if is_in_table(key) and table_of(self._node, key) is None:
                continue  # and so is reported as unexpected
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
                if (sparse := wanted.own_note(name + SPARSE)) is not None:
                    states[key] = Sparse(states[key], *sparse)
        for level, (key, _) in live.items() if wanted.ignores else ():
            if wanted.ignored(f"{stored_as[0]}/{level}") and not is_in_table(key):
                states[key] = self._node.state["state"][self._parameter.key][key]
        return states

    def _wrapper(self, name: str) -> Held | None:
        like = self._like
        local = empty_state(self._wanted, name, like, self._node.layers)
        if local is None:
            return None
        tensor = as_dtensor(local, like.frame) if isinstance(like.frame, OnMesh) else local
        return Entries(self._entries.namer).hold(name, tensor, Role.MOMENT, like.specs)

    def _tensor(self, name: str, key: Any, live: Held | None) -> Any:
        wanted, like = self._wanted, self._like
        found = wanted.stored.tensor(name)
        assert found is not None
        if live is not None and name + DIM_ORDER in wanted.stored.catalog.values:
            order = dim_order(live.local) or list(range(live.local.ndim))
            live = live if order == wanted.own_note(name + DIM_ORDER) else None
        has_no_role = wanted.stored.catalog.format != native.FORMAT or found.role is Role.LOOSE
        if found.role in MOMENTS or (has_no_role and key != "step" and found.shape == like.shape):
            return self._moment(name, key, found, live)
        if live is not None and (found.shape, found.dtype) == (live.shape, live.local.dtype) and not live.specs:
            if live.frame is None and key != "step":
                self._check_plain([name], live)
            wanted.want_new(name, found, live)
            return live.tensor
        device = like.local.device
        if key == "step":
            options = groups_of(self._node.optimizer)[self._group] | self._options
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
