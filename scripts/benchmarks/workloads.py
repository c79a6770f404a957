"""The states that are saved and loaded. Each is built on every rank of a running job."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import dcheckpoint as dc


@dataclasses.dataclass
class Workload:
    state: dict[str, Any]
    """As a user passes it to dcheckpoint: the module and its optimizer."""
    ready: dict[str, Any]
    """The same tensors as ready-made state dicts, which the peers get for free."""
    tensors: list[torch.Tensor]
    """This rank's local tensors."""
    layout: dc.Layout | None = None
    replicated: bool = False

    @property
    def share(self):
        """This rank's part of the checkpoint, in bytes."""
        return sum(tensor.nbytes for tensor in self.tensors) // (dist.get_world_size() if self.replicated else 1)


def llama_shapes(layers=8, width=1024, hidden=2816, vocabulary=16000):
    shapes = {"embed": (vocabulary, width), "norm": (width,), "head": (vocabulary, width)}
    for layer in range(layers):
        shapes |= {f"l{layer}_{name}": (width, width) for name in "qkvo"}
        shapes |= {
            f"l{layer}_gate": (hidden, width),
            f"l{layer}_up": (hidden, width),
            f"l{layer}_down": (width, hidden),
        }
        shapes |= {f"l{layer}_norm1": (width,), f"l{layer}_norm2": (width,)}
    return shapes


def _random(shape, dtype, device, seed):
    return torch.empty(shape, dtype=dtype, device=device).uniform_(generator=torch.Generator(device).manual_seed(seed))


def _build(shapes, device, how, dim=0, dtype=torch.float32, moments=True):
    """`how` is "dtensor", "replicas", "fused" or "flat". The peers get DTensors for the last two, which they lack."""
    rank, world = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device, (world,))
    tensors, splits = [], {}

    def make(name, shape, dtype):
        """The tensor for dcheckpoint, and that for the peers."""
        shape = (torch.Size(shape).numel(),) if how == "flat" else shape
        cut = min(dim, len(shape) - 1)
        local = shape if how == "replicas" else (*shape[:cut], shape[cut] // world, *shape[cut + 1 :])
        tensors.append(plain := _random(local, dtype, device, len(tensors) + (how != "replicas") * 1000003 * rank))
        if how == "replicas":
            return plain, plain
        if how == "fused":
            splits[f"model/{name}.weight"] = dc.Split(cut, rank, world, sections=(shape[cut] // 2,) * 2)
        if how == "flat":
            splits[f"model/{name}.weight"] = dc.Flat(shapes[name], rank * local[0], (rank + 1) * local[0])
        sharded = DTensor.from_local(plain, mesh, [Shard(cut)])
        return sharded if how == "dtensor" else plain, sharded

    model, ready = nn.Module(), {"model": {}}
    for name, shape in shapes.items():
        ours, ready["model"][name] = make(name, shape, dtype)
        model.add_module(name, nn.Module())
        model.get_submodule(name).weight = nn.Parameter(ours)
    state = {"model": model}
    if moments:
        state["optimizer"], ready["optimizer"] = torch.optim.AdamW(model.parameters()), {}
        for (name, shape), parameter in zip(shapes.items(), model.parameters(), strict=True):
            step = torch.tensor(7.0)
            pairs = {"step": (step, step)} | {
                key: make(name, shape, torch.float32) for key in ("exp_avg", "exp_avg_sq")
            }
            state["optimizer"].state[parameter] = {key: pair[0] for key, pair in pairs.items()}
            ready["optimizer"][name] = {key: pair[1] for key, pair in pairs.items()}
    return Workload(state, ready, tensors, dc.Layout(splits) if splits else None, how == "replicas")


def _transformers_model(device):
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    states = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    tensors = [p.detach() for p in model.parameters()] + [t for s in states.values() for t in s.values() if t.ndim]
    ready = {"model": model.state_dict(), "optimizer": states}
    return Workload({"model": model, "optimizer": optimizer}, ready, tensors, replicated=True)


def _values(device):
    work = _build({"w": (512, 512)}, device, "dtensor")
    values = {"order": list(range(2_000_000)), "losses": [1 / n for n in range(1, 500_000)], "blob": bytes(50_000_000)}
    work.state["data"], work.ready["data"] = values, dict(values)
    return work


_SMALLER = {"layers": 5, "width": 768, "hidden": 2048, "vocabulary": 12288}

WORKLOADS = {
    "dense": lambda device, dim: _build(llama_shapes(), device, "dtensor", dim),
    "many": lambda device, dim: _build({f"e{n}": (128, 128) for n in range(3072)}, device, "dtensor", dim),
    "large": lambda device, dim: _build(llama_shapes(10, 2048, 5632, 32000), device, "dtensor", dim),
    "medium": lambda device, dim: _build(llama_shapes(**_SMALLER), device, "dtensor", dim),
    "1 MB": lambda device, dim: _build(llama_shapes(1, 64, 160, 256), device, "dtensor", dim),
    "one 4 GB tensor": lambda device, dim: _build({"w": (32768, 32768)}, device, "dtensor", dim, moments=False),
    "100,000 tiny": lambda device, dim: _build(
        {f"t{n}": (16,) for n in range(100_000)}, device, "replicas", moments=False
    ),
    "bf16 + fp32": lambda device, dim: _build(llama_shapes(**_SMALLER), device, "dtensor", dim, torch.bfloat16),
    "DDP": lambda device, dim: _build(llama_shapes(**_SMALLER), device, "replicas"),
    "fused splits": lambda device, dim: _build(llama_shapes(**_SMALLER), device, "fused", dim),
    "flat ranges": lambda device, dim: _build(llama_shapes(**_SMALLER), device, "flat"),
    "GPT-2, DDP": lambda device, dim: _transformers_model(device),
    "plain values": lambda device, dim: _values(device),
}
