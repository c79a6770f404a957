"""The members of a zip archive, as ranges of a file."""

import bisect
import struct
import threading
import zipfile
import zlib
from typing import Any

from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.formats.catalog import DataFile
from dcheckpoint.formats.source import METADATA_LIMIT, Span, parsing, too_large
from dcheckpoint.sizes import MIB
from dcheckpoint.storage import Reader

MAGIC = b"PK\x03\x04"

_LOCAL = struct.Struct("<4s22xHH")
_ENCRYPTED, _HAS_DESCRIPTOR = 0x1, 0x8
_BEST_DEFLATE = 1040
_BEST_METADATA_DEFLATE = 100


class Region:
    """`size` bytes of a file. `file` and `start` hold once it is `ready`, which `load` brings about."""

    ready = True

    def __init__(self, file: DataFile, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size

    def load(self) -> None:
        pass

    def read(self, offset: int, count: int) -> bytearray:
        self.load()
        with self.file.open(shared=True) as reader:
            return reader.read(self.start + offset, count)


class _Member(Region):
    """A member whose data is found by reading its local header."""

    ready = False

    def __init__(self, file: DataFile, header: int, stop: int, info: zipfile.ZipInfo) -> None:
        super().__init__(file, 0, info.file_size)
        self._archive, self._header, self._stop, self._info = file, header, stop, info

    def load(self) -> None:
        if not self.ready:
            with parsing(self._archive.url), self._archive.open(shared=True) as reader:
                self.place(reader.read(self._header, _LOCAL.size))

    def place(self, local_header: bytes | bytearray) -> int:
        """Gives where the stored bytes start in the archive's file."""
        magic, name_length, extra_length = _LOCAL.unpack(local_header)
        start: int = self._header + _LOCAL.size + name_length + extra_length
        if magic != MAGIC or start + self._info.compress_size > self._stop:
            raise DamagedError(f"{self._archive.url} is damaged: {self._info.filename!r} is not where it should be")
        if self._info.compress_type == zipfile.ZIP_STORED:
            self.start = start
        else:
            self.file = _Deflated(self._archive, start, self._info)
        self.ready = True
        return start


class Archive:
    def __init__(self, span: Span) -> None:
        self._span, self._url = span, span.file.url
        try:
            with zipfile.ZipFile(span) as archive:
                self.members = {info.filename: info for info in archive.infolist()}
                self._edges = sorted([archive.start_dir, *(info.header_offset for info in archive.infolist())])
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise DamagedError(f"{self._url} is cut short or damaged: its zip directory cannot be read") from error
        if self._edges[0] != 0 or self._edges[-1] > span.size:
            raise DamagedError(f"{self._url} is damaged: bytes were added to it or lost from it")
        _, name_length, _ = _LOCAL.unpack_from(span.head)
        self._from_torch = span.head.startswith(b"FB", _LOCAL.size + name_length)

    def _checked(self, name: str) -> tuple[zipfile.ZipInfo, int]:
        """A member, and where the next thing in the archive starts."""
        info = self.members.get(name)
        if info is None:
            raise DamagedError(f"{self._url} is damaged: it lacks {name!r:.200}")
        stored = info.compress_type == zipfile.ZIP_STORED
        if info.flag_bits & _ENCRYPTED or not (stored or info.compress_type == zipfile.ZIP_DEFLATED):
            how = zipfile.compressor_names.get(info.compress_type, "an unknown method")  # type: ignore[attr-defined]
            raise CheckpointError(
                f"{self._url}: {name!r} is {'encrypted' if info.flag_bits & _ENCRYPTED else f'compressed with {how}'}"
                ", and only stored and deflated members can be read. Unpack it, and zip it again"
            )
        stop = self._edges[bisect.bisect_right(self._edges, info.header_offset)]
        if info.header_offset + info.compress_size > stop or (
            info.file_size != info.compress_size if stored else info.file_size > info.compress_size * _BEST_DEFLATE
        ):
            raise DamagedError(f"{self._url} is damaged: {name!r} has an impossible size")
        return info, stop

    def region(self, name: str) -> Region:
        """Where a member's bytes lie. This reads nothing."""
        info, stop = self._checked(name)
        file, base = self._span.file, self._span.start
        if self._from_torch and info.flag_bits & _HAS_DESCRIPTOR and info.compress_type == zipfile.ZIP_STORED:
            # torch pads the local header so that data starts on a multiple of 64, and follows the data with a
            # descriptor of 16 or 24 bytes. That places the data without a request for each tensor.
            earliest = info.header_offset + _LOCAL.size + len(name)
            for start in (stop - 16 - info.file_size, stop - 24 - info.file_size):
                if start % 64 == 0 and 4 <= start - earliest < 96:
                    return Region(file, base + start, info.file_size)
        return _Member(file, base + info.header_offset, base + stop, info)

    def read(self, name: str) -> bytes:
        """A member that holds metadata, checked against its CRC."""
        info, stop = self._checked(name)
        if info.file_size > METADATA_LIMIT:
            raise too_large(self._url)
        if info.file_size > MIB + info.compress_size * _BEST_METADATA_DEFLATE:
            raise CheckpointError(f"{self._url} is refused: {name!r} expands far beyond its size")
        span = self._span
        member = _Member(span.file, span.start + info.header_offset, span.start + stop, info)
        start = member.place(span.at(info.header_offset, _LOCAL.size))
        data = span.at(start - span.start, info.compress_size)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, info.file_size + 1)
        # torch can be told to write no checksums, and then writes zeros.
        if len(data) != info.file_size or info.CRC not in (0, zlib.crc32(data)):
            raise DamagedError(f"{self._url} is damaged: the checksum of {name!r} does not match")
        return data


