"""Plain values as bytes: MessagePack, with an extension for each type that it lacks. No pickle."""

import argparse
import collections
import contextlib
import datetime
import decimal
import fractions
import math
import pathlib
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from dcheckpoint import dtypes
from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.memory import view_of

MAX_DEPTH = 100

_NATIVE = frozenset({type(None), bool, float, str, bytes})
FACTORIES = {None: None} | {kind.__name__: kind for kind in (int, float, str, list, dict, set)}


def _from_array(array: np.ndarray | np.generic) -> list[Any]:
    if array.dtype.hasobject:
        raise TypeError("a NumPy array of objects")
    return [_describe_dtype(array.dtype), list(array.shape), array.tobytes()]


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    """A dtype's description, if that gives the dtype back. Those of other libraries are described as raw bytes."""
    with contextlib.suppress(ValueError):
        descr = np.lib.format.dtype_to_descr(dtype)
        if np.lib.format.descr_to_dtype(descr) == dtype:
            return descr
    raise TypeError(f"NumPy data of the dtype {dtype}")


def _to_array(parts: list[Any]) -> np.ndarray:
    descr, shape, data = parts
    dtype = np.lib.format.descr_to_dtype(descr)
    if dtype.hasobject or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError("an array's shape and size do not agree")
    return np.ndarray(shape, dtype, bytearray(data))


def _to_scalar(parts: list[Any]) -> Any:
    """Text does not go through an array, which holds at least one character and drops the NULs at the end."""
    descr, _, data = parts
    dtype = np.lib.format.descr_to_dtype(descr)
    if dtype.kind == "S":
        return np.bytes_(data[: dtype.itemsize])
    if dtype.kind == "U":
        return np.str_(data[: dtype.itemsize].decode("utf-32-be" if descr[0] == ">" else "utf-32-le", "surrogatepass"))
    return np.void(b"") if dtype == "V0" else _to_array(parts)[()]


def _from_tensor(tensor: torch.Tensor) -> list[Any]:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise TypeError("a tensor that is sparse, nested, quantized or on the meta device")
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return [dense.dtype, list(dense.shape), bytes(view_of(dense))]


def _to_tensor(parts: list[Any]) -> torch.Tensor:
    dtype, shape, data = parts
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.view(shape)


