"""From what a pickle describes to trees of tensors and plain values."""

import argparse
import collections
import contextlib
import datetime
import pathlib
import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.arrays import LazyArray, is_large
from dcheckpoint.formats.catalog import StoredTensor, StoredValue
from dcheckpoint.formats.pickles import Record
from dcheckpoint.formats.source import MALFORMED
from dcheckpoint.formats.views import DTYPES, View
from dcheckpoint.state.values import MAX_DEPTH

_ATOMS = frozenset({type(None), bool, int, float, torch.Size})
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (int, float, str, list, dict, set)}
_NUMPY_CODE = re.compile(r"[biufcSU]\d{1,6}")
_TENSOR_WEIGHT = 32


@dataclass(frozen=True)
class Placeholder:
    """Stands for an object of a class that is not on the allow-list. None of its code was run."""

    name: str

    def __repr__(self) -> str:
        return f"<placeholder for {self.name!r}>"


def _numpy_dtype(record: Record) -> np.dtype[Any]:
    code, order = (record.args or ())[0], record.state[1]
    if not _NUMPY_CODE.fullmatch(code) or order not in ("<", ">", "|", "="):
        raise ValueError("not a dtype of plain numbers or text")
    return np.dtype(order + code)


def _array(data: Any, dtype: Record, shape: Any, order: Any) -> np.ndarray:
    """An array on the pickle's own bytes."""
    if isinstance(data, str):  # Python 2 wrote bytes as text
        data = data.encode("utf-8", "surrogateescape")
    return np.frombuffer(data, _numpy_dtype(dtype)).reshape(shape, order=order)


def _reconstructed(record: Any) -> np.ndarray:
    if record.args[0].name != "numpy.ndarray":
        raise ValueError("a subclass of ndarray")
    _, shape, dtype, fortran, data = record.state
    return _array(data, dtype, shape, "F" if fortran else "C")


def _default_dict(record: Any) -> Any:
    factory = _FACTORIES.get(record.args[0].name) if record.args else None
    return collections.defaultdict(factory, plain(record.items or {}))


def _deque(record: Any) -> Any:
    return collections.deque(plain(record.entries or []), *record.args[1:])


