import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import dcheckpoint as dc
from dcheckpoint.saving.hooks import SaveHooks
from dcheckpoint.saving.snapshot import Snapshots
from tests.saving.states import assert_same, failure, files_in
from tests.support.ranks import run_ranks


def trained(wrap=lambda model: model, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
    model[2].bias.requires_grad_(False)
    model = wrap(model)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options), "seen": torch.zeros(1)}
    backward(state)
    state["optimizer"].step()
    return state


def backward(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 8)).square().sum().backward()
    state["seen"] += 4


def assert_alike(found, expected):
    assert_same(dc.open(found), {n: v.read() if hasattr(v, "read") else v for n, v in dc.open(expected).items()})


@pytest.fixture
def gate(monkeypatch):
    """Holds the background copy back until it is set."""
    gate, take = threading.Event(), Snapshots.take
    monkeypatch.setattr(Snapshots, "take", lambda *arguments: gate.wait() and take(*arguments))
    yield gate
    gate.set()


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}])
def test_the_next_step_waits_for_the_copy_and_all_else_is_copied_at_once(tmp_path, gate, options):
    state = trained(**options)
    dc.save(state, tmp_path / "expected")
    with dc.Saver(overlap=True) as saver:
        future = saver.async_save(state, tmp_path / "found")
        backward(state)  # changes the running statistics and `seen`
        before = copy.deepcopy(state["model"].state_dict())
        step = threading.Thread(target=state["optimizer"].step)
        step.start()
        step.join(0.2)
        assert_same(state["model"].state_dict(), before)
        gate.set()
        step.join()
        future.result()
    assert not torch.equal(state["model"][0].weight, before["0.weight"])
    assert_alike(tmp_path / "found", tmp_path / "expected")
    assert not state["optimizer"]._optimizer_step_pre_hooks


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("model/0.weight", lambda state: state["model"][0].weight[1]),
        ("model/2.bias", lambda state: state["model"][2].bias.detach()),
        ("optimizer/model/0.bias/exp_avg", lambda state: state["optimizer"].state[state["model"][0].bias]["exp_avg"]),
    ],
)
def test_any_other_write_fails_the_save_and_the_next_one_works(tmp_path, gate, name, tensor):
    state = trained()
    with dc.Saver(overlap=True) as saver, torch.no_grad():
        future = saver.async_save(state, tmp_path)
        tensor(state).add_(1)
        gate.set()
        state["optimizer"].step()
        assert f"{name} changed during the save" in failure(future.result)
        assert files_in(tmp_path) == []
        saver.async_save(state, tmp_path)
    assert dc.verify(tmp_path).ok


def test_a_write_that_only_ends_after_the_copy_fails_the_save(tmp_path):
    state = trained()

    class Late(SaveHooks):
        def before_write(self, store):
            torch.autograd.graph.increment_version(state["model"][0].weight)  # as the end of an in-place operation

    assert "model/0.weight changed" in failure(dc.Saver(overlap=True).start(state, tmp_path, hooks=Late()).result)


def test_replacing_a_parameters_data_does_not_reach_the_save(tmp_path, gate):
    state = trained()
    dc.save(state, tmp_path / "expected")
    future = dc.Saver(overlap=True).async_save(state, tmp_path / "found")
    state["model"].double()
    gate.set()
    future.result()
    assert_alike(tmp_path / "found", tmp_path / "expected")


def test_sharded_and_replicated_ranks_overlap_and_fail_together(tmp_path):
    wraps = {"fsdp": fully_shard, "ddp": nn.parallel.DistributedDataParallel}

    class Writing(SaveHooks):
        def __init__(self, weight):
            self.weight = weight

        def may_reuse(self, file):
            with torch.no_grad():
                self.weight.mul_(1)
            return False

    def job(rank):
        for name, wrap in wraps.items():
            state = trained(wrap)
            with dc.Saver(overlap=True) as saver:
                for number in range(3):
                    dc.save(state, tmp_path / f"{name}-{number}-expected")
                    saver.async_save(state, tmp_path / f"{name}-{number}")
                    backward(state)
                    state["optimizer"].step()
                hooks = Writing(next(state["model"].parameters())) if rank == 1 else None
                error = failure(saver.start(state, tmp_path / "torn", hooks=hooks).result)
                assert "rank 1: model/0.weight changed" in error
                dist.barrier()

    run_ranks(2, job)
    assert files_in(tmp_path / "torn") == []
    for folder in (f"{name}-{number}" for name in wraps for number in range(3)):
        assert_alike(tmp_path / folder, tmp_path / f"{folder}-expected")
