"""The boxes that a DTensor's placements give a rank."""

import itertools
import operator
from collections.abc import Sequence

from dcheckpoint.sharding.box import Shape, replaced
from dcheckpoint.sharding.cut import Cut, Segment, moved

Sharding = tuple[int, int] | None
"""What a mesh dimension does: nothing, or it cuts a dimension after chunking it by a factor (1 for `Shard`)."""


def mesh_cut(shape: Shape, shardings: Sequence[Sharding], mesh: Shape, coordinate: Sequence[int], mesh_id: int) -> Cut:
    """The part of a tensor of `shape` that the rank at `coordinate` of a mesh of shape `mesh` holds."""
    local = shape
    steps: list[tuple[int, list[Segment]]] = []
    for dim, factor, parts, index in _in_order(shardings, mesh, coordinate):
        segments: list[Segment] = []
        length = 0
        for group in range(factor):
            start, size = _chunk(local[dim], factor, group)
            skip, count = _chunk(size, parts, index)
            segments.append((length, start + skip, count))
            length += count
        steps.append((dim, segments))
        local = replaced(local, dim, length)
    pieces = Cut.whole(local).pieces
    for dim, segments in reversed(steps):
        pieces = moved(pieces, dim, segments)
    return Cut(local, shape, pieces, (), mesh_id, tuple(sharding and sharding[0] for sharding in shardings))


def _in_order(shardings: Sequence[Sharding], mesh: Shape, coordinate: Sequence[int]) -> list[tuple[int, int, int, int]]:
    """List the cuts in the order in which they were made, each as a dimension, a factor, its parts and an index.

    FSDP2 chunks what tensor parallelism left on the rank, and records that as a strided cut that comes first.
    The two only agree where the rows divide evenly. So a cut whose factor stands for later ones is made after those.
    """
    by_dim: dict[int, list[tuple[int, int, int, int]]] = {}
    for sharding, parts, index in reversed(list(zip(shardings, mesh, coordinate, strict=True))):
        if sharding is not None:
            dim, factor = sharding
            later = by_dim.setdefault(dim, [])
            made = list(itertools.accumulate((cut[2] for cut in later), operator.mul, initial=1))
            if factor in made and all(cut[1] == 1 for cut in later):
                later.insert(made.index(factor), (dim, 1, parts, index))
            else:
                later.insert(0, (dim, factor, parts, index))
    return [cut for cuts in by_dim.values() for cut in cuts]


def _chunk(length: int, parts: int, index: int) -> tuple[int, int]:
    size = -(-length // parts)
    start = min(index * size, length)
    return start, min(size, length - start)
