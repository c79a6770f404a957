"""Timing, cold caches and peak memory."""

import ctypes
import gc
import json
import os
import re
import statistics
import time
from pathlib import Path


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def alternating(names, repeats):
    """Each name `repeats` times, with the order reversed every other time."""
    return [(repeat, name) for repeat in range(repeats) for name in (list(names)[:: -1 if repeat % 2 else 1])]


def medians(samples):
    return {name: statistics.median(values) for name, values in samples.items() if values}


def evict(path):
    """Take a file, or the files of a folder, out of the page cache."""
    for file in [Path(path), *Path(path).rglob("*")]:
        if file.is_file():
            with file.open() as opened:
                os.fsync(opened.fileno())
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def extra_memory(action):
    """How far the resident size rises above where it starts, in bytes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would serve it unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    action()
    return _status("VmHWM") - before


def add_row(out, place, workload, task, values, unit="s", ranks=1, **more):
    row = {"place": place, "workload": workload, "ranks": ranks, "task": task, "values": values, "unit": unit}
    with open(out, "a") as file:
        print(json.dumps(row | more), file=file)
