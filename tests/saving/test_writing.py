import threading

import pytest

from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.sizes import MIB
from dcheckpoint.storage.local import LocalStore


class Discarding(LocalStore):
    """As S3 with a huge file. Nothing touches the buffers, so they cost no memory here."""

    concurrency = 16

    def __init__(self, path, part):
        super().__init__(path)
        self.part_size = lambda size: part

    def create(self, name, size):
        return self

    def write(self, buffer, offset, count):
        threading.Event().wait(0.005)

    def finish(self):
        pass


@pytest.mark.parametrize("part", [16 * MIB, 100 * MIB, 500 * MIB])
def test_the_parts_in_flight_keep_to_the_memory_bound(tmp_path, part):
    buffers, filled = set(), []

    def fill(buffer, shift, start, stop):
        buffers.add(buffer)
        filled.append((start, stop))

    write_images(Discarding(str(tmp_path), part), [Image("a", 20 * part, b"", fill)], lambda count: None)
    assert sorted(filled) == [(n * part, (n + 1) * part) for n in range(20)]
    assert sum(buffer.size for buffer in buffers) <= max(part, 256 * MIB)
