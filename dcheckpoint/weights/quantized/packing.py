"""The packed layers of a checkpoint, checked against its settings, and the view that unpacks them."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Annotated, Any

import msgspec
import torch

from dcheckpoint import dtypes, names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.catalog import Catalog, Computed, StoredTensor
from dcheckpoint.reading import Request, read
from dcheckpoint.sharding.box import Box
from dcheckpoint.state.roles import MOMENTS, Role
from dcheckpoint.weights.derived import add_new, with_tensors
from dcheckpoint.weights.quantized.fp8 import FLOAT8, Fp8, is_blocked
from dcheckpoint.weights.quantized.integers import GPTQ_BITS, Awq, FirstGptq, Gptq, generation
from dcheckpoint.weights.quantized.layers import Layer, packed_layers
from dcheckpoint.weights.quantized.scheme import Unpacked
from dcheckpoint.weights.quantized.settings import MARKERS, Quantization, Settings, declared
from dcheckpoint.weights.side_files import regex

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ACTIVATION_SCALES = tuple(f".{kind}_scale" for kind in ("input", "output", "activation", "q", "k", "v", "kv", "prob"))
_ADDED = (*_ACTIVATION_SCALES, ".rotary_emb.inv_freq")

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_Unpack = Callable[[Layer], Unpacked]


class Packing:
    """The packed layers of a catalog as it was opened. It knows them by their tensors, whatever they are renamed to.

    Making one marks them as never to be cast. The settings are read when they are first needed.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._layers = catalog, packed_layers(catalog)
        for layer in self._layers:
            for tensor in filter(None, (layer.weight, layer.get("qzeros"))):
                tensor.never_cast = (
                    "it is quantized, and means nothing without its scale. Load open(path).dequantized(dtype) for "
                    "plain weights, or load it into a tensor of its own dtype"
                )

    @property
    def quantization(self) -> Quantization | None:
        return self._checked[0]

    def unpacked(self) -> dict[int, Unpacked]:
        """The plain weights, by the `id` of the packed ones. A scheme that is not known here is refused."""
        found, weights = self._checked
        if found is None or weights is not None:
            return weights or {}
        if found.method == "unknown":
            what = "by a method that none of its config files names"
        else:
            details = [f"{found.bits} bits"] * bool(found.bits) + [found.version] * isinstance(found.version, str)
            what = f"with {found.method}" + (f" ({', '.join(map(str, details))})" if details else "")
        raise CheckpointError(
            f"{self._catalog.url} is quantized {what}. Only GPTQ (2, 3, 4 or 8 bits), AWQ (gemm, 4 bits) and "
            "FP8, with their config files, can be unpacked or cut. Its tensors still load as they are"
        )

    def optional(self, catalog: Catalog) -> frozenset[str]:
        """`catalog.optional`, and what only the quantizer added. This reads the packed layers' biases."""
        biases = {id(bias): bias for layer in self._layers if (bias := layer.get("bias"))}
        requests = [
            Request(bias, Box.whole(bias.shape), torch.empty(bias.shape, dtype=bias.dtype, device="cpu"))
            for bias in biases.values()
        ]
        read(requests)
        added = {id(request.tensor) for request in requests if not request.into.any()}
        added |= {id(tensor) for name, tensor in self._catalog.tensors.items() if name.endswith(_ADDED)}
        added |= {id(order) for layer in self._layers if (order := layer.get("g_idx")) and 0 in order.shape}
        return catalog.optional | {name for name, tensor in catalog.tensors.items() if id(tensor) in added}

    @cached_property
    def _checked(self) -> tuple[Quantization | None, dict[int, Unpacked] | None]:
        settings, layers = declared(self._catalog), self._layers
        if not layers and (settings is None or settings.method in (*_METHODS, *MARKERS)):
            return None, None
        if settings is None:
            plain_fp8 = all(layer.weight.dtype in FLOAT8 for layer in layers)
            settings = Settings("fp8" if plain_fp8 else "unknown", {}, self._catalog.url)
            if plain_fp8 and any(map(is_blocked, layers)):
                return Quantization("fp8", 8, None, "blocks of unknown size"), None
        found, unpack = _METHODS.get(settings.method, _other)(settings, layers)
        return found, {id(layer.weight): unpack(layer) for layer in layers} if unpack else None


def _bits(settings: Settings) -> int:
    if (bits := settings.get("bits", _Positive)) is None:
        raise CheckpointError(f"{settings.where} does not say how many bits its {settings.method} weights have")
    return bits


def _group_size(settings: Settings, default: int = -1) -> int:
    size = settings.get("group_size", int, default)
    if size < 1 and size != -1:
        raise CheckpointError(f"the group size in {settings.where} is {size}, and should be positive or -1")
    return size


