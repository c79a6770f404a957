import random
import tempfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dcheckpoint as dc
from dcheckpoint.testing import check_resume
from tests.support.ranks import run_ranks


class Counter:
    """Counts steps, and saves or restores the count only if told to."""

    def __init__(self, saves=True, restores=True):
        self.count, self.saves, self.restores = 0, saves, restores

    def state_dict(self):
        return {"count": self.count if self.saves else 0}

    def load_state_dict(self, state):
        self.count = state["count"] if self.restores else self.count


def make(shard=lambda model: None, **more):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
    shard(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), **more}


def train(state, step, scale=1.0):
    state["model"](torch.full((2, 3), step * scale)).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def train_with_a_kick_at(period):
    def train_step(state, step):
        state["counter"].count += 1
        train(state, step, 2.0 if state["counter"].count % period == 0 else 1.0)

    return train_step


@pytest.fixture
def nothing_is_left_behind(tmp_path, monkeypatch):
    make()  # torch makes a cache in the temporary folder on first use
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("nothing_is_left_behind")
@pytest.mark.parametrize("period", [2, 5, 16])
def test_hidden_state_is_found_at_the_step_where_it_first_shows(period):
    check_resume(lambda: make(counter=Counter()), train_with_a_kick_at(period))
    shows = (7 // period + 1) * period
    with pytest.raises(dc.CheckpointError, match=f"^model/0.weight differs after step {shows} .*outside its state_d"):
        check_resume(lambda: make(counter=Counter(saves=False)), train_with_a_kick_at(period))


def test_an_entry_that_the_load_leaves_out_is_named_itself():
    with pytest.raises(dc.CheckpointError, match=r"^counter/count differs right after the load"):
        check_resume(lambda: make(counter=Counter(restores=False)), train_with_a_kick_at(2))


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(()).item()])
def test_training_that_draws_needs_the_streams_in_its_state(draw):
    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def train_step(state, step):
        train(state, step, draw())

    seed()
    first = draw()
    seed()
    check_resume(lambda: make(rng=dc.RNG()), train_step)
    with pytest.raises(dc.CheckpointError, match=r"after step 8 .*add dcheckpoint\.RNG"):
        check_resume(make, train_step)
    assert draw() == first


def test_states_that_share_an_object_are_refused():
    state, counter = make(), Counter(saves=False)
    with pytest.raises(dc.CheckpointError, match=r"the same model/0\.weight twice"):
        check_resume(lambda: dict(state), train)
    with pytest.raises(dc.CheckpointError, match="the same counter twice"):
        check_resume(lambda: make(counter=counter), train_with_a_kick_at(100))


def test_a_difference_on_one_rank_is_raised_on_all(tmp_path):
    def job(rank):
        mesh = init_device_mesh("cpu", (2,))

        def sharded(**counter):
            return make(lambda model: fully_shard(model, mesh=mesh), counter=dc.PerRank(Counter(**counter)))

        def train_step(state, step):
            state["counter"].obj.count += 1
            train(state, step + rank)

        check_resume(sharded, train_step, max_shard_size="1MB")
        with pytest.raises(dc.CheckpointError, match=r"^On rank 1, counter/count differs"):
            check_resume(lambda: sharded(restores=rank == 0), train_step, folder=tmp_path)

    run_ranks(2, job)
    assert not list(tmp_path.iterdir())
