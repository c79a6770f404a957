"""Which frozen parameters of a `Trainable` are its base, and which have to be saved all the same."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dcheckpoint import torch_private
from dcheckpoint.state import samples
from dcheckpoint.state.peft_layers import PeftKeys, peft_keys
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

    def look(self, tensors: Mapping[str, Held], cuts: Cuts, peft: PeftKeys) -> dict[str, Sample]:
        """Sample the parameters that are not merged, and count those that changed as trained."""
        plain = {key: held for key, held in tensors.items() if samples.can_sample(held) and key not in peft.merged}
        found = dict(zip(plain, samples.take(list(plain.values()), cuts), strict=True))
        for key, sample in found.items():
            tensor, cut = plain[key].tensor, sample.cut
            now = (id(tensor), torch_private.writes_to(tensor), cut.shape, cut.local, sample.spread)
            before = self._seen.setdefault(key, now)
            if before == now or (key in peft.adapted and _is_only_rounded(before, now, tensor.dtype)):
                continue  # the earlier look stays, so that small changes add up
            self._seen[key] = now
            if _has_changed(before, now):
                self.trained.add(key)
        return found


def _is_only_rounded(before: tuple[Any, ...], now: tuple[Any, ...], dtype: torch.dtype) -> bool:
    """Whether merging an adapter and unmerging it explains the difference."""
    old, new = np.frombuffer(before[-1], np.float32), np.frombuffer(now[-1], np.float32)
    return before[:-1] == now[:-1] and samples.are_near(old, new, max(2 * torch.finfo(dtype).eps, 1e-5), old)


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


class Division(NamedTuple):
    """The frozen parameters of a `Trainable`, by what a save does with them."""

    trained: list[str]
    """Saved as parameters, since a base would not give them back."""
    untrained: list[str]
    """Saved as frozen: the inactive adapters and residual weights, which another seed would not give back."""
    base: dict[str, Sample]
    """The samples for the fingerprint."""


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

    @cached_property
    def peft(self) -> PeftKeys:
        return peft_keys(self.members, self.tensors)

    def divide(self, cuts: Cuts) -> Division:
        history, peft = History(self.members[""]), self.peft
        found = history.look(self.tensors, cuts, peft)
        kept = {id(p.held.tensor) for node in self.optimizers for group in node.groups for p in group if p.states}
        for key, held in self.tensors.items():
            has_gradient = isinstance(held.tensor, nn.Parameter) and held.tensor.grad is not None
            if has_gradient or key in history.trained or key in peft.active:
                kept.add(id(held.tensor))
        trained = [key for key, held in self.tensors.items() if id(held.tensor) in kept]
        random = peft.inactive | peft.residual
        untrained = [key for key, held in self.tensors.items() if key in random and id(held.tensor) not in kept]
        for key in (*trained, *peft.inactive, *peft.replaced):
            found.pop(key, None)
        return Division(trained, untrained, found)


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
