"""Many saves by one manager, over which nothing may grow."""

import gc
import os
import random
from collections import Counter
from pathlib import Path

import psutil
import torch.distributed as dist

import dcheckpoint as dc
from scripts.faults.jobs import PATIENCE
from scripts.faults.kills import finish
from scripts.faults.states import Arrangement, Trainee, Violation
from tests.support.ranks import Job
from tests.support.s3 import Server

ALLOWED = {"memory in KB": 10_000, "threads": 2, "descriptors": 2, "store keys": 4, "files": 10}
"""Growth that is noise, however many the saves."""

SAMPLES = 20
"""The archive's threads come and go, so each figure is the least over this many saves."""


def soak(count: int, draw: random.Random, server: Server, scratch: Path, tally: Counter[str]) -> None:
    """`count` saves on 2 ranks, with retention and an archive."""
    ranks = finish(Job(2, _save_often, scratch / "soak", count), patience=PATIENCE + count)
    tally["saves"] = count
    for name, allowed in ALLOWED.items():
        tally[f"growth of {name}"] = growth = max(grown[name] for grown in ranks)
        if growth > allowed:
            raise Violation(f"{name} grew by {growth} over {count} saves")


def _save_often(rank: int, folder: Path, count: int) -> dict[str, int]:
    trainee, process = Trainee(Arrangement("rows", 2), rank, 100), psutil.Process()
    early, late, warm = [], [], count // 10
    options = {"keep_last": 2, "keep_best": ("loss", "min"), "archive": folder / "archive", "archive_keep_last": 2}
    with dc.CheckpointManager(folder / "run", layout=trainee.layout, **options) as manager:
        for step in range(1, count + 1):
            trainee.become((0, step))
            manager.save(step, trainee.state, metrics={"loss": 1 / step})
            if (is_early := warm < step <= warm + SAMPLES) or step > count - SAMPLES:
                manager.wait()
                gc.collect()
                figures = (
                    process.memory_info().rss // 1000,
                    process.num_threads(),
                    process.num_fds(),
                    dist.group.WORLD.get_group_store().num_keys(),
                    sum(len(names) for _, _, names in os.walk(folder)),
                )
                (early if is_early else late).append(dict(zip(ALLOWED, figures, strict=True)))
        trainee.become((0, 0))
        manager.restore(trainee.state)
    if trainee.check() != (0, count):
        raise Violation("the last save was not the one restored")
    return {name: min(each[name] for each in late) - min(each[name] for each in early) for name in ALLOWED}
