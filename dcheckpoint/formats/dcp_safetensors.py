"""DCP's shards as safetensors: inside its `.distcp` files, or as the files of its Hugging Face writer."""

import json
import threading

import torch

from dcheckpoint.errors import DamagedError
from dcheckpoint.formats.catalog import Catalog, DataFile, Extent, Listed, StoredTensor
from dcheckpoint.formats.headers import Slot, decode_header
from dcheckpoint.formats.source import Folder, Span, digest_of, parsing, refuse_pointer
from dcheckpoint.formats.trees import in_model
from dcheckpoint.formats.views import sizes
from dcheckpoint.sharding.box import Box, cover_fault

FORMAT = "dcp"


class Header:
    """The header of the safetensors data that runs from `start` to the end of a file."""

    def __init__(self, file: DataFile, start: int = 0) -> None:
        self.file, self._start = file, start
        self._held: dict[str, tuple[Extent, torch.dtype]] | None = None
        self._lock = threading.Lock()

    def load(self) -> None:
        with self._lock:
            if self._held is None:
                self._held = self._read()

    def held(self) -> dict[str, tuple[Extent, torch.dtype]]:
        """Give the shard that the file holds of each tensor, and its dtype."""
        self.load()
        assert self._held is not None
        return self._held

    def _read(self) -> dict[str, tuple[Extent, torch.dtype]]:
        span = Span(self.file, self._start, self.file.size - self._start)
        refuse_pointer(span.head, self.file.url)
        length = int.from_bytes(span.at(0, 8), "little")
        text = span.at(8, length)
        slots = decode_header(text, span.size - 8 - length, self.file.url)

        def extent(key: str, slot: Slot) -> Extent:
            box = Box(sizes(places[key]["saved_offsets"]), slot.shape)
            if len(box.offset) != len(box.shape):
                raise ValueError(f"{key} has an offset of other dimensions than its own")
            return Extent(box, self.file, self._start + 8 + length + slot.start)

        with parsing(self.file.url):
            places = json.loads(json.loads(text)["__metadata__"]["DCP_SHARDING_INFO"])
            return {key: (extent(key, slot), slot.dtype) for key, slot in slots.items()}


class Shard:
    """One chunk that `.metadata` places in the safetensors data of a file."""

    def __init__(self, header: Header, key: str, length: int) -> None:
        self.batch, self._key, self.length = header, key, length

    def extent(self, box: Box, dtype: torch.dtype) -> Extent:
        extent, found = self.batch.held().get(self._key, (None, None))
        if extent is None or (extent.box, found) != (box, dtype):
            raise DamagedError(f"{self.batch.file.url} lacks the part of {self._key} at {list(box.offset)}")
        return extent

    def digest(self) -> bytes:
        """Tell this shard's content from any other's."""
        extent, dtype = self.batch.held()[self._key]
        return f"{dtype}{extent.box.shape}".encode() + digest_of(extent.file, extent.start, self.length)


def catalog_of(folder: Folder, files: list[str]) -> Catalog:
    """Join the ranks' `files` of a `HuggingFaceStorageWriter(save_distributed=True)`, which writes no index."""
    shards: dict[str, list[tuple[Extent, torch.dtype]]] = {}
    for held in folder.each([Header(folder.file(name)) for name in files], Header.held):
        for key, shard in held.items():
            shards.setdefault(key, []).append(shard)
    tensors: dict[str, StoredTensor] = {}
    for key, found in shards.items():
        extents, dtype = [extent for extent, _ in found], found[0][1]
        ends = zip(*([side.stop for side in extent.box.slices] for extent in extents), strict=True)
        shape, extents = tuple(map(max, ends)), [extent for extent in extents if extent.box.numel]
        fault = cover_fault(shape, [extent.box for extent in extents])
        if fault or any(other != dtype for _, other in found):
            raise DamagedError(f"{folder.url}: the shards of {key} do not join: {fault or 'their dtypes differ'}")
        tensors[in_model(key)] = Listed(shape, dtype, extents)
    ranks = len({name.split("-")[1] for name in files})
    layout = f"{ranks} writing rank{'s' * (ranks != 1)}"
    return Catalog(FORMAT, folder.store, tensors, world_size=ranks, weights_only=True, saved_layout=layout)
