"""Mixtures of experts: where redundant experts go, and experts stored one by one as fused tensors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dcheckpoint import dtypes
from dcheckpoint.errors import CheckpointError, MismatchError
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.sharding.box import Box
from dcheckpoint.weights.assembled import Part, assembled
from dcheckpoint.weights.derived import add_new, with_tensors
from dcheckpoint.weights.renamed import renamed

_Sources = Mapping[str, tuple[str, ...]]
"""For each fused tensor, the modules of one expert whose rows it joins."""

_MIXTRAL: _Sources = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_QWEN: _Sources = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

# The model types whose published form transformers 5 fuses as it loads.
_MIXTRAL_TYPES = ("minimax", "minimax_m2", "mixtral", "phimoe")
_QWEN_TYPES = (
    *("afmoe", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe", "exaone_moe"),
    *("flex_olmo", "glm4_moe", "glm4_moe_lite", "hunyuan_v1_moe", "jamba", "longcat_flash", "olmoe", "qwen2_moe"),
    *("qwen3_moe", "qwen3_next", "solar_open"),
)

_SINGLE = re.compile(r"(.*[./]experts)\.(\d{1,9})\.(w[123]|gate_proj|up_proj|down_proj)\.weight")
_FUSED = re.compile(r"(.*[./]experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class ExpertTable:
    """Which logical expert each physical slot holds. The tensors are int32."""

    physical_to_logical: torch.Tensor
    logical_to_physical: torch.Tensor
    """[experts, spare slots + 1]: each expert's slots in rising order, padded with -1."""
    replicas: torch.Tensor
    """How many slots hold each expert."""
    ranks: int

    def of_rank(self, rank: int) -> list[int]:
        """The logical experts that a rank holds, as `Layout(indices=...)` takes them."""
        if not 0 <= rank < self.ranks:
            raise CheckpointError(f"the table is for ranks 0 to {self.ranks - 1}, not for rank {rank}")
        return self.physical_to_logical.view(self.ranks, -1)[rank].tolist()


