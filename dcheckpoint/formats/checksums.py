"""The checksums of the native format's data files, and checking whole files against them. This needs no torch."""

import mmap
from collections.abc import Callable

import xxhash

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.manifest import File, Manifest
from dcheckpoint.sizes import round_up
from dcheckpoint.storage import ALIGNMENT, Reader, Store
from dcheckpoint.threads import run_all

CHECKSUM_SIZE = 8


def checked_size(size: int, block: int) -> int:
    """How many bytes of a file of `size` bytes come before its checksums."""
    return size - -(-size // (block + CHECKSUM_SIZE)) * CHECKSUM_SIZE


def checksums(data: memoryview, block: int) -> bytes:
    return b"".join([xxhash.xxh3_64_digest(data[at : at + block]) for at in range(0, len(data), block)])


def content_hash(header: bytes | bytearray, sums: bytes | bytearray) -> str:
    """Pins the header directly, so that it can be checked alone, and all else through the checksums."""
    digest = xxhash.xxh3_128(header)
    digest.update(sums)
    return digest.hexdigest()


def check_range(data: memoryview, offset: int, block: int, sums: bytes | bytearray, where: str) -> None:
    """Check the whole blocks `data`, which start at `offset` in a file whose checksums are `sums`."""
    found, at = checksums(data, block), offset // block * CHECKSUM_SIZE
    if found != sums[at : at + len(found)]:
        raise DamagedError(f"{where} is damaged: a checksum of bytes {offset} to {offset + len(data)} does not match")


def check_sizes(folder: Store, manifest: Manifest) -> None:
    """Raise `DamagedError` unless `folder` holds each of the manifest's files, at its size."""
    sizes = {entry.name: entry.size for entry in folder.list()}
    for file in manifest.files:
        if sizes.get(name := file.name(manifest.id)) != file.size:
            raise DamagedError(f"{folder.where(name)} is missing, or does not have {file.size} bytes")


def missing_file(folder: Store, name: str, save_id: str) -> CheckpointError:
    """The error for a data file that is not there. That is damage only while the manifest that lists it is there."""
    try:
        manifests.reread(folder, save_id)
    except NotFoundError as gone:
        return gone
    return DamagedError(f"{folder.where(name)} is missing, although the manifest lists it")


def check_file(folder: Store, file: File, save_id: str, progress: Callable[[int], object] = lambda count: None) -> None:
    """Read all of a data file. Raises `DamagedError` unless it is as `file` says.

    Raises `NotFoundError` if the whole save is gone.
    """
    name = file.name(save_id)
    found = folder.stat(name)
    if found is not None and found.size != file.size:
        raise DamagedError(f"{folder.where(name)} has {found.size} bytes, and should have {file.size}")
    try:
        with folder.open(name) as reader:
            _check_blocks(folder, reader, file, folder.where(name), progress)
    except NotFoundError:
        raise missing_file(folder, name, save_id) from None


def is_sound(folder: Store, file: File, save_id: str, progress: Callable[[int], object] = lambda count: None) -> bool:
    """Whether `folder` holds this data file, with every byte right."""
    try:
        check_file(folder, file, save_id, progress)
    except (DamagedError, NotFoundError):
        return False
    return True


def _check_blocks(folder: Store, reader: Reader, file: File, where: str, progress: Callable[[int], object]) -> None:
    body, part = checked_size(file.size, file.block), folder.read_size // file.block * file.block
    sums = reader.read(body, file.size - body)
    if content_hash(reader.read(0, file.header), sums) != file.hash:
        raise DamagedError(f"{where} is damaged, or is not the file that was saved: its checksum is wrong")
    buffers: dict[int, memoryview] = {}

    def check(start: int, worker: int) -> None:
        count = min(part, body - start)
        if worker not in buffers:
            # Aligned, and not copied by a fork, as direct I/O needs.
            buffers[worker] = memoryview(mmap.mmap(-1, round_up(min(part, body), ALIGNMENT)))
        reader.read_into(buffers[worker], start, count)
        check_range(buffers[worker][:count], start, file.block, sums, where)
        progress(count)

    run_all(range(0, body, part), check, folder.concurrency)
