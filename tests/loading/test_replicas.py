"""Replicas are checked, never assumed, and what belongs to a rank returns to it."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

import dcheckpoint as dc
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 3)


def stepped(seed):
    model = linear(seed)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(3)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def normed(mean):
    norm = nn.BatchNorm1d(2)
    norm.running_mean.fill_(mean)
    return norm


def size_of(path):
    return sum(file.stat().st_size for file in path.iterdir())


def test_equal_replicas_are_stored_once_and_compared_at_every_save(tmp_path):
    def job(rank):
        state, saver = {f"t{n}": torch.full([100_000], n, dtype=torch.uint8) for n in range(6)}, dc.Saver()
        saver.save(state, tmp_path / "equal")
        state["t3"].data[-1] += rank == 2
        saver.async_save(state, tmp_path / "one bit").result()
        live = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        dc.load(live, tmp_path / "one bit")
        assert_same(live, state)
        state["t3"][-1] = 3
        saver.save(state, tmp_path / "equal again")
        trusted = DTensor.from_local(torch.full([2], rank), init_device_mesh("cpu", (3,)), [Replicate()])
        dc.save({"trusted": trusted}, tmp_path / "trusted")

    run_ranks(3, job)
    assert [size_of(tmp_path / name) // 100_000 for name in ("equal", "one bit", "equal again")] == [6, 7, 6]
    assert len({file.name.split("-")[1] for file in (tmp_path / "equal").glob("*.safetensors")}) == 3
    assert [tensor[-1].item() for tensor in dc.open(tmp_path / "one bit").versions("t3")] == [3, 3, 4]
    with pytest.raises(dc.CheckpointError, match=r"t3 differed.*Layout.*PerRank"):
        dc.load({"t3": torch.zeros(100_000, dtype=torch.uint8)}, tmp_path / "one bit")
    dc.load({"trusted": torch.zeros(2, dtype=torch.int64)}, tmp_path / "trusted")


def test_values_buffers_and_parameters_that_differ(tmp_path):
    def loose(rank):
        return {"value": [rank, [None, torch.ones(1), {"a": torch.ones(2)}][rank]], "ragged": torch.arange(rank + 1)}

    def job(rank):
        dc.save(loose(rank) | {"norm": normed(rank + 1)}, tmp_path / "loose")
        live = {"value": None, "ragged": torch.zeros(rank + 1, dtype=torch.int64), "norm": normed(9)}
        assert dc.load(live, tmp_path / "loose").from_lowest == []
        assert_same(live, loose(rank) | {"norm": normed(rank + 1)})

        with pytest.warns(RuntimeWarning, match="parameters differ between ranks: model/"):
            dc.save(stepped(rank), tmp_path / "diverged")
        live = stepped(9)
        with pytest.raises(dc.CheckpointError, match=r"model/(weight|bias) differed.*Layout.*PerRank"):
            dc.load(live, tmp_path / "diverged")
        assert_same(live, stepped(9))
        dc.load(live, tmp_path / "diverged", replicas="lowest")
        assert_same(live, stepped(0))
        dc.load(live | {"model": dc.PerRank(live["model"])}, tmp_path / "diverged")
        assert_same(live, stepped(rank))
        with warnings.catch_warnings(action="error"):
            dc.save(dc.PerRank(linear(rank)), tmp_path / "declared")

    run_ranks(3, job)
    for key in ("value", "ragged"):
        with pytest.raises(dc.CheckpointError, match=f"{key}.* differed.*Layout.*PerRank"):
            dc.load({key: loose(0)[key]}, tmp_path / "loose")
    norm = normed(9)
    assert dc.load({"norm": norm}, tmp_path / "loose").from_lowest == ["norm/running_mean"]
    assert_same(norm, normed(1))
    with pytest.raises(dc.CheckpointError, match="differed"):
        dc.load(linear(9), tmp_path / "diverged")
    with pytest.raises(dc.CheckpointError, match="differed"):
        dc.open(tmp_path / "diverged")["model/weight"].read()
    live = stepped(9)
    assert "model/weight" in dc.load(live, tmp_path / "diverged", replicas="lowest").from_lowest
    assert_same(live, stepped(0))


class Cursor:
    def __init__(self, seen):
        self.seen = seen

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def draws():
    return [random.gauss(0, 1), np.random.normal(), torch.rand(2)]


def test_per_rank_state_and_its_resizing(tmp_path):
    def own(rank):
        state = {"cursor": Cursor(torch.arange(rank + 2)), "count": rank + 1, "equal": 5, "model": linear(rank)}
        return state | {"sums": torch.full([2], rank), "shards": [rank] * rank}

    def job(rank):
        state = {key: dc.PerRank(value) for key, value in own(rank).items()} | {"rng": dc.RNG()}
        random.seed(rank), np.random.seed(rank), torch.manual_seed(rank), draws()
        dc.save(state, tmp_path)
        expected = draws()
        live = {key: dc.PerRank(value) for key, value in own(7).items()} | {"rng": dc.RNG()}
        dc.load(live, tmp_path)
        assert_same(draws(), expected)
        assert_same({key: live[key].obj for key in own(0)}, own(rank))
        dc.save({"one": dc.PerRank(5)} if rank else {}, tmp_path / "one")
        live = {"one": dc.PerRank(0)}
        assert (dc.load(live, tmp_path / "one", strict=False).missing, live["one"].obj) == (["one"], 5 * rank)

    run_ranks(2, job)
    for key in ("count", "equal"):
        with pytest.raises(dc.CheckpointError, match=f"{key} belongs to each rank.*on_resize"):
            dc.load({key: dc.PerRank(0)}, tmp_path)
    live = {
        "cursor": dc.PerRank(Cursor(None), lambda each: {"seen": torch.cat([state["seen"] for state in each])}),
        "count": dc.PerRank(0, sum),
        "equal": dc.PerRank(0, "keep"),
        "model": dc.PerRank(linear(9), lambda each: each[1]),
        "sums": dc.PerRank(torch.zeros(2, dtype=torch.int64), sum),
        "shards": dc.PerRank([], list),
        "rng": dc.RNG(),
    }
    streams = torch.get_rng_state()
    report = dc.load(live, tmp_path)
    assert_same(torch.get_rng_state(), streams)
    assert report.skipped == ["equal", "rng"] and "rng keeps its live state" in report.notes[1]
    expected = {"cursor": Cursor(torch.tensor([0, 1, 0, 1, 2])), "count": 3, "equal": 0, "model": linear(1)}
    expected |= {"sums": torch.ones(2, dtype=torch.int64), "shards": [[], [1]]}
    assert_same({key: live[key].obj for key in expected}, expected)


def test_a_per_rank_optimizer_and_scheduler_at_another_size(tmp_path):
    def build(seed, on_resize):
        state = stepped(seed)
        state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1 + seed)
        return state, {key: dc.PerRank(part, on_resize) for key, part in state.items()}

    run_ranks(2, lambda rank: dc.save(build(rank, "error")[1], tmp_path))
    state, marked = build(9, "keep")
    dc.load(marked, tmp_path)
    assert_same(state, build(9, "keep")[0])
    state, marked = build(9, lambda each: each[1])
    dc.load(marked, tmp_path)
    assert_same(state, build(1, "keep")[0])


def test_a_resized_container_keeps_its_objects(tmp_path):
    def build(seed):
        return stepped(seed) | {"wrapped": nn.DataParallel(linear(seed)), "cursors": [Cursor(seed)], "count": seed}

    run_ranks(2, lambda rank: dc.save({"own": dc.PerRank(build(rank))}, tmp_path))
    live = build(9)
    for faulty, message in (({"wrapped": {}}, "lacks weight"), ({"cursors": []}, "no state for 0")):
        with pytest.raises(dc.CheckpointError, match=message):
            dc.load({"own": dc.PerRank(live, lambda each, faulty=faulty: each[1] | faulty)}, tmp_path)
        assert_same(live, build(9))
    dc.load({"own": dc.PerRank(live, lambda each: each[1])}, tmp_path)
    assert_same(live, build(1))