class _Deflated(DataFile):
    """A deflated member as a file of its own. A read resumes from where the nearest earlier one ended."""

    def __init__(self, archive: DataFile, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(archive.store, f"{archive.name}/{info.filename}@{start}", info.file_size)
        self._archive, self._stop, self._crc = archive, start + info.compress_size, info.CRC
        # By position in the member: the position in the archive, the CRC so far and the decompressor.
        self._marks: dict[int, tuple[int, int, Any]] = {0: (start, 0, None)}
        self._lock = threading.Lock()

    def open(self, shared: bool = False) -> Reader:
        return _Inflater(self, self._archive.open(shared=True))

    def inflate(self, source: Reader, buffer: memoryview, offset: int, count: int) -> None:
        with self._lock, parsing(self._archive.url):
            done = max(mark for mark in self._marks if mark <= offset)
            at, crc, saved = self._marks[done]
            stream = saved.copy() if saved else zlib.decompressobj(-zlib.MAX_WBITS)
            pending: bytes | bytearray = b""
            while done < offset + count:
                if not pending and at < self._stop:
                    pending = source.read(at, min(MIB, self._stop - at))
                    at += len(pending)
                data = stream.decompress(pending, min(4 * MIB, (offset if done < offset else offset + count) - done))
                pending = stream.unconsumed_tail
                if not data and (stream.eof or (at == self._stop and not pending)):
                    raise DamagedError(f"{self.url} is cut short")
                if done >= offset:
                    buffer[done - offset : done - offset + len(data)] = data
                done, crc = done + len(data), zlib.crc32(data, crc)
            if done < self.size:
                if len(self._marks) > 16:
                    del self._marks[next(mark for mark in self._marks if mark)]
                self._marks[done] = (at - len(pending), crc, stream)
            elif crc != self._crc:
                raise DamagedError(f"{self.url} is damaged: its checksum does not match")


class _Inflater(Reader):
    def __init__(self, file: _Deflated, source: Reader) -> None:
        self._file, self._source = file, source

    def read_into(self, buffer: memoryview, offset: int, count: int) -> None:
        self._file.inflate(self._source, buffer, offset, count)

    def close(self) -> None:
        self._source.close()
