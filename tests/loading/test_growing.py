"""A model that has grown since its save, and state that belongs to a place in a group."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import dcheckpoint as dc
from tests.support.ranks import run_ranks


def test_the_manager_resumes_a_sharded_vocabulary_that_has_grown(tmp_path):
    def job(rank):
        def build(rows):
            torch.manual_seed(rows)
            model = fully_shard(nn.Embedding(rows, 3))
            return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

        def whole(state):
            weight = state["model"].weight
            return weight.full_tensor(), state["optimizer"].state[weight]["exp_avg"].full_tensor()

        old, new = build(5), build(8)
        old["model"](torch.arange(5)).sum().backward()
        old["optimizer"].step()
        fresh = new["model"].weight.full_tensor()
        with dc.CheckpointManager(tmp_path) as manager:
            manager.save(1, old)
            manager.restore(new, resize="model/weight")
        (weight, moment), (grown, grown_moment) = whole(old), whole(new)
        assert torch.equal(grown, torch.cat([weight, fresh[5:]]))
        assert torch.equal(grown_moment, torch.cat([moment, torch.zeros(3, 3)]))

    run_ranks(2, job)


def test_a_place_in_a_group_keeps_its_state_at_another_world_size(tmp_path):
    def save(rank):
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        dc.save({"cursor": dc.PerRank(10 + rank // 2, group=group)}, tmp_path)

    def load(rank):
        cursor = dc.PerRank(None, group=dist.group.WORLD)
        dc.load({"cursor": cursor}, tmp_path)
        return cursor.obj

    run_ranks(4, save)
    assert run_ranks(2, load) == [10, 11]


def test_each_rank_gets_back_the_sums_of_a_metric_inside_the_model(tmp_path):
    def job(rank):
        from torchmetrics import SumMetric

        def build(total):
            metric = SumMetric(sync_on_compute=False)
            metric.persistent(True)
            metric.update(total)
            return nn.ModuleDict({"metric": metric})

        dc.save(build(1.0 + rank), tmp_path)
        dc.load(live := build(9.0), tmp_path)
        return live["metric"].compute().item()

    assert run_ranks(2, job) == [1, 2]
