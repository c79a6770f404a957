"""Whole jobs on GPUs. Each also runs on the CPU, so that it stays sound where there is no GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import dcheckpoint as dc
from tests.support.ranks import run_ranks


def on_cpu_and(gpus):
    needed = pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")
    return pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needed)])


def mesh_on(device):
    """A mesh of all ranks. For CUDA each rank takes a GPU, and NCCL becomes the job's only back end."""
    rank, world = dist.get_rank(), dist.get_world_size()
    if device == "cuda":
        store = dist.PrefixStore("nccl", dist.group.WORLD.get_group_store())
        dist.destroy_process_group()
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=world, device_id=torch.device("cuda", rank))
    return init_device_mesh(device, (world,))


def training(built_on, wrap, seed):
    torch.manual_seed(seed)
    with torch.device(built_on):
        model = wrap(nn.Sequential(nn.Linear(512, 1025), nn.Dropout(), nn.Linear(1025, 5)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": dc.RNG()}


def step(state, device):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(8, 512, device=device)).square().mean().backward()
    state["optimizer"].step()


def local_parameters(state):
    return [p.detach().to_local() if hasattr(p, "to_local") else p.detach() for p in state["model"].parameters()]


def assert_resumes(device, wrap, path, built_on, placing=None, **options):
    """A run that is loaded from an overlapped save takes the same next step as the one that saved."""
    first = training(device, wrap, dist.get_rank())
    step(first, device)
    with dc.Saver(overlap=True, **options) as saver:
        saver.async_save(first, path)
        step(first, device)
    second = training(built_on, wrap, 7)
    dc.load(second, path, **(placing or {}), **options)
    step(second, device)
    torch.testing.assert_close(local_parameters(second), local_parameters(first), rtol=0, atol=0)
    return second


@on_cpu_and(gpus=2)
def test_several_ranks_resume_from_a_folder_and_from_s3(tmp_path, s3, device):
    bucket, options = s3.new_bucket(), s3.options

    def job(rank):
        mesh = mesh_on(device)
        for root, storage_options in [(tmp_path, None), (bucket, options)]:
            sharded, replicated = lambda model: fully_shard(model, mesh=mesh), nn.parallel.DistributedDataParallel
            assert_resumes(device, sharded, f"{root}/fsdp", "meta", storage_options=storage_options)
            assert_resumes(device, replicated, f"{root}/ddp", device, storage_options=storage_options)

    run_ranks(2, job)


@on_cpu_and(gpus=1)
@pytest.mark.parametrize("from_meta", [False, True])
def test_an_offloaded_model_resumes_with_its_state_on_the_cpu(tmp_path, device, from_meta):
    def job(rank):
        mesh, policy = mesh_on(device), CPUOffloadPolicy(pin_memory=device == "cuda")

        def offloaded(model):
            return fully_shard(model, mesh=mesh, offload_policy=policy)

        placing = {"device_map": "cpu"} if from_meta else {}
        state = assert_resumes(device, offloaded, tmp_path, "meta" if from_meta else device, placing)
        moments = [entry["exp_avg"].to_local() for entry in state["optimizer"].state.values()]
        assert {tensor.device.type for tensor in [*local_parameters(state), *moments]} == {"cpu"}

    run_ranks(1, job)


@on_cpu_and(gpus=1)
@pytest.mark.parametrize("remote", [False, True])
def test_a_load_casts_into_plain_and_transposed_tensors(tmp_path, s3, device, remote):
    path, options = (s3.new_bucket(), s3.options) if remote else (tmp_path, None)
    values = torch.randn(2100, 2100)  # more than one read
    saved = {"widened": values.bfloat16(), "narrowed": values, "transposed": values.half()}
    dc.save({name: tensor.to(device) for name, tensor in saved.items()}, path, storage_options=options)
    live = {
        "widened": torch.zeros_like(values, device=device),
        "narrowed": torch.zeros_like(values, device=device, dtype=torch.bfloat16),
        "transposed": torch.zeros_like(values, device=device).T,
    }
    dc.load(live, path, cast=True, storage_options=options)
    for name, tensor in live.items():
        assert tensor.device.type == device and torch.equal(tensor.cpu(), saved[name].to(tensor.dtype)), name
