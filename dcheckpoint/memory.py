"""Page-aligned host memory, and raw copies to and from it."""

import contextlib
import ctypes
import mmap
import os
import threading
import weakref

import torch

from dcheckpoint.errors import CheckpointError
from dcheckpoint.sizes import KIB, MIB, format_size, round_up

_HUGE_PAGE = 2 * MIB
_PORTABLE = 1

_memmove_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
_view_of_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100
_never_unmapped: list[mmap.mmap] = []
_other_devices = threading.RLock()


def view_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a CPU tensor for which `is_raw` holds, for as long as the caller keeps the tensor.

    A NumPy view would stop its storage from ever being resized, which FSDP needs to do.
    """
    return _view_of_memory(tensor.data_ptr(), tensor.nbytes, _READ_ONLY) if tensor.numel() else memoryview(b"")


def copy_bytes(target: int, source: int, count: int) -> None:
    """Copy between host addresses. Short copies keep the GIL, since handing it over costs more."""
    (ctypes.memmove if count > 256 * KIB else _memmove_with_gil)(target, source, count)


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its values in row-major order and nothing else."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat `uint8` view of a tensor for which `is_raw` holds."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Buffer:
    """At least `size` bytes that direct I/O can use. They are freed when the last view of them goes.

    With `gpu` they are pinned, if the driver allows that, in that device's context and for every device.
    """

    def __init__(self, size: int, gpu: torch.device | None = None) -> None:
        huge = size >= _HUGE_PAGE
        alignment = _HUGE_PAGE if huge else mmap.PAGESIZE
        self.size = round_up(max(size, 1), alignment)
        try:
            pages = mmap.mmap(-1, self.size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise CheckpointError(f"no memory for a buffer of {format_size(size)}: {error}") from error
        # A fork during direct I/O, by a data loader say, could otherwise corrupt the transfer.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE")[: 1 + huge]:
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(getattr(mmap, advice))
        with torch.inference_mode(False):
            whole = torch.frombuffer(pages, dtype=torch.uint8)
            skip = -whole.data_ptr() % alignment
            self.tensor = whole[skip : skip + self.size]
        self.view = memoryview(pages)[skip : skip + self.size]
        self.address = self.tensor.data_ptr()
        self.gpu = gpu
        # torch's own pinned allocations round up to a power of two and are never given back.
        pinned_by = gpu if gpu is not None and _register(self.address, self.size, gpu) else None
        weakref.finalize(self, _release, pages, self.address, pinned_by, os.getpid()).atexit = False

    def typed(self, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat view of `count` bytes from `start`, which must be a multiple of the element size."""
        return self.tensor[start : start + count].view(dtype)


def _register(address: int, size: int, gpu: torch.device) -> bool:
    """Where the driver refuses, transfers are only slower."""
    with torch.cuda.device(gpu):  # a new thread is on cuda:0, and would make a context there
        if not int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
            return True
        with contextlib.suppress(RuntimeError):  # the thread's next kernel reports the refusal as its own error
            torch.ones(1, device=gpu)
    return False


def _release(pages: mmap.mmap, address: int, gpu: torch.device | None, owner: int) -> None:
    """`pages` is an argument so that the memory outlives its registration."""
    if os.getpid() != owner:
        # A forked child never got these pages, and unmapping them would take whatever it has put in their place.
        _never_unmapped.append(pages)
    elif gpu is not None:
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(address)


def gpu_among(devices: set[torch.device]) -> torch.device | None:
    """One of the CUDA devices among these, and always the same."""
    return min((device for device in devices if device.type == "cuda"), key=str, default=None)


def one_thread_on(devices: set[torch.device]) -> contextlib.AbstractContextManager[object]:
    """Keep our other threads off these devices, unless all are the CPU or CUDA. MPS can abort if two use it at once."""
    return contextlib.nullcontext() if all(device.type in ("cpu", "cuda") for device in devices) else _other_devices


def wait_for(devices: set[torch.device]) -> None:
    """Wait until everything queued on the accelerators among these, on any stream, has run."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif device.type == getattr(torch.accelerator.current_accelerator(), "type", None):
            with _other_devices:
                torch.accelerator.synchronize(device)


def finish_copies(devices: set[torch.device]) -> None:
    """Wait for this thread's copies to or from the accelerators among these, and for the kernels that end them."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        else:
            wait_for({device})
