"""The recipes of docs/inference.md that involve transformers and accelerate."""

import pytest
import torch
from accelerate import dispatch_model, infer_auto_device_map, init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM

import dcheckpoint as dc
from tests.weights.models import logits, tiny


def empty(folder):
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model.tie_weights()
    return model


@pytest.mark.parametrize(
    "options", [{"tie_word_embeddings": True}, {"kind": "gpt2"}, {"kind": "mixtral", "num_local_experts": 2}]
)
def test_an_empty_model_runs_once_loaded(tmp_path, options):
    original = tiny(**options)
    original.save_pretrained(tmp_path)
    model = empty(tmp_path)
    dc.load(model, tmp_path)
    assert torch.equal(logits(model), logits(original))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == original.config.tie_word_embeddings


def test_a_rotary_table_on_the_meta_device_is_named(tmp_path):
    tiny().save_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    with pytest.raises(dc.CheckpointError, match=r"rotary_emb\.inv_freq"):
        dc.load(model, tmp_path)


def test_accelerate_runs_a_model_with_offloaded_layers(tmp_path):
    original = tiny(num_hidden_layers=4)
    original.save_pretrained(tmp_path / "model")
    model = empty(tmp_path / "model")
    device_map = infer_auto_device_map(model, {"cpu": 50_000}, no_split_module_classes=["LlamaDecoderLayer"])
    assert set(device_map.values()) == {"cpu", "disk"}
    in_memory = {name: "cpu" if device == "disk" else device for name, device in device_map.items()}
    dc.load(model, tmp_path / "model", device_map=in_memory)
    model = dispatch_model(model, device_map, offload_dir=tmp_path / "offload")
    assert model.lm_head.weight.is_meta
    assert torch.equal(logits(model), logits(original))
