"""Tensors put together from boxes of others, with no arithmetic."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch

from dcheckpoint.formats.catalog import Boxed, Computed, Extent, Index, StoredTensor
from dcheckpoint.sharding.box import Box, Shape, replaced, strides_of


class Part(NamedTuple):
    """`box` of `source` goes to `place`. Their shapes are equal but for leading dimensions of length 1."""

    source: StoredTensor
    box: Box
    place: Box


def assembled(shape: Shape, parts: Sequence[Part]) -> StoredTensor:
    """The tensor that `parts`, listed in row-major order, cover. It is `Boxed` if their sources are."""
    return (_Moved if all(isinstance(part.source, Boxed) for part in parts) else _Joined)(shape, parts)


def taken(source: StoredTensor, dim: int, runs: Sequence[range]) -> StoredTensor:
    """These runs of one dimension, end to end."""
    whole, parts, at = Box.whole(source.shape), [], 0
    for run in runs:
        parts.append(Part(source, whole.along(dim, run.start, len(run)), whole.along(dim, at, len(run))))
        at += len(run)
    return assembled(replaced(source.shape, dim, at), parts)


def _resized(values: Shape, ndim: int, fill: int) -> Shape:
    return (fill,) * (ndim - len(values)) + values[-ndim:]


def _carried(box: Box, old: Box, new: Box) -> Box:
    """Where `box`, which lies in `old`, is once `old` has become `new`."""
    inner, ndim = box.within(old), len(new.shape)
    return Box(_resized(inner.offset, ndim, 0), _resized(inner.shape, ndim, 1)).moved(new.offset)


class _Assembled(StoredTensor):
    def __init__(self, shape: Shape, parts: Sequence[Part]) -> None:
        first = parts[0].source
        self.shape, self.dtype, self.role, self._parts = shape, first.dtype, first.role, parts
        self.never_cast = next((part.source.never_cast for part in parts if part.source.never_cast), None)

    def _within(self, box: Box) -> Iterator[Part]:
        """The parts, cut down to `box`."""
        parts, start = self._parts, box.offset[0]
        first = bisect_right(parts, start, key=lambda part: part.place.offset[0] + part.place.shape[0])
        last = bisect_left(parts, start + box.shape[0], key=lambda part: part.place.offset[0])
        for part in parts[first:last]:
            if common := part.place.intersect(box):
                yield (
                    part if common == part.place else Part(part.source, _carried(common, part.place, part.box), common)
                )


class _Moved(_Assembled, Boxed):
    def indexes(self, box: Box) -> list[Index]:
        return [index for part in self._within(box) for index in cast(Boxed, part.source).indexes(part.box)]

    def extents(self, box: Box) -> Iterator[Extent]:
        for part in self._within(box):
            for extent in cast(Boxed, part.source).extents(part.box):
                if common := extent.box.intersect(part.box):
                    strides = extent.strides or strides_of(extent.box.shape)
                    skipped = sum(i * step for i, step in zip(common.within(extent.box).offset, strides, strict=True))
                    yield Extent(
                        _carried(common, part.box, part.place),
                        extent.file,
                        extent.start + skipped * self.dtype.itemsize,
                        _resized(strides, len(self.shape), 0),
                    )


class _Joined(_Assembled, Computed):
    def inputs(self, box: Box) -> list[tuple[StoredTensor, Box]]:
        return [(part.source, part.box) for part in self._within(box)]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        if len(inputs) == 1:
            return inputs[0].view(box.shape)
        joined = torch.empty(box.shape, dtype=self.dtype, device="cpu")
        for part, values in zip(self._within(box), inputs, strict=True):
            joined[part.place.within(box).slices] = values.view(part.place.shape)
        return joined
