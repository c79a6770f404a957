"""A safetensors file."""

from dcheckpoint.errors import DamagedError
from dcheckpoint.formats.catalog import Catalog, Extent, Listed, StoredTensor
from dcheckpoint.formats.headers import HEADER_LIMIT, decode_header
from dcheckpoint.formats.source import Span
from dcheckpoint.formats.trees import in_model
from dcheckpoint.formats.views import sizes
from dcheckpoint.sharding.box import Box

FORMAT = "safetensors"


def recognises(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= HEADER_LIMIT


def catalog_of(span: Span) -> Catalog:
    file, length = span.file, int.from_bytes(span.head[:8], "little")
    base = 8 + length
    slots = decode_header(span.at(8, length), file.size - base, file.url)
    tensors: dict[str, StoredTensor] = {}
    ranges = []
    for key, slot in slots.items():
        tensor = Listed(sizes(slot.shape), slot.dtype, [Extent(Box.whole(slot.shape), file, base + slot.start)])
        tensors[in_model(key)] = tensor
        ranges.append((slot.start, slot.start + tensor.nbytes))
    ranges.sort()
    if [0, *(stop for _, stop in ranges)] != [*(start for start, _ in ranges), file.size - base]:
        raise DamagedError(f"{file.url} is damaged: its tensors overlap, or leave some of its bytes unused")
    return Catalog(FORMAT, file.store, tensors, file=file.name, weights_only=True)
