import argparse
import collections
import pathlib
import zipfile
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

import dcheckpoint as dc
from dcheckpoint import dtypes
from dcheckpoint.exporting.torch_file import join_crcs


@given(st.binary(max_size=300), st.binary(max_size=3000))
def test_crcs_join(first, second):
    assert join_crcs(zlib.crc32(first), zlib.crc32(second), len(second)) == zlib.crc32(first + second)


@pytest.mark.parametrize("mmap", [False, True])
def test_every_dtype_loads_and_ties_stay(mmap, source, tmp_path):
    state = {name: torch.randint(2, (3, 16), dtype=torch.uint8).view(dtype) for name, dtype in dtypes.BY_NAME.items()}
    state |= {"a/b%": torch.randn(2), "scalar": torch.tensor(1.5), "empty": torch.zeros(2, 0), "twin": state["F32"]}
    state |= {"large": torch.randn(5, 1_000_003), "after": torch.randn(3), "c128": torch.randn(2, dtype=torch.cdouble)}
    dc.export(source(state), tmp_path / "out.pt", format="torch")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
    assert list(loaded) == list(state)
    for name, tensor in state.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(loaded[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name
    assert loaded["twin"].data_ptr() == loaded["F32"].data_ptr()
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("short", [440, 500, 530, 600, 1200])
def test_headers_and_the_directory_may_straddle_a_part(short, source, tmp_path):
    state = {"first": torch.ones(8 * 2**20 - short - 400, dtype=torch.uint8), "second": torch.arange(9)}
    dc.export(source(state), tmp_path / "out.pt", format="torch")
    torch.testing.assert_close(torch.load(tmp_path / "out.pt", weights_only=True), state)
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None


class Unknown:
    pass


def test_a_tree_keeps_its_nesting_and_values_take_a_form_that_torch_accepts(source, tmp_path):
    one = torch.ones(1)
    kept = {"none": None, "bytes": [b"", b"\xff"], "set": {1}, "big": 2**80, "counts": collections.Counter("aab")}
    state = {
        "model": {"w": one},
        "list": [one, (one, 3)],
        "by_number": {4: one},
        "kept": kept,
        "args": argparse.Namespace(lr=np.float32(0.5), out=pathlib.Path("a/b"), odd=Unknown(), ids=np.arange(2)),
    }
    dc.export(source(state), tmp_path / "out.pt", format="torch", key="")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    args = loaded.pop("args")
    assert loaded == {name: item for name, item in state.items() if name != "args"}
    assert (args["lr"], args["out"], args["ids"].tolist()) == (0.5, "a/b", [0, 1])
    assert "Unknown" in args["odd"]


def trained(steps):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(12)))
    optimizer = torch.optim.AdamW([{"params": model[:11].parameters()}, {"params": model[11].parameters(), "lr": 0.5}])
    for _ in range(steps):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def assert_same(optimizer, reference):
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], rtol=0, atol=0)
    assert [group["lr"] for group in optimizer.param_groups] == [0.001, 0.5]


def test_an_optimizer_that_was_stored_by_position_loads_by_position(source, tmp_path):
    model, optimizer = trained(2)
    path = source({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    dc.export(path, tmp_path / "out.pt", format="torch", key="", dtype="bf16")
    loaded, (_, fresh) = torch.load(tmp_path / "out.pt", weights_only=True), trained(0)
    fresh.load_state_dict(loaded["optimizer"])
    assert_same(fresh, optimizer)
    assert loaded["model"]["0.weight"].dtype == torch.bfloat16


def test_a_native_optimizer_loads_by_name_and_is_never_mispaired(tmp_path):
    model, optimizer = trained(2)
    dc.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    dc.export(tmp_path / "saved", tmp_path / "out.pt", format="torch", key="")
    other, fresh = trained(0)
    set_optimizer_state_dict(other, fresh, torch.load(tmp_path / "out.pt", weights_only=True)["optimizer"])
    assert_same(fresh, optimizer)
    other, fresh = trained(0)
    dc.load({"model": other, "optimizer": fresh}, tmp_path / "out.pt")
    assert_same(fresh, optimizer)
    with pytest.raises(ValueError, match="different number of parameter groups"):
        fresh.load_state_dict(torch.load(tmp_path / "out.pt", weights_only=True)["optimizer"])


def test_a_native_training_state_comes_out_as_it_went_in(tmp_path):
    model, optimizer = trained(1)
    scheduler, one = torch.optim.lr_scheduler.StepLR(optimizer, 3), torch.ones(1)
    loose = {"queue": collections.deque([one], 4), "mixed": {(1, 2): one, "a": 3}, "numbered": {-1: one}}
    dc.save({"model": model, "optimizer": optimizer, "scheduler": scheduler, **loose}, tmp_path / "saved")
    dc.export(tmp_path / "saved", tmp_path / "out.pt", format="torch", key="")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert loaded["scheduler"] == scheduler.state_dict()
    assert {name: loaded[name] for name in loose} == loose | {"queue": [one]}
    dc.export(tmp_path / "saved", tmp_path / "half", format="native", dtype="bf16")
    other, fresh = trained(0)
    dc.load({"model": other, "optimizer": fresh}, tmp_path / "half")
    assert_same(fresh, optimizer)
    assert torch.equal(other[0].weight, model[0].weight.bfloat16().float())
