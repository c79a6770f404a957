"""One tensor-parallel rank's pieces of a checkpoint that stores global tensors."""

import dataclasses
from collections.abc import Sequence
from functools import cache, partial

import torch

from dcheckpoint.errors import CheckpointError, DamagedError, some
from dcheckpoint.formats.catalog import Catalog, Computed, StoredTensor, Versions
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sharding.cut import Placed
from dcheckpoint.sharding.parting import Parting
from dcheckpoint.state.roles import PARAMETERS
from dcheckpoint.weights.assembled import Part, assembled
from dcheckpoint.weights.derived import is_disputed


def of_tp_rank(catalog: Catalog, rank: int) -> Catalog:
    """The catalog with each tensor that tensor parallelism cut replaced by the piece that `rank` held."""
    partings, degree = _partings(catalog, rank)
    pieces = cache(lambda parting, shape: parting.piece(shape, rank if parting.parts > 1 else 0))

    @cache  # which keeps tied tensors one object
    def piece_of(tensor: StoredTensor, parting: Parting) -> StoredTensor:
        local, placed = pieces(parting, tensor.shape)
        if placed.shape != tensor.shape:
            raise DamagedError(f"{catalog.url} is damaged: a tensor's recorded pieces do not make its shape")
        return _piece(tensor, local, placed)

    def version(of: Versions, parting: Parting, owner: int) -> StoredTensor:
        tensor = of.of and of.of(owner)
        assert isinstance(tensor, StoredTensor)
        return piece_of(tensor, parting)

    if rank >= degree:
        raise CheckpointError(f"{catalog.url} has no tp_rank {rank}: it has {degree} tensor-parallel rank(s)")
    tensors = {name: piece_of(catalog.tensors[name], parting) for name, parting in partings.items()}
    versions = {
        name: dataclasses.replace(held, of=partial(version, held, partings[name]))
        for name, held in catalog.versions.items()
        if held.of and name in partings
    }
    own = {name: t for name, t in catalog.tensors.items() if t.tp_ranks is None or rank in t.tp_ranks}
    return dataclasses.replace(catalog, tensors=own | tensors, versions=catalog.versions | versions)


def _partings(catalog: Catalog, rank: int) -> tuple[dict[str, Parting], int]:
    """The tensors that tensor parallelism cut, and its degree. That is never guessed."""

    def unknown(reason: str) -> CheckpointError:
        return CheckpointError(
            f"tp_rank={rank} does not apply to {catalog.url}, whose tensor-parallel split is unknown: {reason}. "
            "Open it without tp_rank, and load a rank's part with a Layout or into DTensors"
        )

    if differed := [n for n in catalog.versions if is_disputed(catalog, n) and _is_parameter(catalog, n)]:
        raise unknown(f"{some(differed, 2)} differed between the saving ranks, and no Layout said why")
    cut = {name: parting for name, tensor in catalog.tensors.items() if (parting := tensor.parting())}
    if several := [name for name, parting in cut.items() if not parting.parts]:
        raise unknown(f"{some(several, 2)} had more than one cut")
    # Data parallelism cuts dimension 0 alone, so a mesh dimension that cuts any other is the tensor-parallel one.
    meshes = {0} | {parting.mesh for parting in cut.values() if parting.dim}
    partings = {name: parting for name, parting in cut.items() if parting.mesh in meshes}
    degrees = {parting.parts: name for name, parting in partings.items() if parting.parts > 1}
    if len(partings) < len(cut) and not degrees:
        raise unknown("only first dimensions were cut, as FSDP does too, and no mesh dimension is recorded as 'tp'")
    if len(degrees) > 1:
        raise unknown(" and ".join(f"{name} had {parts} parts" for parts, name in list(degrees.items())[:2]))
    return partings, next(iter(degrees), 1)


def _is_parameter(catalog: Catalog, name: str) -> bool:
    return name in catalog.tensors and catalog.tensors[name].role in PARAMETERS


def _piece(tensor: StoredTensor, local: Shape, placed: Placed) -> StoredTensor:
    parts = [Part(tensor, piece.box, Box(piece.at, piece.box.shape)) for piece in placed.pieces]
    if parts and sum(part.box.numel for part in parts) == Box.whole(local).numel:
        return assembled(local, parts)
    return _Padded(tensor, local, parts)


class _Padded(Computed):
    """Zeros wherever there is no part."""

    def __init__(self, like: StoredTensor, shape: Shape, parts: Sequence[Part]) -> None:
        self.shape, self.dtype, self.role, self.never_cast = shape, like.dtype, like.role, like.never_cast
        self._parts = parts

    def _within(self, box: Box) -> list[Part]:
        reached = ((part, part.place.intersect(box)) for part in self._parts)
        return [Part(p.source, place.within(p.place).moved(p.box.offset), place) for p, place in reached if place]

    def inputs(self, box: Box) -> list[tuple[StoredTensor, Box]]:
        return [(part.source, part.box) for part in self._within(box)]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        padded = torch.zeros(box.shape, dtype=self.dtype, device="cpu")
        for part, values in zip(self._within(box), inputs, strict=True):
            padded[part.place.within(box).slices] = values
        return padded
