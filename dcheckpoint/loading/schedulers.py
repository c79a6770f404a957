"""Matching a scheduler to a checkpoint, so that its per-group lists follow the parameters."""

import functools
from typing import Any

import torch

from dcheckpoint import names, torch_private
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats.catalog import StoredValue
from dcheckpoint.loading.optimizer_attributes import trainable_tensors
from dcheckpoint.loading.optimizers import same, stays_live, stored_names
from dcheckpoint.loading.trees import Within, create, merged
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import nodes
from dcheckpoint.state.entries import Entries
from dcheckpoint.state.optimizer_wrappers import groups_of
from dcheckpoint.state.schedulers import Path, Schedule, at, group_lists, is_known, optimizer_of, schedules, without

_RATES = ("base_lrs", "min_lrs", "max_lrs")
"""The lists that a scheduler takes from the learning rates that it starts with."""


@trainable_tensors()
def match_scheduler(wanted: Wanted, node: nodes.Scheduler, entries: Entries) -> None:
    name = node.name
    if wanted.ignored(name):
        return
    if not wanted.stored.has(name):
        wanted.lack(name)
        return
    saved_as = _saved_names(wanted, node, entries)
    found = _noted(wanted, node, saved_as)
    state = _state(wanted, name, [path for group in found for _, schedule in group for path in schedule.items])
    if not isinstance(state, dict):
        raise MismatchError(f"{name} is a scheduler here, but was saved as a {type(state).__name__}")
    if not any(found):
        found = _positional(wanted, node, saved_as, state)
    if any(found):
        _regroup(node, state, found)
    else:
        for path, items in group_lists(node.state, len(node.groups)):
            if is_known(path) and len(_list_at(state, path)) not in (0, len(items)):
                raise MismatchError(f"{name} was saved for another number of groups, and without its parameters' names")
    state = merged(wanted, name, node.state, state, Within.OBJECT)
    for path in node.inner:
        try:
            at(state, path)
        except (LookupError, TypeError):
            raise MismatchError(f"{name} holds {'/'.join(map(str, path))} here, but was saved without it") from None
    rates = _rebase(wanted, node, state) if wanted.ignores else []
    wanted.finishers.append(functools.partial(_hand_over, node, state, rates))


@trainable_tensors()
def _hand_over(node: nodes.Scheduler, state: dict[str, Any], rates: list[tuple[int, Any]]) -> None:
    for path, inner in node.inner.items():
        inner.load_state_dict(at(state, path))
        at(state, path[:-1])[path[-1]] = inner
    node.scheduler.load_state_dict(state)
    for index, rate in rates:
        group = groups_of(optimizer_of(node.scheduler))[index]
        group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate


def _rebase(wanted: Wanted, node: nodes.Scheduler, state: dict[str, Any]) -> list[tuple[int, Any]]:
    """Where `ignore` keeps a group's learning rate, make the saved schedule go on from the live base rate.

    Gives the index of each such group, and its rate at the saved step. Most schedulers compute each rate from the one
    before, so the rate of the live scheduler's first step, such as the start of a warm-up, must not stay.
    """
    optimizer = node.optimizer
    if optimizer is None or wanted.ignored(optimizer.name):
        return []
    lists = [(path, items, at(state, path)) for path, items in _shared_lists(node, state)]
    rates = []
    for index, group in enumerate(node.groups):
        below = [name for p in group if not wanted.ignored(name := f"{optimizer.name}/{p}")]
        if (group and not below) or not stays_live(wanted, optimizer, "lr", below):
            continue
        bases = [(live[index], saved[index]) for path, live, saved in lists if path[-1] == "base_lrs" and saved[index]]
        for path, live, saved in lists:
            is_last_rate = path[-1] in torch_private.PER_GROUP_LISTS
            if is_last_rate and bases:
                saved[index] = saved[index] / bases[0][1] * bases[0][0]
                rates += [(index, saved[index])] if len(path) == 1 else []
            elif is_last_rate or path[-1] in _RATES:
                saved[index] = live[index]
    return rates


