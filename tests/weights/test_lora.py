import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dcheckpoint as dc
from dcheckpoint.weights.lora import as_adapter
from tests.weights.models import TOKENS, logits, randomized, tiny
from tests.weights.packers import fixture, gptq, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"tie_word_embeddings": True}
ATTENTION = ["q_proj", "k_proj", "down_proj"]
VARIANTS = {
    "plain": ({}, {}),
    "patterns": ({}, {"rank_pattern": {"k_proj": 2, r"1\.mlp\..*": 3}, "alpha_pattern": {"^model.layers.0.*": 1.5}}),
    "rslora": ({}, {"use_rslora": True, "rank_pattern": {"q_proj": 9}}),
    "dora": ({}, {"use_dora": True}),
    "embedding": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "dora-embedding": ({}, {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}),
    "modules-to-save": ({}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ({"attention_bias": True, "mlp_bias": True}, {"bias": "all"}),
    "biases-and-saved": ({"attention_bias": True}, {"bias": "all", "modules_to_save": ["o_proj"]}),
    "lora-bias": ({"attention_bias": True, "mlp_bias": True}, {"lora_bias": True}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "tied-both": (TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-dora": (TIED, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "tied-ensured": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-saved-head": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied-saved-embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-ensured": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "gpt2": ({"kind": "gpt2"}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "gpt2-dora": ({"kind": "gpt2"}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "gpt2-and-head": ({"kind": "gpt2"}, {"target_modules": ["c_proj", "lm_head"]}),
}
ON_A_TIE = {"tied-embedding", "tied-head", "tied-both", "tied-dora", "tied-ensured", "gpt2-and-head"}


def with_lora(model, **options):
    options = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION} | copy.deepcopy(options)
    return randomized(peft.get_peft_model(model, peft.LoraConfig(**options)))


def trained(folder, model=None, **options):
    """Saves a base and an adapter, and gives peft's own merge of the two."""
    model = model or tiny()
    model.save_pretrained(folder / "base")
    base = copy.deepcopy(model)
    with_lora(model, **options).save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload()


def assert_holds(view, model):
    expected = model.state_dict()
    if "lm_head.weight" in expected and "model/lm_head.weight" not in view:
        assert model.lm_head.weight is model.get_input_embeddings().weight
        del expected["lm_head.weight"]
    assert set(view) == {f"model/{name}" for name in expected}
    for name, tensor in expected.items():
        torch.testing.assert_close(view[f"model/{name}"].read(), tensor, msg=name)
        part = (slice(5, 9), slice(3, 11))[: tensor.ndim]
        torch.testing.assert_close(view[f"model/{name}"][part], tensor[part], msg=name)


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, rename):
    save_file({new: tensor for name, tensor in load_file(file).items() if (new := rename(name))}, file)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_merge_matches_pefts(tmp_path, caplog, variant):
    model, options = VARIANTS[variant]
    expected = trained(tmp_path, tiny(**model), **options)
    assert_holds(dc.open(tmp_path / "base").merged(tmp_path / "adapter"), expected)
    assert ("tied weights" in caplog.text) == (variant in ON_A_TIE)


@pytest.mark.parametrize("variant", ["tied-both", "tied-saved-head", "tied-saved-embedding"])
def test_an_exported_merge_runs_like_pefts(tmp_path, variant):
    expected = trained(tmp_path, tiny(**TIED), **VARIANTS[variant][1])
    dc.export(dc.open(tmp_path / "base").merged(tmp_path / "adapter"), tmp_path / "out")
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-4, rtol=1e-4)


def test_a_file_of_the_real_peft():
    folder, about = fixture("lora-plain")
    view = dc.open(folder / about["open"]).merged(folder / about["adapter"])
    for name, tensor in load_file(folder / "expected.safetensors").items():
        torch.testing.assert_close(view[name].read(), tensor, atol=about["atol"], rtol=0)