def expert_table(experts: int, slots: int, ranks: int, nodes: int = 1) -> ExpertTable:
    """The default placement of `experts` logical experts in `slots` physical slots, as rtp-llm makes it.

    If the spare slots divide evenly, each rank also holds the first experts of the next rank on its
    node. Otherwise the last slots repeat the first experts.
    """
    if not all(isinstance(count, int) and count > 0 for count in (experts, slots, ranks, nodes)):
        raise CheckpointError(f"expert_table takes positive integers, not {experts}, {slots}, {ranks} and {nodes}")
    spare = slots - experts
    if not 0 <= spare <= experts:
        raise CheckpointError(f"{experts} experts need between {experts} and {2 * experts} slots, not {slots}")
    if slots % ranks or ranks % nodes:
        raise CheckpointError(f"{slots} slots do not divide evenly over {ranks} ranks on {nodes} nodes")
    if spare % ranks:
        table = [*range(experts), *range(spare)]
    else:
        each, on_node, table = experts // ranks, ranks // nodes, []
        for rank in range(ranks):
            following = (rank + 1) % on_node + rank // on_node * on_node
            table += range(rank * each, (rank + 1) * each)
            table += range(following * each, following * each + spare // ranks)
    held: list[list[int]] = [[] for _ in range(experts)]
    for slot, expert in enumerate(table):
        held[expert].append(slot)
    lists = table, [row + [-1] * (spare + 1 - len(row)) for row in held], [len(row) for row in held]
    forward, inverse, replicas = (torch.tensor(values, dtype=torch.int32, device="cpu") for values in lists)
    return ExpertTable(forward, inverse, replicas, ranks)


def fused(catalog: Catalog, wanted: Collection[str]) -> Catalog:
    """`catalog` with its experts fused as in transformers 5, if `wanted` names such a tensor that it lacks.

    Every layer is fused, wanted or not, so that pipeline stages see the same names.
    """
    lacking = [n for n in wanted if n.endswith("_proj") and n not in catalog.tensors and _FUSED.fullmatch(n)]
    if not lacking:
        return catalog
    if any(".mlp.experts." in name for name in lacking):
        router = ".mlp.router." if any(".mlp.router." in name for name in wanted) else ".mlp.gate."
        catalog = _replaced(catalog, {".block_sparse_moe.gate.": router, ".block_sparse_moe.": ".mlp."})
    layers: dict[str, dict[tuple[int, str], str]] = {}
    for name in catalog.tensors:
        if ".weight" in name and (match := _SINGLE.fullmatch(name)):
            layers.setdefault(match[1], {})[int(match[2]), match[3]] = name
    if not layers:
        return catalog
    tensors = dict(catalog.tensors)
    for layer, found in layers.items():
        count = 1 + max(number for number, _ in found)
        sources = _MIXTRAL if any(module == "w2" for _, module in found) else _QWEN
        add_new(tensors, {f"{layer}.{key}": _fuse(tensors, layer, count, modules) for key, modules in sources.items()})
    return with_tensors(catalog, tensors)


def _fuse(tensors: dict[str, StoredTensor], layer: str, count: int, modules: tuple[str, ...]) -> StoredTensor:
    """Takes the experts' weights out of `tensors`, and gives them as one tensor."""
    parts: list[Part] = []
    for number in range(count):
        for position, module in enumerate(modules):
            name = f"{layer}.{number}.{module}.weight"
            if name not in tensors:
                raise MismatchError(f"the {count} experts of {layer} cannot be fused: the checkpoint lacks {name}")
            source = tensors.pop(name)
            like = parts[0].source if parts else source
            if len(source.shape) != 2 or (source.shape, source.dtype) != (like.shape, like.dtype):
                raise MismatchError(
                    f"the experts of {layer} cannot be fused: they must be matrices of one shape and dtype, and "
                    f"{name} is {dtypes.label(source.dtype)} {list(source.shape)} where the first is "
                    f"{dtypes.label(like.dtype)} {list(like.shape)}"
                )
            rows, columns = source.shape
            parts.append(Part(source, Box.whole(source.shape), Box((number, position * rows, 0), (1, rows, columns))))
    return assembled((count, len(modules) * rows, columns), parts)


def unfused(catalog: Catalog, config: Mapping[str, Any] | None) -> Catalog:
    """`catalog` with fused experts one by one, if that is how models of the `config`'s type are published."""
    kind = (config or {}).get("model_type")
    if kind not in _MIXTRAL_TYPES + _QWEN_TYPES:
        return catalog
    found = [match for name in catalog.tensors if (match := _FUSED.fullmatch(name))]
    # A packed tensor's scales are fused too, and have to stay like it.
    if not found or any(catalog.tensors[match[0]].never_cast for match in found):
        return catalog
    tensors = dict(catalog.tensors)
    for name, layer, key in (match.group(0, 1, 2) for match in found):
        source, modules = tensors.pop(name), (_MIXTRAL if kind in _MIXTRAL_TYPES else _QWEN)[key]
        if len(source.shape) != 3 or source.shape[1] % len(modules):
            raise MismatchError(f"{name} has the shape {list(source.shape)}, which is not that of {kind} experts")
        shape = (source.shape[1] // len(modules), source.shape[2])
        for number in range(source.shape[0]):
            for position, module in enumerate(modules):
                part = Part(source, Box((number, position * shape[0], 0), (1, *shape)), Box.whole(shape))
                add_new(tensors, {f"{layer}.{number}.{module}.weight": assembled(shape, [part])})
    catalog = with_tensors(catalog, tensors)
    if kind in _MIXTRAL_TYPES:
        return _replaced(catalog, {".mlp.router.": ".block_sparse_moe.gate.", ".mlp.": ".block_sparse_moe."})
    return catalog


def _replaced(catalog: Catalog, parts: Mapping[str, str]) -> Catalog:
    """`catalog` with the first of `parts` that a name holds replaced."""
    if not any(old in name for name in catalog.tensors for old in parts):
        return catalog
    return renamed(catalog, lambda name: next((name.replace(*part) for part in parts.items() if part[0] in name), name))
