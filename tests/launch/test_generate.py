import pytest
import tokenizers
import torch
import transformers

from tests.launch.jobs import launch
from tests.weights.models import tiny

PROMPT, NEW_TOKENS = "w5 w17 w30", 12


def write_internlm(model, folder, tp, stages):
    """`model` as InternLM saves it. That has no grouped queries, so keys and values are repeated."""
    config, whole = model.config, model.state_dict()
    repeats = config.num_attention_heads // config.num_key_value_heads
    folder.mkdir()
    for rank in range(tp):

        def own(tensor, dim, rank=rank):
            return tensor.chunk(tp, dim)[rank].clone()

        for stage, layers in enumerate(torch.arange(config.num_hidden_layers).chunk(stages)):
            state = {"embedding.weight": own(whole["model.embed_tokens.weight"], 1)} if stage == 0 else {}
            for local, number in enumerate(layers.tolist()):
                layer = model.model.layers[number]
                attention, mlp = layer.self_attn, layer.mlp
                k, v = (
                    linear.weight.unflatten(0, (-1, config.head_dim)).repeat_interleave(repeats, 0).flatten(0, 1)
                    for linear in (attention.k_proj, attention.v_proj)
                )
                block = {
                    "mixer.Wqkv": torch.cat([own(part, 0) for part in (attention.q_proj.weight, k, v)]),
                    "mixer.out_proj": own(attention.o_proj.weight, 1),
                    "norm1": layer.input_layernorm.weight,
                    "norm2": layer.post_attention_layernorm.weight,
                    "mlp.w1": own(mlp.gate_proj.weight, 0),
                    "mlp.w2": own(mlp.up_proj.weight, 0),
                    "mlp.w3": own(mlp.down_proj.weight, 1),
                }
                state |= {f"blocks.{local}.{name}.weight": tensor.detach() for name, tensor in block.items()}
            if stage == stages - 1:
                state |= {"norm.weight": whole["model.norm.weight"], "head.weight": own(whole["lm_head.weight"], 0)}
            torch.save({f"model.{name}": t for name, t in state.items()}, folder / f"model_tp{rank}_pp{stage}.pt")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A tiny Llama, its folder, and the text that transformers gives."""
    folder, model = tmp_path_factory.mktemp("llama"), tiny(tie_word_embeddings=True, vocab_size=50)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(folder)
    model.generation_config.eos_token_id = 49
    model.save_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt.shape[1] :]
    assert len(set(tokens.tolist())) > 4
    return model, folder, tokenizer.decode(tokens, skip_special_tokens=True) + "\n"


def test_three_ranks_give_transformers_text_from_s3_and_from_internlm_files(published, s3, tmp_path):
    model, folder, text = published
    bucket = s3.new_bucket()
    for file in folder.iterdir():
        s3.client.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"llama/{file.name}", Body=file.read_bytes())
    write_internlm(model, tmp_path / "internlm", tp=2, stages=2)
    command = ["generate.py", "--prompt", PROMPT, f"--max-new-tokens={NEW_TOKENS}"]
    commands = [*command, f"{bucket}/llama"], [*command, tmp_path / "internlm", "--assets", folder]
    assert launch(3, *commands, env=s3.env | {"HF_HUB_OFFLINE": "1"}) == [text, text]
