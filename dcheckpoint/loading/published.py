"""The liberties that published models take with names: a missing prefix, omitted twins and stale entries."""

import re
from collections.abc import Collection, Sequence

from dcheckpoint import torch_private
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.loading.upgrades import upgraded
from dcheckpoint.state import nodes
from dcheckpoint.weights.experts import fused
from dcheckpoint.weights.renamed import renamed
from dcheckpoint.weights.transformers_names import as_named_by
from dcheckpoint.weights.wrappers import unwrapped

_OLD_NORM = re.compile(r"(?<=LayerNorm\.)(gamma|beta)$")


def fitted(catalog: Catalog, modules: Sequence[nodes.Module], live: Collection[str]) -> Catalog:
    """The catalog under the names that the `live` tensors have, where it is plain what those stand for."""
    if not all(name in catalog.tensors for name in live):
        catalog = _respelled(_under_its_module(catalog, modules, live), modules, live)
    for node in modules:
        catalog = upgraded(catalog, node)
    return catalog


def _under_its_module(catalog: Catalog, modules: Sequence[nodes.Module], live: Collection[str]) -> Catalog:
    """Move a state dict that was saved as the whole state below the one module that has nothing stored."""
    tops = {node.name + "/" for node in modules}
    lacking = [top for top in tops if not any(name.startswith(top) for name in catalog.tensors)]
    if len(lacking) != 1:
        return catalog

    def moved(name: str) -> str:
        is_weight = name in catalog.tensors and "/" not in name and name not in live
        return lacking[0] + name if is_weight or name.partition("/")[0].endswith(torch_private.EXTRA_STATE) else name

    below = unwrapped(renamed(catalog, moved), lacking[0], live)
    return below if any(name in live and name.startswith(lacking[0]) for name in below.tensors) else catalog


def _respelled(catalog: Catalog, modules: Sequence[nodes.Module], live: Collection[str]) -> Catalog:
    for node in modules:
        catalog = unwrapped(catalog, node.name + "/", live)
    catalog = fused(catalog, live)
    if catalog.weights_only:
        for node in modules:
            top, prefixed = node.name + "/", _with_prefix(catalog, node, live)
            stored, own = ({name for name in among if name.startswith(top)} for among in (prefixed.tensors, live))
            if stored - own and own - stored:
                prefixed = _with_prefix(as_named_by(catalog, node.members[""], top, live), node, live)
            catalog = prefixed
        if any(name.endswith("LayerNorm.weight") and name not in catalog.tensors for name in live):
            catalog = renamed(catalog, lambda n: _OLD_NORM.sub(lambda m: "weight" if m[0] == "gamma" else "bias", n))
    return catalog


def _with_prefix(catalog: Catalog, node: nodes.Module, live: Collection[str]) -> Catalog:
    top = node.name + "/"
    stored = [name.removeprefix(top) for name in catalog.tensors if name.startswith(top)]
    own = {name.removeprefix(top) for name in live if name.startswith(top)}
    declared = getattr(node.members[""], "base_model_prefix", None)
    for base in [declared] if declared else sorted({key.partition(".")[0] for key in own}):
        prefix = f"{base}."
        in_file, in_model = (any(key.startswith(prefix) for key in keys) for keys in (stored, own))
        if in_model and not in_file and any(prefix + key in own for key in stored):
            return renamed(catalog, lambda name, p=prefix: name if name in live else name.replace(top, top + p, 1))  # type: ignore[misc]
        if in_file and not in_model and any(key.removeprefix(prefix) in own - {key} for key in stored):
            return renamed(catalog, lambda name, p=prefix: name.replace(top + p, top, 1))  # type: ignore[misc]
    return catalog


def declared_ties(node: nodes.Module) -> dict[str, str]:
    """For each weight that a transformers model says is tied, the name of its twin."""
    ties = getattr(node.members[""], "all_tied_weights_keys", None)
    if not isinstance(ties, dict):
        return {}
    pairs = [(f"{node.name}/{one}", f"{node.name}/{other}") for one, other in ties.items()]
    return {other: one for one, other in pairs} | dict(pairs)


def stale(left: Collection[str], modules: Sequence[nodes.Module]) -> set[str]:
    """Those of the entries `left` that the live models no longer keep in their state, or say they ignore."""
    found = set()
    for node in modules:
        top, patterns, buffers = node.name + "/", set(), set()
        for name, member in node.members.items():
            patterns |= set(getattr(member, "_keys_to_ignore_on_load_unexpected", None) or ())
            for leaf in torch_private.transient_buffers(member):
                buffers.add(f"{name}.{leaf}".lstrip("."))
                # transformers moved this table from each layer to the model.
                if name.endswith("rotary_emb") and leaf == "inv_freq":
                    patterns.add(r"rotary_emb\.inv_freq$")
        for name in left:
            key = name.removeprefix(top)
            if key != name and (key in buffers or any(re.search(pattern, key) for pattern in patterns)):
                found.add(name)
    return found
