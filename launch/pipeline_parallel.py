"""Tensor x pipeline parallelism with plain tensors, which a `Layout` places in the global ones.

torchrun --nproc-per-node 4 launch/pipeline_parallel.py runs/demo --tp 2 --steps 20
"""

import argparse

import torch
import torch.distributed as dist
from ranks import join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from transformer import Transformer, batch, loss_of

import dcheckpoint as dc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", help="a folder or an s3:// URL")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--tp", type=int, default=2, help="tensor-parallel ranks in each stage")
options = parser.parse_args()

device = join()
stages = dist.get_world_size() // options.tp
mesh = init_device_mesh(device.type, (stages, options.tp), mesh_dim_names=("pp", "tp"))
model = Transformer().to(device)
blocks = model.keep_stage(mesh.get_local_rank("pp"), stages)
splits = model.keep_slice(mesh.get_group("tp"))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
stage = PipelineStage(model, mesh.get_local_rank("pp"), stages, device, group=mesh.get_group("pp"))
schedule = ScheduleGPipe(stage, n_microbatches=stages, loss_fn=loss_of)

state = {"model": model, "optimizer": optimizer}
layout = dc.Layout(splits=splits, indices={"model/blocks": blocks})
with dc.CheckpointManager(options.root, every=5, keep_last=2, layout=layout) as manager:
    done = manager.restore(state) or 0
    for step in range(done + 1, options.steps + 1):
        rows, losses = batch(step).to(device), []
        schedule.step(*([rows[:, :-1].contiguous()] if stage.is_first else []), target=rows[:, 1:], losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == dist.get_world_size() - 1:
            print(f"step {step} loss {sum(losses).item() / len(losses):.6f}", flush=True)
        manager.save(step, state, force=step == options.steps)
        if manager.preempted:
            break
dist.destroy_process_group()
