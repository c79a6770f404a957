"""Matching wrapper subclasses, and making those that an optimizer keeps as states."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from dcheckpoint import names
from dcheckpoint.errors import MismatchError
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.sharding.box import strides_of
from dcheckpoint.state.tensors import Held, Recipe


def match_subclass(wanted: Wanted, outer: Held, stored_as: str = "") -> None:
    """Load the tensors inside a wrapper subclass, if it is the kind that was saved."""
    stored, name = wanted.stored, stored_as or outer.name
    note = stored.catalog.values.get(name + names.SUBCLASS)
    if (note and note.read()) != outer.meaning and stored.has(name):
        saved = note.read() if note else "a plain tensor"
        raise MismatchError(f"{name} was saved as {saved}, and is {outer.meaning or 'a plain tensor'} here")
    for inner in outer.inner or ():
        entry = name + inner.name.removeprefix(outer.name)
        if inner.inner is not None:
            match_subclass(wanted, inner, entry)
        elif (found := stored.tensor(entry)) is None:
            wanted.lack(entry)
        elif stored.differs(entry) and inner.anchor is not None and not wanted.same_anchor(entry, inner.anchor):
            raise other_boxes(entry, outer.name)
        else:
            wanted.want(entry, found, inner)


def other_boxes(name: str, parameter: str) -> MismatchError:
    return MismatchError(
        f"{name} is not shaped like {parameter}, so it cannot be resharded, and this rank holds another part of that "
        "than the rank that saved it. Load under the saved layout, or leave it out with ignore=..."
    )


def empty_state(wanted: Wanted, name: str, like: Held, optimizers: Sequence[object]) -> torch.Tensor | None:
    """An unfilled local wrapper of the kind that was saved as a state of `like`. None if none can be made.

    Nothing is imported, and the class has to come from the package of the live optimizer or parameter.
    """
    note = wanted.own_note(name + names.RECIPE)
    if note is None:
        return None
    recipe = Recipe(*note)
    kind: Any = getattr(sys.modules.get(recipe.module), "__dict__", {}).get(recipe.kind)
    homes = [type(like.local), *(base for optimizer in optimizers for base in type(optimizer).__mro__)]
    packages = set(map(_package, homes)) - {"torch", "builtins"}
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor) and _package(kind) in packages):
        return None
    if recipe.cut != wanted.cuts.of(like).fingerprint():
        raise other_boxes(name, like.name)
    device, shape = like.local.device, like.local.shape
    inner = {key: torch.empty(size, dtype=dtype, device=device) for key, (size, dtype) in recipe.inner.items()}
    return kind.__tensor_unflatten__(inner, recipe.context, shape, strides_of(shape))  # type: ignore[attr-defined]


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
