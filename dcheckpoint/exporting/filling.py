"""Any byte range of a file that is being exported, from the tensors that lie in it."""

import bisect
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch

from dcheckpoint import dtypes
from dcheckpoint.formats.catalog import Computed, StoredTensor
from dcheckpoint.memory import Buffer
from dcheckpoint.progress import log
from dcheckpoint.reading import Request, read, read_box
from dcheckpoint.sharding.box import Box, flat_boxes
from dcheckpoint.sizes import MIB

_READ_BYTES = 8 * MIB
"""Many threads fill at once, and each needs room for the source bytes of one read."""

_MOST_READING, _MOST_COMPUTING = 8, 2


class Placed(msgspec.Struct, frozen=True, gc=False):
    """A box of `tensor`, as `dtype`, from byte `start` of a file, which is a multiple of the element size."""

    name: str
    tensor: StoredTensor
    box: Box
    dtype: torch.dtype
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.box.numel * self.dtype.itemsize


class Held(Computed):
    """A tensor that is in memory already."""

    def __init__(self, value: torch.Tensor) -> None:
        self._value, self.shape, self.dtype = value, tuple(value.shape), value.dtype

    def inputs(self, box: Box) -> Sequence[tuple[StoredTensor, Box]]:
        return ()

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._value[box.slices]


class Filler:
    """Serves all the threads of one export."""

    def __init__(self) -> None:
        self._reading = threading.Semaphore(_MOST_READING)
        # The allocator keeps what a thread has freed for that thread, so only these few make temporaries.
        self._computing = ThreadPoolExecutor(_MOST_COMPUTING, "dcheckpoint-worker")
        self._overflowed: set[str] = set()

    def fill(self, placed: Sequence[Placed], buffer: Buffer, shift: int, start: int, stop: int) -> None:
        """A `Fill` for a file that holds `placed`, in that order. Bytes between them are left alone."""
        into = buffer.tensor[start + shift : stop + shift]
        batch: list[tuple[str, Request]] = []
        size = 0
        for item in overlapping(placed, start, stop):
            for request in _requests(item, into, start):
                batch.append((item.name, request))
                size += request.box.numel * item.tensor.dtype.itemsize
                if size >= _READ_BYTES:
                    self._read(batch)
                    batch, size = [], 0
        self._read(batch)

    def _read(self, batch: Sequence[tuple[str, Request]]) -> None:
        requests = [request for _, request in batch]
        if any(isinstance(r.tensor, Computed) and not isinstance(r.tensor, Held) for r in requests):
            self._computing.submit(read, requests).result()
        else:
            with self._reading:
                read(requests)
        for name, request in batch:
            if name not in self._overflowed and _overflows(request):
                self._overflowed.add(name)
                log.warning(
                    "%s holds values too large for %s: they became infinite", name, dtypes.label(request.into.dtype)
                )


def overlapping(placed: Sequence[Placed], start: int, stop: int) -> Sequence[Placed]:
    first = bisect.bisect_right(placed, start, key=lambda item: item.stop)
    return placed[first : bisect.bisect_left(placed, stop, key=lambda item: item.start)]


def _requests(item: Placed, into: torch.Tensor, start: int) -> Iterator[Request]:
    size, step = item.dtype.itemsize, _READ_BYTES // item.tensor.dtype.itemsize
    first = (max(start, item.start) - item.start) // size
    last = (min(start + len(into), item.stop) - item.start) // size
    at = item.start + first * size - start
    for begin in range(first, last, step):
        for box in flat_boxes(item.box.shape, begin, min(begin + step, last)):
            count = box.numel * size
            yield Request(
                item.tensor, box.moved(item.box.offset), into[at : at + count].view(item.dtype).view(box.shape)
            )
            at += count


def _overflows(request: Request) -> bool:
    into = request.into
    if into.dtype != torch.float16 or dtypes.holds(into.dtype, request.tensor.dtype):
        return False
    if all(math.isfinite(bound) for bound in into.aminmax()):
        return False
    return bool((into.isinf() & read_box(request.tensor, request.box).double().isfinite()).any())
