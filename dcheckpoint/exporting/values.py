"""Plain values on their way through an export, without holding the large NumPy arrays in them.

The codec takes and gives whole values. So before a value is decoded or encoded, a short text takes the place of
each large array, and afterwards the array is put back: as a `LazyArray` in the value, or as bytes in the encoding.
"""

import argparse
import collections
import itertools
import math
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dcheckpoint.formats.arrays import LARGE, ArrayBytes, LazyArray, is_large
from dcheckpoint.formats.catalog import StoredTensor, StoredValue
from dcheckpoint.formats.plain import Placeholder
from dcheckpoint.formats.source import parsing
from dcheckpoint.reading import read_box
from dcheckpoint.sharding.box import Box
from dcheckpoint.sizes import MIB
from dcheckpoint.state import values
from dcheckpoint.weights.assembled import Part, assembled, taken

_Piece = bytes | StoredTensor
"""A stretch of an encoding."""

_WINDOW = 1 * MIB
_ARRAY = 11  # the extension's code in docs/format.md

# MessagePack's first bytes. For the first table, how many bytes follow; for the second, how many give that number.
_FIXED = {0xCA: 4, 0xCB: 8} | {0xCC + n: 1 << n % 4 for n in range(8)} | {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}
_FIXED |= {0xA0 + n: n for n in range(32)} | {0xD4 + n: 1 << n for n in range(5)}
_COUNTED = {first + n: 1 << n for first in (0xC4, 0xC7, 0xD9) for n in range(3)}
_EXTENSIONS = frozenset({0xC7, 0xC8, 0xC9, *range(0xD4, 0xD9)})
_BIN32, _EXT32, _ARRAY_OF_3, _NIL = b"\xc6", b"\xc9", b"\x93", b"\xc0"


def read_lazily(name: str, value: StoredValue) -> Any:
    """Read a value, with a `LazyArray` in the place of each large array."""
    if value.lazy:
        return value.lazy()
    if value.small or value.encoded is None or (encoded := value.encoded()).nbytes < _WINDOW:
        return value.read()
    arrays: dict[str, LazyArray] = {}
    source, mark = _Encoding(encoded), os.urandom(8).hex()

    def swap(token: _Token) -> list[_Piece] | None:
        if token.code != _ARRAY:
            return None
        *_, last = source.tokens(token.body, token.stop)
        match msgspec.msgpack.decode(source.read(token.body, last.start) + _NIL):
            case [str(descr), list(shape), None] if is_large(dtype := np.dtype(descr), tuple(shape)):
                if math.prod(shape) * dtype.itemsize != last.stop - last.body:
                    raise ValueError("an array's shape and size do not agree")
                text = f"{mark}{len(arrays)}"
                arrays[text] = LazyArray(dtype, tuple(shape), taken(encoded, 0, [range(last.body, last.stop)]))
                return [msgspec.msgpack.encode(text)]
        return None

    with parsing(f"the value {name}"):
        pieces = source.rewritten(swap, LARGE)
    found = values.decode(b"".join(piece for piece in pieces if isinstance(piece, bytes)), name)
    if arrays:
        found = _mapped(found, lambda item: arrays.pop(item, item) if type(item) is str else item)
    return value.read() if arrays else found  # an array may lie in an object that is no container


