import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import CheckpointError, DamagedError
from tests.formats.writers import assert_holds, fused_piece, internlm


@pytest.mark.parametrize(("tp", "stages", "swapped"), [(3, (1, 3, 2), False), (2, (11, 1), True), (1, (2,), False)])
def test_joined(tmp_path, tp, stages, swapped):
    expected = internlm(tmp_path, tp, stages, swapped)
    checkpoint = dc.open(tmp_path)
    assert set(checkpoint) == set(expected)
    assert_holds(checkpoint, expected)


def test_one_rank_needs_only_its_own_files(tmp_path):
    expected = internlm(tmp_path)
    (tmp_path / "model_tp0_pp1.pt").unlink()
    checkpoint = dc.open(tmp_path, tp_rank=2).renamed(lambda name: name.replace("/model.", "/"))
    piece = fused_piece(expected["model/model.blocks.5.mixer.Wqkv.weight"], 3, 2, 3)
    assert_holds(checkpoint, {"model/blocks.5.mixer.Wqkv.weight": piece})
    assert "model/blocks.5.mixer.out_proj.bias" not in checkpoint
    with pytest.raises(CheckpointError, match="no tp_rank 3"):
        dc.open(tmp_path, tp_rank=3)


def test_interleaved_stages(tmp_path):
    for stage in range(2):
        state = {f"{chunk}.model.blocks.0.w": torch.tensor(2 * chunk + stage) for chunk in range(2)}
        torch.save(state, tmp_path / f"model_tp0_pp{stage}.pt")
    assert_holds(dc.open(tmp_path), {f"model/model.blocks.{n}.w": torch.tensor(n) for n in range(4)})


def test_a_split_is_never_guessed(tmp_path):
    expected = internlm(tmp_path, extra={"adapter.weight": (6, 2), "qnorm.scale": (2,)})
    with pytest.raises(CheckpointError, match=r"blocks.0.adapter.weight.*splits="):
        dc.open(tmp_path)
    assert_holds(dc.open(tmp_path, splits={"*.adapter.weight": -2, "*.scale": None, "*Wqkv*": 0}), expected)
    with pytest.raises(CheckpointError, match="disagree"):
        dc.open(tmp_path, splits={"*.adapter.weight": 0, "*.0.adapter.*": 1})
    with pytest.raises(CheckpointError, match="dimension 2"):
        dc.open(tmp_path, splits={"*.adapter.weight": 2})


def test_square_pieces_need_a_hint(tmp_path):
    expected = internlm(tmp_path, ffn=36)
    with pytest.raises(CheckpointError, match=r"mlp\.w2"):
        dc.open(tmp_path)
    assert_holds(dc.open(tmp_path, splits={"*.w2.weight": 0, "*.w3.weight": 1}), expected)


@pytest.mark.parametrize("lost", ["model_tp1_pp1.pt", "model_tp0_*", "model_tp2_*", "*_pp2.pt", "*_pp0.pt"])
def test_missing_files(tmp_path, lost):
    internlm(tmp_path)
    for path in tmp_path.glob(lost):
        path.unlink()
    with pytest.raises(DamagedError, match="missing"):
        dc.open(tmp_path)


def test_other_layouts_are_named(tmp_path):
    torch.save({}, tmp_path / "model_tp0_wp0_pp0.pt")
    with pytest.raises(CheckpointError, match="weight-parallel"):
        dc.open(tmp_path)
