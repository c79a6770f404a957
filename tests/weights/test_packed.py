import pytest
import torch

import dcheckpoint as dc
from tests.support.ranks import run_ranks
from tests.weights.packers import awq, first_gptq, fp8, gptq, pack_awq, pack_gptq, random_layer, write


def pieces(folder, split):
    view = dc.open(folder).packed({"*proj": split})
    return {name.removeprefix("model/proj."): view[name].read() for name in view}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for leaf, tensor in expected.items():
        assert found[leaf].dtype == tensor.dtype
        assert torch.equal(found[leaf].double(), tensor.double()), leaf


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_gets_what_packing_its_own_share_would_give(tmp_path, bits, rank):
    values, zeros, scales, groups, _ = random_layer(64, 128, bits, 32)
    bias = torch.randn(64)
    write(tmp_path, pack_gptq(values, zeros, scales, groups, bits) | {"bias": bias}, gptq(bits=bits)[1])
    o, i, g = (slice(rank * n, (rank + 1) * n) for n in (32, 64, 2))
    column = pack_gptq(values[o], zeros[:, o], scales[:, o], groups, bits, v2=False)
    found = pieces(tmp_path, dc.Split(0, rank, 2))
    assert_same(found, column | {"bias": bias[o]})
    row = pack_gptq(values[:, i], zeros[g], scales[g], groups[i] - 2 * rank, bits)
    assert_same(pieces(tmp_path, dc.Split(1, rank, 2)), row | {"bias": bias})


@pytest.mark.parametrize(("group_size", "act_order"), [(32, True), (-1, False), (128, False), (48, False)])
def test_a_row_keeps_all_groups_when_it_cannot_have_its_own(tmp_path, group_size, act_order):
    values, zeros, scales, groups, _ = random_layer(64, 128, 4, group_size, act_order)
    config = {"gptq_bits": 4, "gptq_groupsize": group_size}
    write(tmp_path, pack_gptq(values, zeros, scales, groups, 4), config=config)
    assert_same(pieces(tmp_path, dc.Split(1, 1, 2)), pack_gptq(values[:, 64:], zeros, scales, groups[64:], 4))


def test_awq_by_rows_and_in_fused_sections(tmp_path):
    values, zeros, scales, _, _ = random_layer(64, 128, 4, 32)
    write(tmp_path, pack_awq(values, zeros, scales), awq()[1])
    assert_same(pieces(tmp_path, dc.Split(1, 1, 2)), pack_awq(values[:, 64:], zeros[2:], scales[2:]))
    own = [*range(16, 32), *range(40, 48), *range(56, 64)]
    found = pieces(tmp_path, dc.Split(0, 1, 2, sections=(32, 16, 16)))
    assert_same(found, pack_awq(values[own], zeros[:, own], scales[:, own]))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "make", [first_gptq, lambda: gptq(g_idx=False), fp8, lambda: fp8(block=[16, 32]), lambda: fp8(scale_shape=(64, 1))]
)
def test_the_pieces_dequantize_to_the_ranks_share(tmp_path, make, dim):
    layer, config, plain = make()
    own = pieces(write(tmp_path / "whole", layer, config), dc.Split(dim, 1, 2))
    view = dc.open(write(tmp_path / "own", own, config)).dequantized(torch.float32)
    assert torch.equal(view["model/proj.weight"].read(), plain.chunk(2, dim)[1])


@pytest.mark.parametrize(
    ("make", "dim", "parts", "named"),
    [
        (gptq, 0, 16, "packed word"),
        (lambda: gptq(bits=3), 1, 8, "packed word"),
        (lambda: gptq(g_idx=False), 1, 8, "group"),
        (awq, 0, 16, "packed word"),
        (awq, 1, 8, "group"),
        (lambda: fp8((80, 64), [32, 32]), 0, 2, "block"),
        (gptq, 0, 3, "equal pieces"),
        (gptq, 2, 2, "dimension"),
    ],
)
def test_every_rank_refuses_a_cut_that_is_off_the_edges(tmp_path, make, dim, parts, named):
    checkpoint = dc.open(write(tmp_path, *make()[:2]))
    for rank in range(parts):
        with pytest.raises(dc.CheckpointError, match=named):
            checkpoint.packed({"model/proj": dc.Split(dim, rank, parts)})


def test_mistakes_in_the_call_are_refused(tmp_path):
    checkpoint, split = dc.open(write(tmp_path, *gptq()[:2])), dc.Split(0, 0, 2)
    with pytest.raises(dc.CheckpointError, match=r"matches \*\.porj"):
        checkpoint.packed({"*.porj": split})
    with pytest.raises(dc.CheckpointError, match="disagree"):
        checkpoint.packed({"*proj": split, "model/*": dc.Split(1, 0, 2)})
    with pytest.raises(dc.CheckpointError, match="a Split each"):
        checkpoint.packed({"*proj": 0})
    with pytest.raises(dc.CheckpointError, match="whole tensors"):
        checkpoint.packed({"*proj": split}).renamed(str).dequantized()


def test_ranks_load_their_own_views_into_quantized_modules(tmp_path):
    values, zeros, scales, groups, _ = random_layer(64, 128, 4, 32)
    head = torch.randn(10, 64)
    layer = pack_gptq(values, zeros, scales, groups, 4) | {"bias": torch.zeros(64)}
    write(tmp_path, layer, gptq()[1], others={"head.weight": head})
    shares = [
        pack_gptq(values[:, i], zeros[g], scales[g], groups[:64], 4)
        for i, g in [(slice(0, 64), slice(0, 2)), (slice(64, 128), slice(2, 4))]
    ]

    def job(rank):
        model = torch.nn.ModuleDict({"proj": torch.nn.Module(), "head": torch.nn.Linear(64, 5, bias=False)})
        for leaf, like in shares[0].items():
            model.proj.register_buffer(leaf, torch.zeros(like.shape, dtype=like.dtype))
        dc.load(model, dc.open(tmp_path).packed({"*proj": dc.Split(1, rank, 2), "*head": dc.Split(0, rank, 2)}))
        return dict(model.proj.state_dict()), model.head.weight.detach()

    for rank, (found, own_head) in enumerate(run_ranks(2, job)):
        assert_same(found, shares[rank])
        assert torch.equal(own_head, head.chunk(2)[rank])
