"""Planning a read: which ranges of which files, and where their bytes go."""

import math
from collections.abc import Iterator, Sequence

import msgspec
import torch

from dcheckpoint.errors import DamagedError
from dcheckpoint.formats.catalog import Boxed, DataFile, Extent, StoredTensor
from dcheckpoint.memory import is_raw
from dcheckpoint.sharding.box import Box, Shape, cover_fault, flat_boxes, is_dense, strides_of
from dcheckpoint.storage import ALIGNMENT
from dcheckpoint.threads import run_all

_INDEX_READERS = 16


class Request(msgspec.Struct, gc=False):
    """Put `box` of `tensor` in `into`: a plain tensor of the box's shape, with any dtype, device and strides."""

    tensor: StoredTensor
    box: Box
    into: torch.Tensor


class Copy(msgspec.Struct, gc=False):
    """Bytes `start` to `stop` of a file hold elements of `into`.

    With no `strides`, they go as they are to byte `at` of its memory. Otherwise they are elements of
    `dtype` with those strides, and go to its `part`.
    """

    start: int
    stop: int
    into: torch.Tensor
    at: int = 0
    part: Box | None = None
    strides: Shape | None = None
    dtype: torch.dtype = torch.uint8


class Run(msgspec.Struct, gc=False):
    """One read: whole blocks of one window of a file, and the copies that it serves."""

    file: DataFile
    start: int
    stop: int
    copies: list[Copy]


class _Overlap(msgspec.Struct, gc=False):
    """How a stored box meets a wanted one. Positions count elements."""

    part: Box
    numel: int
    strides: Shape
    skip: int
    span: int
    at: int | None
    """Where the elements start in the wanted box, if they are one run both there and in the file."""


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def _span(shape: Shape, strides: Shape) -> int:
    return 1 + _dot([n - 1 for n in shape], strides)


def _overlap(extent: Extent, wanted: Box) -> _Overlap | None:
    if len(extent.box.shape) != len(wanted.shape):
        raise DamagedError(f"{extent.file.url} is damaged: a part of a tensor has the wrong number of dimensions")
    common = extent.box.intersect(wanted)
    if common is None:
        return None
    strides = strides_of(extent.box.shape) if extent.strides is None else extent.strides
    part, steps = common.within(wanted), strides_of(wanted.shape)
    dense = is_dense(part.shape, strides) and is_dense(part.shape, steps)
    skip = _dot(common.within(extent.box).offset, strides)
    return _Overlap(
        part,
        part.numel,
        strides,
        skip,
        _span(part.shape, strides),
        _dot(part.offset, steps) if dense else None,
    )


def plan_runs(requests: Sequence[Request]) -> list[Run]:
    """The reads that serve the requests for `Boxed` tensors. This reads headers, and no tensor bytes."""
    boxed = [(r.tensor, r.box, r.into) for r in requests if isinstance(r.tensor, Boxed) and 0 not in r.box.shape]
    indexes = list({id(index): index for tensor, box, _ in boxed for index in tensor.indexes(box)}.values())
    run_all(indexes, lambda index, _: index.load(), _INDEX_READERS)
    copies: dict[DataFile, list[Copy]] = {}
    overlaps: dict[tuple[Box, Shape | None, Box], _Overlap | None] = {}
    covers: set[tuple[int, ...]] = set()
    for tensor, box, into in boxed:
        dtype, found, parts = tensor.dtype, 0, []
        size, raw = dtype.itemsize, into.dtype == dtype and is_raw(into)
        for extent in tensor.extents(box):
            key = (extent.box, extent.strides, box)
            try:
                overlap = overlaps[key]
            except KeyError:
                overlap = overlaps[key] = _overlap(extent, box)
            if overlap is not None:
                found += overlap.numel
                parts.append(overlap.part)
                start = extent.start + overlap.skip * size
                stop = start + overlap.span * size
                if raw and overlap.at is not None:
                    copy = Copy(start, stop, into, overlap.at * size)
                else:
                    copy = Copy(start, stop, into, 0, overlap.part, overlap.strides, dtype)
                copies.setdefault(extent.file, []).append(copy)
        if found != box.numel:
            raise DamagedError(
                f"the checkpoint is damaged: it holds {found} of the {box.numel} elements at {box} of a tensor "
                f"of shape {list(tensor.shape)}"
            )
        if len(parts) > 1 and (cover := tuple(map(id, parts))) not in covers:  # `overlaps` keeps the parts alive
            if fault := cover_fault(box.shape, parts):
                raise DamagedError(f"the checkpoint is damaged: in {box} of a tensor, {fault}")
            covers.add(cover)
    return [run for file, wanted in copies.items() for run in _coalesce(file, wanted)]


