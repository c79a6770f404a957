"""A small Llama-shaped language model over bytes, its data, and its cuts for tensor and pipeline parallelism."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import dcheckpoint as dc

LAYERS, WIDTH, HIDDEN, HEAD, CONTEXT, BATCH = 4, 64, 128, 8, 32, 24
QKV = (8 * HEAD, 4 * HEAD, 4 * HEAD)  # eight query heads share four keys and values
TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))  # a text that every Python has


def batch(step: int) -> Tensor:
    """The whole job's rows for a step, whatever the number of ranks. Each has one more byte than the context."""
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return TEXT[starts + torch.arange(CONTEXT + 1)]


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class SumOverRanks(torch.autograd.Function):
    """Sums either the activations or their gradients over a tensor-parallel group, if there is one."""

    @staticmethod
    def forward(context, x, group, forwards):
        context.group = None if forwards else group
        return summed(x, group if forwards else None)

    @staticmethod
    def backward(context, gradient):
        return summed(gradient, context.group), None, None


def summed(x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    if group is not None:
        dist.all_reduce(x, group=group)
    return x


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.group: dist.ProcessGroup | None = None
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, sum(QKV), bias=False), nn.Linear(QKV[0], WIDTH, bias=False)
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)

    def attention(self, x: Tensor) -> Tensor:
        fused = self.qkv(x)
        parts = fused.split([size * fused.shape[-1] // sum(QKV) for size in QKV], -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(heads.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)

    def forward(self, x: Tensor) -> Tensor:
        for norm, layer in ((self.attention_norm, self.attention), (self.mlp_norm, self.mlp)):
            x = x + SumOverRanks.apply(layer(SumOverRanks.apply(norm(x), self.group, False)), self.group, True)
        return x


class Transformer(nn.Module):
    """Seeds torch, so that every rank and every job starts from the same weights."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(x if self.embed is None else self.embed(x) + self.position.weight)
        return x if self.head is None else self.head(self.norm(x))

    def keep_stage(self, stage: int, stages: int) -> range:
        """Drop what other pipeline stages hold, and give the global numbers of the blocks that stay."""
        numbers = range(stage * LAYERS // stages, (stage + 1) * LAYERS // stages)
        self.blocks = nn.Sequential(*(self.blocks[number] for number in numbers))
        if stage > 0:
            self.embed = self.position = None
        if stage < stages - 1:
            self.norm = self.head = None
        return numbers

    def keep_slice(self, group: dist.ProcessGroup) -> dict[str, dc.Split]:
        """Cut the blocks' weights into plain tensors as Megatron-LM does, and give the splits for a `Layout`."""
        rank, parts = group.rank(), group.size()
        if QKV[1] // HEAD % parts:
            raise SystemExit(f"{parts} tensor-parallel ranks do not divide the {QKV[1] // HEAD} key-value heads")
        splits = {
            "qkv": dc.Split(0, rank, parts, sections=QKV),
            "out": dc.Split(1, rank, parts),
            "gate_up": dc.Split(0, rank, parts, sections=(HIDDEN, HIDDEN)),
            "down": dc.Split(1, rank, parts),
        }
        for block in self.blocks:
            block.group = group
            for name, split in splits.items():
                weight = block.get_submodule(name).weight
                sections = weight.data.split(split.sections or weight.shape[split.dim], split.dim)
                weight.data = torch.cat([section.chunk(parts, split.dim)[rank] for section in sections], split.dim)
        return {f"*.{name}.weight": split for name, split in splits.items()}
