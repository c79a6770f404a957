"""Modules take what their own `load_state_dict` takes."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import dcheckpoint as dc
from tests.support.compare import assert_same


def upgrade(module, state, prefix, metadata, *_):
    if metadata.get("version") is None:
        state[prefix + "bias"] = state.pop(prefix + "offset")
        state[prefix + "weight"] = state.pop(prefix + "kernel").T
        del state[prefix + "cache"]


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    model[0].register_load_state_dict_pre_hook(upgrade)
    return model


def test_hooks_rename_compute_add_and_drop_keys(tmp_path):
    old = {"0.offset": torch.rand(3), "0.kernel": torch.rand(2, 3), "0.cache": torch.rand(1)}
    old |= {f"1.{key}": torch.rand(3) for key in ("weight", "bias", "running_mean", "running_var")}
    torch.save(old, tmp_path / "old.pt")
    torch.save(old | {"0.kernel": torch.rand(3, 3)}, tmp_path / "wrong.pt")
    expected, model = build(), build()
    expected.load_state_dict(old)
    with pytest.raises(dc.MismatchError, match="shape"):
        dc.load(model, tmp_path / "wrong.pt")
    assert_same(model, build())
    dc.load(model, tmp_path / "old.pt")
    assert_same(model, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "save", [dc.save, lambda state, path: dcp.save(state, checkpoint_id=path)], ids=["ours", "dcp"]
)
def test_weights_at_the_top_level_of_a_state(tmp_path, save):
    saved, model = (nn.Sequential(nn.Linear(2, 3)) for _ in range(2))
    save(saved.state_dict(), tmp_path)
    dc.load(model, tmp_path)
    assert_same(model, saved)
