"""A step of DeepSpeed: the fp32 weights and the optimizer's states of ZeRO 1 to 3."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.formats import torch_file, zero
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.optimizers import Optimizer, Parameter
from dcheckpoint.formats.parallel import Cut, Splits, State, join, join_ranks, ranks_to_read, with_hints
from dcheckpoint.formats.source import Folder
from dcheckpoint.formats.trees import MODEL, OPTIMIZER, Entries, in_model
from dcheckpoint.state.roles import Role

FORMAT = "deepspeed"

_FILE = re.compile(r"(?:bf16_)?(?:zero_pp_rank_(\d{1,6})_)?mp_rank_(\d{1,4})_(model|optim)_states\.pt")
_NOT_READ = re.compile(r"layer_\d+.*model_states\.pt")
_BOOKKEEPING = frozenset(
    {"module", "optimizer", "buffer_names", "param_shapes", "shared_params"}
    | {"frozen_param_shapes", "frozen_param_fragments"}
)


def catalog_of(folder: Folder, tp_rank: int | None, splits: Splits) -> Catalog:
    if other := next(filter(_NOT_READ.fullmatch, folder.files), None):
        raise CheckpointError(f"{folder.url}: {other} is of DeepSpeed's pipeline or expert layout, which is not read")
    # By kind and model-parallel rank, then by data-parallel rank.
    files: dict[tuple[str, int], dict[int, str]] = {}
    for match in filter(None, map(_FILE.fullmatch, folder.files)):
        files.setdefault((match[3], int(match[2])), {})[int(match[1] or 0)] = match[0]
    first = _load(folder, files, "model", tp_rank if tp_rank and ("model", tp_rank) in files else 0, 1)[0]
    tp = max(1 + max(rank for _, rank in files), first.get("mp_world_size") or 1)
    wanted = ranks_to_read(tp, tp_rank, folder.url)
    parts = [_read_rank(folder, files, rank, first if rank == wanted[0] else None) for rank in wanted]
    ranks = [weights for weights, _ in parts]
    cut_of = with_hints(lambda key: None, splits, ranks)
    model = join_ranks(ranks, cut_of, folder.url)
    for key, node in model.items():
        if isinstance(node, StoredTensor) and isinstance(piece := parts[0][0].get(key), StoredTensor):
            node.role = piece.role
    entries = Entries(folder.store)
    entries.add(MODEL, model)
    layout, dp = "no ZeRO", first.get("dp_world_size") or 1
    if (flat := parts[0][1]) is not None:
        layout, dp = f"ZeRO {flat.stage}", flat.ranks
        flats = [other for _, other in parts if other is not None]
        parameters = [
            Parameter(in_model(key), options, _states(key, flats, cut_of(key)), model[key].shape)
            for key, options in flat.options.items()
        ]
        entries.add_optimizer(OPTIMIZER, Optimizer(parameters, [list(map(in_model, keys)) for keys in flat.groups]))
    elif first.get("optimizer") and len(parts) == 1:
        entries.add(OPTIMIZER, first["optimizer"])
    entries.add_all({key: node for key, node in first.items() if key not in _BOOKKEEPING})
    return entries.catalog(FORMAT, world_size=tp * int(dp), saved_layout=f"{layout}, tp {tp} x dp {dp}")


def _load(folder: Folder, files: dict[tuple[str, int], dict[int, str]], kind: str, rank: int, count: int) -> list[Any]:
    """The files of the first `count` data-parallel ranks."""
    held = files.get((kind, rank), {})
    for number in range(count):
        if number not in held:
            prefix = f"zero_pp_rank_{number}_" if kind == "optim" or held else ""
            raise DamagedError(f"{folder.url}: the file {prefix}mp_rank_{rank:02}_{kind}_states.pt is missing")
    return folder.each([folder.file(held[number]) for number in range(count)], torch_file.load)


def _read_rank(
    folder: Folder, files: dict[tuple[str, int], dict[int, str]], rank: int, saved: State | None
) -> tuple[dict[str, Any], zero.Flat | None]:
    """The state dict of one model-parallel rank, and its optimizer if ZeRO split that."""
    saved = saved or _load(folder, files, "model", rank, 1)[0]
    weights, flat = dict(saved["module"]), None
    if saved.get("param_shapes") or ("optim", rank) in files:
        found = 1 + max(files.get(("optim", rank), {0: ""}))
        states = [loaded["optimizer_state_dict"] for loaded in _load(folder, files, "optim", rank, found)]
        if (needed := zero.partition_count(states[0])) != found:
            _load(folder, files, "optim", rank, needed)
            raise DamagedError(f"{folder.url} holds the files of {found} ranks, but was saved by {needed}")
        flat = zero.unflatten(states, saved["param_shapes"], folder.url)
        weights.update(_with_role(flat.weights, Role.PARAMETER))
        frozen = saved.get("frozen_param_fragments") or {}
        if frozen and flat.stage == 3:
            fragments = [loaded["frozen_param_fragments"] for loaded in _load(folder, files, "model", rank, found)]
            frozen = zero.unflatten_frozen(fragments, saved["frozen_param_shapes"])
        weights.update(_with_role(frozen, Role.FROZEN))
    _with_role({key: weights[key] for key in saved.get("buffer_names") or () if key in weights}, Role.BUFFER)
    for alias, source in dict(saved.get("shared_params") or {}).items():
        if source in weights:
            weights[alias] = weights[source]
    return weights, flat


def _with_role(tensors: State, role: Role) -> State:
    for tensor in tensors.values():
        if isinstance(tensor, StoredTensor):
            tensor.role = role
    return tensors


def _states(key: str, flats: Sequence[zero.Flat], cut: Cut | None) -> dict[str, Any]:
    # A group's counters are each parameter's own from here on: one object under many names would be a tie.
    states = {
        field: copy.copy(node) if isinstance(node, StoredTensor) else node
        for field, node in flats[0].counters[key].items()
    }
    for field, moment in flats[0].moments[key].items():
        pieces = [flat.moments[key][field] for flat in flats]
        states[field] = join(f"{field} of {key}", pieces, cut) if cut and len(pieces) > 1 else moment
    return states
