"""Folders that ColossalAI's `checkpoint_io` wrote, global or distributed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dcheckpoint.errors import DamagedError
from dcheckpoint.formats import torch_file
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.optimizers import Optimizer, Parameter, options_of
from dcheckpoint.formats.parallel import Splits, ranks_to_read
from dcheckpoint.formats.pieces import Unflattened, concatenated
from dcheckpoint.formats.source import Folder
from dcheckpoint.formats.trees import MODEL, OPTIMIZER, Entries, in_model
from dcheckpoint.formats.views import sizes
from dcheckpoint.sharding.box import Shape

FORMAT = "colossalai"

_GLOBAL, _OTHER = "global_meta.bin", "other.bin"


@dataclass(frozen=True)
class _Place:
    """Where a rank's piece sits in its parameter."""

    tp_rank: int = 0
    dp_rank: int = 0
    tp: int = 1
    dp: int = 1
    grid: tuple[Shape, ...] = ()
    """The dimensions that tensor parallelism cut, each with its number of parts, highest first."""
    unflattened: Shape | None = None
    """Under ZeRO, the shape of the tensor-parallel piece."""


_Pieces = list[tuple[_Place, Any]]


def _place(meta: Mapping[str, Any], key: str) -> _Place:
    record = (meta["dist_meta"] or {}).get(key)
    if record is None:
        return _Place()
    said = record.state
    numbers = sizes([said["tp_rank"], said["dp_rank"], said["tp_world_size"], said["dp_world_size"]])
    dims, parts = sizes(said.get("tp_shard_dims") or ()), sizes(said.get("tp_num_parts") or ())
    grid = tuple(sorted(zip(dims, parts, strict=True), reverse=True))
    shape = None if said.get("zero_numel") is None else sizes(said["zero_orig_shape"])
    return _Place(numbers[0], numbers[1], numbers[2], numbers[3], grid, shape)


def catalog_of(folder: Folder, tp_rank: int | None, splits: Splits) -> Catalog:
    listed = dict.fromkeys(torch_file.load(folder.file(_GLOBAL))["meta"])
    metas = folder.each([folder.file(name, _GLOBAL) for name in listed], torch_file.load)
    files = {
        name: folder.file(name, meta_name)
        for meta_name, meta in zip(listed, metas, strict=True)
        for name in (*meta.get("model", ()), *meta.get("optimizer", ()))
    }
    shards = dict(zip(files, folder.each(list(files.values()), torch_file.load), strict=True))
    places = [_place(meta, key) for meta in metas for key in meta["dist_meta"] or ()]
    tp, dp = max((place.tp for place in places), default=1), max((place.dp for place in places), default=1)
    ranks_to_read(tp, tp_rank, folder.url)
    weights: dict[str, _Pieces] = {}
    for meta in metas:
        for name in meta.get("model", ()):
            for key, node in shards[name].items():
                weights.setdefault(key, []).append((_place(meta, key), node))
    if absent := [key for meta in metas for key in meta.get("params") or () if key not in weights]:
        raise DamagedError(f"{folder.url} is incomplete: no file holds {absent[0]}")
    model = {key: _joined(in_model(key), pieces, tp_rank) for key, pieces in weights.items()}
    entries = Entries(folder.store)
    entries.add(MODEL, model)
    if any(meta.get("optimizer") for meta in metas):
        entries.add_optimizer(OPTIMIZER, _optimizer(metas, shards, model, tp_rank))
    if _OTHER in folder.files:
        entries.add_all(torch_file.load(folder.file(_OTHER)))
    return entries.catalog(FORMAT, world_size=len(metas), saved_layout=f"tp {tp} x dp {dp}" if places else "global")


def _optimizer(
    metas: Sequence[Mapping[str, Any]], shards: Mapping[str, Any], model: Mapping[str, Any], tp_rank: int | None
) -> Optimizer:
    options: dict[str, dict[str, Any]] = {}
    states: dict[str, dict[str, _Pieces]] = {}
    paired: set[tuple[str, str]] = set()
    orders = []
    for meta in metas:
        # A tied parameter has one number under several names, and the first is its own.
        keys = {number: key for key, number in reversed((meta.get("param_to_os") or {}).items())}
        for shard in (shards[name] for name in meta.get("optimizer", ())):
            if groups := shard.get("param_groups"):
                orders.append([[in_model(keys[number]) for number in group["params"]] for group in groups])
                for group in groups:
                    options.update(dict.fromkeys((keys[number] for number in group["params"]), options_of(group)))
            for number, state in shard["state"].items():
                key = keys[number]
                for field, node in state.items():
                    states.setdefault(key, {}).setdefault(field, []).append((_place(meta, key), node))
                    if meta["paired_os"][number][field]:
                        paired.add((key, field))
    parameters = []
    for key in {**options, **states}:
        name, weight = in_model(key), model.get(key)
        joined = {
            field: _joined(f"{field} of {name}", pieces, tp_rank) if (key, field) in paired else _one(pieces, tp_rank)
            for field, pieces in states.get(key, {}).items()
        }
        shape = weight.shape if isinstance(weight, StoredTensor) else None
        parameters.append(Parameter(name, options.get(key, {}), joined, shape))
    return Optimizer(parameters, orders[0] if orders and orders.count(orders[0]) == len(orders) else None)


def _one(pieces: _Pieces, tp_rank: int | None) -> Any:
    return min(pieces, key=lambda piece: (piece[0].tp_rank != tp_rank, piece[0].tp_rank, piece[0].dp_rank))[1]


def _joined(name: str, pieces: _Pieces, tp_rank: int | None) -> Any:
    place = pieces[0][0]
    by_rank: dict[int, dict[int, Any]] = {}
    for held, node in pieces:
        by_rank.setdefault(held.tp_rank, {})[held.dp_rank] = node

    def of_rank(rank: int) -> Any:
        if rank not in by_rank:
            raise DamagedError(f"tensor-parallel rank {rank}'s piece of {name} is missing")
        held = [by_rank[rank][dp_rank] for dp_rank in sorted(by_rank[rank])]
        shape = next(other.unflattened for other, _ in pieces if other.tp_rank == rank)
        if shape is None:
            return held[0]
        flat = concatenated(name, held, 0)
        if flat.shape != (math.prod(shape),):
            raise DamagedError(f"the ZeRO pieces of {name} have the size {list(flat.shape)}, not that of {list(shape)}")
        return Unflattened(name, shape, [flat], 0, flat.shape[0])

    if not place.grid:
        return of_rank(min(by_rank, key=lambda rank: (-len(by_rank[rank]), rank != tp_rank, rank)))
    if tp_rank is not None:
        return of_rank(tp_rank)
    cells = [of_rank(rank) for rank in range(math.prod(parts for _, parts in place.grid))]
    for dim, parts in place.grid:
        cells = [concatenated(name, cells[at : at + parts], dim) for at in range(0, len(cells), parts)]
    return cells[0]
