"""Boxes of a tensor, and their algebra."""

import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec

Shape = tuple[int, ...]


class Box(msgspec.Struct, frozen=True, order=True, array_like=True, gc=False):
    """The elements from `offset` up to `offset + shape`. A scalar's box has no dimensions."""

    offset: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + n) for start, n in zip(self.offset, self.shape, strict=True))

    def intersect(self, other: "Box") -> "Box | None":
        """The elements that both hold, or None if there are none."""
        if self == other:
            return None if 0 in self.shape else self
        offset, shape = [], []
        for a, n, b, m in zip(self.offset, self.shape, other.offset, other.shape, strict=True):
            start, stop = max(a, b), min(a + n, b + m)
            if stop <= start:
                return None
            offset.append(start)
            shape.append(stop - start)
        return Box(tuple(offset), tuple(shape))

    def without(self, other: "Box") -> "list[Box]":
        """The elements that `other` does not hold, as boxes that do not overlap."""
        common = self.intersect(other)
        if common is None:
            return [self]
        rest, parts = self, []
        for dim, (outer, inner) in enumerate(zip(self.slices, common.slices, strict=True)):
            ends = ((outer.start, inner.start), (inner.stop, outer.stop))
            parts += [rest.along(dim, start, stop - start) for start, stop in ends if start < stop]
            rest = rest.along(dim, inner.start, common.shape[dim])
        return parts

    def moved(self, by: Shape) -> "Box":
        return Box(tuple(a + b for a, b in zip(self.offset, by, strict=True)), self.shape)

    def within(self, outer: "Box") -> "Box":
        """This box, counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.shape)

    def along(self, dim: int, start: int, length: int) -> "Box":
        """This box with another range in one dimension."""
        return Box(replaced(self.offset, dim, start), replaced(self.shape, dim, length))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{s.start}:{s.stop}" for s in self.slices) + "]"


def replaced(shape: Shape, dim: int, value: int) -> Shape:
    return (*shape[:dim], value, *shape[dim + 1 :])


def strides_of(shape: Sequence[int]) -> Shape:
    """Row-major strides, in elements."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements follow one another in row-major order, with no gaps."""
    step = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != step:
            return False
        step *= length
    return True


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Boxes that hold elements `start` to `stop` of the flattened tensor, in that order.

    There are at most `2 * len(shape) - 1` of them, and each is one run of the flattened tensor.
    """
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    inner = shape[1:]
    row = math.prod(inner)
    while start < stop:
        index, skipped = divmod(start, row)
        if skipped or stop - start < row:
            end = min(row, stop - index * row)
            for box in flat_boxes(inner, skipped, end):
                yield Box((index, *box.offset), (1, *box.shape))
            start = index * row + end
        else:
            rows = (stop - start) // row
            yield Box((index,) + (0,) * len(inner), (rows, *inner))
            start += rows * row


def slabs(box: Box, limit: int) -> Iterator[Box]:
    """`box` in row-major order, as boxes of at most `limit` elements, cut along the first dimensions."""
    if box.numel <= max(limit, 1):
        yield box
        return
    dim = next(d for d in range(len(box.shape)) if math.prod(box.shape[d + 1 :]) <= max(limit, 1))
    step = max(1, limit // math.prod(box.shape[dim + 1 :]))
    outer = [range(s.start, s.stop) for s in box.slices[:dim]]
    first, stop = box.offset[dim], box.offset[dim] + box.shape[dim]
    for index in itertools.product(*outer):
        for start in range(first, stop, step):
            yield Box(
                (*index, start, *box.offset[dim + 1 :]),
                (1,) * dim + (min(step, stop - start), *box.shape[dim + 1 :]),
            )


def cover_fault(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """Why `boxes` do not hold each element of `shape` exactly once, or None if they do."""
    whole = Box.whole(shape)
    boxes = [box for box in boxes if 0 not in box.shape]
    for box in boxes:
        if len(box.shape) != len(shape) or box.intersect(whole) != box:
            return f"the part {box} lies outside the shape {list(shape)}"
    # Signed corners cancel wherever boxes meet, so an exact cover leaves only those of the whole.
    dims = [d for d in range(len(shape)) if any(box.shape[d] != shape[d] for box in boxes)]
    corners: dict[Shape, int] = {}
    for box, weight in [(box, 1) for box in boxes] + [(whole, -1)] * (0 not in shape):
        for ends in itertools.product((0, 1), repeat=len(dims)):
            corner = tuple(box.offset[d] + end * box.shape[d] for d, end in zip(dims, ends, strict=True))
            corners[corner] = corners.get(corner, 0) + (-weight if sum(ends) % 2 else weight)
    first = min((corner for corner, count in corners.items() if count), default=None)
    if first is None:
        return None
    at = dict(zip(dims, first, strict=True))
    element = [at.get(d, 0) for d in range(len(shape))]
    if corners[first] > 0:
        return f"parts overlap at element {element} of the shape {list(shape)}"
    return f"the parts leave a gap at element {element} of the shape {list(shape)}"