def encoding_of(name: str, value: StoredValue) -> _Piece:
    """Encode a value for a native file. An object that could not be read gives way to its name."""
    if value.encoded and not value.small:
        return value.encoded()
    arrays: dict[bytes, LazyArray] = {}
    mark = os.urandom(8).hex()

    def storable(item: Any) -> Any:
        if isinstance(item, LazyArray):
            text = f"{mark}{len(arrays)}"
            arrays[text.encode()] = item
            return text
        return repr(item) if isinstance(item, Placeholder) else str(item) if isinstance(item, np.dtype) else item

    def swap(token: _Token) -> list[_Piece] | None:
        if token.code is not None or (array := arrays.get(data[token.body : token.stop])) is None:
            return None
        head = _ARRAY_OF_3 + b"".join(map(msgspec.msgpack.encode, (array.dtype.str, array.shape)))
        return _extension(_ARRAY, [head + _BIN32 + array.data.nbytes.to_bytes(4, "big"), array.data])

    data = values.encode(_mapped(read_lazily(name, value), storable), name)
    if not arrays:
        return data
    tensors = list(map(as_tensor, filter(_size, _Encoding(as_tensor(data)).rewritten(swap, len(mark)))))
    starts = [0, *itertools.accumulate(tensor.nbytes for tensor in tensors)]
    parts = [Part(t, Box.whole(t.shape), Box((at,), t.shape)) for t, at in zip(tensors, starts, strict=False)]
    return assembled((starts[-1],), parts)


def as_tensor(piece: _Piece) -> StoredTensor:
    return ArrayBytes(np.frombuffer(piece, np.uint8)) if isinstance(piece, bytes) else piece


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to all in `value` that is no container. Dicts are changed in place, which keeps their kind."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        _mapped(vars(value), change)
        return value
    if isinstance(value, dict):
        for key in list(value):
            value[_mapped(key, change)] = _mapped(value.pop(key), change)
        return value
    if type(value) is collections.deque:
        return collections.deque((_mapped(item, change) for item in value), value.maxlen)
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_mapped(item, change) for item in value)
    return change(value)


def _size(piece: _Piece) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.nbytes


def _extension(code: int, payload: Sequence[_Piece]) -> list[_Piece]:
    return [_EXT32 + sum(map(_size, payload)).to_bytes(4, "big") + bytes([code]), *payload]


class _Token(NamedTuple):
    """One item of MessagePack. A list or map is only its header, and its items are tokens of their own."""

    start: int
    body: int
    stop: int
    code: int | None
    """Set for an extension."""


class _Encoding:
    """The MessagePack in a flat tensor of bytes, read a window at a time."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor, self._start, self._window = tensor, 0, b""

    def read(self, start: int, stop: int) -> bytes:
        if start < self._start or stop > self._start + len(self._window):
            count = min(max(stop - start, _WINDOW), self._tensor.nbytes - start)
            self._start, self._window = start, read_box(self._tensor, Box((start,), (count,))).numpy().tobytes()
        return self._window[start - self._start : stop - self._start]

    def tokens(self, at: int, stop: int) -> Iterator[_Token]:
        while at < stop:
            head = self.read(at, min(at + 6, stop))
            width, is_extension = _COUNTED.get(head[0], 0), head[0] in _EXTENSIONS
            body = at + 1 + width + is_extension
            end = body + (int.from_bytes(head[1 : 1 + width], "big") if width else _FIXED.get(head[0], 0))
            if end > stop:
                raise ValueError("it is cut short")
            yield _Token(at, body, end, head[1 + width] if is_extension else None)
            at = end

    def rewritten(
        self, swap: Callable[[_Token], list[_Piece] | None], least: int, within: _Token | None = None, depth: int = 0
    ) -> list[_Piece]:
        """Give the encoding, with each token of at least `least` bytes replaced by what `swap` gives, if anything."""
        if depth > values.MAX_DEPTH + 1:
            raise ValueError(f"it has more than {values.MAX_DEPTH} levels")
        done, stop = (within.body, within.stop) if within else (0, self._tensor.nbytes)
        pieces: list[_Piece] = []
        for token in self.tokens(done, stop):
            if token.stop - token.body < least:
                continue
            pieces.append(self.read(done, token.start))
            done, new = token.start, swap(token)
            if new is None and token.code is not None:
                new = _extension(token.code, self.rewritten(swap, least, token, depth + 1))
            if new is not None:
                pieces += new
                done = token.stop
        return [*pieces, self.read(done, stop)]
