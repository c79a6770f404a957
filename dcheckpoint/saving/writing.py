"""Writing files part by part: fill, checksum and write, on several threads at once."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.checksums import checked_size, checksums, content_hash
from dcheckpoint.memory import Buffer
from dcheckpoint.sizes import MIB, round_up
from dcheckpoint.storage import ALIGNMENT, Store, Writer
from dcheckpoint.threads import cores, run_all

Fill = Callable[[Buffer, int, int, int], None]
"""`fill(buffer, shift, start, stop)` puts each byte `n` of a file, from `start` to `stop`, at `n + shift`."""

_HASHED_AT_ONCE = 8 * MIB
_RING_BYTES = 256 * MIB


@dataclass(frozen=True)
class Image:
    """A file to write: `header`, what `source` gives, and checksums of both unless `block` is 0.

    `source` is a function, or else a buffer and the aligned position in it where the file already lies.
    """

    name: str
    size: int
    header: bytes
    source: Fill | tuple[Buffer, int]
    block: int = 0
    inspect: Callable[[memoryview, int], None] | None = None
    """Is shown each part's bytes and their offset in the file, on the thread that writes them."""

    @property
    def body(self) -> int:
        """The size without the checksums."""
        return checked_size(self.size, self.block) if self.block else self.size


class _File:
    def __init__(self, image: Image, part_size: int) -> None:
        self.image = image
        self.parts = [(at, min(at + part_size, image.size)) for at in range(0, max(image.size, 1), part_size)]
        self.sums: dict[int, bytes] = {}
        self.unwritten = len(self.parts)
        self.writer: Writer | None = None
        self.failed = False
        self.changed = threading.Condition()

    def prepare(self, buffer: Buffer, shift: int, start: int, stop: int) -> None:
        """Complete one part in `buffer`. One that holds checksums waits for all parts before it."""
        image, view = self.image, buffer.view
        header, end = image.header[start:stop], min(stop, image.body)
        view[start + shift : start + shift + len(header)] = header
        if callable(image.source) and start + len(header) < end:
            image.source(buffer, shift, start + len(header), end)
        if image.inspect:
            image.inspect(view[start + shift : max(start, end) + shift], start)
        if image.block:
            sums = checksums(view[start + shift : max(start, end) + shift], image.block)
            with self.changed:
                self.sums[start] = sums
                self.changed.notify_all()
                if stop > image.body:
                    self.changed.wait_for(lambda: self.failed or self._is_summed())
                    self._check()
                    first = max(start, image.body)
                    view[first + shift : stop + shift] = self.trailer()[first - image.body : stop - image.body]

    def _is_summed(self) -> bool:
        return all(start in self.sums for start, _ in self.parts if start < self.image.body)

    def _check(self) -> None:
        if self.failed:
            raise CheckpointError(f"{self.image.name} was given up")

    def trailer(self) -> bytes:
        return b"".join(sums for _, sums in sorted(self.sums.items()))

    def write(self, store: Store, view: memoryview, start: int, stop: int) -> None:
        with self.changed:
            self._check()
            writer = self.writer = self.writer or store.create(self.image.name, self.image.size)
        writer.write(view, start, stop - start)
        with self.changed:
            self.unwritten -= 1
            is_last = not self.unwritten
        if is_last:
            writer.finish()
            self.writer = None

    def give_up(self) -> None:
        with self.changed:
            self.failed, writer, self.writer = True, self.writer, None
            self.changed.notify_all()
        if writer is not None:
            writer.abort()


def write_images(
    store: Store, images: Sequence[Image], progress: Callable[[int], object], gpu: torch.device | None = None
) -> list[str]:
    """Write the files durably, and give the content hash of each. A failure leaves no unfinished file."""
    files = [_File(image, store.part_size(image.size)) for image in images]

    def write(file: _File, view: memoryview, start: int, stop: int) -> None:
        file.write(store, view, start, stop)
        progress(stop - start)

    hashes = _each_part(files, write, store.concurrency, gpu)
    store.sync()
    return hashes


def hash_images(images: Sequence[Image], gpu: torch.device | None = None) -> list[str]:
    """The content hashes that the files would have."""
    return _each_part([_File(image, _HASHED_AT_ONCE) for image in images], lambda *part: None, cores(), gpu)


def _each_part(
    files: list[_File], use: Callable[[_File, memoryview, int, int], None], workers: int, gpu: torch.device | None
) -> list[str]:
    ring: dict[int, Buffer] = {}
    largest = max((file.parts[0][1] for file in files), default=0)
    if any(callable(file.image.source) for file in files):
        workers = min(workers, max(1, _RING_BYTES // max(largest, 1)))
    causes: list[BaseException] = []

    def work(job: tuple[_File, int, int], worker: int) -> None:
        file, start, stop = job
        try:
            if callable(file.image.source):
                if worker not in ring:
                    ring[worker] = Buffer(largest, gpu)
                buffer, shift = ring[worker], -start
            else:
                buffer, shift = file.image.source
            file.prepare(buffer, shift, start, stop)
            use(file, buffer.view[start + shift : round_up(stop, ALIGNMENT) + shift], start, stop)
        except BaseException as error:
            causes.append(error)
            for other in files:
                other.give_up()
            raise causes[0] from causes[0].__cause__

    try:
        run_all([(file, start, stop) for file in files for start, stop in file.parts], work, workers)
    finally:
        for file in files:
            file.give_up()
    return [content_hash(file.image.header, file.trailer()) for file in files]
