"""InternLM and InternEvo: one state dict for each tensor-parallel rank and pipeline stage."""

import re
from functools import partial
from typing import Any

from dcheckpoint.errors import CheckpointError, DamagedError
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
from dcheckpoint.formats.pickles import Record
from dcheckpoint.formats.plain import tree_of
from dcheckpoint.formats.source import Folder
from dcheckpoint.formats.trees import MODEL, Entries
from dcheckpoint.sharding.box import Shape

FORMAT = "internlm"

_OTHER_LAYOUT = re.compile(r"model_.*(wp|dp)\d+.*\.pt")
_OF_A_RANK = re.compile(r"(?:model|topo|optimizer)_tp(?P<tp>\d{1,4})_pp(?P<pp>\d{1,4})[._].*")
_CHUNK = re.compile(r"(\d+)\.(model\..*)")
_LAYER = re.compile(r"(?:^|\.)(?:blocks|layers)\.(\d+)\.")
_SIDE_FILES = {"model_config": "model_config.pt", "context": "context.pt", "scheduler": "schedulder.pt"}

# By the name of the module that holds the tensor.
_BY_OUTPUT = frozenset({"w1", "wqkv", "wq", "wk", "wv", "head", "output", "word_embeddings"})
_BY_INPUT = frozenset({"out_proj", "wo"})
_EMBEDDINGS = frozenset({"embedding", "tok_embeddings"})
_NORM = re.compile(r"(attention_|ffn_)?norm\d?|rotary_emb")


def catalog_of(folder: Folder, tp_rank: int | None, splits: Splits) -> Catalog:
    if other := next(filter(_OTHER_LAYOUT.fullmatch, folder.files), None):
        raise CheckpointError(
            f"{folder.url}: {other} is of InternLM's weight-parallel or FSDP layout, which is not read"
        )
    # The side files count too, so that the loss of a whole last rank or stage shows.
    places = [match for match in map(_OF_A_RANK.fullmatch, folder.files) if match]
    tp, pp = (1 + max(int(match[axis]) for match in places) for axis in ("tp", "pp"))
    wanted = ranks_to_read(tp, tp_rank, folder.url)
    files = [folder.file(f"model_tp{t}_pp{p}.pt") for t in wanted for p in range(pp)]
    sides = {key: folder.file(name) for key, name in _SIDE_FILES.items() if name in folder.files}
    loaded = folder.each([*files, *sides.values()], torch_file.load)
    extras = dict(zip(sides, loaded[len(files) :], strict=True))
    config = extras.get("model_config", {})
    if isinstance(config, Record):  # a subclass of dict
        config = extras["model_config"] = tree_of(config.items or {}, sides["model_config"].size, folder.url)
    ranks = [merge_stages(_in_order(loaded[n * pp : (n + 1) * pp]), folder.url) for n in range(len(wanted))]
    _check_complete(ranks[0], loaded[pp - 1], config, tp if tp_rank is None else None, folder.url)
    cut_of = with_hints(partial(_cut_of, ranks[0], _hidden_size(ranks[0]), tp, config), splits, ranks)
    entries = Entries(folder.store)
    entries.add_all({MODEL: join_ranks(ranks, cut_of, folder.url), **extras})
    return entries.catalog(FORMAT, world_size=tp * pp, saved_layout=f"tp {tp} x pp {pp}")


def _in_order(stages: list[State]) -> list[State]:
    """Interleaved stages hold several chunks, and the model runs through every stage's first chunk first."""
    if not all(_CHUNK.fullmatch(key) for stage in stages for key in stage):
        return stages
    chunks: dict[tuple[int, int], dict[str, Any]] = {}
    for number, stage in enumerate(stages):
        for key, node in stage.items():
            chunk, _, rest = key.partition(".")
            chunks.setdefault((int(chunk), number), {})[rest] = node
    return [chunks[place] for place in sorted(chunks)]


def _module(key: str) -> str:
    return key.rpartition(".")[0].rpartition(".")[2]


def _shape(state: State, key: str) -> Shape:
    node = state.get(key)
    return node.shape if isinstance(node, StoredTensor) else ()


def _hidden_size(state: State) -> int | None:
    shapes = (_shape(state, key) for key in state if _module(key) in ("Wqkv", "wqkv", "w1"))
    return next((shape[1] for shape in shapes if len(shape) == 2), None)


def _check_complete(state: State, last_stage: State, config: State, tp: int | None, where: str) -> None:
    """File names cannot show that all files of the last stage, or of the last ranks, are gone."""
    layers = {match[1] for match in map(_LAYER.search, state) if match}
    expected = config.get("num_layers")
    if type(expected) is int and 0 < len(layers) < expected:
        raise DamagedError(f"{where} holds {len(layers)} of {expected} layers: a pipeline stage's files are missing")
    is_whole_model = {"Wqkv", "embedding"} <= set(map(_module, state))
    if is_whole_model and all(_LAYER.search(key) or "embedding" in key for key in last_stage):
        raise DamagedError(f"{where} holds no final norm or head: the last pipeline stage's files are missing")
    for key in state:
        if tp and _module(key) == "Wqkv" and len(shape := _shape(state, key)) == 2:
            rows, hidden = shape
            if 0 < rows * tp < 3 * hidden and 3 * hidden % rows == 0:
                raise DamagedError(
                    f"{where} holds {tp} of {3 * hidden // rows} tensor-parallel ranks, going by the shape of {key}: "
                    f"model_tp{tp}_pp0.pt is missing"
                )


def _cut_of(state: State, hidden: int | None, tp: int, config: State, key: str) -> Cut | None:
    module, shape, is_bias = _module(key), _shape(state, key), key.endswith(".bias")
    if _NORM.fullmatch(module):
        return REPLICA
    if not key.endswith((".weight", ".bias")) or (module == "head" and config.get("is_reward")):
        return None
    if module == "Wqkv":
        return Cut(0, sections=3)
    if module in _EMBEDDINGS and len(shape) == 2:
        if hidden in (None, shape[1] * tp):
            return Cut(1)
        return Cut(0) if hidden == shape[1] and module == "tok_embeddings" else None
    by_output = True if module in _BY_OUTPUT else False if module in _BY_INPUT else None
    if module in ("w2", "w3"):
        by_output = _is_like_w1(state, key.rpartition(".")[0].removesuffix(module), module)
    if by_output is None:
        return None
    return Cut(0) if by_output else REPLICA if is_bias else Cut(1)


def _is_like_w1(state: State, prefix: str, module: str) -> bool | None:
    """InternEvo swapped the roles of `w2` and `w3`, so only the shapes tell, and square ones do not."""
    if prefix.endswith("feed_forward."):
        return module == "w3"
    w1, own = _shape(state, f"{prefix}w1.weight"), _shape(state, f"{prefix}{module}.weight")
    return None if w1 == w1[::-1] or own not in (w1, w1[::-1]) else own == w1
