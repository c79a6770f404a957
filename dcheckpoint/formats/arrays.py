"""Large NumPy arrays inside plain values, in a form that an export can stream as it does a tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dcheckpoint.formats.catalog import Computed, StoredTensor
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sizes import KIB

LARGE = 4 * KIB

_OF_TORCH = frozenset(map(np.dtype, "?bhiqBHIQefdFD"))


def is_large(dtype: np.dtype[Any], shape: Shape) -> bool:
    """Whether an array is worth streaming, and has elements that a tensor can hold too."""
    return dtype in _OF_TORCH and math.prod(shape) * dtype.itemsize >= LARGE


@dataclass(frozen=True)
class LazyArray:
    dtype: np.dtype[Any]
    shape: Shape
    data: StoredTensor
    """Its bytes in row-major order, as a flat tensor."""

    @staticmethod
    def of(array: np.ndarray) -> "LazyArray":
        return LazyArray(array.dtype, array.shape, ArrayBytes(array))


class ArrayBytes(Computed):
    """The bytes of an array that is in memory, in row-major order. Only those that are asked for are copied."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape, self.dtype = array, (array.nbytes,), torch.uint8

    def inputs(self, box: Box) -> Sequence[tuple[StoredTensor, Box]]:
        return ()

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        array, (start,), (count,) = self._array, box.offset, box.shape
        first, skipped = divmod(start, array.itemsize)
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        elements = flat[first : math.ceil((start + count) / array.itemsize)].copy()
        return torch.from_numpy(elements.view(np.uint8)[skipped : skipped + count])
