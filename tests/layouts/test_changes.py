"""Loads under a changed shape or mesh, and layouts with a slip in them."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import dcheckpoint as dc
from tests.support.ranks import run_ranks


def trained(rows):
    model = nn.Embedding(rows, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model.weight.square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_a_grown_vocabulary_on_shards(tmp_path):
    saved = trained(5)
    dc.save(saved, tmp_path / "a")

    def job(rank):
        live, layout = trained(4), dc.Layout(splits={"model/weight": dc.Split(0, rank, 2)})
        live["model"].weight.data.fill_(7)
        dc.load(live, tmp_path / "a", layout=layout, resize="model/weight")
        return live["model"].weight.data, live["optimizer"].state[live["model"].weight]["exp_avg"]

    weight, moment = map(torch.cat, zip(*run_ranks(2, job), strict=True))
    assert torch.equal(weight, torch.cat([saved["model"].weight, torch.full((3, 2), 7.0)]))
    assert torch.equal(moment, torch.cat([saved["optimizer"].state_dict()["state"][0]["exp_avg"], torch.zeros(3, 2)]))


def test_patterns_that_match_nothing_in_a_load(tmp_path):
    dc.save(trained(4), tmp_path)
    with pytest.raises(dc.CheckpointError, match="wieght"):
        dc.load(trained(4), tmp_path, ignore="model/wieght")
    layout = dc.Layout(splits={"optimizer/model/weight/*": dc.Flat((4, 2), 0, 4)})
    with pytest.warns(RuntimeWarning, match="matches nothing"):
        dc.load(nn.Embedding(4, 2), tmp_path, layout=layout)


def test_values_beyond_the_size(tmp_path, recwarn):
    state, layout = {"rows": torch.tensor([1.0, 2, 0])}, dc.Layout(splits={"rows": dc.Split(0, 0, 1, size=2)})
    dc.save(state, tmp_path / "a", layout=layout)
    assert not recwarn
    state["rows"][2] = 3
    with pytest.warns(RuntimeWarning, match="not zero .* rows"):
        dc.save(state, tmp_path / "b", layout=layout)


def test_drifted_copies_and_per_rank_state_under_another_mesh(tmp_path):
    def job(rank):
        def state(shape, value):
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
            gain = DTensor.from_local(torch.full((2 // shape[1],), float(value)), mesh, [Replicate(), Shard(0)])
            return {"model": nn.ParameterDict({"gain": gain}), "own": dc.PerRank(value, "keep")}

        dc.save(state((2, 2), rank), tmp_path / "a")
        states = [state((2, 2), -1), state((4, 1), -1)]
        for live in states:
            dc.load(live, tmp_path / "a")
        group = init_device_mesh("cpu", (2, 2)).get_group(0)
        dc.save({"place": dc.PerRank(10 + group.rank(), group=group)}, tmp_path / "b")
        place = dc.PerRank(-1, group=init_device_mesh("cpu", (2, 2)).get_group(1))
        dc.load({"place": place}, tmp_path / "b")
        return [(live["model"]["gain"].to_local().tolist(), live["own"].obj) for live in states], place.obj

    assert run_ranks(4, job) == [([([rank], rank), ([0, 1], -1)], 10 + rank % 2) for rank in range(4)]


def test_fsdp2_over_tensor_parallelism_on_uneven_rows(tmp_path):
    wholes = {f"{n}-{dim}": torch.rand(n, 5) for n, dim in itertools.product(range(1, 20), (0, 1))}

    def job(rank):
        for dp in (4, 2):
            mesh = init_device_mesh("cpu", (dp, 8 // dp), mesh_dim_names=("dp", "tp"))
            model = nn.Module()
            for name, whole in wholes.items():
                part = distribute_tensor(whole.clone(), mesh["tp"], [Shard(int(name[-1]))], src_data_rank=None)
                model.register_parameter(name, nn.Parameter(part))
            dc.save(fully_shard(model, mesh=mesh["dp"]), tmp_path / str(dp))

    run_ranks(8, job)
    for dp, name in itertools.product("42", wholes):
        assert torch.equal(dc.open(tmp_path / dp)[f"model/{name}"][:], wholes[name])
