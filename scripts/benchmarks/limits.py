"""What the hardware or the server allows: the same bytes, with no names, checksums or agreement."""

import torch
import torch.distributed as dist

from dcheckpoint.memory import Buffer, gpu_among
from dcheckpoint.storage import open_store
from dcheckpoint.threads import run_all
from scripts.benchmarks.peers import Contender


class Raw(Contender):
    """One file a rank, written from one small buffer of random bytes: direct I/O on disk, parallel parts on S3."""

    def __init__(self, work, root):
        self._root, self._store, self._size = root, open_store(root), work.share
        size = max(self._store.part_size(self._size), self._store.read_size)
        self._buffers = [Buffer(size) for _ in range(self._store.concurrency)]
        for buffer in self._buffers:
            buffer.tensor.random_()

    def _folder(self, path):
        return self._store.child(path.removeprefix(self._root + "/"))

    def _each(self, step, transfer):
        def work(start, worker):
            transfer(self._buffers[worker].view, start, min(step, self._size - start))

        run_all(range(0, self._size, step), work, len(self._buffers))

    def save(self, work, path):
        writer = self._folder(path).create(str(dist.get_rank()), self._size)
        self._each(self._store.part_size(self._size), writer.write)
        writer.finish()

    def load(self, work, path):
        with self._folder(path).open(str(dist.get_rank())) as reader:
            self._each(self._store.read_size, reader.read_into)


class BareCopy(Contender):
    """This rank's share in one piece, to memory that is touched already, and pinned for a GPU."""

    def __init__(self, work, device):
        self._source = torch.ones(work.share, dtype=torch.uint8, device=device)
        self._target = Buffer(work.share, gpu_among({self._source.device}))

    def start(self, work, path):
        self._target.tensor[: work.share].copy_(self._source)

    def wait(self):
        pass