def _coalesce(file: DataFile, copies: list[Copy]) -> list[Run]:
    window, unit = file.store.read_size, file.block or ALIGNMENT
    gap = max(file.store.read_gap, unit)
    pieces: list[Copy] = []
    for copy in copies:
        if copy.start < 0 or copy.stop > file.size:
            raise DamagedError(f"{file.url} is cut short: it has {file.size} bytes, and {copy.stop} are needed")
        if copy.start // window == (copy.stop - 1) // window and (not copy.strides or copy.stop - copy.start <= gap):
            pieces.append(copy)
        else:
            pieces += _cut(copy, window, gap)
    pieces.sort(key=lambda copy: copy.start)
    runs: list[Run] = []
    run, edge = None, 0
    for copy in pieces:
        if run is not None and copy.start < edge and copy.start - run.stop < gap:
            run.copies.append(copy)
            if copy.stop > run.stop:
                run.stop = copy.stop + -copy.stop % unit
        else:
            run = Run(file, copy.start - copy.start % unit, copy.stop + -copy.stop % unit, [copy])
            edge = (copy.start // window + 1) * window
            runs.append(run)
    for run in runs:
        run.stop = min(run.stop, file.size)
    return runs


def _cut(copy: Copy, window: int, gap: int) -> Iterator[Copy]:
    """`copy` in pieces that each start and end in one window, give or take an element, and span no wide gap."""
    edges = range((copy.start // window + 1) * window, copy.stop, window)
    if copy.part is None or copy.strides is None:
        for start, stop in zip([copy.start, *edges], [*edges, copy.stop], strict=True):
            yield Copy(start, stop, copy.into, copy.at + start - copy.start)
        return
    part, size = copy.part, copy.dtype.itemsize
    # Dimensions in the file's order. One of stride 0 repeats its bytes, and is never cut.
    dims = [d for d, n in enumerate(part.shape) if n > 1 and copy.strides[d]]
    dims.sort(key=copy.strides.__getitem__, reverse=True)
    shape, strides = tuple(part.shape[d] for d in dims), tuple(copy.strides[d] for d in dims)

    def piece(box: Box) -> Copy:
        moved = part
        for dim, start, length in zip(dims, box.offset, box.shape, strict=True):
            moved = moved.along(dim, part.offset[dim] + start, length)
        first = copy.start + _dot(box.offset, strides) * size
        return Copy(first, first + _span(box.shape, strides) * size, copy.into, 0, moved, copy.strides, copy.dtype)

    gaps = [strides[d] - _span(shape[d + 1 :], strides[d + 1 :]) for d in range(len(dims))]
    if min(gaps, default=0) < 0:  # its rows overlap in the file, so it cannot be cut by position
        yield copy
    elif max(gaps, default=0) * size >= 2 * gap:
        for index in range(shape[0]):
            yield from _cut(piece(Box.whole(shape).along(0, index, 1)), window, gap)
    else:
        counts = [_count_before(-(-(edge - copy.start) // size), shape, strides) for edge in edges]
        for start, stop in zip([0, *counts], [*counts, math.prod(shape)], strict=True):
            yield from map(piece, flat_boxes(shape, start, stop))


def _count_before(position: int, shape: Shape, strides: Shape) -> int:
    """How many elements lie before `position`, given that they lie in row-major order."""
    if not shape:
        return int(position > 0)
    index = min(position // strides[0], shape[0] - 1)
    return index * math.prod(shape[1:]) + _count_before(position - index * strides[0], shape[1:], strides[1:])
