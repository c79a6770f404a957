"""Copying live tensors into the images of their files."""

from collections.abc import Sequence
from functools import partial

import torch

from dcheckpoint.memory import Buffer, copy_bytes, finish_copies, gpu_among, is_raw, one_thread_on
from dcheckpoint.saving.describe import Source
from dcheckpoint.saving.files import FilePlan
from dcheckpoint.saving.writing import Fill
from dcheckpoint.sharding.box import flat_boxes
from dcheckpoint.sizes import MIB, round_up
from dcheckpoint.state.tensors import view_piece
from dcheckpoint.storage import ALIGNMENT
from dcheckpoint.threads import cores, run_all

_JOB_BYTES = 32 * MIB
_WORTH_A_TRANSFER = 1 * MIB
_MOST_COPYING = 8


def streaming(locals_: Sequence[torch.Tensor], file: FilePlan, devices: set[torch.device]) -> Fill:
    """Fills parts of a file straight from the live tensors, which must not change until it is written."""
    return partial(_fill_and_wait, locals_, file, devices)


def _fill_and_wait(
    locals_: Sequence[torch.Tensor], file: FilePlan, devices: set[torch.device], buffer: Buffer, *span: int
) -> None:
    with one_thread_on(devices):
        _fill(locals_, file, buffer, *span)
    finish_copies(devices)


class Snapshots:
    """One buffer, kept from save to save, that holds this rank's files as they will be written."""

    def __init__(self) -> None:
        self._buffer: Buffer | None = None

    def take(
        self, locals_: Sequence[torch.Tensor], files: Sequence[FilePlan], devices: set[torch.device]
    ) -> list[tuple[Buffer, int]]:
        """Where each file lies. The tensors are free to change once this returns."""
        starts, size = [], 0
        for file in files:
            starts.append(size)
            size += round_up(file.file.size, ALIGNMENT)
        gpu = gpu_among(devices)
        buffer = self._buffer
        if buffer is None or buffer.gpu != gpu or not size <= buffer.size <= 2 * size + 2 * MIB:
            buffer = self._buffer = None  # the old one goes before the new one comes
            buffer = self._buffer = Buffer(size, gpu)
        jobs = [
            (file, buffer, shift, max(start, len(file.header)), min(start + _JOB_BYTES, file.starts[-1]))
            for file, shift in zip(files, starts, strict=True)
            for start in range(len(file.header) // _JOB_BYTES * _JOB_BYTES, file.starts[-1], _JOB_BYTES)
        ]
        # Transfers from a device stay on this thread's stream, and one thread is enough to queue them.
        workers = 1 if devices else min(cores(), _MOST_COPYING, size // _JOB_BYTES + 1)
        try:
            run_all(jobs, lambda job, worker: _fill(locals_, *job), workers)
        finally:
            finish_copies(devices)
        return [(buffer, start) for start in starts]

    def release(self) -> None:
        self._buffer = None


def _fill(locals_: Sequence[torch.Tensor], file: FilePlan, buffer: Buffer, shift: int, start: int, stop: int) -> None:
    items, starts, base = file.items, file.starts, buffer.address + shift
    batch = _Batch(buffer)
    with torch.inference_mode():
        for number in file.items_in(start, stop):
            begin, end = starts[number], starts[number + 1]
            low, high = begin if begin > start else start, end if end < stop else stop
            if low == high:
                continue
            item = items[number]
            source: Source = item.source
            local, width = locals_[source.index], item.dtype.itemsize
            if source.at is None or not is_raw(local):
                _copy_strided(view_piece(local, source.piece), (low - begin) // width, buffer, low + shift, high - low)
            elif local.is_cpu:
                copy_bytes(base + low, local.data_ptr() + source.at * width + low - begin, high - low)
            else:
                flat, count = local.view(-1), (high - low) // width
                first = source.at + (low - begin) // width
                batch.add(flat if count == flat.numel() else flat[first : first + count], low + shift, high - low)
        batch.flush()


def _copy_strided(view: torch.Tensor, first: int, buffer: Buffer, at: int, count: int) -> None:
    """Copy `count` bytes of `view`, from its element `first` in row-major order, to byte `at` of the buffer."""
    if view.dtype.itemsize == 1:  # some 8-bit types have no strided copy
        view = view.view(torch.uint8)
    width = view.dtype.itemsize
    for box in flat_boxes(tuple(view.shape), first, first + count // width):
        size = box.numel * width
        # A transfer would conjugate or negate on the host, and not wait for the bytes to arrive.
        part = view[box.slices].resolve_conj().resolve_neg()
        buffer.typed(at, size, view.dtype).view(box.shape).copy_(part, non_blocking=view.is_cuda)
        at += size


class _Batch:
    """Joins small neighbours on their device, since a transfer costs as much as copying hundreds of kilobytes."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._parts: list[torch.Tensor] = []
        self._start = self._stop = 0

    def add(self, flat: torch.Tensor, at: int, size: int) -> None:
        parts, large = self._parts, size >= _WORTH_A_TRANSFER
        if parts and (large or at != self._stop or flat.dtype != parts[0].dtype or flat.device != parts[0].device):
            self.flush()
        if not parts:
            self._start = at
        parts.append(flat)
        self._stop = at + size
        if large:
            self.flush()

    def flush(self) -> None:
        parts = self._parts
        if parts:
            if parts[0].dtype.itemsize == 1:  # some 8-bit types cannot be joined
                parts[:] = [part.view(torch.uint8) for part in parts]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            target = self._buffer.typed(self._start, self._stop - self._start, joined.dtype)
            target.copy_(joined, non_blocking=joined.is_cuda)
            parts.clear()
