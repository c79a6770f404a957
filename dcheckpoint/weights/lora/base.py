"""A base checkpoint as an adapter sees it: the names of a live model, with its ties."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property

import torch

from dcheckpoint import names
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.reading import read_box
from dcheckpoint.sharding.box import Box, slabs
from dcheckpoint.sizes import MIB
from dcheckpoint.weights.derived import with_tensors
from dcheckpoint.weights.side_files import read_json

_HEAD = "lm_head.weight"
_WITH_HEAD = re.compile("CausalLM|LMHead|ConditionalGeneration")
_EMBEDDINGS = tuple(f"{name}.weight" for name in ("embed_tokens", "wte", "word_embeddings", "shared"))


class Base:
    """`base[name]` takes the adapter's names. Setting a tensor sets those that are tied to it, as merging does."""

    def __init__(self, catalog: Catalog, weights: Collection[str], touched: Collection[str]) -> None:
        """`weights` are the names that the adapter has factors for, and `touched` all that it changes."""
        self._catalog, self._tensors, self._changed = catalog, dict(catalog.tensors), set[str]()
        self._key, self._dropped, self._added = _placement(catalog, weights)
        self._ties: dict[int, list[str]] = {}
        self._left_out: tuple[str, str] | None = None
        if any(name.endswith((_HEAD, *_EMBEDDINGS)) for name in touched):
            self._tie_head(next((name for name in touched if name.endswith(_HEAD)), None))
        for name, tensor in self._tensors.items():
            self._ties.setdefault(id(tensor), []).append(name)

    def stored_name(self, name: str) -> str:
        return self._key + self._added + name.removeprefix(self._dropped)

    def get(self, name: str) -> StoredTensor | None:
        return self._tensors.get(self.stored_name(name))

    def set(self, name: str, tensor: StoredTensor, untie: bool = False) -> None:
        stored, old = self.stored_name(name), self.get(name)
        twins = self._ties.pop(id(old), [stored])
        if untie and len(twins) > 1:
            self._ties[id(old)], twins = [twin for twin in twins if twin != stored], [stored]
        self._ties.setdefault(id(tensor), []).extend(twins)
        self._tensors.update(dict.fromkeys(twins, tensor))
        self._changed.update(twins)

    def is_tied(self, name: str) -> bool:
        return len(self._ties.get(id(self.get(name)), ())) > 1

    def is_among_transposed(self, name: str) -> bool:
        """Whether a layer beside this one shows by its bias that its weight is [inputs, outputs]."""
        return self.stored_name(name).rsplit(".", 2)[0] in self._with_transposed

    def catalog(self) -> Catalog:
        tensors = dict(self._tensors)
        if self._left_out and tensors[self._left_out[0]] is tensors[self._left_out[1]]:
            del tensors[self._left_out[0]]
        return with_tensors(self._catalog, tensors, self._catalog.optional - self._changed)

    @cached_property
    def _with_transposed(self) -> frozenset[str]:
        tensors = self._catalog.tensors
        return frozenset(
            name.rsplit(".", 2)[0]
            for name, bias in tensors.items()
            if name.endswith(".bias")
            and (weight := tensors.get(name.removesuffix("bias") + "weight"))
            and weight.shape[1:] == bias.shape != weight.shape[:1]
        )

    def _tie_head(self, touched: str | None) -> None:
        """Published models leave out a head that is tied to the embedding, or hold it as a second copy."""
        found = {id(t): name for name, t in self._tensors.items() if name.endswith(_EMBEDDINGS)}
        if len(found) != 1 or not self._catalog.weights_only:
            return
        (embedding,) = found.values()
        config = read_json(self._catalog.store, "config.json") or {}
        head = self.stored_name(touched or _HEAD)
        tied, stored = config.get("tie_word_embeddings"), self._tensors.get(head)
        if stored is None and tied is not False and (touched or _WITH_HEAD.search(str(config.get("architectures")))):
            self._left_out = head, embedding
        elif not (stored and tied and _equal(stored, self._tensors[embedding])):
            return
        self._tensors[head] = self._tensors[embedding]


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first is second or (
        (first.shape, first.dtype) == (second.shape, second.dtype)
        and all(torch.equal(read_box(first, box), read_box(second, box)) for box in slabs(Box.whole(first.shape), MIB))
    )


def _placement(catalog: Catalog, weights: Collection[str]) -> tuple[str, str, str]:
    """The model's top-level key, and a first level to drop from or add to the adapter's names.

    A published model may lack its base-model prefix, and an adapter may have been trained without it.
    """
    keys = {names.top_key(name) + "/" for name in catalog.tensors}
    holders = [key for key in sorted(keys) if any(key + name in catalog.tensors for name in weights)]
    if len(holders) > 1 and "model/" not in holders:
        raise MismatchError(f"the adapter fits each of {', '.join(holders)}. Leave out all but one with .renamed()")
    if holders or not catalog.weights_only:
        return holders[0] if len(holders) == 1 else "model/", "", ""
    shifts = [(level + ".", "") for level in sorted({name.partition(".")[0] for name in weights})]
    shifts += [("", level + ".") for level in sorted({n.partition("/")[2].partition(".")[0] for n in catalog.tensors})]
    hits = Counter(
        (dropped, added)
        for dropped, added in shifts
        for name in weights
        if f"model/{added}{name.removeprefix(dropped)}" in catalog.tensors
    )
    fitting = [shift for shift, count in hits.items() if count == max(hits.values())]
    return "model/", *(fitting[0] if len(fitting) == 1 else ("", ""))
