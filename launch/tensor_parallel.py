"""Tensor parallelism alone. Resuming pipeline_parallel.py's run merges the stages within each rank.

torchrun --nproc-per-node 2 launch/tensor_parallel.py runs/demo --steps 40
"""

import argparse

import torch
import torch.distributed as dist
from ranks import join
from transformer import Transformer, batch, loss_of

import dcheckpoint as dc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", help="a folder or an s3:// URL")
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

device = join()
model = Transformer().to(device)
layout = dc.Layout(splits=model.keep_slice(dist.group.WORLD))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

state = {"model": model, "optimizer": optimizer}
with dc.CheckpointManager(options.root, every=5, keep_last=2, layout=layout) as manager:
    done = manager.restore(state) or 0
    for step in range(done + 1, options.steps + 1):
        rows = batch(step).to(device)
        loss = loss_of(model(rows[:, :-1]), rows[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.6f}", flush=True)
        manager.save(step, state, force=step == options.steps)
        if manager.preempted:
            break
dist.destroy_process_group()
