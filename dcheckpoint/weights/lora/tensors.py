"""Base tensors with an adapter's update added.

They have the base's dtype, but `compute` leaves the rounding to the engine's copy, so that a load into
a wider dtype keeps an update that the base's would round away.
"""

from collections.abc import Sequence

import torch

from dcheckpoint.formats.catalog import Computed, StoredTensor
from dcheckpoint.reading import Request, read
from dcheckpoint.sharding.box import Box, slabs
from dcheckpoint.sizes import MIB

_NORM_SLAB_ELEMENTS = 8 * MIB

_Inputs = list[tuple[StoredTensor, Box]]


class _Updated(Computed):
    def __init__(self, base: StoredTensor) -> None:
        self._base, self.shape, self.dtype, self.role = base, base.shape, base.dtype, base.role
        self._working = torch.promote_types(base.dtype, torch.float32)


class Bias(_Updated):
    def __init__(self, base: StoredTensor, update: StoredTensor, scale: float) -> None:
        super().__init__(base)
        self._update, self._scale = update, scale

    def inputs(self, box: Box) -> _Inputs:
        return [(self._base, box), (self._update, box)]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return inputs[0].to(self._working).add_(inputs[1], alpha=self._scale)


class Lora(_Updated):
    """W + scale * B @ A. If `transposed`, W is [inputs, outputs]."""

    def __init__(self, base: StoredTensor, a: StoredTensor, b: StoredTensor, scale: float, transposed: bool) -> None:
        super().__init__(base)
        self._a, self._b, self._scale, self._transposed = a, b, scale, transposed

    def inputs(self, box: Box) -> _Inputs:
        outputs, inputs = (1, 0) if self._transposed else (0, 1)
        return [
            (self._base, box),
            (self._a, Box.whole(self._a.shape).along(1, box.offset[inputs], box.shape[inputs])),
            (self._b, Box.whole(self._b.shape).along(0, box.offset[outputs], box.shape[outputs])),
        ]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        weight, a, b = (tensor.to(self._working) for tensor in inputs)
        return weight.addmm_(*((a.T, b.T) if self._transposed else (b, a)), alpha=self._scale)


class DoraByRow(_Updated):
    """Each row of `merged` scaled to its magnitude. A row's norm needs all of the row."""

    def __init__(self, merged: Lora, magnitude: StoredTensor) -> None:
        super().__init__(merged)
        self._merged, self._magnitude = merged, magnitude

    def inputs(self, box: Box) -> _Inputs:
        rows = box.along(1, 0, self.shape[1])
        return [*self._merged.inputs(rows), (self._magnitude, Box(box.offset[:1], box.shape[:1]))]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        rows = self._merged.compute(box.along(1, 0, self.shape[1]), inputs[:-1])
        return rows[:, box.slices[1]].mul_((inputs[-1] / torch.linalg.vector_norm(rows, dim=1))[:, None])


class DoraByColumn(_Updated):
    """The same for a transposed weight. Every slab would need all rows, so the norms take a pass of their own."""

    def __init__(self, merged: Lora, magnitude: StoredTensor) -> None:
        super().__init__(merged)
        self._merged, self._magnitude = merged, magnitude
        self._norms: torch.Tensor | None = None

    def _read_norms(self) -> torch.Tensor:
        squares = torch.zeros(self.shape[1], dtype=torch.float64, device="cpu")
        for box in slabs(Box.whole(self.shape), _NORM_SLAB_ELEMENTS):
            values = torch.empty(box.shape, dtype=self._working, device="cpu")
            read([Request(self._merged, box, values)])
            squares[box.slices[1]] += values.square_().sum(0)
        return squares.sqrt_().to(self._working)

    def inputs(self, box: Box) -> _Inputs:
        if self._norms is None:  # here, since several threads call `compute` at once
            self._norms = self._read_norms()
        return [*self._merged.inputs(box), (self._magnitude, Box(box.offset[1:], box.shape[1:]))]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        assert self._norms is not None
        return self._merged.compute(box, inputs[:-1]).mul_(inputs[-1] / self._norms[box.slices[1]])
