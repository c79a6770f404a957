"""One small model, trained under every layout.

A trainer's `whole()` gathers its weights and Adam states with torch alone, so it shares no code with the library.
"""

import functools
import re
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dcheckpoint as dc

VOCABULARY, WIDTH, BLOCKS, EXPERTS = 11, 6, 4, 4
QKV = (12, 6, 6)


class Block(nn.Module):
    def __init__(self, hidden=7):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, sum(QKV)), nn.Linear(QKV[0], WIDTH, bias=False)
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * hidden, bias=False), nn.Linear(hidden, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).split(QKV, -1)
        x = x + self.out(q * torch.cat([k, v], -1).tanh())
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(gate.sigmoid() * up)


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(EXPERTS))
        self.fused = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 8)
        self.gain = nn.Parameter(torch.rand(1))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(WIDTH))

    def forward(self, tokens):
        x = self.embed(tokens) + self.shift
        for block in self.blocks:
            x = block(x)
        x = sum(expert(x) + x @ fused for expert, fused in zip(self.experts, self.fused, strict=True)) * self.gain
        return nn.functional.cross_entropy(self.head(x), tokens.roll(1))


def batch(step):
    return torch.randint(VOCABULARY, (24,), generator=torch.Generator().manual_seed(step))


def adam(parameters, kind=torch.optim.AdamW, **options):
    return kind(list(parameters), lr=1e-2, eps=1e-3, **options)


def falling(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)


def gathered(own, group=None):
    if not dist.is_initialized():
        return [own]
    each = [None] * dist.get_world_size(group)
    dist.all_gather_object(each, own, group)
    return each


@functools.cache
def element_numbers(name, shape, local, mesh, placements):
    """For each element of a DTensor, the rank that holds it and its position there, as torch's own gather shows."""
    numbers = torch.arange(local.numel()).view(local) * mesh.size() + mesh.mesh.flatten().tolist().index(
        dist.get_rank()
    )
    whole = DTensor.from_local(numbers, mesh, placements, shape=shape, stride=torch.empty(shape).stride()).full_tensor()
    return mesh.mesh.flatten()[whole % mesh.size()], whole // mesh.size()


def full(tensors, group=None):
    """Whole copies of the tensors, in one exchange, since a collective for each is slow."""
    local = {key: t.detach().to_local() for key, t in tensors.items() if isinstance(t, DTensor)}
    found = {key: t.detach().clone() for key, t in tensors.items() if key not in local}
    own = {key: tensor.flatten().numpy() for key, tensor in local.items()}
    by_rank = dict(gathered((dist.get_rank(), own), group)) if local else {}
    for key, part in local.items():
        tensor = tensors[key]
        ranks, positions = element_numbers(key[0], tensor.shape, part.shape, tensor.device_mesh, tensor.placements)
        found[key] = torch.empty(tensor.shape)
        for rank in ranks.unique().tolist():
            found[key][ranks == rank] = torch.from_numpy(by_rank[rank][key])[positions[ranks == rank]]
    return found


class Trainer:
    """The model as it is, in one process. `wrap` makes it parallel."""

    layout = group = None
    cast = False

    def __init__(self, seed, wrap=lambda model: model):
        self.inner = Model(seed)
        self.model = wrap(self.inner)
        self.optimizer = self.make_optimizer()
        self.schedulers = [falling(self.optimizer)]
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.schedulers[0]}

    def make_optimizer(self):
        return adam({"params": [p for p in self.model.parameters() if p.ndim % 2 == odd]} for odd in (0, 1))

    def step(self, step):
        self.model(batch(step)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedulers[0].step()

    def whole(self):
        found = {(name, "value"): t for name, t in [*self.inner.named_parameters(), *self.inner.named_buffers()]}
        return full(found | self.states(), self.group)

    def states(self, optimizer=None):
        states = (optimizer or self.optimizer).state
        return {
            (name, key): state
            for name, parameter in self.inner.named_parameters()
            for key, state in sorted(states.get(parameter, {}).items())
        }


class Zero(Trainer):
    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return adam(self.model.parameters(), ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)

    def states(self):
        return {key: state for own in gathered(super().states(self.optimizer.optim)) for key, state in own.items()}


class Fsdp1(Trainer):
    def __init__(self, seed, use_orig_params):
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        options = {"auto_wrap_policy": ModuleWrapPolicy([Block]), "use_orig_params": use_orig_params}
        super().__init__(seed, lambda m: FullyShardedDataParallel(m, device_id=torch.device("cpu"), **options))

    def make_optimizer(self):
        return adam(self.model.parameters())

    def whole(self):
        from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig

        configs = FullStateDictConfig(), FullOptimStateDictConfig(offload_to_cpu=False)
        with (
            warnings.catch_warnings(action="ignore"),
            FullyShardedDataParallel.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, *configs),
        ):
            weights = self.model.state_dict()
            states = FullyShardedDataParallel.optim_state_dict(self.model, self.optimizer)["state"]
        found = {(name, "value"): tensor for name, tensor in weights.items() if name != "head.weight"}
        return full(found | {(name, key): state for name, own in states.items() for key, state in own.items()})


