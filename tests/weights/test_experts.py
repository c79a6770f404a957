import pytest
import torch
import transformers
from safetensors.torch import load_file

import dcheckpoint as dc
from dcheckpoint.formats.catalog import Boxed
from dcheckpoint.weights.checkpoint import Checkpoint
from dcheckpoint.weights.experts import fused, unfused
from tests.support.ranks import run_ranks
from tests.weights.models import logits, tiny
from tests.weights.packers import fp8, write

MODELS = {
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20},
}
GATE_UP = "model/mlp.experts.gate_up_proj"


def experts(count=4):
    torch.manual_seed(0)
    shapes = {"w1": (6, 5), "w3": (6, 5), "w2": (5, 6)}
    return {f"mlp.experts.{n}.{key}.weight": torch.randn(shape) for n in range(count) for key, shape in shapes.items()}


def gate_up(tensors, numbers):
    return torch.stack([torch.cat([tensors[f"mlp.experts.{n}.{key}.weight"] for key in ("w1", "w3")]) for n in numbers])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((4, 6, 2), [0, 1, 2, 2, 3, 0]),
        ((4, 4, 2), [0, 1, 2, 3]),
        ((5, 6, 2), [0, 1, 2, 3, 4, 0]),
        ((8, 12, 4, 2), [0, 1, 2, 2, 3, 0, 4, 5, 6, 6, 7, 4]),
        ((2, 4, 1), [0, 1, 0, 1]),
    ],
)
def test_the_default_table_and_its_inverse(arguments, expected):
    table, (count, slots, ranks, *_) = dc.expert_table(*arguments), arguments
    assert table.physical_to_logical.tolist() == expected
    assert [expert for rank in range(ranks) for expert in table.of_rank(rank)] == expected
    assert table.replicas.tolist() == [expected.count(expert) for expert in range(count)]
    assert table.logical_to_physical.dtype == torch.int32
    for expert, row in enumerate(table.logical_to_physical.tolist()):
        held = [slot for slot in range(slots) if expected[slot] == expert]
        assert row == held + [-1] * (slots - count + 1 - len(held))


@pytest.mark.parametrize("arguments", [(4, 3, 1), (4, 9, 1), (4, 6, 4), (4, 6, 2, 3), (4, 4, 0), (4.0, 4, 1)])
def test_impossible_tables_are_refused(arguments):
    with pytest.raises(dc.CheckpointError):
        dc.expert_table(*arguments)


@pytest.mark.parametrize("kind", MODELS)
def test_the_views_match_transformers_both_ways(tmp_path, kind):
    model = tiny(kind, **MODELS[kind])
    model.save_pretrained(tmp_path)
    live = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    published = {f"model/{name}": tensor for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    joined = fused(dc.open(tmp_path).catalog, live)
    for catalog, expected in ((joined, live), (unfused(joined, model.config.to_dict()), published)):
        view = Checkpoint(catalog)
        assert set(view) == set(expected)
        for name, tensor in expected.items():
            assert isinstance(catalog.tensors[name], Boxed)
            assert torch.equal(view[name].read(), tensor)
            part = (slice(1, 3), slice(7, -2), slice(2, 9))[: tensor.ndim]
            assert torch.equal(view[name][part], tensor[part])


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])
def test_a_published_model_loads_and_exports_back(tmp_path, kind):
    original, model = tiny(kind, **MODELS[kind]), tiny(kind, seed=1, **MODELS[kind])
    original.save_pretrained(tmp_path / "published")
    dc.load(model, tmp_path / "published")
    assert torch.equal(logits(model), logits(original))
    dc.save(model, tmp_path / "step")
    dc.export(tmp_path / "step", tmp_path / "out", assets=tmp_path / "published")
    files = [load_file(tmp_path / folder / "model.safetensors") for folder in ("out", "published")]
    torch.testing.assert_close(*files, atol=0, rtol=0)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(original))


