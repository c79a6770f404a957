"""Float8 weights with a scale for the whole tensor, for each output or for each block."""

import math
from collections.abc import Sequence

import torch

from dcheckpoint import dtypes
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.sharding.box import Box
from dcheckpoint.weights.quantized.layers import Layer
from dcheckpoint.weights.quantized.scheme import Cut, Unpacked

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


def scale_leaf(layer: Layer) -> str:
    """Both names are factors, despite the `_inv`."""
    return layer.leaf + ("_scale_inv" if layer.get(layer.leaf + "_scale_inv") else "_scale")


def is_blocked(layer: Layer) -> bool:
    """Whether the layer's scale is neither one number nor one for each output."""
    scale, rows = layer.get(scale_leaf(layer)), layer.weight.shape[:-1]
    return scale is not None and math.prod(scale.shape) != 1 and scale.shape not in (rows, (*rows, 1))


class Fp8(Unpacked):
    """The weight is a matrix, or several stacked, as fused experts are."""

    def __init__(self, layer: Layer, block: tuple[int, int] | None) -> None:
        scheme = f"FP8 in blocks of {block[0]} x {block[1]}" if block else "FP8 with no weight_block_size"
        weight, leaf = layer.weight, scale_leaf(layer)
        shape = self.shape = weight.shape
        if weight.dtype not in FLOAT8 or len(shape) < 2 or 0 in shape:
            raise layer.misfit(
                layer.leaf, f"is {dtypes.label(weight.dtype)} {list(shape)}, not a float8 matrix", scheme
            )
        found, rows = layer.get(leaf), shape[:-1]
        if found and not block and math.prod(found.shape) == 1:
            self._block, counts = shape, found.shape
        elif found and not block and found.shape in (rows, (*rows, 1)):
            self._block, counts = (*[1] * len(rows), shape[-1]), found.shape
        elif block:
            self._block = (*[1] * (len(shape) - 2), *block)
            counts = tuple(-(-length // size) for length, size in zip(shape, self._block, strict=True))
        else:
            counts = ()
        self.stored = weight, layer.need(leaf, counts, None, scheme)

    def _blocks(self, box: Box) -> Box:
        first = tuple(span.start // size for span, size in zip(box.slices, self._block, strict=True))
        last = (-(-span.stop // size) for span, size in zip(box.slices, self._block, strict=True))
        return Box(first, tuple(stop - start for start, stop in zip(first, last, strict=True)))

    def inputs(self, box: Box) -> list[tuple[StoredTensor, Box]]:
        (weight, scale), blocks = self.stored, self._blocks(box)
        ndim = len(scale.shape)
        wanted = Box.whole(scale.shape) if self._block == self.shape else Box(blocks.offset[:ndim], blocks.shape[:ndim])
        return [(weight, box), (scale, wanted)]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        weight, scales = inputs
        # Looking each byte up is several times as fast as torch's own cast from float8.
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(weight.dtype).float()
        values = table.index_select(0, weight.view(torch.uint8).view(-1).int()).view(box.shape)
        scales = scales.float().view(self._blocks(box).shape)
        for dim, (span, size) in reversed(list(enumerate(zip(box.slices, self._block, strict=True)))):
            if scales.shape[dim] > 1:
                blocks = torch.arange(span.start, span.stop, device="cpu") // size
                scales = scales.index_select(dim, blocks - span.start // size)
        return values.mul_(scales).to(self.dtype)

    def cut(self, cut: Cut) -> Sequence[StoredTensor]:
        (weight, scale), dim = self.stored, cut.dim
        if self._block[dim] < self.shape[dim]:
            scale = cut.of_blocks(scale, dim, self._block[dim], "block")
        return cut.of(weight, dim), scale
