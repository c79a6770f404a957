"""The pickle of a `torch.save` file, made of nothing but what `torch.load(weights_only=True)` takes."""

import argparse
import codecs
import collections
import contextlib
import io
import pickle
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dcheckpoint.exporting.filling import Held
from dcheckpoint.formats.arrays import LazyArray
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.sharding.box import Box, Shape, strides_of

_KEPT = (type(None), bool, float, complex, str, torch.Size, torch.dtype, torch.device)
_LARGEST_INT = 2 ** (8 * 255 - 1)


@dataclass(frozen=True)
class Leaf:
    """Stands for a tensor. Those of one `tensor` load tied."""

    name: str
    tensor: StoredTensor
    dtype: torch.dtype


@dataclass(frozen=True)
class _Call:
    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return self.function, self.arguments


@dataclass(frozen=True)
class _Storage:
    kind: type
    key: int
    length: int


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: Any) -> tuple[Any, ...] | None:
        return ("storage", item.kind, str(item.key), "cpu", item.length) if type(item) is _Storage else None


class _Lowering:
    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self._keys: dict[int, int] = {}

    def lower(self, value: Any) -> Any:
        """`value`, with each type that torch would refuse replaced by its nearest plain form."""
        kind = type(value)
        if kind in _KEPT or (kind is int and abs(value) < _LARGEST_INT):
            return value
        if kind is Leaf:
            return self._tensor(value, value.tensor.shape, value.dtype)
        if kind is LazyArray:
            dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype
            return self._tensor(Leaf("an array", value.data, torch.uint8), value.shape, dtype)
        if isinstance(value, torch.Tensor):
            return self.lower(Leaf("a value", Held(value), value.dtype))
        if kind in (bytes, bytearray):  # pickle spells empty bytes in a way that torch refuses
            data = _Call(codecs.encode, (value.decode("latin1"), "latin1"))
            return data if kind is bytes else _Call(bytearray, (data,))
        if isinstance(value, np.ndarray):
            with contextlib.suppress(TypeError, ValueError):
                return self.lower(torch.from_numpy(value.copy()))
        if isinstance(value, np.ndarray | np.generic) and not isinstance(plain := value.tolist(), np.generic):
            return self.lower(plain)
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            return self.lower(vars(value))
        if isinstance(value, dict):
            items = {self.lower(key): self.lower(item) for key, item in value.items()}
            return kind(items) if kind in (collections.OrderedDict, collections.Counter) else items
        for kinds, plain in (((tuple,), tuple), ((set, frozenset), set), ((list, range, collections.deque), list)):
            if isinstance(value, kinds):
                return plain(map(self.lower, value))
        return hex(value) if kind is int else str(value)

    def _tensor(self, leaf: Leaf, shape: Shape, dtype: torch.dtype) -> _Call:
        """Rebuild a tensor of this shape and dtype from the bytes of `leaf`."""
        key = self._keys.setdefault(id(leaf.tensor), len(self.leaves))
        if key == len(self.leaves):
            self.leaves.append(leaf)
        sample = torch.empty(0, dtype=dtype, device="cpu")
        rebuild, (_, _, _, _, *rest) = sample.__reduce_ex__(2)
        count = Box.whole(shape).numel
        if rest[-1] is dtype:  # the newer dtypes have no storage class of their own
            storage = _Storage(torch.UntypedStorage, key, count * dtype.itemsize)
        else:
            storage = _Storage(getattr(torch, sample.type()[6:].replace("Tensor", "Storage")), key, count)
        return _Call(rebuild, (storage, 0, tuple(shape), strides_of([max(n, 1) for n in shape]), *rest))


def pickled(tree: Any) -> tuple[bytes, list[Leaf]]:
    """The pickle of `tree`, and the tensors that it expects in the records `data/0`, `data/1` and so on."""
    lowering, output = _Lowering(), io.BytesIO()
    _Pickler(output, protocol=2).dump(lowering.lower(tree))
    return output.getvalue(), lowering.leaves