def _shared_lists(node: nodes.Scheduler, state: dict[str, Any]) -> list[tuple[Path, list[Any]]]:
    """List the live scheduler's per-group lists that the saved state has too."""
    lists = group_lists(node.state, len(node.groups))
    return [(path, items) for path, items in lists if len(_list_at(state, path)) == len(items)]


def _list_at(state: dict[str, Any], path: Path) -> list[Any]:
    try:
        return list(at(state, path))
    except (LookupError, TypeError):
        return []


def _saved_names(wanted: Wanted, node: nodes.Scheduler, entries: Entries) -> dict[str, str]:
    """Where a parameter was saved under another name: tied, or by position."""
    if node.optimizer is None:
        return {}
    skip = len(node.optimizer.name) + 1
    return {
        live[skip:]: saved[0][skip:] for live, saved in stored_names(wanted, node.optimizer, entries).items() if saved
    }


def _noted(wanted: Wanted, node: nodes.Scheduler, saved_as: dict[str, str]) -> list[list[tuple[str, Schedule]]]:
    """For each live group, the distinct schedules of its parameters, each with one parameter's name."""
    stored, found = wanted.stored, []
    for group in node.groups:
        notes = {name: f"{node.name}/{saved_as.get(name, name)}{names.SCHEDULE}" for name in group}
        distinct = {id(stored.catalog.values[n]): name for name, n in notes.items() if n in stored.catalog.values}
        values = [(name, stored.value(notes[name])) for name in distinct.values()]
        found.append([(name, Schedule(*value.read())) for name, value in values if value is not None])
    return found


def _positional(
    wanted: Wanted, node: nodes.Scheduler, saved_as: dict[str, str], state: dict[str, Any]
) -> list[list[tuple[str, Schedule]]]:
    """The same from another tool's checkpoint, where the optimizer's groups tell the order."""
    saved = wanted.stored.catalog.positions.get(node.optimizer.name, []) if node.optimizer else []
    by_name = {name: s for group, s in zip(saved, schedules(state, len(saved)), strict=True) for name in group}
    return [
        list({s.group: (name, s) for name in group if (s := by_name.get(saved_as.get(name, name)))}.values())
        for group in node.groups
    ]


def _state(wanted: Wanted, name: str, paths: list[Path]) -> Any:
    """Pipeline stages save states that differ in their per-group lists alone, and then any one will do."""
    stored = wanted.stored
    versions = stored.catalog.versions.get(name)
    if paths and versions and versions.of and (stored.resized or versions.owners[stored.rank] < 0):
        each = [versions.of(owner) for owner in sorted(set(versions.owners) - {-1})]
        states = [value.read() for value in each if isinstance(value, StoredValue)]
        if len({without(state, filter(is_known, paths)) for state in states}) == 1:
            wanted.taken.add(name)
            return states[0]
    return create(wanted, name)


def _regroup(node: nodes.Scheduler, state: dict[str, Any], found: list[list[tuple[str, Schedule]]]) -> None:
    unchanged = all((s.group, s.groups) == (index, len(found)) for index, group in enumerate(found) for _, s in group)
    for path in dict.fromkeys(path for group in found for _, schedule in group for path in schedule.items):
        if not is_known(path) and not unchanged:
            raise MismatchError(
                f"{node.name} has the list {path[-1]!r}, which may be per group, and the optimizer's groups are not "
                "those that were saved. Keep the saved groups, or leave the scheduler out with ignore=..."
            )
        live, items = _list_at(node.state, path), []
        for index, group in enumerate(found):
            given = [(name, schedule.items[path]) for name, schedule in group if path in schedule.items]
            for name, item in given[1:]:
                if not same(item, given[0][1]):
                    raise MismatchError(
                        f"{node.name}: group {index} has parameters that were saved with conflicting {path[-1]}: "
                        f"{given[0][1]!r} for {given[0][0]} and {item!r} for {name}. Put them in separate groups"
                    )
            # A group with no saved parameter keeps what it has.
            items += [given[0][1]] if given else live[index : index + 1] or [None]
        at(state, path[:-1])[path[-1]] = items
