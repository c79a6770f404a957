"""Global tensors that are joined from pieces, without reading any."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from dcheckpoint import dtypes
from dcheckpoint.errors import DamagedError, some
from dcheckpoint.formats.catalog import Boxed, Extent, Index
from dcheckpoint.sharding.box import Box, Shape, flat_boxes, replaced, strides_of
from dcheckpoint.sharding.parting import Parting


def _position(index: Sequence[int], strides: Shape) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def _clipped(tensor: Boxed, box: Box) -> Iterator[tuple[Box, Extent, int, Shape]]:
    """For each extent that reaches into `box`: the common box, the extent, that box's start and its strides."""
    for extent in tensor.extents(box):
        if common := extent.box.intersect(box):
            strides = strides_of(extent.box.shape) if extent.strides is None else extent.strides
            skipped = _position(common.within(extent.box).offset, strides)
            yield common, extent, extent.start + skipped * tensor.dtype.itemsize, strides


class _Concatenated(Boxed):
    def __init__(self, pieces: Sequence[Boxed], dim: int, sections: int) -> None:
        self._pieces, self._dim, self._sections = pieces, dim, sections
        # Each run is a piece, and where the run starts in it.
        self._runs = [(piece, n * piece.shape[dim] // sections) for n in range(sections) for piece in pieces]
        self._edges = [0, *itertools.accumulate(piece.shape[dim] // sections for piece, _ in self._runs)]
        self.shape, self.dtype = replaced(pieces[0].shape, dim, self._edges[-1]), pieces[0].dtype

    def parting(self) -> Parting | None:
        pieces, dim = self._pieces, self._dim
        if len(pieces) == 1:
            return pieces[0].parting()
        if any(piece.parting() for piece in pieces):
            return Parting(0, 0)
        sections = (self.shape[dim] // self._sections,) * self._sections if self._sections > 1 else None
        return Parting(dim, len(pieces), tuple(piece.shape[dim] for piece in pieces), sections)

    def _parts(self, box: Box) -> Iterator[tuple[Boxed, Box, int]]:
        """The boxes of pieces that make up `box`, and how far each is moved."""
        dim, edges = self._dim, self._edges
        start, stop = box.offset[dim], box.offset[dim] + box.shape[dim]
        for n in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            (piece, first), low, high = self._runs[n], max(start, edges[n]), min(stop, edges[n + 1])
            if low < high:
                yield piece, box.along(dim, low - edges[n] + first, high - low), edges[n] - first

    def indexes(self, box: Box) -> list[Index]:
        return [index for piece, part, _ in self._parts(box) for index in piece.indexes(part)]

    def extents(self, box: Box) -> Iterator[Extent]:
        dim = self._dim
        for piece, part, shift in self._parts(box):
            for held, extent, start, strides in _clipped(piece, part):
                yield Extent(held.along(dim, held.offset[dim] + shift, held.shape[dim]), extent.file, start, strides)


def concatenated(name: str, pieces: Sequence[object], dim: int, sections: int = 1) -> Boxed:
    """`pieces` joined along `dim`. With `sections`, each holds its share of that many fused blocks, in order."""
    boxed = [piece for piece in pieces if isinstance(piece, Boxed)]
    if not boxed or len(boxed) != len(pieces):
        raise DamagedError(f"a piece of {name} is missing, or is not a plain tensor")
    first = boxed[0]
    if not 0 <= dim < len(first.shape) or any(
        len(piece.shape) != len(first.shape)
        or replaced(piece.shape, dim, 0) != replaced(first.shape, dim, 0)
        or piece.dtype != first.dtype
        or piece.shape[dim] % sections
        for piece in boxed
    ):
        found = some([f"{dtypes.label(piece.dtype)}{list(piece.shape)}" for piece in boxed])
        raise DamagedError(f"the pieces of {name} do not join along dimension {dim}: they are {found}")
    return _Concatenated(boxed, dim, sections)


class Unflattened(Boxed):
    """A tensor whose elements, in order, are the `length` elements from `start` of each flat buffer in turn.

    Any elements beyond the tensor's own are padding.
    """

    def __init__(self, name: str, shape: Shape, buffers: Sequence[Boxed], start: int, length: int) -> None:
        self.shape, self.dtype = shape, buffers[0].dtype
        self._buffers, self._start, self._length = buffers, start, length
        held = buffers[0].shape
        if len(held) != 1 or start + length > held[0] or length * len(buffers) < Box.whole(shape).numel:
            raise DamagedError(f"the flat pieces of {name} hold too few elements for its shape {list(shape)}")

    def _parts(self, box: Box) -> Iterator[tuple[Boxed, Box, int]]:
        """The ranges of buffers from the first element of `box` to its last, and how far each is moved."""
        if 0 in box.shape:
            return
        strides, length = strides_of(self.shape), self._length
        start = _position(box.offset, strides)
        stop = start + 1 + _position([n - 1 for n in box.shape], strides)
        for n in range(start // length, (stop - 1) // length + 1):
            low, high, shift = max(start, n * length), min(stop, (n + 1) * length), n * length - self._start
            yield self._buffers[n], Box((low - shift,), (high - low,)), shift

    def indexes(self, box: Box) -> list[Index]:
        return [index for buffer, part, _ in self._parts(box) for index in buffer.indexes(part)]

    def extents(self, box: Box) -> Iterator[Extent]:
        for buffer, part, shift in self._parts(box):
            for held, extent, start, (step,) in _clipped(buffer, part):
                first = held.offset[0] + shift
                for run in flat_boxes(self.shape, first, first + held.shape[0]):
                    strides = None if step == 1 else tuple(step * stride for stride in strides_of(run.shape))
                    yield Extent(run, extent.file, start, strides)
                    start += run.numel * step * self.dtype.itemsize
