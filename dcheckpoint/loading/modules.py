"""Matching a module to a checkpoint."""

import copy
import inspect
from typing import Any

from dcheckpoint import names, torch_private
from dcheckpoint.loading.adapters import match_frozen
from dcheckpoint.loading.placing import Placing
from dcheckpoint.loading.published import declared_ties
from dcheckpoint.loading.subclasses import match_subclass
from dcheckpoint.loading.trees import Match, Within, create
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import modules, nodes
from dcheckpoint.state.frozen import forget_values
from dcheckpoint.state.tensors import Held

_OBSERVED = ("min_val", "max_val", "scale", "zero_point")


def match_module(wanted: Wanted, node: nodes.Module, placing: Placing, match: Match) -> None:
    stored, absent = wanted.stored, []
    if node.frozen is not None:
        match_frozen(wanted, node, node.frozen)
    placing.allocate(node)
    replaced: dict[str, Any] = {}
    filled: set[int] = set()
    for key, entry in node.entries.items():
        if key in node.extra or not isinstance(entry, Held):
            replaced[key] = match(entry, Within.OBJECT)
        elif wanted.ignored(entry.name):
            continue
        elif entry.inner is not None:
            match_subclass(wanted, entry)
        elif (found := stored.tensor(entry.name)) is not None:
            if (
                found.shape != entry.shape
                and _is_resized_by_its_module(node, key, entry)
                and not placing.is_empty(entry)
            ):
                replaced[key] = wanted.create(entry.name, found, entry.local.device)
                wanted.replaced.add(entry.name)
            else:
                wanted.want(entry.name, found, entry)
            filled.add(id(entry.tensor))
        else:
            absent.append((key, entry))
    ties = declared_ties(node) if absent else {}
    for key, entry in absent:
        if id(entry.tensor) in filled or wanted.target_of(entry) is not None:
            continue  # it is tied to a tensor that is stored
        twin = ties.get(entry.name)
        if twin is not None and (found := stored.tensor(twin)) is not None:
            if not placing.tie(node, key, twin):
                wanted.want(twin, found, entry, placed_as=entry.name)
        elif entry.name + names.SUBCLASS in stored.catalog.values:
            create(wanted, entry.name)  # which says why it cannot be
        else:
            if placing.is_empty(entry):
                wanted.required.append(entry.name)
            wanted.lack(entry.name)
    placing.finish(node, wanted)
    if replaced or _needs_load_state_dict(node):
        wanted.finish_with(lambda: load_state_dict(node, replaced), node.is_fsdp1)
    wanted.finishers.append(lambda: list(map(forget_values, node.members.values())))


def _is_resized_by_its_module(node: nodes.Module, key: str, entry: Held) -> bool:
    """The statistics of quantization-aware training get their shapes from the first batch, or from a load."""
    owner, _, leaf = modules.clean_key(key, node.prefixes).rpartition(".")
    observers = (
        torch_private.imported("torch.ao.quantization.observer", "UniformQuantizationObserverBase"),
        torch_private.imported("torch.ao.quantization.fake_quantize", "FakeQuantize"),
    )
    return leaf in _OBSERVED and not entry.is_sharded and isinstance(node.members.get(owner), observers)


def _needs_load_state_dict(node: nodes.Module) -> bool:
    """Whether filling the tensors of the state dict may not be all that loading means to this module."""
    members = node.members.values()
    return (
        node.has_copies
        or any(map(torch_private.loads_its_own_way, set(map(type, members))))
        or any(map(torch_private.has_load_hooks, members))
    )


def load_state_dict(node: nodes.Module, replaced: dict[str, Any]) -> None:
    state = copy.copy(node.state)
    state.update(replaced)
    # FSDP1, and a method that cannot be told to leave keys alone, get the base's own tensors back.
    lenient = not node.is_fsdp1 and "strict" in inspect.signature(node.module.load_state_dict).parameters
    base = state.keys() - node.entries.keys() if lenient else ()
    for key in base:
        del state[key]
    with modules.sharded_state(node.module, node.is_fsdp1):
        node.module.load_state_dict(state, **{"strict": False} if base else {})
