import codecs
import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import dcheckpoint as dc

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.tensor([[3, 1, 4, 1, 5]])

MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)),
    "tied llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, tie_word_embeddings=True)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=50, d_model=16, d_ff=32, num_layers=1)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=3)),
}


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **extra).logits


def weights(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("kind", MODELS)
def test_transformers_gives_the_same_logits_from_the_names_that_it_writes(kind, source, tmp_path):
    model = MODELS[kind]()
    model.save_pretrained(tmp_path / "theirs")
    dc.export(
        source({"model": model.state_dict()}), tmp_path / "ours", assets=tmp_path / "theirs", max_shard_size="9kB"
    )
    loaded, info = type(model).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(loaded), logits(model))
    ours, theirs = weights(tmp_path / "ours").keys(), weights(tmp_path / "theirs").keys()
    assert ours - {"cls.predictions.decoder.bias"} == theirs


def test_a_tie_that_the_config_denies_is_written_twice(source, tmp_path):
    model = MODELS["llama"]()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.config.save_pretrained(tmp_path / "out")
    dc.export(source(model.state_dict()), tmp_path / "out")
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "out")), logits(model))


def test_shards_keep_to_the_cap_and_the_index_names_them(source, tmp_path):
    state = {f"w{n}": torch.randn(100 * n) for n in range(12)} | {"big": torch.randn(5000)}
    done = dc.export(source(state), tmp_path / "out", max_shard_size=6000)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in state.values())
    for name, file in index["weight_map"].items():
        held = load_file(tmp_path / "out" / file)
        assert torch.equal(held[name], state.pop(name))
        assert (tmp_path / "out" / file).stat().st_size <= 6000 or held.keys() == {"big"}
    assert not state
    assert done.files == sorted(path.name for path in (tmp_path / "out").iterdir())
    assert done.bytes == sum(path.stat().st_size for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("dtype", [torch.bfloat16, "fp16", "torch.float64"])
def test_dtype_leaves_integers_alone_across_parts(dtype, source, tmp_path):
    state = {
        "odd": torch.arange(7, dtype=torch.uint8),
        "wide": torch.randn(1201, 2003).t(),
        "ids": torch.arange(5) + 2**40,
        "mask": torch.tensor([True, False]),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    }
    dc.export(source(state), tmp_path / "out", dtype=dtype)
    target = {"fp16": torch.float16, "torch.float64": torch.float64}.get(dtype, dtype)
    expected = {name: tensor.to(target) if tensor.is_floating_point() else tensor for name, tensor in state.items()}
    torch.testing.assert_close(weights(tmp_path / "out"), expected, rtol=0, atol=0)


def test_overflow_is_reported(source, tmp_path, caplog):
    state = {"large": torch.tensor([1.0, 1e6]), "masked": torch.tensor([1.0, -torch.inf])}
    dc.export(source(state), tmp_path / "out", dtype="float16")
    assert [message.split()[0] for message in caplog.messages if "infinite" in message] == ["large"]


def test_assets_are_the_sources_own_without_weights_or_hidden_files(tmp_path):
    folder = tmp_path / "in"
    (folder / "additional_chat_templates").mkdir(parents=True)
    (folder / "checkpoint-5").mkdir()
    save_file({"w": torch.ones(3)}, folder / "model.safetensors")
    wanted = ["tokenizer.json", "tokenizer.model", "merges.txt", "LICENSE", "additional_chat_templates/tools.jinja"]
    unwanted = [".env", ".secret.json", "pytorch_model.bin", "pytorch_model.bin.index.json", "a.gguf", "optimizer.pt"]
    for name in [*wanted, *unwanted, "checkpoint-5/config.json"]:
        (folder / name).write_text(name)
    text = '{"torch_dtype": "float32",\r\n "text_config": {"dtype": "float32"}}'
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    done = dc.export(folder, tmp_path / "out", dtype="bf16")
    assert done.files == sorted([*wanted, "config.json", "model.safetensors"])
    assert all((tmp_path / "out" / name).read_text() == name for name in wanted)
    assert config(tmp_path / "out") == {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    dc.export(folder, tmp_path / "same")
    assert (tmp_path / "same/config.json").read_bytes() == text.encode()


def test_the_config_of_other_weights_takes_the_dtype_of_these(source, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text('{"dtype": "bfloat16", "quantization_config": {"bits": 4}}')
    dc.export(source({"w": torch.ones(2, 2)}), tmp_path / "out", assets=tmp_path / "base")
    assert config(tmp_path / "out") == {"dtype": "float32"}


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json"])
def test_side_files_at_the_target_go_only_with_overwrite(name, source, tmp_path):
    for folder, file in (("base", "config.json"), ("out", name)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).write_text(json.dumps({"of": folder}))
    with pytest.raises(dc.CheckpointError, match=f"holds another {name}"):
        dc.export(source({"w": torch.ones(1)}), tmp_path / "out", assets=tmp_path / "base")
    dc.export(tmp_path / "source.pt", tmp_path / "out", assets=tmp_path / "base", overwrite=True)
    assert [file.name for file in (tmp_path / "out").glob("*.json")] == ["config.json"]
    assert config(tmp_path / "out") == {"of": "base"}


@pytest.fixture
def fp8(tmp_path):
    (tmp_path / "fp8").mkdir()
    tensors = {"fc.weight": torch.tensor([[1.0, -2.0]]).to(torch.float8_e4m3fn), "fc.weight_scale": torch.tensor(0.5)}
    save_file(tensors | {"norm.weight": torch.ones(2, dtype=torch.float16)}, tmp_path / "fp8/model.safetensors")
    (tmp_path / "fp8/config.json").write_text('{"dtype": "float16", "quantization_config": {"quant_method": "fp8"}}')
    return tmp_path / "fp8"


def test_a_quantized_weight_is_cast_only_with_its_scale(fp8, tmp_path):
    with pytest.raises(dc.CheckpointError, match=r"fc\.weight.*without its scale"):
        dc.export(fp8, tmp_path / "out", dtype="bf16")
    assert not (tmp_path / "out").exists()
    dc.export(fp8, tmp_path / "out")
    assert config(tmp_path / "out") == config(fp8)
    dc.export(dc.open(fp8).dequantized(torch.bfloat16), tmp_path / "out", overwrite=True)
    assert weights(tmp_path / "out")["fc.weight"].tolist() == [[0.5, -1.0]]
    assert config(tmp_path / "out") == {"dtype": "bfloat16"}


def test_packed_weights_keep_their_settings_under_plain_assets(fp8, tmp_path):
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/config.json").write_text('{"dtype": "float16"}')
    dc.export(fp8, tmp_path / "out", assets=tmp_path / "plain")
    assert config(tmp_path / "out") == config(fp8)


def test_peft_loads_an_adapter_and_transformers_its_merge(tmp_path):
    import peft

    torch.manual_seed(0)
    MODELS["llama"]().save_pretrained(tmp_path / "base")

    def base():
        return hf.LlamaForCausalLM.from_pretrained(tmp_path / "base")

    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    model = peft.get_peft_model(base(), settings)
    dc.save(model, tmp_path / "trained")
    with pytest.raises(dc.CheckpointError, match=r"adapter_config\.json"):
        dc.export(tmp_path / "trained", tmp_path / "adapter")
    settings.save_pretrained(tmp_path / "settings")
    done = dc.export(tmp_path / "trained", tmp_path / "adapter", assets=tmp_path / "settings", max_shard_size=100)
    assert done.files == ["adapter_config.json", "adapter_model.safetensors"]
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")), logits(model))
    dc.export(dc.open(tmp_path / "base").merged(tmp_path / "adapter"), tmp_path / "merged")
    torch.testing.assert_close(logits(hf.LlamaForCausalLM.from_pretrained(tmp_path / "merged")), logits(model))


@pytest.mark.parametrize("format", ["hf", "torch", "native"])
@pytest.mark.parametrize("sample", sorted(FIXTURES.glob("*/about.json")), ids=lambda path: path.parent.name)
def test_samples_of_every_format(sample, format, tmp_path):
    checkpoint = dc.open(sample.parent / json.loads(sample.read_text())["open"])
    key = next(key for key in ("model", "app/model", "state_dict") if any(n.startswith(key + "/") for n in checkpoint))
    dc.export(checkpoint, tmp_path / "out", format=format, key=None if format == "native" else key)
    copy = dc.open(tmp_path / "out")
    assert (copy.quantization is None) == (checkpoint.quantization is None) or format == "torch"
    before, after = (c.dequantized() if format != "torch" else c for c in (checkpoint, copy))
    prefix = key if format == "native" else "model"
    for name, tensor in after.catalog.tensors.items():
        assert torch.equal(after[name].read().double(), before[name.replace(prefix, key, 1)].read().double()), name
        assert tensor.dtype == before[name.replace(prefix, key, 1)].dtype
    distinct = {id(t) for name, t in before.catalog.tensors.items() if format == "native" or name.startswith(key)}
    assert len(set(map(id, after.catalog.tensors.values()))) == len(distinct)


def test_a_native_copy_of_a_published_model_loads_like_it(tmp_path):
    model, fresh = MODELS["gpt2"](), MODELS["gpt2"]()
    model.transformer.save_pretrained(tmp_path / "published")
    dc.export(tmp_path / "published", tmp_path / "native", format="native")
    dc.load(fresh, tmp_path / "native")
    assert torch.equal(logits(fresh), logits(model))
    assert config(tmp_path / "native") == config(tmp_path / "published")
