"""Cutting DeepSpeed's flat ZeRO buffers into parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.formats.catalog import Boxed
from dcheckpoint.formats.optimizers import options_of
from dcheckpoint.formats.pickles import Record
from dcheckpoint.formats.pieces import Unflattened, concatenated
from dcheckpoint.formats.views import sizes
from dcheckpoint.sizes import round_up

_Saved = Mapping[str, Any]


@dataclass(frozen=True)
class Flat:
    """The trained parameters of one model-parallel rank, and their states, by key."""

    stage: int
    ranks: int
    groups: list[list[str]]
    weights: dict[str, Boxed] = field(default_factory=dict)
    moments: dict[str, dict[str, Boxed]] = field(default_factory=dict)
    counters: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The states that a whole buffer shared, such as `step`."""
    options: dict[str, dict[str, Any]] = field(default_factory=dict)


def partition_count(saved: _Saved) -> int:
    count = saved["partition_count"]
    return max(sizes(count if isinstance(count, list) else [count]))


def unflatten(ranks: Sequence[_Saved], shapes: Sequence[_Saved], where: str) -> Flat:
    """`ranks` are the optimizer's state dicts in rank order, and `shapes` are each group's parameters."""
    stage = ranks[0].get("zero_stage", 1)
    (number,) = sizes((stage.args or ()) if isinstance(stage, Record) else [stage])
    flat = Flat(number, len(ranks), [list(group) for group in shapes])
    inner = [saved.get("optimizer_state_dict" if number == 3 else "base_optimizer_state") or {} for saved in ranks]
    # An elastic checkpoint has only a list of the states.
    states = [dict(enumerate(held)) if isinstance(held, list) else held.get("state", {}) for held in inner]
    groups = inner[0].get("param_groups", []) if isinstance(inner[0], dict) else []
    if len(groups) != len(shapes):
        groups = [group for group in groups if group["params"]]
    for position, keys in enumerate(flat.groups):
        flat.options.update(dict.fromkeys(keys, options_of(groups[position]) if len(groups) == len(shapes) else {}))
    (_cut_by_parameter if number == 3 else _cut_by_group)(flat, ranks, states, shapes, where)
    return flat


def unflatten_frozen(ranks: Sequence[_Saved], shapes: _Saved) -> dict[str, Boxed]:
    """Stage 3's frozen parameters, from each rank's fragments."""
    return {
        key: Unflattened(
            key, sizes(shape), [concatenated(key, [held[key] for held in ranks], 0)], 0, math.prod(sizes(shape))
        )
        for key, shape in shapes.items()
    }


def _is_buffer(node: Any) -> bool:
    return isinstance(node, Boxed) and len(node.shape) == 1


def _moments_in(state: _Saved) -> list[str]:
    return [name for name, node in state.items() if _is_buffer(node) and name != "step"]


def _counters_in(state: _Saved) -> dict[str, Any]:
    moments = _moments_in(state)
    return {name: node for name, node in state.items() if name not in moments}


def _cut_by_group(
    flat: Flat, ranks: Sequence[_Saved], states: Sequence[Mapping[int, _Saved]], shapes: Sequence[_Saved], where: str
) -> None:
    """Stages 1 and 2: a group is flattened as a whole, and each rank holds one range of that."""
    paddings, unit = ranks[0].get("param_alignment_paddings"), 2 * flat.ranks
    for n, group in enumerate(shapes):
        name, state = f"group {n} of {where}", states[0].get(n, {})
        weights = concatenated(name, [saved["single_partition_of_fp32_groups"][n] for saved in ranks], 0)
        moments = {m: concatenated(name, [held[n][m] for held in states], 0) for m in _moments_in(state)}
        at = 0
        for position, (key, size) in enumerate(group.items()):
            shape = sizes(size)
            count = math.prod(shape)
            flat.weights[key] = Unflattened(key, shape, [weights], at, count)
            flat.moments[key] = {m: Unflattened(key, shape, [buffer], at, count) for m, buffer in moments.items()}
            flat.counters[key] = _counters_in(state)
            at += count + (sizes([paddings[n][position]])[0] if paddings else 0)
        if round_up(at, unit) != round_up(weights.shape[0], unit):
            raise DamagedError(f"{name} holds {weights.shape[0]} elements, but its parameters have {at}")


def _cut_by_parameter(
    flat: Flat, ranks: Sequence[_Saved], states: Sequence[Mapping[int, _Saved]], shapes: Sequence[_Saved], where: str
) -> None:
    """Stage 3: each rank holds an equal share of every parameter, in a chain of buffers."""
    chains = [saved["fp32_flat_groups"] for saved in ranks]
    if not all(_is_buffer(buffer) for chain in chains for buffer in chain):
        raise CheckpointError(f"{where} does not hold its fp32 weights: they were offloaded to NVMe, which is not read")
    lengths = [buffer.shape[0] for buffer in chains[0]]
    if any([(b.shape, b.dtype) for b in chain] != [(b.shape, b.dtype) for b in chains[0]] for chain in chains):
        raise DamagedError(f"{where} is damaged: its ranks' buffers differ in size")
    weights = [concatenated(where, chain, 0) for chain in chains]
    moments: list[dict[str, list[Boxed]]] = []
    for n, length in enumerate(lengths):
        moments.append({m: [held[n][m] for held in states] for m in _moments_in(states[0].get(n, {}))})
        if any(b.shape != (length,) or b.dtype != held[0].dtype for held in moments[n].values() for b in held):
            raise DamagedError(f"{where} is damaged: an optimizer state differs in size from its weights")
    at = n = first = 0
    for key, size in (item for group in shapes for item in group.items()):
        shape = sizes(size)
        share = -(-math.prod(shape) // flat.ranks)
        while n + 1 < len(lengths) and at >= first + lengths[n]:
            n, first = n + 1, first + lengths[n]
        flat.weights[key] = Unflattened(key, shape, weights, at, share)
        if at + share > first + lengths[n]:  # it runs on into the next buffer
            spanned = {m: [concatenated(key, b, 0) for b in _from(n, m, moments)] for m in moments[n]}
        else:
            spanned = moments[n]
        flat.moments[key] = {m: Unflattened(key, shape, held, at - first, share) for m, held in spanned.items()}
        flat.counters[key] = _counters_in(states[0].get(n, {}))
        at += share
    if at != sum(lengths):
        raise DamagedError(f"{where} holds {sum(lengths)} elements a rank, but its parameters have {at}")


def _from(first: int, moment: str, moments: Sequence[Mapping[str, Sequence[Boxed]]]) -> list[tuple[Boxed, ...]]:
    """For each rank, its buffers of one moment from the `first` on."""
    return list(zip(*(held[moment] for held in moments[first:]), strict=True))
