"""Matching tensors, plain values and containers to a checkpoint, in the structure that was saved."""

import collections
import contextlib
import copy
import enum
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError, MismatchError
from dcheckpoint.formats import native
from dcheckpoint.loading.subclasses import match_subclass
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import forms, nodes, values
from dcheckpoint.state.notes import CLASS
from dcheckpoint.state.tensors import Held


class Within(enum.Enum):
    """Whose data a node is, which decides how freely the saved structure replaces the live one."""

    USER = enum.auto()
    """The state that was passed: tensors keep their shape, and containers are changed in place."""
    OBJECT = enum.auto()
    """The top of an object's state dict: tensors may change size, and each key has to be stored."""
    DEEPER = enum.auto()
    """Further down in that: plain values that were not saved go."""

    def inner(self) -> "Within":
        return self if self is Within.USER else Within.DEEPER


class Typed(Wanted):
    """A load that gives what was stored as data its class again. Any other, such as for `on_resize`, gets the data."""

    def __init__(self, examples: Mapping[str, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.examples = examples
        """A live object of each class that is stored as data, by the name of the class."""
        self.untyped: dict[str, str] = {}
        """The saved class of each entry that stays plain data, for lack of such an object."""


Match = Callable[[nodes.Node, Within], Any]
"""Matches a node, and gives what will be in its place."""


def match_tensor(wanted: Wanted, held: Held, within: Within) -> Any:
    name, stored = held.name, wanted.stored
    if wanted.ignored(name):
        return held.tensor
    if held.inner is not None:
        match_subclass(wanted, held)
        return held.tensor
    found = stored.tensor(name)
    if found is None:
        if stored.has(name) and (within is not Within.USER or name in stored.catalog.values):
            return _from_value(wanted, held, create(wanted, name), within)
        wanted.lack(name)
    elif (
        within is not Within.USER
        and not held.is_sharded
        and (found.shape, found.dtype) != (held.shape, held.local.dtype)
    ):
        local = held.local
        if found.shape == held.shape and local.numel() and not local.is_meta:
            wanted.want(name, found, held)
        else:
            return wanted.create(name, found, "cpu" if local.is_meta else local.device)
    else:
        wanted.want(name, found, held)
    return held.tensor


def _from_value(wanted: Wanted, held: Held, saved: Any, within: Within) -> Any:
    """What takes the place of a tensor that was saved as a value. A tensor inside a value fills one that it fits."""
    local = held.local
    is_fillable = within is Within.USER and not held.is_sharded and not local.is_meta
    if is_fillable and torch.is_tensor(saved) and (saved.shape, saved.dtype) == (local.shape, local.dtype):
        wanted.copy_later(local, saved)
        return held.tensor
    drop(wanted, held, within)
    return saved


def drop(wanted: Wanted, node: nodes.Node, within: Within) -> None:
    """Note that a node goes from its container. An object may yet keep what the state that it gets leaves out."""
    if within is Within.USER:
        wanted.replaced.add(node.name)


def create(wanted: Wanted, name: str, device: Any = "cpu") -> Any:
    """What was saved at `name`, anew. Its tensors are filled when the load reads."""
    data = _create_data(wanted, name, device)
    kind = wanted.own_note(name + CLASS)
    if kind is None or not isinstance(wanted, Typed) or name + CLASS in wanted.taken:
        return data
    with fitting(name, kind):
        example = forms.example_of(kind, data, wanted.examples)
    if example is None:
        wanted.untyped[name] = kind
        return data
    form = forms.form_of(example)
    assert form is not None
    return instance_like(example, form, data, name)


def instance_like(example: Any, form: forms.Form, data: Any, name: str) -> Any:
    """A new object of the example's class that holds `data`."""
    with fitting(name, type(example).__name__):
        return form.new(example, data)


@contextlib.contextmanager
def fitting(name: str, kind: str) -> Iterator[None]:
    """Report a failure to put saved data into an object as a mismatch."""
    try:
        yield
    except Exception as error:  # each class has its own way to refuse
        raise MismatchError(
            f"what was saved as {name} does not fit a {kind}: {error}. Leave it out with ignore=..."
        ) from error


def _create_data(wanted: Wanted, name: str, device: Any) -> Any:
    stored, catalog = wanted.stored, wanted.stored.catalog
    keys = stored.children(name)
    if name + names.SUBCLASS in catalog.values:
        raise MismatchError(
            f"{name} is a tensor subclass, which a load cannot make: {catalog.values[name + names.SUBCLASS].read()}. "
            "The live state has to hold one already"
        )
    is_entry = name in catalog.tensors or name in catalog.values
    filled = name in catalog.versions and any(stored.below(f"{name}/{key}") for key in keys)
    if filled or (name in catalog.tensors and name in catalog.values):
        # The saving ranks had different kinds of thing here.
        if stored.resized and not stored.lowest:
            raise stored.ambiguous(name)
        is_entry = stored.is_mine(name)
    if is_entry:
        wanted.taken.add(name)
        if name not in catalog.values and (tensor := stored.tensor(name)) is not None:
            return wanted.create(name, tensor, device)
        value = stored.value(name)
        assert value is not None
        return value.read()
    kind = wanted.own_note(name + names.KIND)
    mine = [key for key in keys if stored.any_mine(f"{name}/{key}") and not wanted.ignored(f"{name}/{key}")]
    return _assemble(kind, {key: create(wanted, f"{name}/{key}", device) for key in mine}, name)


def _keys(kind: Any) -> Callable[[str], Any]:
    """A function from the levels below a dict of this kind to its keys."""
    others = {str(key): key for key in kind[1]} if isinstance(kind, list) and kind[0] == "dict" else {}

    def key_of(level: str) -> Any:
        key = names.unescape(level)
        return int(key) if kind == "int dict" and key.removeprefix("-").isdecimal() else others.get(key, key)

    return key_of


def _sequence_word(kind: Any) -> str | None:
    word = kind[0] if isinstance(kind, list) else kind
    return word if word in ("list", "tuple", "deque") else None


def _assemble(kind: Any, items: dict[str, Any], name: str) -> Any:
    word = _sequence_word(kind)
    if word is None:
        return dict(zip(map(_keys(kind), items), items.values(), strict=True))
    try:
        listed = [items[str(index)] for index in range(len(items))]
    except KeyError as gap:
        raise MismatchError(f"{name} is a {word}, and this rank would lack its item {gap.args[0]}") from None
    return collections.deque(listed, kind[1]) if word == "deque" else listed if word == "list" else tuple(listed)


def match_value(wanted: Wanted, name: str, live: Any, within: Within) -> Any:
    if wanted.ignored(name):
        return live
    if not wanted.stored.has(name):
        wanted.lack(name)
        return live
    return merged(wanted, name, live, create(wanted, name), within)


def merged(wanted: Wanted, name: str, live: Any, saved: Any, within: Within) -> Any:
    """The saved value, with the named fields of a live dict that it lacks kept and counted as missing."""
    if type(live) in forms.NAMESPACES and type(saved) is type(live) and within is Within.USER:
        fields = merged(wanted, name, vars(live), vars(saved), Within.USER)
        return live if fields is vars(live) else saved
    if isinstance(live, Mapping) and isinstance(saved, MutableMapping):
        if wanted.stored.catalog.format == "dcp" and set(map(type, live)) == {int}:  # it made text of the keys
            saved = _refilled_copy(live, _assemble("int dict", {names.escape(k): v for k, v in saved.items()}, name))
        is_tally = isinstance(live, collections.Counter | collections.defaultdict)
        for key, item in live.items():
            if key in saved and not (wanted.ignores or isinstance(item, (Mapping, list, *forms.NAMESPACES))):
                continue
            below = f"{name}/{names.escape(key)}"
            is_asked_for = within is not Within.DEEPER and type(key) is str and not is_tally
            if wanted.ignored(below) or (key not in saved and is_asked_for):
                wanted.lack(below)
                saved[key] = item
            elif key in saved:
                saved[key] = merged(wanted, below, item, saved[key], within.inner())
    return in_place(wanted, live, saved) if within is Within.USER and type(live) is type(saved) else saved


def in_place(wanted: Wanted, live: Any, new: Any) -> Any:
    """Have a container of the user's take on the content of `new`, since others may refer to it."""
    if not isinstance(live, MutableMapping | MutableSequence):
        return new
    first = wanted.refills.setdefault(id(live), new)
    if first is not new:  # one container under two names can only hold what both did
        return live if alike(first, new) else new
    wanted.finishers.append(lambda: _refill(live, new))
    return live


def alike(one: Any, other: Any) -> bool:
    """Tensors have no values yet, so each is only like itself."""
    if one is other or type(one) is not type(other) or torch.is_tensor(one):
        return one is other
    if isinstance(one, Mapping):
        return list(one) == list(other) and all(map(alike, one.values(), other.values()))
    if isinstance(one, list | tuple | collections.deque):
        return len(one) == len(other) and all(map(alike, one, other))
    try:
        return values.encode(one, "") == values.encode(other, "")
    except CheckpointError:  # they are two objects
        return False


def _refill(live: MutableMapping[Any, Any] | MutableSequence[Any], new: Any) -> None:
    if live is new:
        return
    live.clear()
    if isinstance(live, MutableSequence):
        live.extend(new)
    else:
        for key, item in new.items():
            live[key] = item


def match_container(wanted: Wanted, node: nodes.Container, within: Within, match: Match) -> Any:
    name, stored, live = node.name, wanted.stored, node.container
    is_mapping = isinstance(live, Mapping)
    prefix = f"{name}/" if name else ""
    levels = {key: names.escape(key) for key in node.children}
    renamed = any(child.name != prefix + levels[key] for key, child in node.children.items())
    was_value = name in stored.catalog.values and stored.is_mine(name)
    if name and was_value and not renamed and not wanted.ignored(name):
        if holds_objects(node):
            raise MismatchError(
                f"{name} holds objects here, but was saved as a {type(create(wanted, name)).__name__}, which would "
                "replace them. Leave it out with ignore=..."
            )
        drop(wanted, node, within)
        return merged(wanted, name, live, create(wanted, name), within)  # it held no tensors when it was saved
    reshapes = bool(name) and not renamed and stored.has(name) and not wanted.ignored(name)
    kind = wanted.own_note(name + names.KIND) if reshapes else None
    word = _sequence_word(kind)
    if reshapes and within is not Within.USER:
        was_tensor = name in stored.catalog.tensors and stored.is_mine(name)
        was_other = is_mapping == bool(word) and stored.catalog.format == native.FORMAT
        if (was_tensor or was_other) and is_data(node):
            return create(wanted, name)  # it was another kind of thing when it was saved
    items: dict[Any, Any] = {}
    for key, child in node.children.items():
        is_value = isinstance(child, nodes.Value | nodes.Instance)
        is_field = within is not Within.DEEPER and (type(key) is str or isinstance(child, nodes.Value))
        may_go = not is_mapping or (is_value and not is_field)
        if reshapes and may_go and not wanted.ignored(child.name):
            saved = stored.has(child.name) if stored.resized else stored.any_mine(child.name)
            if not saved and not holds_objects(child):
                drop(wanted, child, within)
                continue
        items[key] = match(child, within.inner())
    if reshapes:
        known, key_of = set(levels.values()), _keys(kind)
        takes_tensors = within is not Within.USER or (not is_mapping and not holds_objects(node))
        for level in stored.children(name):
            below = prefix + level
            if level not in known and stored.any_mine(below) and not wanted.ignored(below):
                holds_tensors = any(entry in stored.catalog.tensors for entry in stored.below(below))
                # A tensor that a user's dict, or list of modules, does not name is unexpected, as a module's would be.
                if takes_tensors or not holds_tensors:
                    items[key_of(level) if is_mapping else _position(level, name)] = create(wanted, below)
    new = rebuilt(wanted, node, items, within)
    if within is not Within.USER and (word, type(new)) in (("tuple", list), ("list", tuple)):
        return tuple(new) if word == "tuple" else list(new)
    return new


def holds_objects(node: nodes.Node) -> bool:
    """Whether it holds something that only the live state can provide, such as a module or a scheduler."""
    if isinstance(node, nodes.Instance):
        return holds_objects(node.state)
    if isinstance(node, nodes.Container):
        return any(map(holds_objects, node.children.values()))
    return not isinstance(node, Held | nodes.Value)


def is_data(node: nodes.Node) -> bool:
    """Whether it holds nothing but plain values and whole tensors, which a load can make anew."""
    if isinstance(node, nodes.Instance):
        return is_data(node.state)
    if isinstance(node, nodes.Container):
        return all(map(is_data, node.children.values()))
    return isinstance(node, nodes.Value) or (isinstance(node, Held) and not node.is_sharded and not node.inner)


def _position(level: str, name: str) -> int:
    if not level.isdecimal():
        raise MismatchError(f"{name} is a list here, but was saved with the key {names.unescape(level)!r}")
    return int(level)


def rebuilt(wanted: Wanted, node: nodes.Container, items: dict[Any, Any], within: Within) -> Any:
    live = node.container
    if isinstance(live, Mapping):
        if within is not Within.USER:
            return items if type(live) is dict else _refilled_copy(live, items)
        if not isinstance(live, MutableMapping) and any(item is not live.get(key) for key, item in items.items()):
            raise MismatchError(f"{node.name or 'the state'} is read-only, so its plain values cannot be loaded")
        return in_place(wanted, live, items) if isinstance(live, MutableMapping) else live
    listed = _assemble("list", {str(index): item for index, item in items.items()}, node.name)
    if isinstance(live, tuple):
        return tuple(listed)
    if within is Within.USER:
        return in_place(wanted, live, listed)
    return collections.deque(listed, live.maxlen) if isinstance(live, collections.deque) else listed


def _refilled_copy(live: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Keeps what an OrderedDict or defaultdict has beside its items, such as a state dict's `_metadata`."""
    if not isinstance(live, dict):
        return items
    new = copy.copy(live)
    _refill(new, items)
    return new
