import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import dcheckpoint as dc
from dcheckpoint.storage.local import LocalStore
from tests.weights.packers import awq, first_gptq, fixture, fp8, gptq, write

WEIGHT = "model/proj.weight"

SCHEMES = {
    **{f"gptq-{bits}": lambda bits=bits: gptq(bits=bits) for bits in (2, 3, 4, 8)},
    **{f"gptq-v2-{bits}": lambda bits=bits: gptq(bits=bits, v2=True, act_order=True) for bits in (2, 3, 4, 8)},
    "gptq-act-order": lambda: gptq(act_order=True),
    "gptq-no-g_idx": lambda: gptq(g_idx=False),
    "gptq-short-last-group": lambda: gptq(group_size=48, g_idx=False),
    "gptq-one-group": lambda: gptq(group_size=-1),
    "gptq-first": first_gptq,
    "awq": awq,
    "fp8-tensor": fp8,
    "fp8-tensor-in-a-list": lambda: fp8(scale_shape=(1,)),
    "fp8-rows": lambda: fp8(scale_shape=(64, 1)),
    "fp8-blocks": lambda: fp8((50, 70), [16, 32]),
    "fp8-stacked-blocks": lambda: fp8((3, 50, 70), [16, 32]),
}


def span(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2).map(lambda ends: slice(*sorted(ends)))


def linear(dtype, bias=False):
    return torch.nn.ModuleDict({"proj": torch.nn.Linear(128, 64, bias=bias, dtype=dtype)})


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_box_of_a_dequantized_weight_is_exact(tmp_path, scheme):
    layer, config, plain = SCHEMES[scheme]()
    view = dc.open(write(tmp_path, layer, config)).dequantized(torch.float32)
    assert list(view) == [WEIGHT]
    assert view.quantization is None
    assert torch.equal(view[WEIGHT].read(), plain)

    @settings(max_examples=25)
    @given(st.tuples(*map(span, plain.shape)))
    def check(slices):
        assert torch.equal(view[WEIGHT][slices], plain[slices])

    check()


@pytest.mark.parametrize(
    "name",
    [
        *("awq-gemm", "fp8-block", "fp8-tensor", "gptq-3bit", "gptq-4bit-actorder", "gptq-8bit-nogroup"),
        *("gptq-kobold-v0", "gptq-kobold-v1", "gptq-kobold-v2", "gptq-v2format", "gptq-zero-borrow"),
    ],
)
def test_files_of_the_real_quantizers(name):
    folder, about = fixture(name)
    checkpoint = dc.open(folder / about["open"])
    found = checkpoint.quantization
    assert {key: getattr(found, key) for key in about["quantization"]} == about["quantization"]
    if "kobold" in name:
        assert found.version == int(name[-1])
    expected, view = load_file(folder / "expected.safetensors"), checkpoint.dequantized(torch.float32)
    for key, tensor in expected.items():
        torch.testing.assert_close(view[key].read(), tensor.float(), atol=about["atol"], rtol=0)
    assert set(view) - set(expected) <= view.catalog.optional


@pytest.mark.parametrize("make", [lambda: awq(512, 1024), lambda: fp8((512, 1024), [32, 32])])
def test_a_box_reads_only_its_own_bytes(tmp_path, monkeypatch, make):
    layer, config, plain = make()
    weight = dc.open(write(tmp_path, layer, config)).dequantized(torch.float32)[WEIGHT]
    monkeypatch.setattr(LocalStore, "read_gap", 0)
    counts, reader = [], type(LocalStore(str(tmp_path)).open("model.safetensors"))
    read_into = reader.read_into
    monkeypatch.setattr(reader, "read_into", lambda *call: (counts.append(call[3]), read_into(*call))[1])
    share = (slice(None), slice(128, 256)) if "qweight" in layer else slice(64, 128)
    assert torch.equal(weight[share], plain[share])
    assert 0 < sum(counts) < (tmp_path / "model.safetensors").stat().st_size / 5


@pytest.mark.parametrize(
    ("make", "config", "side", "file", "expected"),
    [
        (gptq, {}, {"quantize_config.json": '\ufeff{"bits": 4,\r\n"group_size": 32}'}, None, ("gptq", 4, 32, 2)),
        (gptq, {"quantization": {"quant_algo": "GPTQ", "bits": 4, "group_size": 32}}, {}, None, ("gptq", 4, 32, 2)),
        (gptq, {"gptq_bits": 4, "gptq_groupsize": 32, "gptq_version": 2}, {}, None, ("gptq", 4, 32, 2)),
        (lambda: gptq(g_idx=False), {}, {}, "llama-4bit-32g.safetensors", ("gptq", 4, 32, 1)),
        (first_gptq, {}, {}, "llama-4bit.safetensors", ("gptq", 4, -1, 0)),
        (awq, {"quantization_config": awq()[1]}, {"smoothquant.ini": ""}, None, ("awq", 4, 32, "gemm")),
        (fp8, {}, {}, None, ("fp8", 8, -1, None)),
    ],
)
def test_settings_are_found_wherever_they_are_kept(tmp_path, make, config, side, file, expected):
    layer, _, plain = make()
    write(tmp_path, layer, config=config, file=file or "model.safetensors")
    for name, text in side.items():
        (tmp_path / name).write_text(text)
    found = dc.open(tmp_path).quantization
    assert (found.method, found.bits, found.group_size, found.version) == expected
    assert torch.equal(dc.open(tmp_path).dequantized(torch.float32)[WEIGHT].read(), plain)


