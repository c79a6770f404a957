"""A torchrun job that sums its batches until it is preempted, and then asks for a restart."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import dcheckpoint as dc


def note(folder, name, *words):
    with (folder / name).open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def main(folder):
    store, rank, world = next(dist.rendezvous("env://"))
    # gloo would read the addresses that the last attempt left in the store.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    state = {"total": torch.zeros((), dtype=torch.int64)}
    with dc.CheckpointManager(folder / "run", every=10**6) as manager:
        done = manager.restore(state) or 0
        loader = DataLoader(range(done + 1, 10**6), num_workers=1, worker_init_fn=dc.worker_init)
        for step, batch in enumerate(loader, done + 1):
            dist.all_reduce(batch)
            state["total"] += batch[0]
            time.sleep(0.01)
            if step == done + 3:
                note(folder, "running", os.getpid(), done)
            manager.save(step, state)
            if manager.preempted:
                note(folder, "preempted", step)
                break
    dist.destroy_process_group()
    sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
