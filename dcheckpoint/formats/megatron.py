"""Megatron-LM's `mp_rank_TT[_PPP]` folders: the weights, and the run's settings."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats import torch_file
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.parallel import (
    REPLICA,
    Cut,
    Splits,
    State,
    join_ranks,
    merge_stages,
    ranks_to_read,
    with_hints,
)
from dcheckpoint.formats.source import Folder
from dcheckpoint.formats.trees import MODEL, Entries, in_model

FORMAT = "megatron"

_FILE = "model_optim_rng.pt"
_RANK = re.compile(r"mp_rank_(\d+)(?:_(\d+))?(_\d+)?")
_CHUNK = re.compile(r"model\d*")
_OF_ONE_RANK = frozenset({"optimizer", "rng_state", "rerun_state_machine"})

_HEAD_COPY = "word_embeddings_for_head.weight"
_VOCABULARY = re.compile(r"(.*\.)?((word_embeddings(_for_head)?|output_layer)\.(weight|bias)|lm_head\.bias)")
_QKV = re.compile(r".*\.(query_key_value|key_value)\.(weight|bias)")
_ATTENTION_IN = re.compile(r".*\.(query|linear_qkv|linear_q|linear_kv)\.(weight|bias)")
_MLP_IN = re.compile(r".*\.(dense_h_to_4h|linear_fc1)\.(weight|bias)")
_BY_INPUT = re.compile(r".*(attention\.dense|\.dense_4h_to_h|\.linear_proj|\.linear_fc2)\.(weight|bias)")
_WHOLE = re.compile(r".*(norm[._](weight|bias)|(position|tokentype)_embeddings\.weight|_extra_state)")


def catalog_of(folder: Folder, tp_rank: int | None, splits: Splits) -> Catalog:
    places = [match for match in map(_RANK.fullmatch, folder.folders) if match]
    first_name = next((match[0] for match in places if int(match[1]) == tp_rank), places[0][0])
    first = torch_file.load(folder.file(f"{first_name}/{_FILE}"))
    args = getattr(first.get("args"), "state", None) or {}
    if any(match[3] for match in places) or (args.get("expert_model_parallel_size") or 1) > 1:
        raise CheckpointError(f"{folder.url} was saved with expert parallelism, which is not read")
    tp = max(1 + max(int(match[1]) for match in places), args.get("tensor_model_parallel_size") or 1)
    pp = max(1 + max(int(match[2] or 0) for match in places), args.get("pipeline_model_parallel_size") or 1)
    staged = pp > 1 or any(match[2] for match in places)

    def load(place: tuple[int, int]) -> Any:
        name = f"mp_rank_{place[0]:02}" + (f"_{place[1]:03}" if staged else "")
        return first if name == first_name else torch_file.load(folder.file(f"{name}/{_FILE}"))

    wanted = ranks_to_read(tp, tp_rank, folder.url)
    # A rank beyond the folders that exist is missing, whatever degree the file claims.
    grid = [(t, p) for t in wanted[: len(places) + 1] for p in range(min(pp, len(places) + 1))]
    loaded = folder.each(grid, load)
    ranks = [merge_stages(_chunks(loaded[n * pp : (n + 1) * pp]), folder.url) for n in range(len(wanted))]
    rule = partial(_cut_of, bool(args.get("swiglu")), first.get("checkpoint_version") or 0)
    model = join_ranks(ranks, with_hints(rule, splits, ranks), folder.url)
    for key, node in model.items():
        if isinstance(node, StoredTensor) and _VOCABULARY.fullmatch(key) and len(wanted) == tp:
            node.padded = True
    entries = Entries(folder.store)
    entries.add(MODEL, model)
    entries.add_all({k: v for k, v in first.items() if k not in _OF_ONE_RANK and not _CHUNK.fullmatch(k)})
    optional = frozenset(in_model(key) for key in model if key == _HEAD_COPY or key.endswith("_extra_state"))
    return entries.catalog(FORMAT, world_size=tp * pp, saved_layout=f"tp {tp} x pp {pp}", optional=optional)


def _chunks(stages: list[State]) -> list[State]:
    """The stages' models in the order of their layers: interleaved stages hold `model0`, `model1` and so on."""
    count = sum(1 for key in stages[0] if _CHUNK.fullmatch(key))
    keys = [f"model{n}" for n in range(count)] if "model0" in stages[0] else ["model"]
    return [dict(_dotted(stage[key], "")) for key in keys for stage in stages]


def _dotted(tree: State, prefix: str) -> Iterator[tuple[str, Any]]:
    if len(prefix) > 1000:
        raise ValueError("a name is too long")
    for key, node in tree.items():
        if isinstance(node, dict) and not key.endswith("_extra_state"):
            yield from _dotted(node, f"{prefix}{key}.")
        else:
            yield prefix + key, node


def _cut_of(swiglu: bool, version: float, key: str) -> Cut:
    if qkv := _QKV.fullmatch(key):
        # Version 0 kept all of a rank's queries together; later ones group by head.
        return Cut(0, sections=1 if version else 3 if qkv[1] == "query_key_value" else 2)
    if _VOCABULARY.fullmatch(key) or _ATTENTION_IN.fullmatch(key):
        return Cut(0)
    if _MLP_IN.fullmatch(key):
        return Cut(0, sections=2 if swiglu else 1)
    if _BY_INPUT.fullmatch(key):
        return Cut(1) if key.endswith("weight") else REPLICA
    return REPLICA if _WHOLE.fullmatch(key) else Cut(None, presumed=True)
