"""Telling packed weights from plain ones by their names and dtypes, whatever the scheme."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from dcheckpoint import dtypes
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.sharding.box import Shape
from dcheckpoint.weights.quantized.settings import declared

_NARROW = {dtype for dtype in dtypes.NAME_OF if dtype.itemsize == 1 and dtype != torch.bool}
_WORDS = {torch.int16, torch.int32, torch.uint32}

_ALWAYS_PACKED = ("qweight", "weight_packed", "W_q", "weight.int8.col", "weight._data")
_SCALE_ENDINGS = ("_scale", "_scale_inv", "_scales", ".absmax")
_SCALES_OF_WEIGHT = ("scale", "scales", "scale_weight", "SCB", "per_channel_scale", "weights_scaling_factor")


@dataclass(frozen=True)
class Layer:
    """A packed weight, under the name that it has in the file: `prefix + leaf`."""

    prefix: str
    leaf: str
    tensors: Mapping[str, StoredTensor]

    @property
    def name(self) -> str:
        return self.prefix + self.leaf

    @property
    def module(self) -> str:
        return self.prefix.partition("/")[2].removesuffix(".")

    @property
    def weight(self) -> StoredTensor:
        return self.tensors[self.name]

    def get(self, leaf: str) -> StoredTensor | None:
        return self.tensors.get(self.prefix + leaf)

    def need(self, leaf: str, shape: Shape, dtype: torch.dtype | None, scheme: str) -> StoredTensor:
        """The tensor `leaf` of this module, which must have this shape and dtype (None: any float)."""
        found = self.get(leaf)
        if found and found.shape == shape and (found.dtype == dtype if dtype else found.dtype.is_floating_point):
            return found
        state = f"is {dtypes.label(found.dtype)} {list(found.shape)}" if found else "is missing"
        raise self.misfit(
            leaf, f"{state}, and should be {dtypes.label(dtype) if dtype else 'float'} {list(shape)}", scheme
        )

    def misfit(self, leaf: str, fault: str, scheme: str) -> CheckpointError:
        return CheckpointError(
            f"the quantization settings ({scheme}) do not fit the tensors: {self.prefix}{leaf} {fault}. Check that "
            "the config files are the ones that came with these weights"
        )


def packed_layers(catalog: Catalog) -> list[Layer]:
    """The weights that mean nothing without a scale. This reads no tensor bytes and never fails on a config."""
    layers, bare = [], []
    for name, tensor in catalog.tensors.items():
        if tensor.dtype in _NARROW or tensor.dtype in _WORDS:
            leaf = next(filter(name.endswith, _ALWAYS_PACKED), None) or name.rpartition(".")[2].rpartition("/")[2]
            layer = Layer(name.removesuffix(leaf), leaf, catalog.tensors)
            if layer.leaf in _ALWAYS_PACKED or _has_scale(layer):
                layers.append(layer)
            elif layer.leaf == "weight":
                bare.append(layer)
    return layers + bare if bare and _may_be_quantized(catalog) else layers


def _has_scale(layer: Layer) -> bool:
    if layer.leaf == "weight":
        if any(map(layer.get, _SCALES_OF_WEIGHT)):
            return True
    elif layer.weight.dtype not in _NARROW:
        return False
    return any(layer.get(layer.leaf.removesuffix("_blocks") + ending) for ending in _SCALE_ENDINGS)


def _may_be_quantized(catalog: Catalog) -> bool:
    try:
        return declared(catalog) is not None
    except CheckpointError:
        return True
