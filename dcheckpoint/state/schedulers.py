"""The lists in a scheduler's state that have one item for each of its optimizer's groups."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dcheckpoint import torch_private
from dcheckpoint.state import values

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
