"""Laying boxes out in size-capped files of the native format. Pure."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import torch

from dcheckpoint.formats.headers import HEADER_LIMIT, Slot
from dcheckpoint.formats.manifest import File
from dcheckpoint.formats.native_file import frame, key_of
from dcheckpoint.sharding.box import Box, Shape, slabs
from dcheckpoint.state.roles import Role

DEFAULT_SHARD_SIZE = "2GB"

KIND_OF = {
    Role.PARAMETER: "model",
    Role.BUFFER: "model",
    Role.LOOSE: "model",
    Role.FROZEN: "frozen",
    Role.MOMENT: "optimizer",
    Role.LOCAL_MOMENT: "optimizer",
    Role.MASTER: "optimizer",
    Role.STATE: "optimizer",
}

_FRAME_SIZE = 256  # the header's fixed part, its padding, and the entry for the checksums


class Item(msgspec.Struct, gc=False):
    """A box of the tensor `name`, whose whole shape is `shape`. `source` is the caller's own."""

    name: str
    shape: Shape
    dtype: torch.dtype
    box: Box
    source: Any
    is_weight: bool = False
    """Whether training updates it, so that NaN in it means that the run has diverged."""


@dataclass(frozen=True)
class FilePlan:
    """Item `i` fills the bytes from `starts[i]` to `starts[i + 1]`."""

    file: File
    """With no hash, and no range of tensors, yet."""
    header: bytes
    items: list[Item]
    starts: list[int]
    first: str
    last: str
    """The least and the greatest name of an item."""

    def items_in(self, start: int, stop: int) -> range:
        """The indices of the items that have bytes in this range of the file."""
        return range(bisect.bisect_right(self.starts, start) - 1, bisect.bisect_left(self.starts, stop))

    @cached_property
    def weight_runs(self) -> list[tuple[int, int, torch.dtype]]:
        """The start, stop and dtype of each stretch of the file that holds weights of one dtype."""
        runs: list[tuple[int, int, torch.dtype]] = []
        for item, start, stop in zip(self.items, self.starts, self.starts[1:], strict=False):
            if item.is_weight:
                joins = runs and runs[-1][1:] == (start, item.dtype)
                runs.append((runs.pop()[0] if joins else start, stop, item.dtype))
        return runs


def lay_out(kind: str, rank: int, items: Iterable[Item], cap: int) -> list[FilePlan]:
    """Files of at most `cap` bytes, as far as their headers allow, that hold `items` in the order of their names.

    An item that no file could hold is cut into several with smaller boxes.
    """
    room = cap - _FRAME_SIZE - cap // 8000
    plans: list[FilePlan] = []
    held: list[Item] = []
    used = described = 0
    for item, size, entry in _fitted(sorted(items, key=lambda item: item.name), room, cap):
        if held and (used + size + entry > room or described + entry > HEADER_LIMIT // 2):
            plans.append(_plan(kind, rank, len(plans), held))
            held, used, described = [], 0, 0
        held.append(item)
        used += size + entry
        described += entry
    return [*plans, _plan(kind, rank, len(plans), held)] if held else plans


def _fitted(items: list[Item], room: int, cap: int) -> Iterator[tuple[Item, int, int]]:
    """Each item that fits, or its parts, with its bytes and a bound on those of its header entry."""
    for item in items:
        width = item.dtype.itemsize
        size, entry = item.box.numel * width, len(msgspec.json.encode(item.name)) + 80 + 20 * len(item.shape)
        if size + entry <= room:
            yield item, size, entry
        else:
            # Under a cap that leaves next to no room, the files would be countless.
            for box in slabs(item.box, (room - entry if room - entry > cap // 8 else cap // 2) // width):
                yield msgspec.structs.replace(item, box=box), box.numel * width, entry


def _plan(kind: str, rank: int, part: int, items: list[Item]) -> FilePlan:
    first, last = items[0].name, items[-1].name
    # Wide elements first keeps each aligned. Scalars, which live on the host, do not come between a GPU's tensors.
    items.sort(key=lambda item: (-item.dtype.itemsize, not item.shape))
    slots, starts = [], [0]
    for item in items:
        slots.append((key_of(item.name, item.box, item.shape), Slot(item.dtype, item.box.shape, starts[-1])))
        starts.append(starts[-1] + item.box.numel * item.dtype.itemsize)
    header, block, size = frame(slots, starts[-1])
    file = File(kind, rank, part, size, len(header), block, "")
    return FilePlan(file, header, items, [len(header) + start for start in starts], first, last)
