"""Telling plain values from tensors, and from objects that have a state of their own."""

import collections
from collections.abc import Mapping
from typing import Any

import torch

from dcheckpoint.errors import CheckpointError
from dcheckpoint.state.markers import Parts, PerRank
from dcheckpoint.state.trainable import Trainable
from dcheckpoint.state.values import MAX_DEPTH

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
SEQUENCES = (list, tuple, collections.deque)
_MARKERS = (Parts, PerRank, Trainable)


def is_stateful(obj: Any) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))


def is_plain(value: Any, name: str, depth: int) -> bool:
    if type(value) in _ATOMS:
        return True
    if depth > MAX_DEPTH:
        raise CheckpointError(f"{name} holds more than {MAX_DEPTH} levels, or itself")
    if isinstance(value, (torch.Tensor, *_MARKERS)) or is_stateful(value):
        return False
    if not isinstance(value, (Mapping, *SEQUENCES)):
        return True
    items = value.values() if isinstance(value, Mapping) else value
    return set(map(type, items)) <= _ATOMS or all(is_plain(item, name, depth + 1) for item in items)