def test_a_head_that_is_stored_as_a_second_copy_is_still_tied(tmp_path):
    expected = trained(tmp_path, tiny(**TIED), target_modules=["embed_tokens"])
    tensors = load_file(tmp_path / "base/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, tmp_path / "base/model.safetensors")
    assert_holds(dc.open(tmp_path / "base").merged(tmp_path / "adapter"), expected)


def test_either_side_may_lack_the_base_model_prefix(tmp_path):
    expected = trained(tmp_path, tiny("gpt2"), target_modules=["c_attn"])
    adapter = dc.open(tmp_path / "adapter")
    bare = dc.open(tmp_path / "base").renamed(lambda name: name.replace("transformer.", ""))
    assert_holds(bare.merged(adapter).renamed(lambda name: name.replace("/", "/transformer.")), expected)
    assert_holds(dc.open(tmp_path / "base").merged(adapter.renamed(lambda n: n.replace("transformer.", ""))), expected)


def test_a_new_head_among_the_modules_to_save_is_added(tmp_path):
    model = tiny(auto=transformers.AutoModelForSequenceClassification)
    expected = trained(tmp_path, model, task_type="SEQ_CLS")
    edit_tensors(tmp_path / "base/model.safetensors", lambda name: None if "score" in name else name)
    assert_holds(dc.open(tmp_path / "base").merged(tmp_path / "adapter"), expected)


def test_a_model_with_no_head_gains_none(tmp_path):
    expected = trained(tmp_path, tiny(auto=transformers.AutoModel, **TIED), modules_to_save=["embed_tokens"])
    assert_holds(dc.open(tmp_path / "base").merged(tmp_path / "adapter"), expected)


def test_a_wider_model_gets_the_update_unrounded(tmp_path):
    expected = trained(tmp_path, tiny().bfloat16().float())
    tiny().bfloat16().save_pretrained(tmp_path / "base")
    model = tiny(seed=1)
    dc.load(model, dc.open(tmp_path / "base").merged(tmp_path / "adapter"))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_views_combine(tmp_path, s3):
    layer, config, plain = gptq()
    base = dc.open(write(tmp_path / "base", layer | {"bias": torch.zeros(64)}, config))
    model = torch.nn.ModuleDict({"out": torch.nn.Linear(128, 64)})
    model.out.load_state_dict({"weight": plain, "bias": torch.zeros(64)})
    model = with_lora(model, target_modules=["out"], lora_bias=True)
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    bucket = s3.new_bucket()
    for file in (tmp_path / "adapter").iterdir():
        s3.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"a/{file.name}", Body=file.read_bytes())

    def rename(name):
        return name.replace("proj", "out")

    expected = model.merge_and_unload()
    for view in (base.renamed(rename).dequantized(torch.float32), base.dequantized(torch.float32).renamed(rename)):
        merged = view.merged(f"{bucket}/a", storage_options=s3.options)
        assert_holds(merged, expected)
        assert (view.catalog.optional, merged.catalog.optional) == ({"model/out.bias"}, set())
    with pytest.raises(dc.CheckpointError, match="still quantized"):
        base.renamed(rename).merged(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"r": 8}, "r=8"),
        ({"r": "four"}, "setting r"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"rank_pattern": {"(": 2}}, "regular expression"),
    ],
)
def test_other_variants_and_wrong_settings_are_refused_by_name(tmp_path, changes, named):
    trained(tmp_path)
    edit_config(tmp_path / "adapter", **changes)
    with pytest.raises(dc.CheckpointError, match=named):
        dc.open(tmp_path / "base").merged(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("rename", "named"),
    [
        (lambda name: name.replace("layers.1", "layers.7"), r"finds no model/model\.layers\.7"),
        (lambda name: name.replace("0.input_layernorm", "0.stray"), r"finds no .*stray"),
        (lambda name: None if "1.mlp.down_proj.lora_B" in name else name, "should have .*lora_B"),
        (lambda name: name.replace("k_proj", "o_proj"), "does not fit"),
    ],
)
def test_every_adapter_tensor_must_find_its_place(tmp_path, rename, named):
    trained(tmp_path, modules_to_save=["input_layernorm"])
    edit_tensors(tmp_path / "adapter/adapter_model.safetensors", rename)
    with pytest.raises(dc.CheckpointError, match=named):
        dc.open(tmp_path / "base").merged(tmp_path / "adapter")


@pytest.mark.parametrize("variant", ["dora-embedding", "modules-to-save", "biases", "tied-saved-ensured"])
@pytest.mark.parametrize("only_trainable", [True, False])
def test_a_training_checkpoint_exports_and_merges_as_pefts_folder_does(tmp_path, variant, only_trainable):
    sizes, options = VARIANTS[variant]
    tiny(**sizes).save_pretrained(tmp_path / "base")
    model = with_lora(tiny(**sizes), **options)
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    step = tmp_path / "run/step"
    dc.save({"model": dc.Trainable(model) if only_trainable else model, "step": 3}, step)
    written = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert set(as_adapter(dc.open(step).catalog).tensors) == {f"model/{name}" for name in written}
    dc.export(step, tmp_path / "adapter", assets=tmp_path / "run")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny(**sizes), tmp_path / "adapter")), logits(model))
    assert_holds(dc.open(tmp_path / "base").merged(step), model.merge_and_unload())


def test_training_resumes_from_the_trainable_parameters(tmp_path):
    def start():
        model = with_lora(tiny(), modules_to_save=["lm_head"])
        return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)

    def train(model, optimizer):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    (first, optimizer), (second, resumed) = start(), start()
    train(first, optimizer)
    dc.save({"model": dc.Trainable(first), "optimizer": optimizer}, tmp_path / "step")
    assert not [name for name in dc.open(tmp_path / "step") if "base_layer" in name or "original_module" in name]
    dc.load({"model": dc.Trainable(second), "optimizer": resumed}, tmp_path / "step")
    train(first, optimizer)
    train(second, resumed)
    assert torch.equal(logits(first), logits(second))
    tiny().save_pretrained(tmp_path / "base")
    with pytest.raises(dc.CheckpointError, match="config="):
        dc.open(tmp_path / "base").merged(tmp_path / "step")
    first.peft_config["default"].save_pretrained(tmp_path / "elsewhere")
    for config in (tmp_path / "elsewhere", tmp_path / "elsewhere/adapter_config.json"):
        assert len(dc.open(tmp_path / "base").merged(tmp_path / "step", config=config)) == len(tiny().state_dict())


def test_a_plain_model_is_no_adapter_and_two_adapters_are_too_many(tmp_path):
    torch.save({"q.weight": torch.ones(2, 2), "q.lora_A.weight": torch.ones(1, 2)}, tmp_path / "own.pt")
    assert as_adapter(dc.open(tmp_path / "own.pt").catalog) is None
    model = with_lora(tiny())
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    torch.save(model.state_dict(), tmp_path / "two.pt")
    with pytest.raises(dc.CheckpointError, match=r"default.*second"):
        as_adapter(dc.open(tmp_path / "two.pt").catalog)
    one = as_adapter(dc.open(tmp_path / "two.pt").renamed(lambda name: None if "second" in name else name).catalog)
    assert set(one.tensors) == {f"model/{name}" for name in peft.get_peft_model_state_dict(model)}
