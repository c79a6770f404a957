"""FSDP2, whose DTensors need no `Layout`. It resumes a run of pipeline_parallel.py or tensor_parallel.py too.

    torchrun --nproc-per-node 3 launch/fsdp.py runs/demo --steps 60

The number of ranks must divide the batch of 24 rows.
"""

import argparse

import torch
import torch.distributed as dist
from ranks import join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformer import Transformer, batch, loss_of, summed

import dcheckpoint as dc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", help="a folder or an s3:// URL")
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

device = join()
rank, world = dist.get_rank(), dist.get_world_size()
mesh, model = init_device_mesh(device.type, (world,)), Transformer()
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

state = {"model": model, "optimizer": optimizer}
with dc.CheckpointManager(options.root, every=5, keep_last=2) as manager:
    done = manager.restore(state) or 0
    for step in range(done + 1, options.steps + 1):
        rows = batch(step)[rank::world].to(device)
        loss = loss_of(model(rows[:, :-1]), rows[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = summed(loss.detach(), dist.group.WORLD) / world
        if rank == 0:
            print(f"step {step} loss {mean.item():.6f}", flush=True)
        manager.save(step, state, force=step == options.steps)
        if manager.preempted:
            break
dist.destroy_process_group()
