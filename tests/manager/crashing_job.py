"""A torchrun job whose rank 1 crashes in step 6: by an exception, or in a second attempt by a segfault."""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import dcheckpoint as dc


def main(folder):
    store, rank, world = next(dist.rendezvous("env://"))
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=world)
    try:
        with dc.CheckpointManager(folder / attempt, every=5) as manager:
            for step in range(1, 10**6):
                if (rank, step) == (1, 6):
                    if attempt == "0":
                        raise MemoryError("no room for the batch")
                    manager.wait()
                    ctypes.string_at(0)
                manager.save(step, {"w": torch.ones(4), "step": step})
                time.sleep(0.05)
    except dc.CheckpointError as error:
        (folder / f"error-{attempt}").write_text(str(error))
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
