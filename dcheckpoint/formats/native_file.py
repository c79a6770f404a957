"""A data file of the native format: safetensors, with block checksums as its last tensor."""

import threading
from collections.abc import Sequence

import torch

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError
from dcheckpoint.formats.catalog import DataFile, Extent
from dcheckpoint.formats.checksums import CHECKSUM_SIZE, check_range, checked_size, content_hash, missing_file
from dcheckpoint.formats.headers import HEADER_LIMIT, Slot, decode_header, encode_header
from dcheckpoint.formats.manifest import MAX_BLOCK, File
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sizes import KIB
from dcheckpoint.storage import Store

_CHECKSUMS = "%checksums"
_METADATA = {"format": "pt"}


def key_of(name: str, box: Box, shape: Shape) -> str:
    """The key in a header of one box of the tensor `name`. That of a whole tensor is its name."""
    if box.shape == shape and name != "__metadata__":
        return name
    return f"{name}%[{','.join(map(str, box.offset))}]"


def frame(slots: Sequence[tuple[str, Slot]], data_size: int) -> tuple[bytes, int, int]:
    """The header, the block size and the file size for tensors that fill `data_size` bytes."""
    # Small blocks waste little in a partial read; large ones take the GIL less often.
    block = min(MAX_BLOCK, max(64 * KIB, 1 << (data_size // 512).bit_length()))

    def header(count: int, length: int = 0) -> bytes:
        sums = Slot(torch.uint8, (count * CHECKSUM_SIZE,), data_size)
        return encode_header([*slots, (_CHECKSUMS, sums)], _METADATA, length)

    length = len(header((data_size + HEADER_LIMIT) // block + 1))
    count = -(-(length + data_size) // block)
    return header(count, length), block, length + data_size + count * CHECKSUM_SIZE


class NativeFile(DataFile):
    """`load` reads its header and checksums, and checks them against the manifest."""

    def __init__(self, store: Store, entry: File, save_id: str) -> None:
        super().__init__(store, entry.name(save_id), checked_size(entry.size, entry.block))
        self.entry, self.block, self._save_id = entry, entry.block, save_id
        self.boxes: dict[str, list[Extent]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._sums: bytearray | None = None
        self._lock = threading.Lock()

    def missing(self) -> CheckpointError:
        return missing_file(self.store, self.name, self._save_id)

    def read_ranges(self, *ranges: tuple[int, int]) -> list[bytearray]:
        """Read the bytes from each start to each stop, without checking them."""
        try:
            with self.open() as reader:
                return [reader.read(start, stop - start) for start, stop in ranges]
        except NotFoundError:
            raise self.missing() from None

    def load(self) -> None:
        if self._sums is None:
            with self._lock:
                if self._sums is None:
                    self._sums = self._read_index()

    def _read_index(self) -> bytearray:
        entry = self.entry
        if entry.header > HEADER_LIMIT + 8 or entry.size - self.size > HEADER_LIMIT:
            raise DamagedError(f"{self.url} is damaged: the manifest gives it an impossible size")
        sums, header = self.read_ranges((self.size, entry.size), (0, entry.header))
        if content_hash(header, sums) != entry.hash:
            raise DamagedError(f"{self.url} is damaged, or is not the file that was saved: its checksum is wrong")
        slots = decode_header(memoryview(header)[8:], entry.size - entry.header, self.url)
        slots.pop(_CHECKSUMS, None)
        boxes: dict[tuple[str, Shape], Box] = {}
        for key, slot in slots.items():
            name, _, corner = key.partition("%[")
            box = boxes.get((corner, slot.shape))
            if box is None:
                box = boxes[corner, slot.shape] = self._box(corner, slot.shape)
            self.boxes.setdefault(name, []).append(Extent(box, self, entry.header + slot.start))
            self.dtypes[name] = slot.dtype
        return sums

    def _box(self, corner: str, shape: Shape) -> Box:
        if not corner or not shape:
            return Box.whole(shape)
        numbers = corner.removesuffix("]").split(",")
        if len(numbers) != len(shape) or not all(n.isdecimal() and len(n) < 19 for n in numbers):
            raise DamagedError(f"{self.url} is damaged: [{corner} is not an offset")
        return Box(tuple(map(int, numbers)), shape)

    def check(self, data: memoryview, offset: int) -> None:
        self.load()
        assert self._sums is not None
        check_range(data, offset, self.block, self._sums, self.url)
