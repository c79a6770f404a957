"""Small checkpoints in other tools' layouts. Each writer gives the global tensors that it cut up."""

import argparse
import enum
import json
import math
from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn


def randn(*shape):
    return torch.randn(shape)


def save(state, path, zipped=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path, _use_new_zipfile_serialization=zipped)


def assert_holds(checkpoint, expected):
    """Each tensor, whole and as a slice that crosses the pieces' edges."""
    for name, tensor in expected.items():
        lazy = checkpoint[name]
        assert (lazy.shape, lazy.dtype) == (tensor.shape, tensor.dtype), name
        assert torch.equal(lazy.read(), tensor), name
        inner = tuple(slice(n // 3, n - n // 4) for n in tensor.shape)
        assert torch.equal(lazy[inner], tensor[inner]), name


def under_model(state):
    return {f"model/{key}": tensor for key, tensor in state.items()}


def fused_piece(tensor, sections, rank, parts):
    return torch.cat([block.chunk(parts)[rank] for block in tensor.chunk(sections)])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.layers = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 6))
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def train(model, optimizer, steps=2):
    for step in range(steps):
        model((torch.arange(8) + step) % 11).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(seed=0):
    torch.manual_seed(seed)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    train(model, optimizer)
    return model, optimizer


def moments_of(model, optimizer, prefix="optimizer/model/"):
    return {
        f"{prefix}{name}/{key}": state
        for name, parameter in model.named_parameters()
        for key, state in optimizer.state[parameter].items()
    }


def torch_training(folder, zipped=True):
    model, optimizer = trained()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "args": argparse.Namespace(lr=1)}
    save(state, folder / "last.pt", zipped)
    return under_model(model.state_dict()) | moments_of(model, optimizer)


def hf_sharded(folder, suffix="safetensors"):
    folder.mkdir(exist_ok=True)
    state = {f"h.{n}.weight": randn(3 + n, 5) for n in range(5)} | {"ids": torch.arange(4)}
    stem = "model" if suffix == "safetensors" else "pytorch_model"
    weight_map = {key: f"{stem}-0000{n % 2 + 1}-of-00002.{suffix}" for n, key in enumerate(state)}
    for file in set(weight_map.values()):
        shard = {key: tensor for key, tensor in state.items() if weight_map[key] == file}
        (save_file if suffix == "safetensors" else torch.save)(shard, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=1))
    return under_model(state)


def dcp_training(folder):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = trained()
    weights, states = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": states, "step": 2}, checkpoint_id=folder, no_dist=True)
    return under_model(weights) | moments_of(model, optimizer)


def internlm(folder, tp=3, stages=(1, 3, 2), swapped=False, ffn=18, extra=(), zipped=True):
    hidden, row = 12, "w2" if swapped else "w3"
    block = {"mixer.Wqkv.weight": (36, 12), "mixer.Wqkv.bias": (36,), "mixer.out_proj.weight": (12, 12)}
    block |= {"mixer.out_proj.bias": (12,), "norm1.weight": (12,)} | dict(extra)
    block |= {f"mlp.{w}.weight": (hidden, ffn) if w == row else (ffn, hidden) for w in ("w1", "w2", "w3")}

    def piece(key, tensor, rank):
        if "Wqkv" in key:
            return fused_piece(tensor, 3, rank, tp)
        if "norm" in key or "out_proj.bias" in key:
            return tensor
        return tensor.chunk(tp, int(any(word in key for word in ("out_proj", row, "embedding"))))[rank].clone()

    whole = {}
    for stage, count in enumerate(stages):
        first = sum(stages[:stage])
        held = [(f"blocks.{n}.{k}", f"blocks.{first + n}.{k}", s) for n in range(count) for k, s in block.items()]
        ends = {"embedding.weight": (18, 12)} if stage == 0 else {}
        ends |= {"norm.weight": (12,), "head.weight": (18, 12)} if stage == len(stages) - 1 else {}
        held += [(key, key, shape) for key, shape in ends.items()]
        whole |= {f"model.{name}": randn(*shape) for _, name, shape in held}
        for rank in range(tp):
            state = {
                f"model.{key}": piece(key, whole[f"model.{name}"], rank)
                for key, name, _ in held
                if rank == 0 or "out_proj.bias" not in key
            }
            save(state, folder / f"model_tp{rank}_pp{stage}.pt", zipped)
    return under_model(whole)


def megatron(folder, tp=3, pp=2, chunks=1, swiglu=True, odd_one=False, zipped=True):
    layer = {"self_attention.query_key_value.weight": (18, 6), "self_attention.dense.weight": (6, 6)}
    layer |= {"self_attention.dense.bias": (6,), "input_norm.weight": (6,), "mlp.router.weight": (2, 6)}
    layer |= {"mlp.dense_h_to_4h.weight": (24, 6), "mlp.dense_h_to_4h.bias": (24,), "mlp.dense_4h_to_h.weight": (6, 12)}
    layers = [{key: randn(*shape) for key, shape in layer.items()} for _ in range(2 * pp * chunks)]
    words = randn(12, 6)

    def piece(key, tensor, rank):
        if "h_to_4h" in key or "query" in key:
            return fused_piece(tensor, 2 if swiglu and "h_to_4h" in key else 1, rank, tp)
        if key.endswith(("dense.weight", "4h_to_h.weight")):
            return tensor.chunk(tp, 1)[rank].clone()
        return tensor + rank if odd_one and "router" in key else tensor

    args = argparse.Namespace(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp, swiglu=swiglu)
    for rank in range(tp):
        for stage in range(pp):
            state = {"args": args, "checkpoint_version": 3.0, "iteration": 7, "rng_state": [torch.ones(2)]}
            for chunk in range(chunks):
                first = 2 * (chunk * pp + stage)
                encoder = {f"layers.{n}.{k}": piece(k, t, rank) for n in (0, 1) for k, t in layers[first + n].items()}
                model = {"encoder": encoder}
                if first == 0:
                    model["embedding"] = {"word_embeddings": {"weight": words.chunk(tp)[rank].clone()}}
                state["model" if chunks == 1 else f"model{chunk}"] = {"language_model": model}
            name = f"mp_rank_{rank:02}" + (f"_{stage:03}" if pp > 1 else "")
            save(state, folder / "iter_0000007" / name / "model_optim_rng.pt", zipped)
    (folder / "latest_checkpointed_iteration.txt").write_text("7")
    whole = {f"encoder.layers.{n}.{key}": tensor for n, held in enumerate(layers) for key, tensor in held.items()}
    whole["embedding.word_embeddings.weight"] = words
    return {f"model/language_model.{key}": tensor for key, tensor in whole.items()}


class ZeroStageEnum(int, enum.Enum):
    optimizer_states, gradients, weights = 1, 2, 3


def deepspeed(folder, stage=2, ranks=3, alignment=0, mp_rank=0, zipped=True):
    groups = [{"embed.weight": (7, 5), "conv.weight": (2, 3, 2, 2), "gain": ()}, {"a.bias": (5,), "b.bias": (3,)}]
    kinds = ("weight", "exp_avg", "exp_avg_sq")
    full = {kind: {k: randn(*s) for group in groups for k, s in group.items()} for kind in kinds}
    frozen, buffer = randn(5, 2), torch.arange(4)

    def padded(tensor, length):
        return torch.cat([tensor.flatten(), torch.full((length - tensor.numel(),), 99.0)])

    def share(tensor, rank):
        return padded(tensor, math.ceil(tensor.numel() / ranks) * ranks).chunk(ranks)[rank].clone()

    def buffers(kind, rank):
        if stage == 3:  # the first group is cut in two sub-groups
            subgroups = (["embed.weight"], ["conv.weight", "gain"], groups[1])
            return [torch.cat([share(full[kind][key], rank) for key in keys]) for keys in subgroups]
        found = []
        for group in groups:
            flat = torch.cat([padded(full[kind][key], full[kind][key].numel() + alignment) for key in group])
            size = math.ceil(len(flat) / (2 * ranks)) * 2
            found.append((flat if kind == "weight" else padded(flat, size * ranks))[rank * size :][:size].clone())
        return found

    step = folder / "global_step4"
    for rank in range(ranks):
        moments = zip(buffers("exp_avg", rank), buffers("exp_avg_sq", rank), strict=True)
        inner = {
            "state": {
                n: {"step": torch.tensor(4.0), "exp_avg": a, "exp_avg_sq": b} for n, (a, b) in enumerate(moments)
            },
            "param_groups": [{"lr": 0.5, "params": [0]}, {"lr": 0.25, "params": [1]}],
        }
        saved = {"zero_stage": ZeroStageEnum(stage), "partition_count": ranks if stage == 3 else [ranks] * 2}
        if stage == 3:
            saved |= {"fp32_flat_groups": buffers("weight", rank), "optimizer_state_dict": inner}
        else:
            saved |= {"single_partition_of_fp32_groups": buffers("weight", rank), "base_optimizer_state": inner}
            saved["param_alignment_paddings"] = [[alignment] * len(group) for group in groups]
        name = f"mp_rank_{mp_rank:02}"
        save({"optimizer_state_dict": saved}, step / f"zero_pp_rank_{rank}_{name}_optim_states.pt", zipped)
        module = full["weight"] | {"frozen": frozen, "head.weight": full["weight"]["embed.weight"]}
        state = {
            "module": {k: torch.empty(0) if stage == 3 else t.half() for k, t in module.items()} | {"ids": buffer},
            "buffer_names": ["ids"],
            "param_shapes": [{key: torch.Size(shape) for key, shape in group.items()} for group in groups],
            "frozen_param_shapes": {"frozen": frozen.shape},
            "frozen_param_fragments": {"frozen": share(frozen, rank) if stage == 3 else frozen},
            "shared_params": {"head.weight": "embed.weight"},
            "global_steps": 4,
        }
        save(state, step / (f"zero_pp_rank_{rank}_" * (stage == 3) + f"{name}_model_states.pt"), zipped)
    (folder / "latest").write_text("global_step4")
    states = {f"optimizer/model/{key}/{kind}": tensor for kind in kinds[1:] for key, tensor in full[kind].items()}
    return under_model(module | {"ids": buffer}) | states


