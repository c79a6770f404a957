"""Telling plain values from tensors, and from objects that have a state of their own."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from dcheckpoint.errors import CheckpointError
from dcheckpoint.state import forms
from dcheckpoint.state.markers import Parts, PerRank
from dcheckpoint.state.trainable import Trainable
from dcheckpoint.state.values import MAX_DEPTH

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
SEQUENCES = (list, tuple, collections.deque)
_MARKERS = (Parts, PerRank, Trainable)


def is_stateful(obj: Any) -> bool:
    try:
        return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))
    except KeyError:  # a dict that gives its items as attributes
        return False


def is_plain(value: Any, name: str, depth: int) -> bool:
    """Whether `value` is stored as one value. One of an unknown class is, and is refused when it is encoded."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if depth > MAX_DEPTH:
        raise CheckpointError(f"{name} holds more than {MAX_DEPTH} levels, or itself")
    if kind is list or kind is tuple:
        return _are_plain(value, name, depth)
    if kind is dict and _ATOMS.issuperset(map(type, value)):
        return _are_plain(value.values(), name, depth)
    if kind in forms.NAMESPACES:
        value = vars(value)
    elif isinstance(value, (torch.Tensor, *_MARKERS)) or is_stateful(value) or forms.form_of(value):
        return False
    if not isinstance(value, (Mapping, *SEQUENCES)):
        return True
    return _are_plain(value.values() if isinstance(value, Mapping) else value, name, depth)


def _are_plain(items: Iterable[Any], name: str, depth: int) -> bool:
    return _ATOMS.issuperset(map(type, items)) or all(is_plain(item, name, depth + 1) for item in items)
