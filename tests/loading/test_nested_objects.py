"""Live objects inside containers are filled and never replaced, however their states were stored."""

import dataclasses
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcheckpoint as dc
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


class Count:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@dataclasses.dataclass
class Holder:
    inner: object


WRITERS = {
    "native": dc.save,
    "torch": torch.save,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("writer", WRITERS)
def test_objects_at_any_depth_take_their_saved_state_dicts(tmp_path, writer):
    def state(items, holder, step):
        return {"list": [items[0]], "deep": {"a/b": [{"c": items[1], "step": step}]}, "held": holder(inner=items[2])}

    WRITERS[writer](state([Count(n).state_dict() for n in (1, 2, 3)], dict, 7), tmp_path / "saved")
    counts = [Count(), Count(), Count()]
    live = state(counts, Holder, 0)
    dc.load(live, tmp_path / "saved")
    assert [each.count for each in counts] == [1, 2, 3]
    assert live == state(counts, Holder, 7)


@pytest.mark.parametrize(
    ("saved", "live", "cause"),
    [
        ([], [Count()], "lacks it/0"),
        ({}, {"a": Count()}, "lacks it/a"),
        ([{"a": Count()}], [{"a": Count()}, {"a": Count()}], "lacks it/1/a"),
        (None, [Count()], "holds objects here"),
        (3, Count(), "saved as a int"),
    ],
)
def test_an_object_that_would_get_nothing_is_named(tmp_path, saved, live, cause):
    dc.save({"it": saved}, tmp_path)
    with pytest.raises(dc.CheckpointError, match=cause):
        dc.load({"it": live}, tmp_path)


@pytest.mark.parametrize("make", [Count, Holder])
def test_an_object_that_was_pickled_whole_is_named(tmp_path, make):
    torch.save({"it": [make(1)]}, tmp_path / "saved.pt")
    with pytest.raises(dc.CheckpointError, match="it/0 was pickled whole"):
        dc.load({"it": [make(0)]}, tmp_path / "saved.pt")


def test_a_namespace_is_filled_from_a_pickled_one(tmp_path):
    torch.save({"it": types.SimpleNamespace(step=3)}, tmp_path / "saved.pt")
    live = types.SimpleNamespace(step=0)
    dc.load({"it": live}, tmp_path / "saved.pt")
    assert live.step == 3


def own_states(rank, path):
    dc.save({"it": [{"count": rank + 1}], "own": dc.PerRank(Holder(rank + 1))}, path)
    count, holder = Count(), Holder(0)
    dc.load({"it": [count], "own": dc.PerRank(holder)}, path)
    return count.count, holder.inner


def test_each_rank_gets_its_own(tmp_path):
    assert run_ranks(2, own_states, tmp_path) == [(1, 1), (2, 2)]


def test_keys_of_any_type_come_back_with_their_tensors(tmp_path):
    saved = {key: torch.rand(1) for key in [(1, 2), (1, "2"), "(3,)", None, 1.5]}
    dc.save({"table": saved}, tmp_path)
    state = {"table": {}}
    dc.load(state, tmp_path)
    assert_same(state["table"], saved)
