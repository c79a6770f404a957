"""Tiny transformers models with random weights."""

import torch
import transformers

SIZES = {"vocab_size": 48, "hidden_size": 24, "intermediate_size": 36, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3}
TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5]])


def tiny(kind="llama", auto=transformers.AutoModelForCausalLM, seed=0, **options):
    if kind == "gpt2":
        options = {"vocab_size": 48, "n_embd": 24, "n_layer": 2, "n_head": 2, "n_positions": 16} | options
    else:
        options = SIZES | HEADS | options
    torch.manual_seed(seed)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **tokens, **options))
    return randomized(model).eval()


def randomized(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits
