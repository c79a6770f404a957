"""Options of the parallel wrappers, and ways to hold a state, that the grid leaves out."""

import functools

import pytest
import torch
from torch import nn, optim
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import init_device_mesh

import dcheckpoint as dc
from tests.layouts.trainers import holder
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks

X = torch.arange(12.0).view(4, 3).sin()


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5, affine=False), nn.Sequential(nn.Linear(5, 1)))
    model[2][0].bias.requires_grad_(False)
    return model


def trainer(model, kind=optim.Adam):
    optimizer = kind([{"params": [p for p in model.parameters() if p.ndim == 2]}], lr=0.1, eps=0.01)
    optimizer.add_param_group({"params": [p for p in model.parameters() if p.ndim != 2], "lr": 0.05})
    return {"model": model, "optimizer": optimizer, "scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


def train(state):
    state["model"].zero_grad()
    loss = state["model"](X).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["scheduler"].step()
    return loss.item()


def tensors(path):
    checkpoint = dc.open(path)
    return {name: checkpoint[name].read() for name in checkpoint if name != "scheduler"}


def fsdp1(seed, **options):
    model, wrap = network(seed), functools.partial(fsdp.FullyShardedDataParallel, use_orig_params=True, **options)
    model[2] = checkpoint_wrapper(wrap(model[2], device_id=torch.device("cpu")))
    whole = wrap(model, device_id=torch.device("cpu"))
    groups = [
        {"params": [model[0].weight, model[2][0].weight]},
        {"params": [model[0].bias, model[2][0].bias], "lr": 0.05},
    ]
    optimizer = optim.Adam(groups, lr=0.1, eps=0.01)
    return {"model": whole, "optimizer": optimizer, "scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


def fsdp2(seed, **options):
    model = network(seed)
    model[2] = fsdp.fully_shard(checkpoint_wrapper(model[2]), **options)
    return trainer(fsdp.fully_shard(model, **options))


def zero(seed):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    kind = functools.partial(ZeroRedundancyOptimizer, optimizer_class=optim.Adam, parameters_as_bucket_view=True)
    return trainer(nn.parallel.DistributedDataParallel(network(seed)), kind)


def test_each_variant_resumes_the_plain_run_and_stores_the_same(tmp_path):
    reference = trainer(network(0))
    for name in ("fresh", "trained"):
        dc.save(reference, tmp_path / name)
        train(reference)
    losses = [train(reference) for _ in range(2)]

    def job(rank):

        variants = {
            "fsdp1": fsdp1,
            "fsdp1 on a mesh": functools.partial(fsdp1, device_mesh=init_device_mesh("cpu", (2,))),
            "fsdp1 unsharded": functools.partial(fsdp1, sharding_strategy=fsdp.ShardingStrategy.NO_SHARD),
            "fsdp1 gradients": functools.partial(fsdp1, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP),
            "fsdp2 gathered": functools.partial(fsdp2, reshard_after_forward=False),
            "fsdp2 offloaded": functools.partial(fsdp2, offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)),
            "zero in buckets": zero,
        }
        for variant, build in variants.items():
            state = build(1)
            train(state)
            for name in ("fresh", "trained"):
                with torch.no_grad():
                    state["model"](X)  # which can leave the parameters gathered
                dc.load(state, tmp_path / name)
                dc.save(state, tmp_path / "again", overwrite=True)
                assert_same(tensors(tmp_path / "again"), tensors(tmp_path / name), variant)
                train(state)
            assert [train(state) for _ in range(2)] == pytest.approx(losses, rel=1e-4), variant

    run_ranks(2, job)


def test_ranks_that_own_different_flat_ranges_refresh_their_masters(tmp_path):
    def job(rank):
        def build(seed):
            torch.manual_seed(seed)
            precise = nn.Linear(3, 2)
            model = nn.Linear(3, 2).bfloat16()
            model.load_state_dict(precise.state_dict())
            ranges = [{"weight": (0, 4)}, {"weight": (4, 6), "bias": (0, 2)}][rank]
            own = {name: getattr(precise, name).detach().flatten()[a:b].clone() for name, (a, b) in ranges.items()}
            splits = {f"opt/model/{n}/*": dc.Flat(getattr(model, n).shape, *ends) for n, ends in ranges.items()}
            layout = dc.Layout(splits, masters={master: getattr(model, name) for name, master in own.items()})
            return {"model": model, "opt": optim.Adam(own.values())}, layout, list(own.values())

        saved, layout, masters = build(0)
        for master in masters:
            master.grad = torch.zeros_like(master)
        saved["opt"].step()
        dc.save(saved, tmp_path, layout=layout)
        live, layout, found = build(1)
        dc.load(live, tmp_path, layout=layout)
        assert_same([live, found], [saved, masters])
        for keys, ignore in ((["model"], None), (["model", "opt"], "opt")):
            live, layout, found = build(1)
            dc.load({key: live[key] for key in keys}, tmp_path, layout=layout, ignore=ignore)
            assert_same(found, [master.bfloat16().float() for master in masters])

    run_ranks(2, job)
    torch.manual_seed(0)
    expected, model = nn.Linear(3, 2), nn.Linear(3, 2)
    dc.load({"model": model, "opt": optim.Adam(model.parameters())}, tmp_path)
    assert_same(model, expected)


class Shadow:
    """An average that has no tensors before its first update."""

    def __init__(self):
        self.weights = {}

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def test_averages_of_a_sharded_model(tmp_path):
    def build(seed, wrap):
        return {
            "model": wrap(network(seed)),
            "ema": wrap(optim.swa_utils.AveragedModel(network(seed))),
            "own": Shadow(),
        }

    def filled(state):
        state["own"].weights = {name: 2 * p.detach() for name, p in state["model"].named_parameters()}
        return state

    def job(rank):
        saved, live = filled(build(0, fsdp.fully_shard)), build(1, fsdp.fully_shard)
        dc.save(saved, tmp_path)
        dc.load(live, tmp_path)
        assert_same(live, saved)
        assert all(live["own"].weights[name].placements == p.placements for name, p in live["model"].named_parameters())

    run_ranks(2, job)
    live = build(1, lambda model: model)
    dc.load(live, tmp_path)
    assert_same(live, filled(build(0, lambda model: model)))


def test_stages_with_different_keys_and_one_with_no_parameters(tmp_path):
    def stage(rank, seed):
        model = network(seed)
        for index in {0, 1, 2} - {rank}:
            model[index] = nn.Identity()
        state = {"model": model, "step": seed} | ({"loader": [seed]} if rank == 0 else {})
        return state if rank == 1 else trainer(model) | state

    def job(rank):
        dc.save(stage(rank, 0), tmp_path / "stages")
        live = stage(2 - rank, 1)
        dc.load(live, tmp_path / "stages")
        assert_same(live, stage(2 - rank, 0))

    run_ranks(3, job)
    live = trainer(network(1)) | {"step": 1, "loader": None}
    dc.load(live, tmp_path / "stages")
    assert_same(live, trainer(network(0)) | {"step": 0, "loader": [0]})


def test_an_optimizer_without_its_weights_and_of_bare_tensors(tmp_path):
    def build(seed):
        state = trainer(network(seed))
        scale = torch.full([2], 1.0 + seed, requires_grad=True)
        state["optimizer"].param_groups[0]["params"].append(scale)
        scale.grad = scale.detach().clone()
        train(state)
        return state | {"scale": scale, "again": state["model"]}

    saved, live = build(0), build(1)
    dc.save(saved, tmp_path)
    dc.load(live, tmp_path, ignore=["model", "again"])
    assert_same(live, saved | {"model": build(1)["model"], "again": build(1)["model"]})
    reordered = dict(reversed(build(1).items()))
    dc.load(reordered, tmp_path)
    assert_same(reordered, saved)


def test_accelerates_wrappers(tmp_path):
    from accelerate import Accelerator

    def job(rank):
        def build(seed):
            state = trainer(network(seed))
            return dict(zip(state, Accelerator(cpu=True).prepare(*state.values()), strict=True))

        saved, live = build(0), build(1)
        train(saved)
        dc.save(saved, tmp_path)
        dc.load(live, tmp_path)
        assert_same([train(live), live], [train(saved), saved])

    run_ranks(1, job)


def test_fsdp2_over_manual_splits_stages_and_experts(tmp_path):
    def layers(weights):
        return holder({f"blocks.{n}.w": nn.Parameter(w.clone()) for n, w in enumerate(weights)})

    def stepped(model):
        optimizer = optim.SGD(model.parameters(), 0.5, 0.9)
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    whole = torch.arange(60.0).view(2, 6, 5)

    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "other"))
        part = mesh["other"].get_local_rank()
        rows = [[0, 1, 4], [2, 3, 5]][part]
        cuts = {
            "sections": (whole[:, rows], dc.Layout({"*.w": dc.Split(0, part, 2, sections=(4, 2))})),
            "columns": (whole.chunk(2, 2)[part], dc.Layout({"*.w": dc.Split(1, part, 2)})),
            "experts": (whole[:, rows], dc.Layout(indices={"*.w": rows})),
            "stages": (whole[part : part + 1], dc.Layout(indices={"model/blocks": [part]})),
        }
        saved = {name: stepped(fsdp.fully_shard(layers(own), mesh=mesh["dp"])) for name, (own, _) in cuts.items()}
        for name, (_, layout) in cuts.items():
            dc.save(saved[name], tmp_path / name, layout=layout)
        for source, (name, (own, layout)) in zip(reversed(cuts), cuts.items(), strict=True):
            model = fsdp.fully_shard(layers(own * 0), mesh=mesh["dp"])
            live = {"model": model, "optimizer": optim.SGD(model.parameters())}
            dc.load(live, tmp_path / source, layout=layout)
            assert_same(live, saved[name])

    run_ranks(4, job)
    for path in tmp_path.iterdir():
        live = stepped(layers(whole * 0))
        dc.load(live, path)
        assert_same(live, stepped(layers(whole)))


def test_one_ranks_error_keeps_the_others_out_of_fsdp1s_collectives(tmp_path):
    class Fragile:
        def __init__(self, fails):
            self.fails = fails

        def state_dict(self):
            assert self.fails != "state_dict"
            return {}

        def load_state_dict(self, state):
            assert self.fails != "load_state_dict"

    def job(rank):
        state = fsdp1(0)
        dc.save(state | {"x": Fragile(None)}, tmp_path / "a")
        for call, path, method in [(dc.save, "b", "state_dict"), (dc.load, "a", "load_state_dict")]:
            extra = {"x": Fragile(method if rank else None)}
            for ordered in (extra | state, state | extra):
                with pytest.raises(dc.CheckpointError, match="rank 1: AssertionError"):
                    call(ordered, tmp_path / path)
        with pytest.raises(dc.CheckpointError, match=r"rank 0: .*absent"):
            dc.load(state, tmp_path / ("a" if rank else "absent"))
        dc.load(state, tmp_path / "a")

    run_ranks(2, job)
