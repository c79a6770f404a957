"""The items of DCP's data files. Each is a whole torch.save zip, and is parsed when it is first needed."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.formats import torch_file
from dcheckpoint.formats.catalog import DataFile, Extent
from dcheckpoint.formats.source import Span, digest_of, parsing
from dcheckpoint.formats.views import View
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sizes import KIB, MIB

HEAD = 2 * KIB
"""Holds all that comes before a tensor's data, and the whole of a small value."""

_DIRECTORY_ENTRY = b"PK\1\2"
_BATCH_ITEMS = 256
_BATCH_BYTES = 4 * MIB


@dataclass(frozen=True)
class _Layout:
    shape: Shape
    dtype: torch.dtype
    start: int
    strides: Shape | None


class Parsed:
    """What the items of one checkpoint were found to hold. Items that start with the same bytes are parsed once."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[int, bytes], _Layout] = {}
        self._lengths: tuple[int, ...] = ()
        self._values: dict[bytes, Any] = {}
        self._lock = threading.Lock()

    def layout(self, item: "Item", head: bytes) -> _Layout:
        for length in self._lengths:
            if layout := self._layouts.get((item.length, head[:length])):
                return layout
        view = torch_file.load_span(Span(item.file, item.start, item.length, head))
        if isinstance(view, View):
            view.region.load()
        if not isinstance(view, View) or view.region.file is not item.file:
            raise CheckpointError(f"{item.file.url} holds what is not a plain tensor at byte {item.start}")
        length = view.region.start - item.start
        layout = _Layout(view.shape, view.dtype, length + view.offset, None if view.dense else view.strides)
        if length <= len(head):
            with self._lock:
                self._layouts[item.length, head[:length]] = layout
                self._lengths = tuple({*self._lengths, length})
        return layout

    def value(self, item: "Item", head: bytes) -> Any:
        whole = item.length == len(head)
        if whole and head in self._values:
            return self._values[head]
        tree = torch_file.load_span(Span(item.file, item.start, item.length, head))
        if whole:
            self._values[head] = tree
        return tree


class Item:
    __slots__ = ("batch", "file", "found", "is_tensor", "length", "start")

    batch: "Batch"
    found: Any
    """Once its batch is loaded: a tensor's layout, or a value's first bytes."""

    def __init__(self, file: DataFile, start: int, length: int, is_tensor: bool) -> None:
        self.file, self.start, self.length, self.is_tensor = file, start, length, is_tensor

    def extent(self, box: Box, dtype: torch.dtype) -> Extent:
        self.batch.load()
        layout = self.found
        if isinstance(layout, CheckpointError):
            raise layout
        if layout.shape != box.shape or layout.dtype != dtype:
            raise DamagedError(f"{self.file.url} and .metadata disagree on the tensor at byte {self.start}")
        return Extent(box, self.file, self.start + layout.start, layout.strides)

    def tree(self) -> Any:
        """Parse a plain value, as `plain.tree_of` gives it."""
        self.batch.load()
        return self.batch.parsed.value(self, self.found)

    def digest(self) -> bytes:
        """Tell this item's content from any other's. A zip ends with its members' CRCs, unless they are zeros."""
        count = min(self.length, HEAD)
        with parsing(self.file.url), self.file.open(shared=True) as reader:
            tail = bytes(reader.read(self.start + self.length - count, count))
        crc = tail.rfind(_DIRECTORY_ENTRY) + 16
        return tail if crc >= 16 and any(tail[crc : crc + 4]) else digest_of(self.file, self.start, self.length)


class Batch:
    """Neighbours in a file, whose heads are read together: from remote storage, in one request."""

    def __init__(self, parsed: Parsed) -> None:
        self.parsed = parsed
        self.items: list[Item] = []
        self._loaded = False
        self._lock = threading.Lock()

    def load(self) -> None:
        if not self._loaded:
            with self._lock:
                if not self._loaded:
                    for item, head in zip(self.items, self._heads(), strict=True):
                        self._parse(item, head)
                    self._loaded = True

    def _heads(self) -> list[bytes]:
        first, last = self.items[0], self.items[-1]
        with parsing(first.file.url), first.file.open(shared=True) as reader:
            if not first.file.store.remote:
                return [bytes(reader.read(item.start, min(item.length, HEAD))) for item in self.items]
            data = reader.read(first.start, last.start + min(last.length, HEAD) - first.start)
        starts = ((item.start - first.start, min(item.length, HEAD)) for item in self.items)
        return [bytes(data[start : start + count]) for start, count in starts]

    def _parse(self, item: Item, head: bytes) -> None:
        try:
            item.found = self.parsed.layout(item, head) if item.is_tensor else head
        except DamagedError as error:  # it is raised when this item is asked for, and not for its neighbours
            item.found = error


def put_in_batches(items: Iterable[Item], parsed: Parsed) -> None:
    """`items` are those of one file."""
    batch, end = Batch(parsed), 0
    for item in sorted(items, key=lambda item: item.start):
        store = item.file.store
        if item.start < end or item.start + item.length > item.file.size:
            raise DamagedError(
                f"{item.file.url} is cut short or damaged: it has {item.file.size} bytes, and .metadata places "
                f"{item.length} at byte {item.start}"
            )
        if batch.items and (
            item.start - batch.items[-1].start > store.read_gap or item.start - batch.items[0].start > _BATCH_BYTES
            if store.remote
            else len(batch.items) == _BATCH_ITEMS
        ):
            batch = Batch(parsed)
        batch.items.append(item)
        item.batch, end = batch, item.start + item.length