@dataclass
class ParamDistMeta:
    dp_rank: int
    dp_world_size: int
    tp_rank: int
    tp_world_size: int
    tp_shard_dims: list | None
    tp_num_parts: list | None
    zero_numel: int | None
    zero_orig_shape: list | None


def colossalai(folder, dp=2, zero=True, zipped=True):
    """Six tensor-parallel ranks, listed in another order than their files, and with replicas eliminated."""
    shapes = {"grid": (4, 9), "rows": (12, 2), "norm": (5,)}
    full = {kind: {key: randn(*shape) for key, shape in shapes.items()} for kind in ("weight", "exp_avg")}
    cuts = {"grid": ([1, 0], [3, 2]), "rows": ([0], [6]), "norm": (None, None)}
    numbers = {"grid": 2, "rows": 0, "norm": 1}

    def tp_piece(kind, key, t):
        tensor = full[kind][key]
        return (
            tensor.chunk(2)[t // 3].chunk(3, 1)[t % 3]
            if key == "grid"
            else tensor.chunk(6)[t]
            if key == "rows"
            else tensor
        )

    def piece(kind, key, t, d):
        tensor = tp_piece(kind, key, t)
        return (tensor.flatten().tensor_split([3] * (dp - 1))[d] if zero else tensor).clone()

    places = [(t, d) for t in range(6) for d in range(dp)][::-1]
    for rank, (t, d) in enumerate(places):
        meta = {"dist_meta": {}, "param_to_os": numbers}
        meta["paired_os"] = {n: {"step": False, "exp_avg": True} for n in range(3)}
        for key in shapes:
            local = tp_piece("weight", key, t)
            flat = (local.numel(), list(local.shape)) if zero else (None, None)
            meta["dist_meta"][key] = ParamDistMeta(d, dp, t, 6, *cuts[key], *flat)
        if keys := [key for key in shapes if (zero or d == 0) and (key != "norm" or t == 0)]:
            meta |= {"model": [f"model-rank{rank}.bin"], "optimizer": [f"optim-rank{rank}.bin"], "params": keys}
            states = {numbers[key]: {"step": 3, "exp_avg": piece("exp_avg", key, t, d)} for key in keys}
            groups = [{"lr": 0.5, "params": [0, 1]}, {"lr": 0.25, "params": [2]}]
            save({key: piece("weight", key, t, d) for key in keys}, folder / meta["model"][0], zipped)
            save({"state": states, "param_groups": groups}, folder / meta["optimizer"][0], zipped)
        save(meta, folder / f"meta-rank{rank}.bin", zipped)
    save({"meta": [f"meta-rank{rank}.bin" for rank in range(len(places))]}, folder / "global_meta.bin", zipped)
    save({"epoch": 5}, folder / "other.bin", zipped)
    return under_model(full["weight"]) | {f"optimizer/model/{k}/exp_avg": t for k, t in full["exp_avg"].items()}


ALL = [torch_training, hf_sharded, dcp_training, internlm, megatron, deepspeed, colossalai]
