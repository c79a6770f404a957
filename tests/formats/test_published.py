"""A strict load of a Hugging Face folder gives the logits of `from_pretrained`."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import dcheckpoint as dc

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
