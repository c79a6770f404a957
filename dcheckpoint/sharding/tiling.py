"""The boxes in which a global tensor is stored."""

import bisect
import itertools
import math
from collections.abc import Collection

import msgspec

from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.box import Box, Shape, cover_fault, strides_of


class Tiling(msgspec.Struct, frozen=True, omit_defaults=True):
    """Cells that hold each element of `shape` once, numbered in the order of their offsets.

    A grid gives where its cells start in each dimension. Any other tiling lists its boxes.
    """

    shape: Shape
    starts: tuple[Shape, ...] | None = None
    boxes: tuple[Box, ...] = ()

    @property
    def count(self) -> int:
        return len(self.boxes) if self.starts is None else math.prod(map(len, self.starts))

    def cells_in(self, box: Box) -> list[int]:
        """The numbers of the cells that `box` reaches into."""
        if self.starts is None:
            return [index for index, cell in enumerate(self.boxes) if cell.intersect(box)]
        steps = strides_of([len(starts) for starts in self.starts])
        spans = [
            range(
                (bisect.bisect_right(starts, s.start) - 1) * step,
                bisect.bisect_left(starts, s.stop) * step,
                step,
            )
            for starts, s, step in zip(self.starts, box.slices, steps, strict=True)
        ]
        return [sum(index) for index in itertools.product(*spans)]

    def is_sound(self) -> bool:
        """Whether the other methods can be trusted with a tiling that came from a file."""
        if min(self.shape, default=0) < 0:
            return False
        if self.starts is None:
            return all(len(box.offset) == len(box.shape) == len(self.shape) for box in self.boxes)
        return len(self.starts) == len(self.shape) and all(
            starts[:1] == (0,) and list(starts) == sorted(starts) for starts in self.starts
        )


def tile(shape: Shape, boxes: Collection[Box]) -> tuple[Tiling, list[Box]]:
    """The tiling that distinct `boxes` make, and the boxes in its order. Refuses gaps and overlaps."""
    cells = sorted(boxes, key=lambda box: box.offset)
    starts = tuple(tuple(sorted({box.offset[dim] for box in cells})) for dim in range(len(shape)))
    if cells and math.prod(map(len, starts)) == len(cells) and all(s[0] == 0 for s in starts):
        lengths = [[b - a for a, b in itertools.pairwise((*s, n))] for s, n in zip(starts, shape, strict=True)]
        grid = zip(cells, itertools.product(*starts), itertools.product(*lengths), strict=True)
        if all(box.offset == offset and box.shape == size for box, offset, size in grid):
            return Tiling(shape, starts), cells
    if fault := cover_fault(shape, cells):
        raise CheckpointError(fault)
    return Tiling(shape, boxes=tuple(cells)), cells