def _to_dtype(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _from_defaultdict(mapping: collections.defaultdict[Any, Any]) -> list[Any]:
    for name, factory in FACTORIES.items():
        if mapping.default_factory is factory:
            return [name, dict(mapping)]
    raise TypeError("a defaultdict with a factory of its own")


def _to_namespace(kind: type, fields: dict[Any, Any]) -> Any:
    namespace = kind()
    vars(namespace).update(fields)
    return namespace


def _in_order(items: set[Any] | frozenset[Any]) -> list[Any]:
    """The same order in every process, so that equal sets have equal bytes."""
    return sorted(items, key=lambda item: msgspec.msgpack.encode(_lower(item, 1)))


# An extension's code is its position here, so entries are only ever added at the end.
_EXTENSIONS: list[tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (tuple, list, tuple),
    (int, hex, lambda text: int(text, 16)),
    (set, _in_order, set),
    (frozenset, _in_order, frozenset),
    (complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    (bytearray, bytes, bytearray),
    (range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    (collections.OrderedDict, dict, collections.OrderedDict),
    (collections.Counter, dict, collections.Counter),
    (collections.defaultdict, _from_defaultdict, lambda p: collections.defaultdict(FACTORIES[p[0]], p[1])),
    (collections.deque, lambda q: [list(q), q.maxlen], lambda parts: collections.deque(*parts)),
    (np.ndarray, _from_array, _to_array),
    (np.generic, _from_array, _to_scalar),
    (torch.Tensor, _from_tensor, _to_tensor),
    (torch.Size, list, torch.Size),
    (torch.dtype, dtypes.label, _to_dtype),
    (torch.device, str, torch.device),
    (pathlib.PosixPath, str, pathlib.Path),
    (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    (datetime.timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda p: datetime.timedelta(*p)),
    (decimal.Decimal, str, decimal.Decimal),
    (fractions.Fraction, lambda f: [f.numerator, f.denominator], lambda p: fractions.Fraction(*p)),
    (argparse.Namespace, vars, partial(_to_namespace, argparse.Namespace)),
    (types.SimpleNamespace, vars, partial(_to_namespace, types.SimpleNamespace)),
]
# What each must hold. A constructor that got a range or an empty array instead could make any size of it.
_PAYLOADS: dict[type, Any] = {
    **dict.fromkeys((tuple, set, frozenset, torch.Size), list),
    **dict.fromkeys((collections.OrderedDict, collections.Counter, argparse.Namespace, types.SimpleNamespace), dict),
    **dict.fromkeys((np.ndarray, np.generic), tuple[str | list[Any], list[int], bytes]),
    **dict.fromkeys((range, datetime.timedelta), tuple[int, int, int]),
    complex: tuple[float, float],
    bytearray: bytes,
    collections.defaultdict: tuple[str | None, dict],
    collections.deque: tuple[list, int | None],
    torch.Tensor: tuple[Any, list[int], bytes],
    fractions.Fraction: tuple[int, int],
}
_CODES = {kind: code for code, (kind, _, _) in enumerate(_EXTENSIONS)}

TYPES = _NATIVE | {list, dict, *_CODES}
"""The classes that a value may be made of, beside NumPy's scalars. Their subclasses are not among them."""


def _is_flat(items: Any) -> bool:
    """Whether MessagePack takes these as they are. This spares long lists a call for each item."""
    kinds = set(map(type, items))
    if kinds == {int}:
        return min(items) >= -(2**63) and max(items) < 2**64
    return kinds <= _NATIVE


def _lower(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _NATIVE or (kind is int and -(2**63) <= value < 2**64):
        return value
    if depth > MAX_DEPTH:
        raise TypeError(f"more than {MAX_DEPTH} levels, or itself")
    if kind is list:
        return value if _is_flat(value) else [_lower(item, depth + 1) for item in value]
    if kind is dict:
        if _is_flat(value) and _is_flat(value.values()):
            return value
        return {_Key.of(_lower(key, depth + 1)): _lower(item, depth + 1) for key, item in value.items()}
    code = _CODES.get(np.generic if isinstance(value, np.generic) else kind)
    if code is None:
        raise TypeError(f"a {kind.__module__}.{kind.__qualname__}")
    return msgspec.msgpack.Ext(code, _pack(_lower(_EXTENSIONS[code][1](value), depth)))


class _Key:
    """An extension as the key of a dict, for which msgspec's own class will not do: it has no hash."""

    def __init__(self, extension: msgspec.msgpack.Ext) -> None:
        self.extension = extension

    @staticmethod
    def of(key: Any) -> Any:
        return _Key(key) if isinstance(key, msgspec.msgpack.Ext) else key


def _pack(lowered: Any) -> bytes:
    return msgspec.msgpack.encode(lowered, enc_hook=lambda key: key.extension)


def encode(value: Any, name: str) -> bytes:
    """Equal values of equal types give equal bytes. A type that would not come back as it is, is refused."""
    try:
        return _pack(_lower(value, 1))
    except (TypeError, UnicodeEncodeError, msgspec.EncodeError) as error:
        raise CheckpointError(
            f"{name} cannot be stored without pickle: it holds {error}. Store plain values, NumPy arrays, "
            "tensors and dataclasses, or give the object state_dict and load_state_dict"
        ) from None


def decode(data: bytes | memoryview, name: str) -> Any:
    def unpack(packed: bytes | memoryview, depth: int) -> Any:
        if depth > MAX_DEPTH + 1:
            raise ValueError(f"more than {MAX_DEPTH} levels")

        def build(code: int, inner: memoryview) -> Any:
            kind, _, make = _EXTENSIONS[code]
            return make(msgspec.convert(unpack(inner, depth + 1), _PAYLOADS.get(kind, str), builtin_types=[bytes]))

        return msgspec.msgpack.decode(packed, ext_hook=build)

    try:
        return unpack(data, 0)
    except Exception as error:  # each type's constructor has its own way to refuse
        raise DamagedError(f"the value {name} is damaged: {type(error).__name__}: {error}") from error
