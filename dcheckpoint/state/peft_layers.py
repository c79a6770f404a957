"""What peft's layers say about the parameters below them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dcheckpoint.state.tensors import Held


@dataclass(frozen=True)
class PeftKeys:
    """Clean keys of parameters, by their part in a peft model."""

    active: set[str] = field(default_factory=set)
    """Of an active adapter, which may be frozen from the start, as LoRA-FA's first factor is."""
    inactive: set[str] = field(default_factory=set)
    adapted: set[str] = field(default_factory=set)
    """Of a base layer that has an adapter. Merging and unmerging leave rounding errors in these."""
    merged: set[str] = field(default_factory=set)
    """Those of `adapted` that have an adapter merged into them now."""
    residual: set[str] = field(default_factory=set)
    """Those of `adapted` that PiSSA's randomized SVD rewrote, so that each seed gives other values."""
    replaced: set[str] = field(default_factory=set)
    """Of a layer in whose place `modules_to_save` put a copy."""


def peft_keys(members: Mapping[str, nn.Module], tensors: Mapping[str, Held]) -> PeftKeys:
    """Sort the keys of `tensors`. Those that are outside peft's layers are left out."""
    found = PeftKeys()
    kinds = {kind for kind in set(map(type, members.values())) if hasattr(kind, "adapter_layer_names")}
    if not kinds:
        return found
    layers: dict[str, Any] = {name: member for name, member in members.items() if type(member) in kinds}
    randomized = {
        adapter
        for member in members.values()
        for adapter, config in vars(member).get("peft_config", {}).items()
        if str(getattr(config, "init_lora_weights", "")).startswith("pissa_niter")
    }
    for key in tensors:
        name = key
        while name:
            name = name.rpartition(".")[0]
            if (layer := layers.get(name)) is None:
                continue
            child, _, rest = key[len(name) :].lstrip(".").partition(".")
            if child in layer.adapter_layer_names:
                (found.active if rest.partition(".")[0] in layer.active_adapters else found.inactive).add(key)
            elif child == "original_module":
                found.replaced.add(key)
            elif child == "base_layer":
                found.adapted.add(key)
                if rest == "weight" and any(adapter in getattr(layer, "lora_A", ()) for adapter in randomized):
                    found.residual.add(key)
                if getattr(layer, "merged_adapters", None):
                    found.merged.add(key)
    for keys in (found.adapted, found.merged):  # a merge also changes what is tied to the layer
        tied = {id(tensors[key].tensor) for key in keys}
        keys.update(key for key, held in tensors.items() if id(held.tensor) in tied)
    return found
