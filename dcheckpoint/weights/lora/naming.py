"""From the names in a live peft model to the names in PEFT's adapter files."""

import copy
import dataclasses
import re

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.state.roles import Role
from dcheckpoint.weights.renamed import renamed

PREFIX = "base_model.model."

_IN_FILE = re.compile(rf"[^/]+/{re.escape(PREFIX)}[^/]*lora_(?:A\.weight|embedding_A)")
_LIVE_FACTOR = re.compile(r"([^/]+/)[^/]*lora_(?:A\.([^./]+)\.weight|embedding_A\.([^./]+))")
_LIVE = re.compile(r"\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save)\.([^.]+)(\..+)?$")


def as_adapter(catalog: Catalog) -> Catalog | None:
    """The adapter that `catalog` holds, named as in `adapter_model.safetensors`, or None if it holds none.

    Names keep their top-level key. The frozen base, buffers and everything under other keys are left out. So are
    the frozen adapters of a model that has a trained one.
    """
    candidates = [name for name in catalog.tensors if "lora_" in name]
    factors = {m[0]: (m[1], m[2] or m[3]) for m in map(_LIVE_FACTOR.fullmatch, candidates) if m}
    trained = {owner for name, owner in factors.items() if catalog.tensors[name].role is Role.PARAMETER}
    live = {owner for owner in factors.values() if owner in trained or all(owner[0] != key for key, _ in trained)}
    if not live:
        return catalog if any(map(_IN_FILE.fullmatch, candidates)) else None
    if len(live) > 1:
        raise CheckpointError(
            f"{catalog.url} holds several adapters: {some(sorted(f'{name} in {key}' for key, name in live))}. "
            "Leave out all but one with .renamed()"
        )
    ((key, chosen),) = live
    with_base = any(name.endswith(".base_layer.weight") for name in catalog.tensors)

    def in_file(name: str) -> str | None:
        tensor = catalog.tensors.get(name)
        if tensor is None or not name.startswith(key) or ".original_module." in name:
            return None
        if match := _LIVE.search(name):
            if match[2] != chosen:
                return None
            kind, rest = match[1], match[3] or ""
            ending = {"modules_to_save": rest, "lora_magnitude_vector": f".{kind}"}.get(kind, f".{kind}{rest}")
            name = name[: match.start()] + ending
        elif tensor.role in (Role.FROZEN, Role.BUFFER):
            return None
        elif tensor.role != Role.PARAMETER and with_base and not name.endswith("bias"):
            return None  # the format does not say what was trained, and peft trains no other part of the base
        return key + PREFIX + name.removeprefix(key).removeprefix(PREFIX)

    adapter = renamed(catalog, in_file)
    # peft wants tied tensors under each of their names, so they must not look tied to a writer.
    return dataclasses.replace(adapter, tensors={name: copy.copy(t) for name, t in adapter.tensors.items()})
