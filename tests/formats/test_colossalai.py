import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError
from tests.formats.writers import assert_holds, colossalai, randn


@pytest.mark.parametrize(("dp", "zero"), [(1, False), (2, False), (3, True)])
def test_distributed(tmp_path, dp, zero):
    expected = colossalai(tmp_path, dp, zero)
    checkpoint = dc.open(tmp_path)
    assert_holds(checkpoint, expected)
    assert checkpoint.optimizer_map["model/grid"] == {"step": False, "exp_avg": True}
    assert (checkpoint["optimizer/model/grid/%options"], checkpoint["epoch"]) == ({"lr": 0.25}, 5)
    assert checkpoint.catalog.positions == {"optimizer": [["model/rows", "model/norm"], ["model/grid"]]}
    cuts = {"grid": lambda t: t[2:, 3:6], "rows": lambda t: t[8:10], "norm": lambda t: t}
    pieces = {name: cut(tensor) for name, tensor in expected.items() for key, cut in cuts.items() if key in name}
    assert_holds(dc.open(tmp_path, tp_rank=4), pieces)


def test_global_without_an_optimizer(tmp_path):
    a, b = randn(2, 3), randn(4)
    files = {"global_meta": {"meta": ["meta.bin"]}, "m0": {"a": a}, "m1": {"b": b}}
    files["meta"] = {"dist_meta": None, "params": ["a", "b"], "model": ["m0.bin", "m1.bin"]}
    for name, state in files.items():
        torch.save(state, tmp_path / f"{name}.bin")
    checkpoint = dc.open(tmp_path)
    assert (checkpoint.format, len(checkpoint)) == ("colossalai", 2)
    assert_holds(checkpoint, {"model/a": a, "model/b": b})


@pytest.mark.parametrize("lost", ["global_meta.bin", "meta-rank3.bin", "model-rank5.bin", "optim-rank0.bin"])
def test_missing_files(tmp_path, lost):
    colossalai(tmp_path)
    (tmp_path / lost).unlink()
    with pytest.raises(DamagedError, match=f"{lost}, which is missing"):
        dc.open(tmp_path)


@pytest.mark.parametrize(("first", "words"), [([], "ZeRO pieces"), (["../meta-rank0.bin"], "outside its folder")])
def test_bad_list_of_ranks(tmp_path, first, words):
    colossalai(tmp_path)
    torch.save({"meta": first + [f"meta-rank{n}.bin" for n in range(1, 12)]}, tmp_path / "global_meta.bin")
    with pytest.raises(DamagedError, match=words):
        dc.open(tmp_path)
