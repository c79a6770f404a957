"""Buffers in a process that forks, as one with a data loader does."""

import mmap
import os

from dcheckpoint.memory import Buffer
from tests.support.ranks import run_ranks


def test_a_forked_child_that_drops_a_buffer_keeps_its_own_memory():
    def job(rank):
        buffers = [Buffer(64 << 20)]
        if not (child := os.fork()):
            own = [mmap.mmap(-1, 1 << 20) for _ in range(256)]  # some lie where the parent has the buffer
            buffers.clear()
            os._exit(sum(pages[0] for pages in own))
        return os.waitpid(child, 0)[1]

    assert run_ranks(1, job) == [0]
