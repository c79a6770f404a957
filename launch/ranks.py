"""Joining the process group under torchrun."""

import os
import secrets
import time

import torch
import torch.distributed as dist


def join() -> torch.device:
    """Start the default process group and give this rank's device: NCCL with a GPU for each rank, or else gloo."""
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(name_attempt(store, rank, world), store)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=world)
    return device


def name_attempt(store: dist.Store, rank: int, world: int) -> str:
    """A new name, the same on all ranks.

    torchrun's store keeps its keys over a restart, and a backend that finds the last attempt's addresses
    there fails to connect. TORCHELASTIC_RESTART_COUNT would do on one node, but differs between nodes.
    """
    token = secrets.token_hex(8)
    if rank > 0:
        store.set(f"token/{rank}", token)
        name = store.get(f"name/{token}").decode()
        store.add(f"arrived/{name}", 1)
        return name
    while store.add(f"arrived/{token}", 0) < world - 1:
        for other in range(1, world):
            store.set(f"name/{store.get(f'token/{other}').decode()}", token)
        time.sleep(0.05)
    return token
