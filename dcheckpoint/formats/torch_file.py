"""Files that `torch.save` wrote, zip and legacy."""

from typing import Any

from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.formats import pickles, zips
from dcheckpoint.formats.catalog import Catalog, DataFile
from dcheckpoint.formats.plain import tree_of
from dcheckpoint.formats.source import METADATA_LIMIT, Span, parsing, refuse_pointer, too_large
from dcheckpoint.formats.trees import catalog_of_tree
from dcheckpoint.formats.views import Rebuilder
from dcheckpoint.sizes import KIB

FORMAT = "torch"

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_COUNT_SIZE = 8


def recognises(head: bytes) -> bool:
    return head.startswith(zips.MAGIC) or (head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32])


def load(file: DataFile) -> Any:
    """The saved object, as `plain.tree_of` gives it. No tensor's bytes are read."""
    return load_span(Span(file))


def load_span(span: Span) -> Any:
    where = span.file.url
    refuse_pointer(span.head, where)
    if not recognises(span.head):
        raise DamagedError(f"{where} is cut short or damaged: it does not start as a torch.save file does")
    with parsing(where):
        return tree_of(*(_from_zip if span.head.startswith(zips.MAGIC) else _from_legacy)(span), where)


def catalog_of(span: Span) -> Catalog:
    return catalog_of_tree(FORMAT, span.file.store, load_span(span), file=span.file.name)


def _big_endian(where: str) -> CheckpointError:
    return CheckpointError(f"{where} is big-endian: load it with torch, and save it again on a little-endian machine")


def _from_zip(span: Span) -> tuple[Any, int]:
    where, archive = span.file.url, zips.Archive(span)
    roots = [name.removesuffix("data.pkl") for name in archive.members if name.rpartition("/")[2] == "data.pkl"]
    if len(roots) != 1:
        raise CheckpointError(f"{where} has an unknown format: it is a zip archive, but not one of torch.save")
    root = roots[0]
    if f"{root}constants.pkl" in archive.members:
        raise CheckpointError(f"{where} is a TorchScript archive: save torch.jit.load(path).state_dict() instead")
    data = archive.read(f"{root}data.pkl")
    if f"{root}byteorder" in archive.members and archive.read(f"{root}byteorder") != b"little":
        raise _big_endian(where)
    rebuilder = Rebuilder(where, lambda key, size: archive.region(f"{root}data/{key}"))
    return pickles.parse(data, where, 0, rebuilder.calls(), rebuilder.storage)


def _from_legacy(span: Span) -> tuple[Any, int]:
    """The pickles' length is not recorded, so ever longer starts of the file are tried."""
    length = 256 * KIB
    while True:
        try:
            return _from_legacy_start(span, span.at(0, min(length, span.size)))
        except pickles.UnfinishedError:
            if length >= span.size:
                raise DamagedError(f"{span.file.url} is cut short: it ends inside its pickle") from None
            if length >= METADATA_LIMIT:
                raise too_large(span.file.url) from None
            length *= 2


def _from_legacy_start(span: Span, data: bytes) -> tuple[Any, int]:
    where, at = span.file.url, 0
    for _ in range(3):  # the magic number, the version, and facts about the machine
        machine, at = pickles.parse(data, where, at)
    if not machine["little_endian"]:
        raise _big_endian(where)
    rebuilder = Rebuilder(where, lambda key, size: zips.Region(span.file, 0, size))
    found, at = pickles.parse(data, where, at, rebuilder.calls(), rebuilder.storage)
    keys, end = pickles.parse(data, where, at)
    if any(type(key) is not str for key in keys) or sorted(keys) != sorted(rebuilder.regions):
        raise DamagedError(f"{where} is damaged: its list of storages does not match its tensors")
    at = end
    for key in keys:
        region = rebuilder.regions[key]
        region.start = span.start + at + _COUNT_SIZE
        at += _COUNT_SIZE + region.size
    if at != span.size:
        fault = "cut short" if at > span.size else "damaged"
        raise DamagedError(f"{where} is {fault}: it has {span.size} bytes, and should have {at}")
    return found, end
