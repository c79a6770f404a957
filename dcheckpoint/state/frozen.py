"""Which frozen parameters of a `Trainable` are its base, and which have to be saved all the same."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from dcheckpoint import torch_private
from dcheckpoint.state import samples
from dcheckpoint.state.samples import Sample
from dcheckpoint.state.tensors import Cuts, Held

if TYPE_CHECKING:
    from dcheckpoint.state.optimizers import Optimizer

BASE = "/%base"
"""`MODULE/%base`: the fingerprint of the parameters that `Trainable` left out."""

_HISTORY = "_dcheckpoint_history"


class History:
    """What is known of a module's parameters, by clean key. The module holds it, so it outlives any one marker."""

    def __init__(self, module: nn.Module) -> None:
        # Built-in types only, so that a pickle of the module needs nothing of ours.
        self.is_new = _HISTORY not in vars(module)
        self.trained: set[str]
        self._seen: dict[str, tuple[Any, ...]]
        self.trained, self._seen = vars(module).setdefault(_HISTORY, (set(), {}))

    def look(self, tensors: Mapping[str, Held], cuts: Cuts) -> dict[str, Sample]:
        """Sample the parameters, and count those that changed since the last look as trained."""
        plain = {key: held for key, held in tensors.items() if samples.can_sample(held)}
        found = dict(zip(plain, samples.take(list(plain.values()), cuts), strict=True))
        for key, sample in found.items():
            tensor, cut = plain[key].tensor, sample.cut
            now = (id(tensor), torch_private.writes_to(tensor), cut.shape, cut.local, sample.spread)
            before, self._seen[key] = self._seen.get(key, now), now
            if before != now and _has_changed(before, now):
                self.trained.add(key)
        return found


def _has_changed(before: tuple[Any, ...], now: tuple[Any, ...]) -> bool:
    """Sharding a parameter or casting it is no change. A write through `.data` shows only in the elements."""
    (identity, writes, shape, local, old), (new_identity, new_writes, new_shape, new_local, new) = before, now
    if shape != new_shape or (identity == new_identity and writes != new_writes):
        return True
    return local == new_local and not samples.are_alike(np.frombuffer(old, np.float32), np.frombuffer(new, np.float32))


def forget_values(module: nn.Module) -> None:
    """After a load, what the parameters hold is no longer a sign of training."""
    if _HISTORY in vars(module):
        vars(module)[_HISTORY][1].clear()


@dataclass(frozen=True)
class Frozen:
    """The frozen parameters of a `Trainable`, by clean key. They have names, but are not among the entries."""

    members: dict[str, nn.Module]
    optimizers: "Sequence[Optimizer]"
    """Those of the state, once the walk has ended."""
    trainable: list[str] = field(default_factory=list)
    """The keys of the other parameters."""
    tensors: dict[str, Held] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    """The key of each in the module's state dict."""

    def divide(self, cuts: Cuts) -> tuple[list[str], dict[str, Sample]]:
        """Give the keys of those that a base would not give back, and samples of the others."""
        history = History(self.members[""])
        found = history.look(self.tensors, cuts)
        kept = {id(p.held.tensor) for node in self.optimizers for group in node.groups for p in group if p.states}
        kept.update(map(id, _adapter_parameters(self.members)))
        for key, held in self.tensors.items():
            if key in history.trained or (isinstance(held.tensor, nn.Parameter) and held.tensor.grad is not None):
                kept.add(id(held.tensor))
        keys = [key for key, held in self.tensors.items() if id(held.tensor) in kept]
        for key in keys:
            found.pop(key, None)
        return keys, found


def _adapter_parameters(members: dict[str, nn.Module]) -> Iterator[nn.Parameter]:
    """The parameters of peft's active adapters, which may be frozen from the start, as LoRA-FA's first factor is."""
    layers = {kind for kind in set(map(type, members.values())) if hasattr(kind, "adapter_layer_names")}
    layer: Any
    for layer in (member for member in members.values() if type(member) in layers) if layers else ():
        children = torch_private.children_of(layer)
        for holder in filter(None, map(children.get, layer.adapter_layer_names)):
            for adapter in layer.active_adapters:
                part = torch_private.children_of(holder).get(adapter)
                own: Any = torch_private.own_tensor(holder, adapter)
                yield from [own] if part is None else part.parameters()


def grown_embeddings(members: dict[str, nn.Module]) -> set[str]:
    """The keys of the embeddings and heads of a transformers model whose vocabulary grew after it was built."""
    layers = set()
    models: list[Any] = [member for member in members.values() if hasattr(type(member), "resize_token_embeddings")]
    for model in models:
        try:
            embedding = model.get_input_embeddings()
        except NotImplementedError:
            continue
        sizes = [size for size in _first_vocabularies(model) if isinstance(size, int)]
        if sizes and len(getattr(embedding, "weight", ())) > min(sizes):
            heads = [each.get_output_embeddings() for each in models]
            layers |= {id(part) for layer in filter(None, [embedding, *heads]) for part in layer.modules()}
    return {f"{name}.{leaf}" for name, part in members.items() if id(part) in layers for leaf in ("weight", "bias")}


def _first_vocabularies(model: Any) -> Iterator[Any]:
    """A resize updates the config in memory, but neither an inner model's own record nor the config's file."""
    yield vars(model).get("vocab_size")
    if source := getattr(model, "name_or_path", ""):
        from huggingface_hub import try_to_load_from_cache  # transformers needs it

        try:
            file = Path(source, "config.json")
            config = json.loads(
                Path(file if file.exists() else str(try_to_load_from_cache(source, file.name))).read_bytes()
            )
        except (OSError, ValueError):
            return
        yield (config.get("text_config") or config).get("vocab_size")
