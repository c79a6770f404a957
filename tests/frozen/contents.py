"""What `format-1/` holds, and the state from which it was saved. That folder must never be saved again."""

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import types

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import dcheckpoint as dc

FOLDER = pathlib.Path(__file__).with_name("format-1")
WORLD = 4
DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float4_e2m1fn_x2 float8_e4m3fn float8_e4m3fnuz
float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32 float64 complex64""".split()  # noqa: SIM905


def counting(start, *shape):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def values():
    """One of each type."""
    return {
        "plain": [None, True, -3, 2**63, 0.5, float("inf"), "é", b"\x00", {1: "a", (2, 3): []}],
        "extensions": [
            *((1, "a"), -(2**70), {1, 2}, frozenset("a"), 1 - 2j, bytearray(b"ab"), range(1, 9, 2)),
            *(collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.defaultdict(list, a=[1])),
            *(collections.deque([1], 3), np.arange(6, dtype=">i2").reshape(2, 3), np.float32(1.5)),
            *(torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), pathlib.Path("a/b")),
            *(datetime.datetime(2020, 1, 2, 3, 4, tzinfo=datetime.UTC), datetime.date(2020, 1, 2)),
            *(datetime.timedelta(1, 2, 3), decimal.Decimal("1.10"), fractions.Fraction(1, 3)),
            *(argparse.Namespace(a=torch.tensor([1, 2])), types.SimpleNamespace(a=1)),
        ],
    }


def loose():
    """The tensors outside the model that every rank holds whole."""
    bits = (torch.arange(16) % 3 == 0).to(torch.uint8).view(2, 8)
    tensors = {f"dtypes/{name}": bits.clone().view(getattr(torch, name)) for name in DTYPES}
    tensors |= {f"layers/{n // 3}.experts.{n % 3}": counting(n, 2) for n in range(24)}
    return tensors | {"large": counting(0, 190, 100), "empty": counting(0, 0, 3), "__metadata__": counting(7)}


def expected(rank):
    """Every entry, whole, as this rank had it. None for what it did not hold."""
    model = {"qkv": counting(0, 8, 3), "embed": counting(100, 5, 2), "head": counting(100, 5, 2)}
    model |= {"mesh": counting(200, 3, 4), "fixed": counting(300, 3), "seen": counting(rank // 2, 2)}
    model |= {"low": counting(0, 4).bfloat16()}
    states = {"qkv/momentum_buffer": model["qkv"] + 1, "qkv/step": counting(9), "low/master": counting(0.25, 4)}
    states |= {"mesh/momentum_buffer": model["mesh"] + 1}
    return {
        **{f"model/{name}": tensor for name, tensor in model.items()},
        **{f"optimizer/model/{name}": tensor for name, tensor in states.items()},
        **loose(),
        "flat": counting(400, 3, 5),
        "own": counting(rank, rank + 1).to(torch.float64 if rank % 2 else torch.float32),
        "stage": counting(500, 2) if rank >= 2 else None,
        "a%2Fb%25/0": counting(600, 1),
        "a%2Fb%25/1": "item",
        "values": values(),
        "long": b"\x01\x02\x03" * 1500,
        "position": 10 * rank,
        "scheduler": {"base_lrs": [0.5], "last_epoch": 3},
    }


class Scheduler:
    def __init__(self, optimizer, state):
        self.optimizer, self.state = optimizer, state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def live(rank):
    """A rank's state and layout: two-way tensor parallelism, twice."""
    whole, tp = expected(rank), rank % 2
    mesh = init_device_mesh("cpu", (2, 2))

    def fused(tensor):
        return torch.cat([section.chunk(2)[tp] for section in tensor.split([4, 2, 2])])

    model = nn.Module()
    model.qkv = nn.Parameter(fused(whole["model/qkv"]))
    model.embed = model.head = nn.Parameter(torch.cat([whole["model/embed"], torch.zeros(1, 2)]).chunk(2)[tp].clone())
    columns = whole["model/mesh"].chunk(2, 1)[tp].contiguous()
    model.mesh = nn.Parameter(DTensor.from_local(columns, mesh, [Replicate(), Shard(1)]))
    model.fixed = nn.Parameter(whole["model/fixed"], requires_grad=False)
    model.low = nn.Parameter(whole["model/low"])
    model.register_buffer("seen", whole["model/seen"])
    master = whole["optimizer/model/low/master"]
    optimizer = torch.optim.Optimizer([model.qkv, model.mesh, master], {"lr": 0.5})
    optimizer.state[model.qkv] = {"momentum_buffer": model.qkv.detach() + 1, "step": counting(9)}
    optimizer.state[model.mesh] = {"momentum_buffer": columns + 1}
    state = {"model": model, "optimizer": optimizer, "scheduler": Scheduler(optimizer, whole["scheduler"])}
    for name, tensor in loose().items():
        top, _, key = name.partition("/")
        state[top] = state.get(top, {}) | {key: tensor} if key else tensor
    start, stop = 4 * rank, min(4 * rank + 4, 15)
    state |= {"flat": whole["flat"].flatten()[start:stop], "a/b%": (whole["a%2Fb%25/0"], "item")}
    state |= {name: dc.PerRank(whole[name]) for name in ("own", "position")}
    state |= {name: whole[name] for name in ("values", "long", "stage") if whole[name] is not None}
    padded = dc.Split(0, tp, 2, size=5)
    splits = {"model/qkv": dc.Split(0, tp, 2, sections=(4, 2, 2)), "model/embed": padded, "model/head": padded}
    return state, dc.Layout(splits=splits | {"flat": dc.Flat((3, 5), start, stop)}, masters={master: model.low})
