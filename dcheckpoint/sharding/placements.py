"""The boxes that a DTensor's placements give a rank."""

from collections.abc import Sequence

from dcheckpoint.sharding.box import Shape, replaced
from dcheckpoint.sharding.cut import Cut, Segment, moved

Sharding = tuple[int, int] | None
"""What a mesh dimension does: nothing, or it cuts a dimension after chunking it by a factor (1 for `Shard`)."""


def mesh_cut(shape: Shape, shardings: Sequence[Sharding], mesh: Shape, coordinate: Sequence[int], mesh_id: int) -> Cut:
    """The part of a tensor of `shape` that the rank at `coordinate` of a mesh of shape `mesh` holds."""
    local = shape
    steps: list[tuple[int, list[Segment]]] = []
    for sharding, parts, index in zip(shardings, mesh, coordinate, strict=True):
        if sharding is not None:
            dim, factor = sharding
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


def _chunk(length: int, parts: int, index: int) -> tuple[int, int]:
    size = -(-length // parts)
    start = min(index * size, length)
    return start, min(size, length - start)
