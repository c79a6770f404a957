"""Times `ResumableLoader` beside a plain `DataLoader`: `python -m scripts.benchmarks.loader`.

Rates are batches for each second of CPU time, the workers' included, so that a busy machine does not decide them.
"""

import os
import resource
import statistics
import tempfile
import time
import tracemalloc

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import dcheckpoint as dc

RUNS = 15


class Images(Dataset):
    """Small images with a random crop, a flip and a normalization."""

    def __init__(self, length):
        self.images = torch.randint(256, (length, 3, 40, 40), dtype=torch.uint8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        top, left, flip = torch.randint(8, (3,)).tolist()
        image = self.images[index, :, top : top + 32, left : left + 32]
        return (image.flip(-1) if flip % 2 else image) / 127.5 - 1


def cpu_seconds():
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + workers.ru_utime + workers.ru_stime


def seconds_per_batch(loader):
    started = cpu_seconds()
    batches = sum(1 for _ in loader)
    return (cpu_seconds() - started) / batches


def compare(dataset, batch_size, workers):
    """The plain loader's microseconds for a batch, and our rate as a share of its rate, over alternating runs."""
    pairs = [
        (
            seconds_per_batch(DataLoader(dataset, batch_size, shuffle=True, num_workers=workers)),
            seconds_per_batch(dc.ResumableLoader(dataset, batch_size, epochs=1, num_workers=workers)),
        )
        for _ in range(RUNS)
    ]
    return statistics.median(plain for plain, _ in pairs) * 1e6, statistics.median(a / b for a, b in pairs)


def resume_a_billion(folder):
    """Seconds and peak bytes to make a loader, load a position in its third epoch and get the first batch."""
    saved = dc.ResumableLoader(range(10**9), 32)
    saved.load_state_dict(saved.state_dict() | {"position": 2_500_000_000})
    dc.save({"data": saved}, folder)

    def resume():
        loader = dc.ResumableLoader(range(10**9), 32)
        dc.load({"data": loader}, folder)
        next(iter(loader))

    started = time.perf_counter()
    resume()
    seconds = time.perf_counter() - started
    tracemalloc.start()
    resume()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, dataset, batch_size, workers in [
        ("rows of a tensor", TensorDataset(torch.randn(16384, 16)), 8, 0),
        ("rows of a tensor", TensorDataset(torch.randn(32768, 16)), 32, 0),
        ("rows of a tensor", TensorDataset(torch.randn(65536, 16)), 256, 0),
        ("augmented images", Images(4096), 32, 0),
        ("rows of a tensor", TensorDataset(torch.randn(16384, 16)), 32, 2),
        ("augmented images", Images(8192), 32, 2),
    ]:
        plain, share = compare(dataset, batch_size, workers)
        print(f"{name}, batches of {batch_size}, {workers} workers: {share:.0%} of the plain rate ({plain:.0f} µs)")
    with tempfile.TemporaryDirectory(prefix="dcheckpoint-bench-") as scratch:
        seconds, peak = resume_a_billion(os.path.join(scratch, "step"))
    print(f"resuming a billion samples: {seconds:.3f} s, {peak / 1e6:.1f} MB")
