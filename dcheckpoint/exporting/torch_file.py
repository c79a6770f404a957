"""A `torch.save` file: a ZIP64 archive, any part of which can be made while others are."""

import bisect
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence

import torch

from dcheckpoint.exporting.filling import Filler, Held, Placed, overlapping
from dcheckpoint.exporting.pickling import Leaf
from dcheckpoint.memory import Buffer
from dcheckpoint.sharding.box import Box

_ALIGNMENT = 64
_VERSION, _DESCRIPTOR_FLAG, _FIRST_DAY, _SEE_ZIP64 = 45, 1 << 3, 0x21, 0xFFFFFFFF
_POLYNOMIAL = 0xEDB88320

_LOCAL = struct.Struct("<4s5H3L2H")
_LOCAL_EXTRA = struct.Struct("<2H2Q2sH")
_DESCRIPTOR = struct.Struct("<4sL2Q")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_CENTRAL_EXTRA = struct.Struct("<2H3Q")
_END = struct.Struct("<4sQ2H2L4Q" + "4sLQL" + "4s4H2LH")
_END_RECORD_SIZE = 44


class TorchFile:
    """Parts must be started in order: each record's CRC-32 follows it, so a part may wait for earlier ones."""

    def __init__(self, pickle: bytes, leaves: Sequence[Leaf], filler: Filler) -> None:
        texts = {"data.pkl": pickle, "byteorder": b"little", "version": b"3\n"}
        records = {
            name: Leaf(name, Held(torch.frombuffer(bytearray(text), dtype=torch.uint8)), torch.uint8)
            for name, text in texts.items()
        } | {f"data/{key}": leaf for key, leaf in enumerate(leaves)}
        self._filler = filler
        self._names = [f"archive/{name}".encode() for name in records]
        self._headers: list[int] = []
        self._placed: list[Placed] = []
        at = 0
        for name, leaf in zip(self._names, records.values(), strict=True):
            self._headers.append(at)
            at += _LOCAL.size + len(name) + _LOCAL_EXTRA.size
            at += -at % _ALIGNMENT
            self._placed.append(Placed(leaf.name, leaf.tensor, Box.whole(leaf.tensor.shape), leaf.dtype, at))
            at = self._placed[-1].stop + _DESCRIPTOR.size
        self._directory = at
        self.size = at + sum(_CENTRAL.size + len(name) + _CENTRAL_EXTRA.size for name in self._names) + _END.size
        self._pieces: dict[int, tuple[int, int]] = {}
        """By where it starts, the CRC-32 and the length of each piece of a record."""
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def fill(self, buffer: Buffer, shift: int, start: int, stop: int) -> None:
        try:
            self._filler.fill(self._placed, buffer, shift, start, stop)
            pieces = {}
            for item in overlapping(self._placed, start, stop):
                first, last = max(start, item.start), min(stop, item.stop)
                pieces[first] = zlib.crc32(buffer.view[first + shift : last + shift]), last - first
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()
            raise
        with self._changed:
            self._pieces |= pieces
            self._changed.notify_all()
        for at, data in self._framing(start, stop):
            first, last = max(start, at), min(stop, at + len(data))
            if first < last:
                buffer.view[first + shift : last + shift] = data[first - at : last - at]

    def _framing(self, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """Headers, descriptors and the directory, with their positions, as far as they lie in this range."""
        for index in range(
            max(0, bisect.bisect_right(self._headers, start) - 1), bisect.bisect_left(self._headers, stop)
        ):
            name, header, item = self._names[index], self._headers[index], self._placed[index]
            extra = item.start - header - _LOCAL.size - len(name)
            fixed = (_VERSION, _DESCRIPTOR_FLAG, 0, 0, _FIRST_DAY, 0, _SEE_ZIP64, _SEE_ZIP64, len(name), extra)
            padded = _LOCAL_EXTRA.pack(1, 16, 0, 0, b"FB", extra - _LOCAL_EXTRA.size).ljust(extra, b"Z")
            yield header, _LOCAL.pack(b"PK\3\4", *fixed) + name + padded
            if item.stop < stop:
                size = item.stop - item.start
                yield item.stop, _DESCRIPTOR.pack(b"PK\7\x08", self._crc(item), size, size)
        if self._directory < stop:
            yield self._directory, self._central_directory()

    def _central_directory(self) -> bytes:
        entries = []
        for name, header, item in zip(self._names, self._headers, self._placed, strict=True):
            size = item.stop - item.start
            fixed = (_VERSION, _VERSION, _DESCRIPTOR_FLAG, 0, 0, _FIRST_DAY, self._crc(item), _SEE_ZIP64, _SEE_ZIP64)
            entries.append(_CENTRAL.pack(b"PK\1\2", *fixed, len(name), _CENTRAL_EXTRA.size, 0, 0, 0, 0, _SEE_ZIP64))
            entries += [name, _CENTRAL_EXTRA.pack(1, 24, size, size, header)]
        count, end = len(self._names), self.size - _END.size
        record = (
            b"PK\6\6",
            _END_RECORD_SIZE,
            _VERSION,
            _VERSION,
            0,
            0,
            count,
            count,
            end - self._directory,
            self._directory,
        )
        locator = (b"PK\6\7", 0, end, 1)
        classic = (b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
        return b"".join(entries) + _END.pack(*record, *locator, *classic)

    def _crc(self, item: Placed) -> int:
        crc, at, stop = 0, item.start, item.stop
        while at < stop:
            with self._changed:
                while at not in self._pieces:
                    if self._failure is not None:
                        raise self._failure
                    self._changed.wait()
                piece, length = self._pieces[at]
            crc, at = join_crcs(crc, piece, length), at + length
        return crc


def join_crcs(first: int, second: int, length: int) -> int:
    """The CRC-32 of two texts joined, from the CRC-32 of each and the length of the second."""
    power = 1 << 23  # x^8, which stands for one byte
    while first and length:
        if length & 1:
            first = _times(first, power)
        power, length = _times(power, power), length >> 1
    return first ^ second


def _times(a: int, b: int) -> int:
    """The product of polynomials modulo that of CRC-32. The highest bit is x^0."""
    product = 0
    for bit in reversed(range(32)):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
