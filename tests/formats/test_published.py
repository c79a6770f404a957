"""A strict load of a Hugging Face folder gives the logits of `from_pretrained`."""

import copy

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming

import dcheckpoint as dc
from dcheckpoint.errors import MismatchError

TOKENS = torch.tensor([[5, 9, 2, 17, 3]])
GPT2, T5, BERT = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM"


def assert_same_logits(auto, folder):
    kind = getattr(transformers, auto)
    reference = kind.from_pretrained(folder).eval()
    model = kind.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    dc.load(model, folder)
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if auto == T5 else {})
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, reference(**inputs).logits)


def tiny(auto):
    if auto == GPT2:
        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, n_positions=8)
    elif auto == T5:
        config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
    else:
        config = transformers.DistilBertConfig(vocab_size=20, dim=8, hidden_dim=12, n_layers=1, n_heads=2)
    return getattr(transformers, auto).from_config(config)


@pytest.mark.parametrize("auto", [GPT2, T5, BERT])
def test_tied_weights_left_out_of_shards(tmp_path, auto):
    tiny(auto).save_pretrained(tmp_path, max_shard_size="2KB")
    assert_same_logits(auto, tmp_path)


def test_missing_prefix_and_stale_entries(tmp_path):
    tiny(GPT2).transformer.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors") | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert_same_logits(GPT2, tmp_path)


@pytest.mark.parametrize(
    ("auto", "name"),
    [(GPT2, "distilbert/distilgpt2"), (T5, "google-t5/t5-small"), (BERT, "distilbert/distilbert-base-uncased")],
)
def test_real_models(auto, name):
    try:
        folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    assert_same_logits(auto, folder)


SMALL = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
TEXT = SMALL | {"num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("saved_as", "loaded_as", "kind", "settings"),
    [
        (GPT2, GPT2, "gpt_neox", SMALL),
        (GPT2, GPT2, "granitemoe", TEXT | {"num_local_experts": 3}),
        ("AutoModelForImageClassification", "AutoModel", "vit", VISION),
        (*["AutoModelForImageTextToText"] * 2, "llava", {"text_config": TEXT, "vision_config": VISION}),
    ],
)
def test_weights_that_transformers_publishes_under_other_names(tmp_path, saved_as, loaded_as, kind, settings):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    saved, model = (getattr(transformers, auto).from_config(config) for auto in (saved_as, loaded_as))
    for parameter in saved.parameters():
        torch.nn.init.normal_(parameter)
    saved.save_pretrained(tmp_path)
    dc.load(model, tmp_path, ignore=["model/pooler.*", "model/classifier.*"])
    expected = (saved if saved_as == loaded_as else saved.base_model).state_dict()
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in expected.items())


def test_a_weight_that_transformers_would_reorder_is_not_taken_as_it_is(tmp_path, monkeypatch):
    model = tiny(BERT)
    save_file({k.replace("q_lin", "old"): v.clone() for k, v in model.state_dict().items()}, tmp_path / "m.safetensors")
    rules = [WeightRenaming("old", "q_lin")]
    monkeypatch.setattr(transformers.conversion_mapping, "get_model_conversion_mapping", lambda model: rules)
    dc.load(model, tmp_path)
    rules.append(WeightConverter("q_lin.weight", "q_lin.weight", [Transpose()]))
    with pytest.raises(MismatchError, match=r"lacks \S*q_lin\.weight"):
        dc.load(model, tmp_path)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."])
def test_the_names_that_wrappers_add_are_dropped(tmp_path, prefix):
    saved, model = tiny(GPT2).eval(), tiny(GPT2)
    optimizer, resumed = (torch.optim.AdamW(module.parameters()) for module in (saved, model))
    saved(TOKENS).logits.sum().backward()
    optimizer.step()
    weights = {prefix + key.replace("h.1.", "h.1._orig_mod."): value for key, value in saved.state_dict().items()}
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    dc.load({"model": model, "optimizer": resumed}, tmp_path / "last.pt")
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    saved.config.save_pretrained(tmp_path / "out")
    dc.export(tmp_path / "last.pt", tmp_path / "out")
    for other in (model, transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out")):
        torch.testing.assert_close(other.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_child_that_is_called_module_keeps_its_name(tmp_path):
    saved, model = (torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2, bias=bias)}) for bias in (False, True))
    torch.save({"model": saved.state_dict()}, tmp_path / "last.pt")
    dc.load(model, tmp_path / "last.pt", strict=False)
    assert torch.equal(model.module.weight, saved.module.weight)
