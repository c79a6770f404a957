"""Every release must open this checkpoint whole. If a test here fails, mend the code and not the checkpoint."""

import pytest
import torch
from torch.distributed.tensor import DTensor

import dcheckpoint as dc
from tests.frozen import reader
from tests.frozen.contents import FOLDER, WORLD, expected, live
from tests.support.ranks import run_ranks


def exact(value):
    """Equal for values of the same types and bits."""
    value = value.read() if hasattr(value, "read") else value
    value = value.to_local() if isinstance(value, DTensor) else value
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.detach().flatten().view(torch.uint8).tolist()
    return repr(value)


def held(entries):
    return {name: exact(value) for name, value in entries.items() if value is not None}


def test_it_verifies_and_opens():
    assert dc.verify(FOLDER).problems == []
    stored = dc.open(FOLDER)
    assert held(stored) == held(expected(0) | {"stage": expected(2)["stage"]})
    for rank in range(WORLD):
        assert held({name: stored.versions(name)[rank] for name in stored}) == held(expected(rank))
    assert stored.optimizer_map == {
        "model/qkv": {"momentum_buffer": True, "step": False},
        "model/mesh": {"momentum_buffer": True},
        "model/low": {"master": True},
    }


def test_a_tensor_parallel_rank_gets_its_pieces():
    stored, whole = dc.open(FOLDER, tp_rank=1), expected(0)
    assert torch.equal(stored["model/qkv"].read(), whole["model/qkv"][[2, 3, 5, 7]])
    assert torch.equal(stored["model/embed"].read(), torch.cat([whole["model/embed"][3:], torch.zeros(1, 2)]))


def test_the_job_that_saved_it_loads_it():
    def flat(state):
        optimizer, entries = state["optimizer"].state_dict(), dict(state["model"].state_dict())
        entries |= {(number, key): t for number, own in optimizer["state"].items() for key, t in own.items()}
        entries |= {"master": state["optimizer"].param_groups[0]["params"][2], "groups": optimizer["param_groups"]}
        entries |= state["dtypes"] | state["layers"] | dict(enumerate(state["a/b%"]))
        entries |= {name: state[name].obj for name in ("own", "position")} | {"scheduler": state["scheduler"].state}
        return entries | {name: state.get(name) for name in ("large", "flat", "stage", "values", "long")}

    def job(rank):
        saved, (state, layout) = held(flat(live(rank)[0])), live(rank)
        for tensor in flat(state).values():
            if isinstance(tensor, torch.Tensor):
                local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
                local.detach().view(-1).view(torch.uint8).fill_(1)
        state["optimizer"].state.clear()
        state["optimizer"].param_groups[0]["lr"] = 9
        state["scheduler"].state = {"base_lrs": [9], "last_epoch": 0}
        state |= {"values": None, "long": None, "position": dc.PerRank(None)}
        dc.load(state, FOLDER, layout=layout)
        assert held(flat(state)) == saved

    run_ranks(WORLD, job)


@pytest.mark.parametrize("rank", range(WORLD))
def test_a_reader_written_from_the_docs_gets_the_same(rank):
    notes = {"optimizer/%kind": "optimizer", "a%2Fb%25/%kind": "tuple", "own/%per_rank": True}
    notes["position/%per_rank"] = True
    for parameter in ("model/qkv", "model/mesh", "model/low"):
        notes[f"optimizer/{parameter}/%options"] = {"lr": 0.5}
        notes[f"scheduler/{parameter}/%schedule"] = (0, 1, {("base_lrs",): 0.5})
    assert held(reader.read(FOLDER, rank)) == held(expected(rank) | notes)
