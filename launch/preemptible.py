"""A DDP job that uses all of the manager: a timer, retention, an archive, preemption and restarts.

    torchrun --nproc-per-node 2 --max-restarts 3 launch/preemptible.py runs/long --archive s3://bucket/long

On SIGTERM to torchrun the job saves and ends. On SIGTERM to a rank it saves, and torchrun starts it again.
slurm.sbatch runs it on a cluster.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import join
from torch.nn.parallel import DistributedDataParallel
from transformer import BATCH, CONTEXT, TEXT, Transformer, loss_of, summed

import dcheckpoint as dc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="a folder on fast storage")
    parser.add_argument("--archive", help="a second place for the steps, such as an s3:// URL")
    parser.add_argument("--every", default="30s", help="a number of steps, or a time")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--finished", type=Path, help="a file to make once the last step is saved")
    options = parser.parse_args()

    device = join()
    rank, world = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(Transformer().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=100)
    loader = dc.ResumableLoader(TEXT.unfold(0, CONTEXT + 1, 1), batch_size=BATCH // world, num_workers=1)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader, "rng": dc.RNG()}
    with dc.CheckpointManager(
        options.root,
        every=options.every,
        keep_last=2,
        keep_best=("loss", "min"),
        archive=options.archive,
        archive_keep_last=5 if options.archive else None,
    ) as manager:
        step = done = manager.restore(state) or 0
        for step, batch in zip(range(done + 1, options.steps + 1), loader, strict=False):
            rows = batch.to(device)
            loss = loss_of(model(rows[:, :-1]), rows[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            mean = summed(loss.detach(), dist.group.WORLD) / world
            if rank == 0:
                print(f"step {step} loss {mean.item():.6f}", flush=True)
            manager.save(step, state, metrics={"loss": mean}, force=step == options.steps)
            if manager.preempted:
                break
    dist.destroy_process_group()
    if step < options.steps:
        sys.exit("preempted")  # torchrun restarts only a job that failed
    if options.finished and rank == 0:
        options.finished.touch()  # once torchrun is signalled, its exit status says nothing about its ranks


if __name__ == "__main__":  # loader workers that are spawned import this file again
    main()