def _gptq(settings: Settings, layers: Sequence[Layer]) -> tuple[Quantization, _Unpack | None]:
    bits, size, version = _bits(settings), _group_size(settings), generation(layers[0])
    if settings.layout not in ("gptq", "gptq_v2"):
        return Quantization("gptq", bits, size, settings.layout), None
    if bits not in GPTQ_BITS:
        return Quantization("gptq", bits, size, version), None
    if (said := settings.get("generation", int, version)) != version:
        raise layers[0].misfit("qweight", f"is of version {version}", f"gptq_version {said}")
    overrides = [
        (regex(key.removeprefix("+:"), settings.where), Settings("gptq", settings.options | options, settings.where))
        for key, options in settings.get("dynamic", dict[str, Any], {}).items()
        if not key.startswith("-:") and isinstance(options, dict)
    ]

    def unpack(layer: Layer) -> Unpacked:
        own = next((own for pattern, own in overrides if pattern.match(layer.module)), settings)
        if _bits(own) not in GPTQ_BITS:
            raise CheckpointError(f"{layer.name} is GPTQ of {_bits(own)} bits, and only 2, 3, 4 or 8 can be unpacked")
        if generation(layer) == 0:
            return FirstGptq(layer, _bits(own))
        act_order = own.get("desc_act", bool, False)
        return Gptq(layer, _bits(own), _group_size(own), minus_one=own.layout == "gptq", act_order=act_order)

    return Quantization("gptq", bits, size, version), unpack


def _awq(settings: Settings, layers: Sequence[Layer]) -> tuple[Quantization, _Unpack | None]:
    bits, size = settings.get("bits", _Positive, 4), _group_size(settings, 128)
    known = (bits, settings.layout) == (4, "gemm")
    return Quantization("awq", bits, size, settings.layout), (lambda layer: Awq(layer, size)) if known else None


def _fp8(settings: Settings, layers: Sequence[Layer]) -> tuple[Quantization, _Unpack | None]:
    block = settings.get("weight_block_size", tuple[_Positive, _Positive])
    return Quantization("fp8", 8, block[1] if block else -1, None), lambda layer: Fp8(layer, block)


def _other(settings: Settings, layers: Sequence[Layer]) -> tuple[Quantization, _Unpack | None]:
    if settings.method in MARKERS:
        for layer in layers:
            layer.need(layer.leaf, layer.weight.shape, torch.int8, f"{settings.method}, from {settings.where}")
        return Quantization(settings.method, 8, -1, None), None
    return Quantization(settings.method, settings.get("bits", int), settings.get("group_size", int), None), None


_METHODS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8}


class _Cast(Computed):
    def __init__(self, source: StoredTensor, dtype: torch.dtype) -> None:
        self._source, self.shape, self.dtype, self.role = source, source.shape, dtype, source.role

    def inputs(self, box: Box) -> list[tuple[StoredTensor, Box]]:
        return [(self._source, box)]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return inputs[0].to(self.dtype)


def _usual_dtype(tensors: Iterable[StoredTensor]) -> torch.dtype:
    plain = (tensor for tensor in tensors if tensor.dtype in _PLAIN_DTYPES)
    largest = max(plain, key=lambda tensor: math.prod(tensor.shape), default=None)
    return largest.dtype if largest else torch.float32


def dequantized(catalog: Catalog, packing: Packing, dtype: torch.dtype | None) -> Catalog:
    """`catalog` with a plain `weight` for each packed layer, and with the rest of that model in `dtype` too."""
    if dtype is not None and dtype not in _PLAIN_DTYPES:
        choices = ", ".join(f"torch.{dtypes.label(choice)}" for choice in _PLAIN_DTYPES)
        raise CheckpointError(f"weights can be dequantized to {choices}, and not to {dtype!r}")
    unpacked = packing.unpacked()
    if not unpacked:
        return catalog
    used = {id(tensor) for weight in unpacked.values() for tensor in weight.stored}
    tensors = {name: tensor for name, tensor in catalog.tensors.items() if id(tensor) not in used}
    packed = {name: id(tensor) for name, tensor in catalog.tensors.items() if id(tensor) in unpacked}
    made: dict[int, StoredTensor] = {key: copy.copy(unpacked[key]) for key in packed.values()}
    plain_dtype = dtype or _usual_dtype(tensors.values())
    for weight in made.values():
        weight.dtype = plain_dtype
    models = {names.top_key(name) for name in packed}
    for name, tensor in tensors.items():
        if (
            dtype not in (None, tensor.dtype)
            and tensor.dtype in _PLAIN_DTYPES
            and tensor.role not in (*MOMENTS, Role.STATE)
            and names.top_key(name) in models
        ):
            tensors[name] = made.setdefault(id(tensor), _Cast(tensor, plain_dtype))
    add_new(tensors, {_plain_name(name): made[key] for name, key in packed.items()})
    return with_tensors(catalog, tensors, packing.optional(catalog).intersection(tensors))


def _plain_name(name: str) -> str:
    return name.removesuffix("qweight") + "weight" if name.endswith("qweight") else name