def fsdp2(model, mesh=None):
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh=None, layers=("qkv", "out", "gate_up", "down")):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    column, row = ColwiseParallel(output_layouts=Replicate()), RowwiseParallel(input_layouts=Replicate())
    for block in model.blocks:
        parallelize_module(block, mesh, {name: column if name in ("qkv", "gate_up") else row for name in layers})
    return model


def hsdp(model):
    return fsdp2(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def fsdp2_over_tp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return fsdp2(tensor_parallel(model, mesh["tp"]), mesh["dp"])


def subgroup(seed):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    trainer = Trainer(seed, lambda model: fsdp2(model, dist.DeviceMesh.from_group(group, "cpu")))
    trainer.group = group
    return trainer


def holder(tensors):
    """A module that has these parameters and buffers under these dotted names."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        member = root
        for level in path:
            if level not in dict(member.named_children()):
                member.add_module(level, nn.Module())
            member = member.get_submodule(level)
        (member.register_parameter if isinstance(tensor, nn.Parameter) else member.register_buffer)(leaf, tensor)
    return root


def take(tensor, ids):
    return torch.where(ids < 0, 0, tensor.detach().flatten()[ids])


class Manual:
    """Plain tensors that are cut by hand. Each step gathers the model, and cuts its gradients in the same way.

    A chunk maps each own name to the model's name. `cut(name, ids)` cuts a tensor of element numbers, where
    -1 is padding. With `masters`, weights are bfloat16, and `masters(ids)` cuts further and gives the `Flat`.
    """

    group = None

    def __init__(self, seed, chunks=None, cut=lambda name, ids: ids, splits=None, indices=None, masters=None):
        self.twin, self.cast = Model(seed), masters is not None
        start = self.twin.state_dict(keep_vars=True)
        self.held, self.updated, self.optimizers, modules = [], [], [], []
        splits, pairs = dict(splits or {}), {}
        for chunk in chunks or [{name: name for name in start}]:
            tensors, first = {}, len(self.updated)
            for own, name in chunk.items():
                if own == "head.weight" and "embed.weight" in tensors:
                    tensors[own] = tensors["embed.weight"]
                    continue
                name = name.replace("head", "embed")
                ids = cut(name, torch.arange(start[name].numel()).view(start[name].shape))
                tensor = tensors[own] = take(start[name], ids)
                if name != "shift":
                    tensor = tensors[own] = nn.Parameter(tensor.bfloat16() if masters else tensor)
                    if masters:
                        self.held.append((name, ids, tensor, "rounded"))
                        ids, flat = masters(ids)
                        splits |= {f"optimizer/model/{own}/*": flat} if flat else {}
                        tensor = take(start[name], ids).requires_grad_()
                        pairs[tensor] = tensors[own]
                    self.updated.append((name, ids, tensor, len(self.optimizers)))
                self.held.append((name, ids, tensor, "value"))
            modules.append(holder(tensors))
            self.optimizers.append(adam(tensor for _, _, tensor, _ in self.updated[first:]))
        self.schedulers = [falling(optimizer) for optimizer in self.optimizers]
        self.layout = dc.Layout(splits, indices, masters=pairs)
        parts = {"model": modules, "optimizer": self.optimizers, "scheduler": self.schedulers}
        self.state = {key: dc.Parts(each) if len(each) > 1 else each[0] for key, each in parts.items()}

    def step(self, step):
        self.twin.load_state_dict({n: t for (n, key), t in self.whole().items() if key == "value"}, strict=False)
        self.twin.zero_grad()
        self.twin(batch(step)).backward()
        for name, ids, tensor, _ in self.updated:
            tensor.grad = take(self.twin.get_parameter(name).grad, ids)
        for stepper in (*self.optimizers, *self.schedulers):
            stepper.step()
        if self.cast:
            values = self.whole(check_rounded=False)
            for name, ids, tensor, key in self.held:
                if key == "rounded":
                    tensor.data.copy_(take(values[name, "value"], ids))

    def whole(self, check_rounded=True):
        own = [(name, key, ids.numpy(), tensor.detach().float().numpy()) for name, ids, tensor, key in self.held]
        for name, ids, tensor, index in self.updated:
            states = self.optimizers[index].state.get(tensor, {})
            own += [(name, key, ids.numpy(), state.numpy()) for key, state in states.items()]
        pieces = [(n, key, torch.tensor(ids), torch.tensor(t)) for each in gathered(own) for n, key, ids, t in each]
        shapes, found = {name: tensor.shape for name, tensor in self.twin.state_dict().items()}, {}
        for name, key, ids, tensor in pieces:
            if key == "step":
                found[name, key] = tensor
            else:
                found.setdefault((name, key), torch.full(shapes[name], torch.nan)).view(-1)[ids[ids >= 0]] = tensor[
                    ids >= 0
                ]
        for name, key, ids, tensor in pieces:  # replicas are equal, and padding is zero
            assert torch.equal(tensor, found[name, key] if key == "step" else take(found[name, key], ids)), (name, key)
        for name, key in list(found):
            if key == "rounded":
                rounded = found.pop((name, key))
                assert not check_rounded or torch.equal(rounded, found[name, "value"].bfloat16().float()), name
        return found


def megatron(rank, parts):
    """Fused QKV with grouped heads, fused gate and up in uneven parts, and a padded vocabulary."""

    def cut(name, ids):
        if "qkv" in name or "gate_up" in name:
            return torch.cat([s.tensor_split(parts)[rank] for s in ids.split(QKV if "qkv" in name else 7)])
        if "out" in name or "down" in name:
            return ids.tensor_split(parts, 1)[rank]
        if "embed" in name:
            return torch.cat([ids, torch.full((18 - VOCABULARY, WIDTH), -1)]).chunk(parts)[rank]
        return ids

    vocabulary = dc.Split(0, rank, parts, size=VOCABULARY)
    splits = {
        "*.qkv.*": dc.Split(0, rank, parts, sections=QKV),
        "*.gate_up.weight": dc.Split(0, rank, parts, sections=(7, 7)),
        "*.out.weight": dc.Split(1, rank, parts),
        "*.down.weight": dc.Split(-1, rank, parts),
        "model/embed.weight": vocabulary,
        "model/head.weight": vocabulary,
    }
    return {"cut": cut, "splits": splits}


def flat_range(rank, parts, ids):
    size = -(-ids.numel() // parts)
    padded = torch.cat([ids.flatten(), torch.full((size * parts - ids.numel(),), -1)])
    return padded[rank * size : (rank + 1) * size], dc.Flat(ids.shape, rank * size, (rank + 1) * size)


def names_of(container, numbers):
    """The model's names, where `container` has only these items, numbered from 0."""
    names = list(Model(0).state_dict())
    found = {name: name for name in names if not name.startswith(container + ".")}
    for local, number in enumerate(numbers):
        prefix = f"{container}.{number}."
        found |= {f"{container}.{local}.{n.removeprefix(prefix)}": n for n in names if n.startswith(prefix)}
    return found


def stage(blocks):
    kept = ["blocks"] + ["embed|shift"] * (0 in blocks) + ["experts|fused|gain|head"] * (BLOCKS - 1 in blocks)
    return {own: name for own, name in names_of("blocks", blocks).items() if re.match("|".join(kept), own)}


def pipeline(seed, stages, **options):
    """`stages` has the blocks of each of this rank's chunks."""
    indices = {"model/blocks": [block for blocks in stages for block in blocks]}
    return Manual(seed, [stage(blocks) for blocks in stages], indices=indices, **options)


def experts(seed, table):
    own = table[dist.get_rank()]
    indices = {"model/experts": own, "model/fused": own}
    return Manual(seed, [names_of("experts", own)], lambda n, ids: ids[own] if n == "fused" else ids, indices=indices)


def zero_over_tp(seed):
    dp, tp = divmod(dist.get_rank(), 2)
    return Manual(seed, masters=functools.partial(flat_range, dp, 2), **megatron(tp, 2))


def pipeline_over_tp(seed):
    pp, tp = divmod(dist.get_rank(), 2)
    return pipeline(seed, [[[0, 1, 2], [3]][pp]], masters=lambda ids: (ids, None), **megatron(tp, 2))


# Each layout's number of ranks, and what makes a rank's trainer from a seed.
LAYOUTS = {
    "one process": (1, Trainer),
    "ddp": (2, lambda seed: Trainer(seed, nn.parallel.DistributedDataParallel)),
    "fsdp2": (3, lambda seed: Trainer(seed, fsdp2)),
    "hsdp": (4, lambda seed: Trainer(seed, hsdp)),
    "tp": (2, lambda seed: Trainer(seed, tensor_parallel)),
    "fsdp2 over tp": (4, lambda seed: Trainer(seed, fsdp2_over_tp)),
    "zero redundancy": (2, lambda seed: Zero(seed, nn.parallel.DistributedDataParallel)),
    "fsdp1": (2, lambda seed: Fsdp1(seed, use_orig_params=False)),
    "fsdp1 original": (3, lambda seed: Fsdp1(seed, use_orig_params=True)),
    "subgroup": (3, subgroup),
    "manual tp": (3, lambda seed: Manual(seed, **megatron(dist.get_rank(), 3))),
    "flat masters over tp": (4, zero_over_tp),
    "pipeline over tp with masters": (4, pipeline_over_tp),
    "interleaved": (2, lambda seed: pipeline(seed, [[dist.get_rank()], [dist.get_rank() + 2]])),
    "local experts": (2, lambda seed: experts(seed, [[0, 1], [2, 3]])),
    "redundant experts": (2, lambda seed: experts(seed, [[3, 0, 3], [1, 2, 0]])),
}
