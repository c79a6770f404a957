"""Matching objects to a checkpoint: those with `load_state_dict`, and those that are stored as data."""

import functools
from collections.abc import Mapping
from typing import Any

from dcheckpoint import names
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats.plain import Placeholder
from dcheckpoint.loading import trees
from dcheckpoint.loading.trees import Match, Within
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import forms, nodes
from dcheckpoint.state.notes import CLASS


def match_object(wanted: Wanted, node: nodes.Object, match: Match) -> None:
    """Have the object's `load_state_dict` called with what was saved, if anything was."""
    if wanted.ignored(node.name):
        return
    lacked = len(wanted.missing)
    state = match(node.state, Within.OBJECT)
    _refuse_pickled(node, state)
    if isinstance(node.state, nodes.Value) and isinstance(node.state.value, Mapping) and not isinstance(state, Mapping):
        raise MismatchError(
            f"{node.name} is a {type(node.obj).__name__} here, whose state is a dict, but it was saved as a "
            f"{type(state).__name__}. Leave it out with ignore=..."
        )
    if node.name not in wanted.missing[lacked:]:
        wanted.finishers.append(functools.partial(node.obj.load_state_dict, state))


def _refuse_pickled(node: nodes.Object, state: Any) -> None:
    if isinstance(state, Placeholder):
        raise MismatchError(
            f"{node.name} was pickled whole, as a {state.name}, and a load runs no pickle. Save its data or its state "
            "dict instead, or leave it out with ignore=..."
        )


def match_instance(wanted: trees.Typed, node: nodes.Instance, within: Within, match: Match) -> Any:
    """What will be in the place of an object that is stored as data: itself, unless it cannot change."""
    name, stored = node.name, wanted.stored
    if wanted.ignored(name):
        return node.obj
    saved_class = wanted.own_note(name + CLASS)
    if trees.is_data(node) and stored.has(name):
        value = stored.value(name) if saved_class is None and stored.is_mine(name) else None
        was_none = value is not None and value.small and value.read() is None
        was_another = saved_class != forms.class_name(node.obj) and saved_class in wanted.examples
        if was_none or was_another:
            trees.drop(wanted, node, within)
            return trees.create(wanted, name)
    wanted.taken.add(name + CLASS)  # so `create` gives the data, and makes no second object of it
    lacked = len(wanted.missing)
    data = _match_fields(wanted, node, within, match) if node.form.has_fields else match(node.state, within)
    if name in wanted.missing[lacked:]:
        return node.obj
    _refuse_pickled(node, data)
    return given(wanted, node, data, within)


def _match_fields(wanted: Wanted, node: nodes.Instance, within: Within, match: Match) -> Any:
    """A saved field that the object lacks is left untaken, and so is unexpected."""
    name, stored = node.name, wanted.stored
    assert isinstance(node.state, nodes.Container)
    if not stored.children(name) and stored.is_mine(name):
        return trees.create(wanted, name)  # it has no fields, and `given` says so
    inner = Within.USER if within is Within.USER else Within.OBJECT
    fields = {key: match(child, inner) for key, child in node.state.children.items()}
    is_open = forms.takes_any_field(node.obj)
    for key in map(names.unescape, stored.children(name)) if is_open else forms.declared_fields(node.obj):
        below = f"{name}/{names.escape(key)}"
        if key not in fields and stored.any_mine(below) and not wanted.ignored(below):
            fields[key] = trees.create(wanted, below)
    return fields


def given(wanted: Wanted, node: nodes.Instance, data: Any, within: Within = Within.USER) -> Any:
    """Have the object take on `data`, and give it. Where it cannot or must not change, give a new one."""
    form, obj = node.form, node.obj
    content = wanted.refills.get(id(data), data)  # the data may itself be a container that is filled later
    is_own = form.fill is not None and (within is Within.USER or not form.is_container)
    # One object under two names can only hold what both did.
    if is_own and trees.alike(wanted.refills.setdefault(id(obj), content), content):
        with trees.fitting(node.name, type(obj).__name__):
            (form.check or form.new)(obj, content)
        wanted.finishers.append(functools.partial(_fill, form, obj, content))
        return obj
    is_unchanged = form.fill is None and trees.alike(form.data(obj), content)
    return obj if is_unchanged else trees.instance_like(obj, form, content, node.name)


def _fill(form: forms.Form, obj: Any, content: Any) -> None:
    """An object that holds the content already is left alone, as a read-only dict has to be."""
    if form.fill is not None and not trees.alike(form.data(obj), content):
        form.fill(obj, content)