def test_dynamic_settings_override_by_the_name_in_the_file(tmp_path):
    (first, config, _), (second, _, plain) = gptq(), gptq(bits=8, group_size=64)
    config["dynamic"] = {"-:lm_head": {}, r"+:.*\.wide": {"bits": 8, "group_size": 64}, "mlp": {"bits": 2}}
    write(tmp_path, first, config, others={f"mlp.wide.{leaf}": tensor for leaf, tensor in second.items()})
    view = dc.open(tmp_path).renamed(lambda name: name.replace("mlp.wide", "other")).dequantized(torch.float32)
    assert torch.equal(view["model/other.weight"].read(), plain)


def test_plain_weights_are_not_quantized_whatever_a_stale_config_says(tmp_path):
    checkpoint = dc.open(write(tmp_path, {"weight": torch.ones(4, 4)}, gptq()[1]))
    assert checkpoint.quantization is None
    assert checkpoint.dequantized(torch.float16)[WEIGHT].dtype == torch.float32


INT8 = {"qweight": torch.ones(8, 4, dtype=torch.int8), "scales": torch.ones(4)}


@pytest.mark.parametrize(
    ("layer", "config", "marker", "method", "named"),
    [
        (INT8, None, "smoothquant.ini", "smooth_quant", "smooth_quant"),
        (INT8, None, "pertensorquant.ini", "pertensor_quant", "pertensor_quant"),
        (INT8, None, None, "unknown", "none of its config files"),
        (
            {"weight": torch.ones(8, 1, dtype=torch.uint8)},
            {"quant_method": "bitsandbytes"},
            None,
            "bitsandbytes",
            "bitsa",
        ),
        ({"codes": torch.ones(8, 1, dtype=torch.int16)}, {"quant_method": "aqlm"}, None, "aqlm", "aqlm"),
        (awq()[0], awq()[1] | {"version": "gemv"}, None, "awq", "gemv"),
        (gptq()[0], gptq()[1] | {"checkpoint_format": "marlin"}, None, "gptq", "marlin"),
        (gptq()[0], gptq()[1] | {"bits": 5}, None, "gptq", "5 bits"),
        (fp8(block=[16, 16])[0], None, None, "fp8", "blocks of unknown size"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, layer, config, marker, method, named):
    write(tmp_path, layer, config)
    if marker:
        (tmp_path / marker).touch()
    assert dc.open(tmp_path).quantization.method == method
    with pytest.raises(dc.CheckpointError, match=named):
        dc.open(tmp_path).dequantized(torch.float32)


@pytest.mark.parametrize(
    ("make", "change", "named"),
    [
        (gptq, {"bits": 8}, "proj.scales"),
        (gptq, {"group_size": 64}, "proj.scales"),
        (gptq, {"group_size": 0}, "group size"),
        (gptq, {"bits": "four"}, "bits"),
        (gptq, {"bits": None}, "bits"),
        (gptq, {"dynamic": {"(": {}}}, "regular expression"),
        (gptq, {"quant_method": 7}, "quant_method"),
        (gptq, {"quant_method": "awq", "checkpoint_format": None}, "proj.scales"),
        (gptq, {"quant_method": "fp8"}, "not a float8"),
        (gptq, {"quant_method": "smooth_quant"}, "should be int8"),
        (awq, {"quant_method": "gptq"}, "proj.scales"),
        (lambda: fp8(block=[16, 16]), {"weight_block_size": [32, 16]}, "weight_scale_inv"),
        (lambda: fp8(block=[16, 16]), {"weight_block_size": [0]}, "weight_block_size"),
        (lambda: ({"weight": fp8()[0]["weight"]}, *fp8()[1:]), {}, "weight_scale is missing"),
        (fp8, "{ cut short", "config.json"),
        (fp8, '{"quantization_config": [1]}', "quantization_config"),
    ],
)
def test_wrong_settings_are_errors_that_leave_the_listing_alone(tmp_path, make, change, named):
    layer, config, _ = make()
    write(tmp_path, layer, config | change if isinstance(change, dict) else config)
    if isinstance(change, str):
        (tmp_path / "config.json").write_text(change)
    checkpoint = dc.open(tmp_path)
    assert set(checkpoint) == {f"model/proj.{leaf}" for leaf in layer}
    for ask in (lambda: checkpoint.quantization, checkpoint.dequantized):
        with pytest.raises(dc.CheckpointError, match=named):
            ask()


def test_two_configs_may_not_disagree_about_the_zeros(tmp_path):
    layer, config, _ = gptq()
    write(tmp_path, layer, config)
    (tmp_path / "quantize_config.json").write_text(json.dumps(config | {"checkpoint_format": "gptq_v2"}))
    with pytest.raises(dc.CheckpointError, match="disagree"):
        dc.open(tmp_path).dequantized()


@pytest.mark.parametrize("group", [-1, 4])
def test_a_group_out_of_range_is_damage(tmp_path, group):
    layer, config, _ = gptq()
    layer["g_idx"][5] = group
    with pytest.raises(dc.CheckpointError, match="g_idx is damaged"):
        dc.open(write(tmp_path, layer, config)).dequantized()[WEIGHT].read()


def test_the_whole_model_takes_the_dtype_and_keeps_its_ties(tmp_path):
    layer, config, plain = gptq()
    table = torch.randn(200, 8).half()
    write(tmp_path, {}, config).joinpath("model.safetensors").unlink()
    tensors = {f"proj.{leaf}": t for leaf, t in layer.items()} | {"embed.weight": table, "head.weight": table}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    view = dc.open(tmp_path).dequantized(torch.bfloat16)
    assert torch.equal(view[WEIGHT].read(), plain.bfloat16())
    assert torch.equal(view["model/head.weight"].read(), table.bfloat16())
    assert view.catalog.tensors["model/head.weight"] is view.catalog.tensors["model/embed.weight"]
    assert dc.open(tmp_path).dequantized()[WEIGHT].dtype == torch.float16
    with pytest.raises(dc.CheckpointError, match="int8"):
        dc.open(tmp_path).dequantized(torch.int8)


def test_a_strict_load_leaves_only_what_the_quantizer_added(tmp_path):
    layer, config, plain = gptq()
    bias, others = torch.zeros(64).half(), {"attention.rotary_emb.inv_freq": torch.ones(4)}
    view = dc.open(write(tmp_path / "a", layer | {"bias": bias}, config, others=others)).dequantized(torch.bfloat16)
    for model in (linear(torch.bfloat16), linear(torch.bfloat16, bias=True)):
        dc.load(model, view)
        assert torch.equal(model.proj.weight, plain.bfloat16())
    assert not model.proj.bias.any()
    bias[-1] = 1e-7
    view = dc.open(write(tmp_path / "b", layer | {"bias": bias}, config)).dequantized(torch.bfloat16)
    with pytest.raises(dc.CheckpointError, match=r"proj\.bias"):
        dc.load(linear(torch.bfloat16), view)


@pytest.mark.parametrize(
    ("layer", "config"),
    [
        fp8()[:2],
        (fp8()[0], None),
        (fp8(block=[16, 16])[0], "not an object"),
        ({"weight": fp8()[0]["weight"]}, fp8()[1]),
        ({"weight": torch.ones(64, 128, dtype=torch.int8), "SCB": torch.ones(64)}, None),
    ],
)
def test_a_quantized_weight_is_never_cast_without_its_scale(tmp_path, layer, config):
    folder = write(tmp_path / "in", layer, config)
    for source in (folder, dc.open(folder).renamed(lambda name: name if name == WEIGHT else None)):
        with pytest.raises(dc.CheckpointError, match="dequantized"):
            dc.load(linear(torch.float32), source, strict=False, cast=True)


def test_an_export_never_casts_without_the_scale_either(tmp_path):
    layer, config, plain = fp8()
    folder = write(tmp_path / "in", layer, config)
    with pytest.raises(dc.CheckpointError, match="dequantized"):
        dc.export(folder, tmp_path / "cast", dtype=torch.bfloat16)
    dc.export(dc.open(folder).dequantized(torch.float32), tmp_path / "plain")
    assert torch.equal(load_file(tmp_path / "plain/model.safetensors")["proj.weight"], plain)


def test_float8_with_no_scale_is_an_ordinary_tensor(tmp_path):
    weight, model = fp8()[0]["weight"], linear(torch.float32)
    dc.load(model, write(tmp_path, {"weight": weight}))
    assert torch.equal(model.proj.weight, weight.float())


def test_a_dequantized_export_is_the_plain_model(tmp_path):
    layer, config, plain = gptq()
    folder = write(tmp_path / "in", layer | {"bias": torch.zeros(64)}, config)
    dc.export(dc.open(folder).dequantized(torch.float32), tmp_path / "out")
    dc.load(model := linear(torch.float32), tmp_path / "out")
    assert torch.equal(model.proj.weight, plain)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {}