def _fields(kind: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda record: kind(**plain(record.state or {}))


def _called(kind: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda record: kind(*plain(record.args))


_ALLOWED: dict[str, Callable[[Any], Any]] = {
    "argparse.Namespace": _fields(argparse.Namespace),
    "types.SimpleNamespace": _fields(types.SimpleNamespace),
    "builtins.bytes": _called(lambda: b""),
    "builtins.bytearray": _called(lambda data=b"": bytearray(memoryview(data))),
    "builtins.complex": _called(complex),
    "builtins.range": _called(range),
    "builtins.xrange": _called(range),
    "collections.Counter": _called(lambda counts: collections.Counter(dict.copy(counts))),
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "datetime.date": _called(datetime.date),
    "datetime.datetime": _called(datetime.datetime),
    "datetime.timedelta": _called(datetime.timedelta),
    "pathlib.PosixPath": _called(pathlib.Path),
    "pathlib._local.PosixPath": _called(pathlib.Path),
    "torch.device": _called(torch.device),
    "numpy.dtype": _numpy_dtype,
}
_ARRAYS: dict[str, Callable[[Any], np.ndarray]] = {}
for _core in ("numpy.core", "numpy._core"):
    _ARRAYS[f"{_core}.multiarray._reconstruct"] = _reconstructed
    _ARRAYS[f"{_core}.numeric._frombuffer"] = lambda record: _array(*record.args)
    _ALLOWED[f"{_core}.multiarray.scalar"] = lambda record: _array(record.args[1], record.args[0], (), "C")[()]
_ALLOWED |= dict.fromkeys(_ARRAYS, lambda record: _ARRAYS[record.name](record).copy(order="K"))


def value_of(tree: Callable[[], Any], small: bool) -> StoredValue:
    """Make a stored value of the node that `tree` gives."""
    return StoredValue(lambda: plain(tree()), small, lazy=lambda: plain(_with_lazy_arrays(tree())))


def _with_lazy_arrays(node: Any) -> Any:
    if type(node) in (list, tuple):
        return type(node)(map(_with_lazy_arrays, node))
    if isinstance(node, dict):
        return type(node)({key: _with_lazy_arrays(item) for key, item in node.items()})
    if not isinstance(node, Record) or node.args is None or node.name not in _ALLOWED:
        return node
    if node.name in _ARRAYS:
        with contextlib.suppress(*MALFORMED):
            if is_large((array := _ARRAYS[node.name](node)).dtype, array.shape):
                return LazyArray.of(array)
        return node
    copy = Record(node.name, node.args)
    copy.state, copy.items, copy.entries = map(_with_lazy_arrays, (node.state, node.items, node.entries))
    return copy


def plain(node: Any) -> Any:
    """A new value that equals what a node of a `tree_of` was when it was saved, as far as is allowed."""
    kind = type(node)
    if kind in _ATOMS or kind in (str, bytes, LazyArray):
        return node
    if kind in (list, tuple):
        return kind(map(plain, node))
    if kind in (set, frozenset):
        return kind(map(_plain_key, node))
    if isinstance(node, dict):
        return kind({_plain_key(key): plain(item) for key, item in node.items()})
    if kind is bytearray:
        return bytearray(node)
    if isinstance(node, StoredValue | View):
        return node.read()
    if not isinstance(node, Record):
        return Placeholder("torch.Tensor")
    if node.args is None:
        return DTYPES.get(node.name, Placeholder(node.name))
    if node.name in _ALLOWED:
        try:
            return _ALLOWED[node.name](node)
        except (*MALFORMED, RuntimeError):  # such as an array of objects, or a time with a zone
            pass
    made_by_helper = node.name.endswith("multiarray._reconstruct") and node.args
    return Placeholder(node.args[0].name if made_by_helper and type(node.args[0]) is Record else node.name)


def _plain_key(node: Any) -> Any:
    key = plain(node)
    try:
        hash(key)
    except TypeError:
        return Placeholder(type(key).__name__)
    return key


def _holds_weights(items: dict[Any, Any]) -> bool:
    return any(
        isinstance(item, StoredTensor)
        or (isinstance(item, dict) and any(isinstance(inner, StoredTensor) for inner in item.values()))
        for item in items.values()
    )


def _is_module(node: Any) -> bool:
    return type(node) is Record and type(node.state) is dict and {"_parameters", "_modules"} <= node.state.keys()


class _Walk:
    """Visits each object once, and counts it as often as it is referred to."""

    def __init__(self, limit: int, where: str) -> None:
        self._limit, self._where = limit, where
        # By id: the object (which keeps the id taken), its node, its weight and its height.
        self._seen: dict[int, tuple[Any, Any, int, int]] = {}
        self._weight = self._deepest = 0

    def visit(self, found: Any, depth: int) -> Any:
        kind = type(found)
        if kind in _ATOMS and kind is not torch.Size:
            self._weight += 1
            return found
        if kind in (str, bytes, bytearray, torch.Size):
            self._weight += 1 + len(found) // 8
            return found
        if isinstance(found, StoredTensor):
            self._weight += _TENSOR_WEIGHT
            return found
        if seen := self._seen.get(id(found)):
            _, node, weight, height = seen
            self._weight, self._deepest = self._weight + weight, max(self._deepest, depth + height)
            self._check(depth + height)
            return node
        self._check(depth)
        before, deepest, self._deepest = self._weight, self._deepest, depth
        self._weight += 1
        node = self._descend(found, depth + 1)
        self._seen[id(found)] = (found, node, self._weight - before, self._deepest - depth)
        self._deepest = max(deepest, self._deepest)
        self._check(depth)
        return node

    def _check(self, depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise CheckpointError(
                f"{self._where} is refused: a value holds itself, or nests beyond the limit of {MAX_DEPTH} levels"
            )
        if self._weight > self._limit:
            raise CheckpointError(f"{self._where} is refused: its pickle expands far beyond its size")

    def _descend(self, found: Any, depth: int) -> Any:
        if isinstance(found, dict):
            return type(found)({self.visit(key, depth): self.visit(item, depth) for key, item in found.items()})
        if not isinstance(found, Record):
            return type(found)([self.visit(item, depth) for item in found])
        if _is_module(found):
            return self._state_dict(found.state, depth)
        if found.items and _holds_weights(found.items):  # some subclass of dict
            return self._descend(found.items, depth)
        if found.name in _ALLOWED:
            copy = Record(found.name, self.visit(found.args, depth))
            copy.state, copy.items, copy.entries = (
                self.visit(part, depth) for part in (found.state, found.items, found.entries)
            )
            return copy
        return found

    def _state_dict(self, state: dict[str, Any], depth: int) -> dict[str, Any]:
        """The tensors of a module that was pickled whole, under the names that `state_dict` gives them."""
        left_out = state.get("_non_persistent_buffers_set", ())
        own = {**state["_parameters"], **state["_buffers"]}
        tensors = {
            key: self.visit(item, depth) for key, item in own.items() if item is not None and key not in left_out
        }
        for prefix, child in state["_modules"].items():
            if _is_module(child):
                below = self.visit(child, depth)
                self._weight += len(below) * (len(prefix) // 8)
                self._check(depth)
                tensors.update({prefix + "." + key: item for key, item in below.items()})
        return tensors


def tree_of(found: Any, size: int, where: str) -> Any:
    """What `pickles.parse` gave for `size` bytes, made safe to walk: no cycles, and no great depth or size.

    Modules and subclasses of dict that hold weights become dicts. The inside of other unknown classes is
    kept as it is, and must not be walked.
    """
    return _Walk(1_000_000 + 8 * size, where).visit(found, 0)
