import shutil

import pytest

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, MismatchError
from tests.formats.writers import assert_holds, fused_piece, megatron

WORDS = "model/language_model.embedding.word_embeddings.weight"
LAYER = "model/language_model.encoder.layers.3."


@pytest.mark.parametrize(("tp", "pp", "chunks", "swiglu"), [(3, 2, 1, True), (2, 3, 2, False), (3, 1, 1, False)])
def test_joined(tmp_path, tp, pp, chunks, swiglu):
    expected = megatron(tmp_path, tp, pp, chunks, swiglu)
    (tmp_path / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf7\r\n")
    for path in (tmp_path, tmp_path / "iter_0000007"):
        checkpoint = dc.open(path)
        assert set(checkpoint.catalog.tensors) == set(expected)
        assert (checkpoint["iteration"], checkpoint["args"].swiglu) == (7, swiglu)
    assert_holds(checkpoint, expected)
    assert [name for name, tensor in checkpoint.catalog.tensors.items() if tensor.padded] == [WORDS]


def test_one_rank(tmp_path):
    expected, name = megatron(tmp_path), f"{LAYER}mlp.dense_h_to_4h.weight"
    pieces = {name: fused_piece(expected[name], 2, 1, 3), WORDS: expected[WORDS][4:8]}
    assert_holds(dc.open(tmp_path, tp_rank=1), pieces)


def test_an_unknown_tensor_must_be_the_same_on_all_ranks(tmp_path):
    megatron(tmp_path, odd_one=True)
    with pytest.raises(MismatchError, match=r"router\.weight differs.*splits="):
        dc.open(tmp_path)[f"{LAYER}mlp.router.weight"].read()
    assert dc.open(tmp_path, splits={"*.router.weight": 0})[f"{LAYER}mlp.router.weight"].shape == (6, 6)


@pytest.mark.parametrize("lost", ["mp_rank_01_000", "mp_rank_02_*", "mp_rank_*_001"])
def test_missing_ranks(tmp_path, lost):
    megatron(tmp_path)
    for folder in list(tmp_path.glob(f"*/{lost}")):
        shutil.rmtree(folder)
    with pytest.raises(DamagedError, match=r"mp_rank_.* is missing"):
        dc.open(tmp_path)
