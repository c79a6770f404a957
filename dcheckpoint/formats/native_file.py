"""A data file of the native format: safetensors, with block checksums as its last tensor."""

import threading
from collections.abc import Sequence

import torch
import xxhash

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.catalog import DataFile, Extent
from dcheckpoint.formats.headers import HEADER_LIMIT, Slot, decode_header, encode_header
from dcheckpoint.formats.manifest import MAX_BLOCK, File, Manifest
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sizes import KIB
from dcheckpoint.storage import Store

_CHECKSUMS = "%checksums"
_CHECKSUM_SIZE = 8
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
        checksums = Slot(torch.uint8, (count * _CHECKSUM_SIZE,), data_size)
        return encode_header([*slots, (_CHECKSUMS, checksums)], _METADATA, length)

    length = len(header((data_size + HEADER_LIMIT) // block + 1))
    count = -(-(length + data_size) // block)
    return header(count, length), block, length + data_size + count * _CHECKSUM_SIZE


def checked_size(size: int, block: int) -> int:
    """How many bytes of a file of `size` bytes come before its checksums."""
    return size - -(-size // (block + _CHECKSUM_SIZE)) * _CHECKSUM_SIZE


def checksums(data: memoryview, block: int) -> bytes:
    return b"".join([xxhash.xxh3_64_digest(data[at : at + block]) for at in range(0, len(data), block)])


def content_hash(header: bytes | bytearray, sums: bytes | bytearray) -> str:
    """Pins the header directly, so that it can be checked alone, and all else through the checksums."""
    digest = xxhash.xxh3_128(header)
    digest.update(sums)
    return digest.hexdigest()


def reread_manifest(store: Store, save_id: str | None) -> Manifest:
    """Read the manifest of a checkpoint that was opened earlier. Raises `NotFoundError` if that save is gone."""
    advice = "while it was being read. Read a newer one, or have the job that saves keep its checkpoints for longer"
    try:
        manifest = manifests.read(store)
    except NotFoundError:
        raise NotFoundError(f"the checkpoint at {store.url} was removed {advice}") from None
    if manifest.id != save_id:
        raise NotFoundError(f"the checkpoint at {store.url} was replaced by another save {advice}")
    return manifest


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
        """A missing file is damage only while the manifest that lists it is there."""
        try:
            reread_manifest(self.store, self._save_id)
        except NotFoundError as gone:
            return gone
        return DamagedError(f"{self.url} is missing, although the manifest lists it")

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
        found, at = checksums(data, self.block), offset // self.block * _CHECKSUM_SIZE
        if found != self._sums[at : at + len(found)]:
            raise DamagedError(
                f"{self.url} is damaged: a checksum of bytes {offset} to {offset + len(data)} does not match"
            )
