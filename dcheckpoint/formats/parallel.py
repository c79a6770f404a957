"""Merging the state dicts of pipeline stages and tensor-parallel ranks, for formats that record no splits."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError, DamagedError, MismatchError, nearest, some
from dcheckpoint.formats.catalog import Computed, StoredTensor
from dcheckpoint.formats.pieces import concatenated
from dcheckpoint.formats.trees import in_model
from dcheckpoint.progress import log
from dcheckpoint.sharding.box import Box

Splits = Mapping[str, int | None]
State = Mapping[str, Any]

_LAYER = re.compile(r"((?:[^.]*\.)+?)(\d{1,9})(\..*)", re.DOTALL)


@dataclass(frozen=True)
class Cut:
    """How the ranks' pieces of one tensor make the whole."""

    dim: int | None
    """None if every rank holds the whole."""
    sections: int = 1
    presumed: bool = False
    """Whether it is only likely that the ranks hold the same, so that a read must compare them."""


REPLICA = Cut(None)


class _Compared(Computed):
    def __init__(self, name: str, replicas: Sequence[StoredTensor]) -> None:
        self._name, self._replicas = name, replicas
        self.shape, self.dtype = replicas[0].shape, replicas[0].dtype

    def inputs(self, box: Box) -> list[tuple[StoredTensor, Box]]:
        return [(replica, box) for replica in self._replicas]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        first, *others = (held.reshape(-1).view(torch.uint8) for held in inputs)
        if not all(torch.equal(first, other) for other in others):
            raise MismatchError(f"{self._name} differs between the tensor-parallel ranks. {_remedy(self._name)}")
        return inputs[0]


def _remedy(name: str) -> str:
    return f"Pass splits={{{name!r}: DIM}}, with None for a tensor that every rank holds whole, or pass tp_rank"


def ranks_to_read(degree: int, tp_rank: int | None, where: str) -> range:
    if tp_rank is None:
        return range(degree)
    if tp_rank >= degree:
        raise CheckpointError(f"{where} has no tp_rank {tp_rank}: it has {degree} tensor-parallel rank(s)")
    return range(tp_rank, tp_rank + 1)


def merge_stages(stages: Sequence[State], where: str) -> dict[str, Any]:
    """One state dict from stages that each number their layers from 0."""
    merged: dict[str, Any] = {}
    passed: dict[str, int] = {}
    for stage in stages:
        layers = {key: match for key in stage if (match := _LAYER.fullmatch(key))}
        numbers: dict[str, set[int]] = {}
        for match in layers.values():
            numbers.setdefault(match[1], set()).add(int(match[2]))
        shifts = {prefix: passed.get(prefix, 0) if 0 in found else 0 for prefix, found in numbers.items()}
        for key, node in stage.items():
            if match := layers.get(key):
                key = f"{match[1]}{int(match[2]) + shifts[match[1]]}{match[3]}"
            if key not in merged:
                merged[key] = node
            elif "embed" not in key:  # stages keep their copies of an embedding equal
                raise CheckpointError(f"{where}: several pipeline stages hold {key!r}, so they cannot be merged")
        passed.update({prefix: shifts[prefix] + max(found) + 1 for prefix, found in numbers.items()})
    return merged


def with_hints(
    rule: Callable[[str], Cut | None], splits: Splits, ranks: Sequence[State]
) -> Callable[[str], Cut | None]:
    """The format's own `rule` for a key of the model, unless the user's `splits` say otherwise.

    A pattern that matches no tensor of the `ranks` is an error, or a warning if there is nothing to join.
    """
    hints = [(names.matcher(pattern), pattern, dim) for pattern, dim in splits.items()]
    keys = {key for state in ranks for key, node in state.items() if isinstance(node, StoredTensor)} if hints else ()
    known = sorted([*keys, *map(in_model, keys)])
    if unmatched := [pattern for matches, pattern, _ in hints if not any(map(matches, known))]:
        close = nearest(unmatched[0], known)
        message = f"no tensor matches {some(list(map(repr, unmatched)))} in splits"
        if len(ranks) > 1:
            raise CheckpointError(message + (f": the nearest names are {', '.join(close)}" if close else ""))
        log.warning("%s", message)

    def cut_of(key: str) -> Cut | None:
        name, own = in_model(key), rule(key)
        said = {dim: pattern for matches, pattern, dim in hints if matches(name) or matches(key)}
        if len(said) > 1:
            raise CheckpointError(f"the splits {some([repr(p) for p in said.values()])} disagree about {name}")
        if not said:
            return own
        (dim,) = said
        return Cut(dim, own.sections if own and own.dim == dim else 1)

    return cut_of


def join_ranks(ranks: Sequence[State], cut_of: Callable[[str], Cut | None], where: str) -> dict[str, Any]:
    """The whole state dict, from each tensor-parallel rank's. A tensor with no known `Cut` is an error."""
    if len(ranks) == 1:
        return dict(ranks[0])
    joined: dict[str, Any] = {}
    tied: dict[tuple[object, ...], Any] = {}
    unknown = []
    for key in dict.fromkeys(key for state in ranks for key in state):
        pieces = [state.get(key) for state in ranks]
        held = [piece for piece in pieces if isinstance(piece, StoredTensor)]
        if not held:
            joined[key] = pieces[0]
        elif (cut := cut_of(key)) is None:
            unknown.append(in_model(key))
        else:
            identity = (cut, *map(id, pieces))
            joined[key] = tied[identity] = tied.get(identity) or join(in_model(key), pieces, cut)
    if unknown:
        raise CheckpointError(
            f"{where} does not record how the tensor-parallel ranks split {some(unknown)}. {_remedy(unknown[0])}"
        )
    return joined


def join(name: str, pieces: Sequence[Any], cut: Cut) -> StoredTensor:
    held = [piece for piece in pieces if isinstance(piece, StoredTensor)]
    count = len(held[0].shape)
    if cut.dim is not None:
        if not -count <= cut.dim < count:
            raise CheckpointError(f"{name} has {count} dimension(s), and cannot be joined along dimension {cut.dim}")
        return concatenated(name, pieces, cut.dim % count, cut.sections)
    if any((piece.shape, piece.dtype) != (held[0].shape, held[0].dtype) for piece in held):
        shapes = some([list(piece.shape) for piece in held])
        raise DamagedError(f"{name} should be the same on all tensor-parallel ranks, but has the shapes {shapes}")
    replica = _Compared(name, held) if cut.presumed else held[0]
    if len(held) < len(pieces):
        replica.tp_ranks = tuple(rank for rank, piece in enumerate(pieces) if isinstance(piece, StoredTensor))
    return replica