def test_nothing_changes_where_nothing_applies(tmp_path):
    catalog = dc.open(write(tmp_path, {}, others=experts())).catalog
    assert fused(catalog, ["model/mlp.experts.0.w1.weight", "model/absent.down_proj"]) is catalog
    joined = fused(catalog, [GATE_UP])
    assert unfused(joined, None) is unfused(joined, {"model_type": "gpt_oss"}) is joined


def test_strided_experts_fuse(tmp_path):
    tensors = {name: tensor.T.contiguous().T for name, tensor in experts().items()}
    torch.save(tensors, tmp_path / "model.pt")
    view = Checkpoint(fused(dc.open(tmp_path / "model.pt").catalog, [GATE_UP]))
    assert torch.equal(view[GATE_UP][1:, 4:9, 1:], gate_up(tensors, range(4))[1:, 4:9, 1:])


def test_quantized_experts_fuse_once_dequantized_and_are_never_cast_before(tmp_path):
    layer, config, plain = fp8((8, 8), [4, 4])
    tensors, plains = {}, {}
    for factor, name in enumerate(experts(2)):
        tensors |= {name: layer["weight"], f"{name}_scale_inv": layer["weight_scale_inv"] * 2**factor}
        plains[name] = plain * 2**factor
    checkpoint = dc.open(write(tmp_path, {}, config, others=tensors))
    assert fused(checkpoint.catalog, [GATE_UP]).tensors[GATE_UP].never_cast
    view = Checkpoint(fused(checkpoint.dequantized(torch.float32).catalog, [GATE_UP]))
    for part in (..., (slice(None), slice(5, 11)), (1, slice(9, 12), 3)):
        assert torch.equal(view[GATE_UP][part], gate_up(plains, range(2))[part])


@pytest.mark.parametrize("replacement", [None, torch.ones(7, 5), torch.ones(6, 5).half()])
def test_a_missing_or_odd_expert_is_named(tmp_path, replacement):
    tensors = {name: t for name, t in (experts() | {"mlp.experts.2.w3.weight": replacement}).items() if t is not None}
    with pytest.raises(dc.CheckpointError, match=r"experts\.2\.w3"):
        fused(dc.open(write(tmp_path, {}, others=tensors)).catalog, [GATE_UP])


def test_ranks_load_redundant_experts_fused_or_one_by_one(tmp_path):
    tensors = experts()
    write(tmp_path, {}, others=tensors)

    def job(rank):
        layout = dc.Layout(indices={"*.experts": dc.expert_table(4, 6, 2).of_rank(rank)})
        joined = {"mlp.experts.gate_up_proj": torch.zeros(3, 12, 5), "mlp.experts.down_proj": torch.zeros(3, 5, 6)}
        single = {name: torch.zeros(t.shape) for name, t in tensors.items() if ".3." not in name}
        for state in (joined, single):
            dc.load({"model": state}, tmp_path, layout=layout)
        return joined, single

    for numbers, (joined, single) in zip(([0, 1, 2], [2, 3, 0]), run_ranks(2, job), strict=True):
        assert torch.equal(joined["mlp.experts.gate_up_proj"], gate_up(tensors, numbers))
        assert torch.equal(gate_up(single, range(3)), gate_up(tensors, numbers))


def test_a_pipeline_stage_may_have_no_experts(tmp_path):
    tensors = experts()
    write(tmp_path, {"weight": torch.ones(2)}, others=tensors)

    def job(rank):
        dense, up = {"proj.weight": torch.zeros(2)}, {"mlp.experts.gate_up_proj": torch.zeros(4, 12, 5)}
        with pytest.raises(dc.CheckpointError, match="no rank takes"):
            dc.load({"model": [dense, up][rank]}, tmp_path)
        dc.load({"model": [dense, up | {"mlp.experts.down_proj": torch.zeros(4, 5, 6)}][rank]}, tmp_path)
        return up["mlp.experts.gate_up_proj"]

    assert torch.equal(run_ranks(2, job)[1], gate_up(tensors, range(4)))
