import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.state.roles import Role
from tests.formats.writers import assert_holds, deepspeed


@pytest.mark.parametrize(("stage", "ranks", "alignment"), [(1, 1, 0), (2, 3, 2), (2, 11, 0), (3, 2, 0), (3, 11, 0)])
def test_weights_and_moments(tmp_path, stage, ranks, alignment):
    expected = deepspeed(tmp_path, stage, ranks, alignment)
    checkpoint = dc.open(tmp_path)
    assert_holds(checkpoint, expected)
    tensors = checkpoint.catalog.tensors
    assert tensors["model/head.weight"] is tensors["model/embed.weight"]
    assert tensors["optimizer/model/a.bias/step"] is not tensors["optimizer/model/b.bias/step"]
    assert [tensors[f"model/{key}"].role for key in ("gain", "frozen", "ids")] == [
        Role.PARAMETER,
        Role.FROZEN,
        Role.BUFFER,
    ]
    assert checkpoint.optimizer_map["model/gain"] == {"step": False, "exp_avg": True, "exp_avg_sq": True}
    assert [checkpoint[f"optimizer/model/{key}/%options"] for key in ("gain", "a.bias")] == [{"lr": 0.5}, {"lr": 0.25}]
    assert checkpoint["global_steps"] == checkpoint["optimizer/model/gain/step"].read() == 4


def test_model_parallel_ranks(tmp_path):
    first, second = (deepspeed(tmp_path, mp_rank=rank) for rank in range(2))
    assert_holds(dc.open(tmp_path, tp_rank=1), second)
    with pytest.raises(CheckpointError, match="splits="):
        dc.open(tmp_path)
    splits = {"*.weight": 1} | dict.fromkeys(["*.bias", "gain", "frozen", "ids"])
    joined = {name: torch.cat([t, second[name]], 1) if ".weight" in name else t for name, t in first.items()}
    assert_holds(dc.open(tmp_path, splits=splits), joined)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("lost", ["*rank_1_mp*optim*", "*rank_2_mp*optim*", "*optim*", "*model_states*"])
def test_missing_files(tmp_path, stage, lost):
    deepspeed(tmp_path, stage)
    for path in list(tmp_path.glob(f"*/{lost}")):
        path.unlink()
    with pytest.raises(DamagedError, match=r"_states\.pt is missing"):
        dc.open(tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_shapes_that_do_not_fill_the_buffers(tmp_path, stage):
    deepspeed(tmp_path, stage)
    path = min(tmp_path.glob("*/*model_states.pt"))
    state = torch.load(path)
    del state["param_shapes"][0]["conv.weight"]
    torch.save(state, path)
    with pytest.raises(DamagedError, match="its parameters have"):
        dc.open(tmp_path)
