"""A `PerRank` after a resize, whose function makes this rank's state from the saved ranks'."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dcheckpoint import names
from dcheckpoint.errors import MismatchError, some
from dcheckpoint.loading import instances, trees
from dcheckpoint.loading.modules import load_state_dict
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.reading import Request, read
from dcheckpoint.sharding.box import Box
from dcheckpoint.state import nodes
from dcheckpoint.state.tensors import Held


def resize(wanted: Wanted, node: nodes.Node, choose: Callable[[list[Any]], Any], ranks: Sequence[int]) -> Any:
    """What will be in the node's place. The states of the saved `ranks` are read at once."""
    states = []
    for rank in ranks:
        own = Wanted(wanted.stored.seen_by(rank), (), False, None)
        states.append(_saved(own, node))
        read([Request(t.stored, Box.whole(t.stored.shape), t.held.local) for t in own.targets])
    return _give(wanted, node, choose(states))


def _saved(wanted: Wanted, node: nodes.Node) -> Any:
    """An optimizer's state comes as its `state_dict` would give it, and anything else as it was stored."""
    if isinstance(node, nodes.Later) and isinstance(node.node, nodes.Optimizer):
        return _saved_optimizer(wanted, node.node)
    if isinstance(node, nodes.Container) and trees.holds_objects(node):
        items = {key: _saved(wanted, child) for key, child in node.children.items()}
        return items if isinstance(node.container, Mapping) else list(items.values())
    return trees.create(wanted, node.name) if wanted.stored.any_mine(node.name) else None


def _saved_optimizer(wanted: Wanted, node: nodes.Optimizer) -> dict[str, Any]:
    mine = [p for group in node.groups for p in group if p.key is not None and wanted.stored.any_mine(p.name)]
    groups = [
        listed | ((group and wanted.own_note(group[0].name + names.OPTIONS)) or {})
        for listed, group in zip(node.state["param_groups"], node.groups, strict=True)
    ]
    return {"state": {p.key: trees.create(wanted, p.name) for p in mine}, "param_groups": groups}


def _give(wanted: Wanted, node: nodes.Node, state: Any) -> Any:
    if isinstance(node, Held):
        if not isinstance(state, torch.Tensor) or (state.shape, state.dtype) != (node.local.shape, node.local.dtype):
            wanted.replaced.add(node.name)
            return state
        wanted.copy_later(node.local, state)
        return node.tensor
    if isinstance(node, nodes.Value):
        return trees.in_place(wanted, node.value, state) if type(state) is type(node.value) else state
    if isinstance(node, nodes.Container):
        return _give_container(wanted, node, state)
    if isinstance(node, nodes.Module):
        _give_module(wanted, node, state)
        return node.given
    if isinstance(node, nodes.Own):
        wanted.finishers.append(functools.partial(setattr, node.marker, "obj", _give(wanted, node.inner, state)))
        return node.marker
    if isinstance(node, nodes.Several):
        if not all(isinstance(part, nodes.Module) for part in node.parts):
            raise MismatchError(f"{node.name}: an on_resize function cannot serve Parts of these. Put them in a list")
        for part in node.parts:
            _give(wanted, part, state)
        return node.marker
    if isinstance(node, nodes.Instance):
        data = node.form.data(state) if type(state) is type(node.obj) else state
        return instances.given(wanted, node, _give(wanted, node.state, data))
    assert isinstance(node, nodes.Object | nodes.Later)
    inner = node.node if isinstance(node, nodes.Later) else None
    taker = node.obj
    if isinstance(inner, nodes.Optimizer):
        taker = inner.holder
        wanted.replaced.update(own.name for group in inner.groups for p in group for own in p.states.values())
    wanted.finishers.append(functools.partial(taker.load_state_dict, state))
    return node.obj


def _give_container(wanted: Wanted, node: nodes.Container, state: Any) -> Any:
    if isinstance(state, Mapping if isinstance(node.container, Mapping) else Sequence):
        given = dict(state if isinstance(state, Mapping) else enumerate(state))
    elif trees.holds_objects(node):
        given = {}
    else:
        return state
    if lacking := [key for key, child in node.children.items() if key not in given and trees.holds_objects(child)]:
        raise MismatchError(f"{node.name}: what on_resize gave has no state for {some(lacking)}")
    items = {key: _give(wanted, node.children[key], v) if key in node.children else v for key, v in given.items()}
    return trees.rebuilt(wanted, node, items, trees.Within.USER)


def _give_module(wanted: Wanted, node: nodes.Module, state: Any) -> None:
    given = {}
    for key, entry in node.entries.items():
        level = names.unescape(entry.name.removeprefix(node.name + "/"))
        if not isinstance(state, Mapping) or level not in state:
            raise MismatchError(f"{node.name}: what on_resize gave lacks {level}")
        given[key] = state[level]
        if key in node.extra:
            continue
        if getattr(given[key], "shape", None) != node.state[key].shape:
            raise MismatchError(f"{entry.name}: on_resize did not give a tensor of shape {list(node.state[key].shape)}")
        wanted.replaced.add(entry.name)
    wanted.finishers.append(functools.partial(load_state_dict, node, given))
