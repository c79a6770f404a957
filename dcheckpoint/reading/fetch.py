"""Carrying out planned reads."""

import threading
from collections.abc import Callable, Sequence

import torch

from dcheckpoint.dtypes import BITS_AS
from dcheckpoint.errors import NotFoundError
from dcheckpoint.formats.catalog import DataFile
from dcheckpoint.memory import Buffer, as_bytes, copy_bytes, finish_copies, gpu_among, one_thread_on, wait_for
from dcheckpoint.reading.runs import Copy, Run
from dcheckpoint.sizes import round_up
from dcheckpoint.storage import ALIGNMENT, Reader
from dcheckpoint.threads import run_all

_KEPT_OPEN = 4


class Readers:
    """Reads checked ranges from any thread, with only a few files open for each."""

    def __init__(self, shared: bool = False) -> None:
        self._shared = shared
        self._open: dict[int, dict[DataFile, Reader]] = {}

    def read(self, file: DataFile, start: int, stop: int, into: memoryview) -> None:
        mine = self._open.setdefault(threading.get_ident(), {})
        try:
            if file not in mine:
                if len(mine) == _KEPT_OPEN:
                    mine.pop(next(iter(mine))).close()
                mine[file] = file.open(self._shared)
            mine[file].read_into(into, start, stop - start)
        except NotFoundError:
            raise file.missing() from None
        file.check(into[: stop - start], start)

    def close(self) -> None:
        while self._open:
            for reader in self._open.popitem()[1].values():
                reader.close()


def devices_of(runs: Sequence[Run]) -> set[torch.device]:
    return {copy.into.device for run in runs for copy in run.copies if not copy.into.is_cpu}


def fetch(runs: Sequence[Run], progress: Callable[[int], object], shared: bool = False) -> None:
    """Read, check and deliver `runs`, several at a time. No byte reaches a tensor before it is checked."""
    if not runs:
        return
    devices = devices_of(runs)
    wait_for(devices)
    size = round_up(max(run.stop - run.start for run in runs), ALIGNMENT)
    gpu = gpu_among(devices)
    buffers: dict[int, Buffer] = {}
    readers = Readers(shared)

    def work(run: Run, worker: int) -> None:
        if worker not in buffers:
            buffers[worker] = Buffer(size, gpu)
        readers.read(run.file, run.start, run.stop, buffers[worker].view)
        with one_thread_on(devices):
            deliver(run.copies, buffers[worker], -run.start)
        finish_copies(devices)
        progress(run.stop - run.start)

    try:
        run_all(runs, work, max(run.file.store.concurrency for run in runs))
    finally:
        readers.close()


def deliver(copies: Sequence[Copy], buffer: Buffer, shift: int) -> None:
    """Make `copies` from a buffer that holds byte `n` of their file at `n + shift`.

    The caller calls `finish_copies` before it reuses the buffer.
    """
    typed: dict[torch.dtype, torch.Tensor] = {}
    with torch.inference_mode():
        for copy in copies:
            into, start, count = copy.into, copy.start + shift, copy.stop - copy.start
            if copy.part is None or copy.strides is None:
                if into.is_cpu:
                    copy_bytes(into.data_ptr() + copy.at, buffer.address + start, count)
                else:
                    source = buffer.tensor[start : start + count]
                    as_bytes(into)[copy.at : copy.at + count].copy_(source, non_blocking=into.is_cuda)
                continue
            dtype, part = copy.dtype, copy.part
            if dtype == into.dtype and dtype.itemsize == 1:  # some 8-bit types have no strided copy
                dtype = BITS_AS[1]
                into = into.view(dtype)
            if start % dtype.itemsize:
                flat, first = buffer.tensor[start : start + count].clone().view(dtype), 0
            else:
                if dtype not in typed:
                    typed[dtype] = buffer.tensor.view(dtype)
                flat = typed[dtype]
                first = int(flat.storage_offset()) + start // dtype.itemsize
            if part.shape != into.shape:
                into = into[part.slices]
            into.copy_(flat.as_strided(part.shape, copy.strides, first))
