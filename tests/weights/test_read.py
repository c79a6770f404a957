"""`Checkpoint.read`: a checkpoint as plain nested containers."""

import collections

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcheckpoint as dc
from tests.formats import writers
from tests.support.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state():
    return {
        "net": {"a/b": torch.arange(6.0).view(2, 3), "half": torch.ones(2, dtype=torch.bfloat16)},
        "history": [torch.tensor(1), 2.5],
        "progress": {"step": 4, "order": np.arange(3)},
    }


@pytest.mark.parametrize("save", [dc.save, torch.save, lambda s, path: dcp.save(s, checkpoint_id=path, no_dist=True)])
def test_everything_and_each_level(tmp_path, save):
    save(state(), tmp_path / "f")
    checkpoint = dc.open(tmp_path / "f")
    torch.testing.assert_close(checkpoint.read(), state(), rtol=0, atol=0)
    assert_same(checkpoint.read("history"), state()["history"])
    assert_same(checkpoint.read("net/a%2Fb"), state()["net"]["a/b"])
    assert checkpoint.read("progress/step") == 4
    with pytest.raises(dc.CheckpointError, match="no entry 'nett'"):
        checkpoint.read("nett")


def test_containers_and_ties(tmp_path):
    tied = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    plain = {"pair": (torch.ones(1), "x"), "by_id": {3: torch.ones(1)}, "last": collections.deque([torch.ones(1)], 5)}
    dc.save({"model": tied, "plain": plain}, tmp_path)
    found = dc.open(tmp_path).read()
    assert found["model"]["0.weight"] is found["model"]["1.weight"]
    assert {key: type(item) for key, item in found["plain"].items()} == {key: type(v) for key, v in plain.items()}
    assert (list(found["plain"]["by_id"]), found["plain"]["last"].maxlen) == ([3], 5)


def test_an_optimizer_is_what_torch_saved(tmp_path):
    writers.torch_training(tmp_path)
    expected = torch.load(tmp_path / "last.pt", weights_only=False)["optimizer"]
    found = dc.open(tmp_path).read("optimizer")
    assert found["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)


@pytest.mark.parametrize("write", ["hf_sharded", "internlm", "megatron", "deepspeed", "colossalai"])
def test_a_view_of_each_format(tmp_path, write):
    expected = getattr(writers, write)(tmp_path)
    found = dc.open(tmp_path).renamed(lambda name: name.replace("model/", "net/")).read("net")
    expected = {name.removeprefix("model/"): tensor for name, tensor in expected.items() if name.startswith("model/")}
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=0)
