"""The header of a safetensors file, read and written."""

import math
from collections.abc import Iterable, Mapping

import msgspec
import torch

from dcheckpoint import dtypes
from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.sharding.box import Shape
from dcheckpoint.sizes import round_up

HEADER_LIMIT = 100_000_000
"""The format's own limit."""

_MOST_DIMENSIONS = 64
_METADATA = "__metadata__"


class Slot(msgspec.Struct, gc=False):
    """A tensor of the file. `start` counts from the end of the header."""

    dtype: torch.dtype
    shape: Shape
    start: int


class _Entry(msgspec.Struct, gc=False):
    dtype: str = ""
    shape: Shape = ()
    data_offsets: tuple[int, int] = (0, -1)


def is_shape(shape: Shape) -> bool:
    """Whether a tensor can have a shape that came from a file."""
    return not shape or (len(shape) <= _MOST_DIMENSIONS and min(shape) >= 0 and max(shape) < 2**62)


def encode_header(slots: Iterable[tuple[str, Slot]], metadata: Mapping[str, str], length: int = 0) -> bytes:
    """The bytes before the first tensor, padded to `length` or else to a multiple of 64."""
    entries: dict[str, object] = {_METADATA: metadata}
    for key, slot in slots:
        shape, stop = slot.shape, slot.start + math.prod(slot.shape) * slot.dtype.itemsize
        if slot.dtype not in dtypes.NAME_OF or (slot.dtype == torch.float4_e2m1fn_x2 and not shape):
            raise CheckpointError(f"{key} is {dtypes.label(slot.dtype)}, which safetensors cannot hold")
        if len(shape) > _MOST_DIMENSIONS:
            raise CheckpointError(f"{key} has more than {_MOST_DIMENSIONS} dimensions")
        if slot.dtype == torch.float4_e2m1fn_x2:  # the format counts the halves of each byte
            shape = (*shape[:-1], shape[-1] * 2)
        entries[key] = _Entry(dtypes.NAME_OF[slot.dtype], shape, (slot.start, stop))
    text = msgspec.json.encode(entries)
    text = text.ljust((length or round_up(8 + len(text), 64)) - 8)
    if len(text) > HEADER_LIMIT:
        raise CheckpointError(f"the names in one file come to more than the {HEADER_LIMIT:,} bytes that a header holds")
    return len(text).to_bytes(8, "little") + text


def decode_header(text: bytes | bytearray | memoryview, data_size: int, where: str) -> dict[str, Slot]:
    """The tensors that the JSON `text` lists, each checked to lie within `data_size` bytes."""
    slots = {}
    try:
        raw = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        raw.pop(_METADATA, None)
        entries = msgspec.json.decode(b"[" + b",".join(raw.values()) + b"]", type=list[_Entry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{where} is damaged: its header cannot be read ({error})") from error
    for key, entry in zip(raw, entries, strict=True):
        dtype, shape, (start, stop) = dtypes.BY_NAME.get(entry.dtype), entry.shape, entry.data_offsets
        if dtype is None:
            raise CheckpointError(f"{where}: {key!r} has the dtype {entry.dtype!r}, which torch cannot hold")
        if dtype is torch.float4_e2m1fn_x2 and shape:
            shape = (*shape[:-1], shape[-1] // 2)
        if start < 0 or not is_shape(shape) or stop - start != math.prod(shape) * dtype.itemsize:
            raise DamagedError(f"{where} is damaged: the shape and the size of {key!r} do not agree")
        if stop > data_size:
            raise DamagedError(f"{where} is cut short: {key!r} ends {stop - data_size} bytes past its end")
        slots[key] = Slot(dtype, shape, start)
    return slots
