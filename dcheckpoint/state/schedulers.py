"""A scheduler as entries of the live state. Its lists with one item for each group follow the parameters' names."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from dcheckpoint import names, torch_private
from dcheckpoint.errors import CheckpointError
from dcheckpoint.state import values
from dcheckpoint.state.optimizer_wrappers import groups_of, is_optimizer
from dcheckpoint.state.optimizers import Optimizer
from dcheckpoint.state.plain import is_plain, is_stateful

if TYPE_CHECKING:
    from dcheckpoint.state.walk import Walker

_PER_GROUP = torch_private.PER_GROUP_LISTS | {
    "base_lrs",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
    "base_values",
}
_NOT_PER_GROUP = torch_private.OTHER_LISTS | {"milestones"}


Path = tuple[Any, ...]


class Schedule(NamedTuple):
    """What one group has of a scheduler's state."""

    group: int
    groups: int
    items: dict[Path, Any]


def group_lists(state: dict[Any, Any], groups: int, above: Path = ()) -> Iterator[tuple[Path, list[Any]]]:
    """Each list that is known to be per group, or that is as long as there are groups and may be."""
    for key, value in state.items():
        if key == torch_private.INNER_SCHEDULERS:
            for index, inner in enumerate(value):
                yield from group_lists(inner, groups, (*above, key, index))
        elif isinstance(value, dict):
            yield from group_lists(value, groups, (*above, key))
        elif isinstance(value, list) and len(value) == groups and key not in _NOT_PER_GROUP:
            yield (*above, key), value


def is_known(path: Path) -> bool:
    return path[-1] in _PER_GROUP


def schedules(state: dict[Any, Any], groups: int) -> list[Schedule]:
    lists = dict(group_lists(state, groups))
    return [Schedule(group, groups, {path: items[group] for path, items in lists.items()}) for group in range(groups)]


def at(state: Any, path: Path) -> Any:
    for key in path:
        state = state[key]
    return state


def without(state: Any, paths: Iterable[Path]) -> bytes:
    """The state less these lists, in a form that can be compared."""
    rest = copy.deepcopy(state)
    for path in paths:
        with contextlib.suppress(LookupError, TypeError):
            at(rest, path[:-1]).pop(path[-1])
    return values.encode(rest, "the scheduler's state")


@dataclass(frozen=True)
class Scheduler:
    name: str
    scheduler: Any
    state: dict[str, Any]
    groups: list[list[str]]
    """The names of the parameters in each of its optimizer's groups."""
    optimizer: Optimizer | None
    inner: dict[Path, Any]
    """The objects in its state dict, such as another scheduler, inner ones first. `state` has their state dicts."""


def optimizer_of(scheduler: Any) -> Any:
    """Find a scheduler's optimizer, also through a wrapper such as Accelerate's."""
    inner = getattr(scheduler, "scheduler", None) if hasattr(type(scheduler), "step") else None
    return getattr(scheduler, "optimizer", None) or getattr(inner, "optimizer", None)


def _expanded(value: Any, path: Path, inner: dict[Path, Any]) -> Any:
    """Copy a scheduler's state with each object in it replaced by its state dict, and note those in `inner`."""
    if len(path) > values.MAX_DEPTH:
        return value  # which is refused when it is encoded
    if type(value) is dict:
        return {key: _expanded(item, (*path, key), inner) for key, item in value.items()}
    if type(value) is list:
        return [_expanded(item, (*path, index), inner) for index, item in enumerate(value)]
    if is_stateful(value) and not is_optimizer(value) and not isinstance(value, torch.nn.Module):
        state = _expanded(value.state_dict(), path, inner)
        inner[path] = value
        return state
    return value


def is_scheduler(obj: Any) -> bool:
    """Other libraries' schedulers, such as timm's, are not subclasses of torch's."""
    return isinstance(obj, torch.optim.lr_scheduler.LRScheduler) or (
        is_stateful(obj)
        and is_optimizer(optimizer_of(obj))
        and isinstance(state := obj.state_dict(), MutableMapping)
        and is_plain(state, type(obj).__name__, 1)
    )


def describe_scheduler(walker: "Walker", name: str, scheduler: Any) -> Scheduler:
    entries, stepped, inner = walker.entries, optimizer_of(scheduler), dict[Path, Any]()
    state = _expanded(scheduler.state_dict(), (), inner)
    optimizer = next((n for n in walker.optimizers if any(stepped is each for each in (n.optimizer, *n.layers))), None)
    if optimizer is not None and not optimizer.is_opaque:
        groups = [[parameter.held.name for parameter in group] for group in optimizer.groups]
    else:
        known = entries.by_identity
        groups = [[known[id(p)].name for p in g["params"] if id(p) in known] for g in groups_of(stepped)]
    for group, schedule in zip(groups, schedules(state, len(groups)), strict=True):
        entries.add_value([f"{name}/{parameter}{names.SCHEDULE}" for parameter in group], tuple(schedule))
    # The schedulers of a Parts share a name, so they may differ only in what their notes hold.
    paths = [path for path, _ in group_lists(state, len(groups)) if is_known(path)]
    first, listed = walker.schedulers.setdefault(name, (state, paths))
    if first is state:
        entries.add_value([name], state)
    elif without(first, listed) != without(state, paths):
        raise CheckpointError(f"the schedulers under {name} are not in step. Put them in a list, not in Parts")
    return Scheduler(name, scheduler, state, groups, optimizer, inner)
