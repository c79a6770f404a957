"""A stored tensor as a user holds it."""

import operator
from typing import Any

import torch

from dcheckpoint import dtypes
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.reading import read_box
from dcheckpoint.sharding.box import Box


class LazyTensor:
    """Reads nothing until it is sliced or read, and then gives a new tensor on the CPU."""

    def __init__(self, stored: StoredTensor) -> None:
        self._stored = stored
        self.shape, self.dtype, self.ndim = torch.Size(stored.shape), stored.dtype, len(stored.shape)

    def read(self) -> torch.Tensor:
        return read_box(self._stored)

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Integers, slices, `None` and `...`, as on a tensor. Only the box that they span is read."""
        items = list(index) if isinstance(index, tuple) else [index]
        taken = sum(item is not None and item is not Ellipsis for item in items)
        if any(isinstance(item, bool) for item in items) or sum(item is Ellipsis for item in items) > 1:
            raise IndexError("a stored tensor takes integers, slices, None and one ...; read() it for other indices")
        if taken > self.ndim:
            raise IndexError(f"too many indices for a tensor of shape {list(self.shape)}")
        box, dim = Box.whole(self.shape), 0
        rest: list[Any] = []
        for item in items:
            if item is None or item is Ellipsis:
                dim += 0 if item is None else self.ndim - taken
                rest.append(item)
                continue
            span = range(self.shape[dim])
            if isinstance(item, slice):
                span = span[item]
                if span.step < 0:
                    raise ValueError("step must be greater than zero")
                box = box.along(dim, span[0], span[-1] - span[0] + 1) if span else box.along(dim, 0, 0)
                rest.append(slice(None, None, span.step))
            else:
                box = box.along(dim, span[operator.index(item)], 1)
                rest.append(0)
            dim += 1
        return read_box(self._stored, box)[tuple(rest)]

    def __repr__(self) -> str:
        return f"LazyTensor(shape={list(self.shape)}, dtype={dtypes.label(self.dtype)})"
