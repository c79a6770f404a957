"""Letting a module's own load hooks bring old entries up to date, before anything is checked or changed.

Where the stored keys are not a module's own, its hooks run on a stand-in for it. They first get empty tensors, which
is enough to rename and drop keys. Only hooks that compute a new tensor get the values of the module's entries.
"""

import bisect
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dcheckpoint import names, torch_private
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats.catalog import Catalog, Computed, StoredTensor
from dcheckpoint.reading import read_box
from dcheckpoint.sharding.box import Box
from dcheckpoint.state import nodes
from dcheckpoint.state.modules import clean_key
from dcheckpoint.weights.renamed import renamed


class _Made(Computed):
    """A tensor that a hook made."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.shape, self.dtype = tensor.detach().cpu(), tuple(tensor.shape), tensor.dtype

    def inputs(self, box: Box) -> Sequence[tuple[StoredTensor, Box]]:
        return ()

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._tensor[box.slices].clone()


def upgraded(catalog: Catalog, node: nodes.Module) -> Catalog:
    """The catalog as the hooks of `node`'s modules leave it, from the outermost inwards."""
    hooked = {name: member for name, member in node.members.items() if torch_private.may_upgrade(member)}
    if not hooked or node.frozen is not None:
        return catalog
    top = node.name + "/"
    own = {top + names.escape(clean_key(key, node.prefixes)): e.name for key, e in node.entries.items()}
    if any(
        name != global_name for name, global_name in own.items()
    ):  # a layout renames them, and hooks know nothing of it
        return catalog
    live = sorted(name for name in own if name not in catalog.values and not name.endswith(torch_private.EXTRA_STATE))
    stored = _keys(catalog, top)
    for name, member in hooked.items():
        prefix = f"{name}." if name else ""
        found, wanted = (_starting(among, top + names.escape(prefix)) for among in (stored, live))
        if found and found != wanted:
            changed = _upgrade(catalog, member, top, prefix, found, set(wanted))
            catalog, stored = changed, stored if changed is catalog else _keys(changed, top)
    return catalog


def _keys(catalog: Catalog, top: str) -> list[str]:
    return sorted(name for name in catalog.tensors if name.startswith(top) and "/" not in name[len(top) :])


def _starting(ordered: list[str], start: str) -> list[str]:
    return ordered[bisect.bisect_left(ordered, start) : bisect.bisect_left(ordered, start + "\U0010ffff")]


def _upgrade(catalog: Catalog, member: nn.Module, top: str, prefix: str, found: list[str], own: set[str]) -> Catalog:
    def run(given: dict[str, torch.Tensor]) -> tuple[dict[str, Any], dict[int, str]]:
        """Give what the hooks leave, and the stored name of each tensor that they did not write to."""
        keyed = {names.unescape(name.removeprefix(top)): tensor for name, tensor in given.items()}
        left = torch_private.after_load_hooks(member, keyed, prefix)
        intact = {id(tensor): name for name, tensor in given.items() if not torch_private.version_of(tensor)}
        return {top + names.escape(key): value for key, value in left.items()}, intact

    tensors, left = {name: catalog.tensors[name] for name in found}, None
    with torch.inference_mode(False), torch.no_grad():
        given = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}
        with contextlib.suppress(Exception):  # it needs values, or fails again with them
            left, intact = run(given)
        if left is None or any(torch.is_tensor(t) and t.is_meta and id(t) not in intact for t in left.values()):
            given = {name: read_box(tensor).clone() for name, tensor in tensors.items()}
            try:
                left, intact = run(given)
            except Exception as error:
                raise MismatchError(f"a load hook of {top}{prefix[:-1]} fails on the stored keys: {error!r}") from error
    # An entry that is stored under its own name meets the hooks in `load_state_dict`, and must not do so twice.
    new = {name: t for name, t in left.items() if name not in tensors and torch.is_tensor(t)}
    moved: dict[str, str | None] = {name: None for name in found if name not in left and name not in own}
    moved |= {intact[id(t)]: name for name, t in new.items() if intact.get(id(t)) in moved}
    if not (new or moved):
        return catalog
    made = {name: tensors[intact[id(t)]] if id(t) in intact else _Made(t) for name, t in new.items()}
    catalog = renamed(catalog, lambda name: moved.get(name, name)) if moved else catalog
    return dataclasses.replace(catalog, tensors=catalog.tensors | made)
