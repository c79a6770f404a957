"""Load a Llama-style checkpoint into a tensor-parallel model, and stream its greedy text.

    torchrun --nproc-per-node 3 launch/generate.py s3://bucket/smollm2 --prompt "Gravity is"

The checkpoint may be in any format that dcheckpoint reads, quantized or not, if it has transformers'
names or InternLM's. The ranks must divide the model's key-value heads.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from torch import nn
from torch.distributed.tensor import Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TextStreamer

import dcheckpoint as dc

QKV = ("q_proj", "k_proj", "v_proj")


def read_assets(folder):
    """The model's config, generation config and tokenizer, from disk or S3."""
    storage, root = fsspec.url_to_fs(folder)
    with tempfile.TemporaryDirectory() as local:
        for file in map(Path, storage.ls(root, detail=False)):
            if file.suffix in (".json", ".jinja", ".model", ".txt"):
                Path(local, file.name).write_bytes(storage.cat_file(str(file)))
        if not Path(local, "config.json").exists():
            raise SystemExit(f"{folder} has no config.json: give --assets a folder with the config and the tokenizer")
        config = AutoConfig.from_pretrained(local)
        has_own = Path(local, "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(local) if has_own else GenerationConfig.from_model_config(config)
        return config, generation, AutoTokenizer.from_pretrained(local)


def empty_model(config, dtype, mesh):
    """Parameters are on the meta device and sharded. Buffers, such as the rotary table, are real."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
        **{f"model.layers.*.self_attn.{name}": ColwiseParallel() for name in QKV},
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
    }
    parallelize_module(model, mesh, plan, src_data_rank=None)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


def from_internlm(checkpoint, config):
    """The checkpoint under Llama's names, but for its fused `Wqkv`. `config` is made to fit it."""
    first = "model/model.blocks.0."
    # InternEvo swapped the roles of w2 and w3.
    down = "w3" if checkpoint[first + "mlp.w3.weight"].shape[0] == config.hidden_size else "w2"
    config.num_key_value_heads = config.num_attention_heads
    config.attention_bias = first + "mixer.Wqkv.bias" in checkpoint
    config.vocab_size = checkpoint["model/model.head.weight"].shape[0]
    config.intermediate_size = checkpoint[first + "mlp.w1.weight"].shape[0]
    names = {
        r"embedding(\.word_embeddings)?": "embed_tokens",
        r"model\.head": "lm_head",
        "blocks": "layers",
        "mixer": "self_attn",
        "out_proj": "o_proj",
        "norm1": "input_layernorm",
        "norm2": "post_attention_layernorm",
        "w1": "gate_proj",
        down: "down_proj",
        "w[23]": "up_proj",
    }

    def rename(name):
        for old, new in names.items():
            name = re.sub(rf"\b{old}\b", new, name)
        return None if name.endswith("inv_freq") else name

    return checkpoint.renamed(rename)


def load_fused(model, checkpoint, mesh, **options):
    """Each rank loads its rows of the three sections of `Wqkv`, and makes its three projections from them."""
    attentions = [layer.self_attn for layer in model.model.layers]
    hidden, bias = model.config.hidden_size, model.config.attention_bias
    for attention in attentions:
        attention.q_proj = attention.k_proj = attention.v_proj = None
        attention.Wqkv = nn.Linear(hidden, 3 * hidden // mesh.size(), bias, device="meta", dtype=model.dtype)
    split = dc.Split(0, mesh.get_rank(), mesh.size(), sections=(hidden,) * 3)
    dc.load(model, checkpoint, layout=dc.Layout(splits={"*.Wqkv.*": split}), **options)
    for attention in attentions:
        for section, name in enumerate(QKV):
            projection = nn.Linear(hidden, hidden // mesh.size(), bias, device="meta")
            own = {key: tensor.chunk(3)[section] for key, tensor in attention.Wqkv.state_dict().items()}
            projection.load_state_dict(own, assign=True)
            setattr(attention, name, projection)
        del attention.Wqkv


def load_model(path, adapter, config, dtype, mesh, device):
    checkpoint = dc.open(path).dequantized(dtype)
    is_internlm = checkpoint.format == "internlm"
    if is_internlm:
        checkpoint = from_internlm(checkpoint, config)
    if adapter:
        checkpoint = checkpoint.merged(adapter)
    if config.num_key_value_heads % mesh.size() or config.intermediate_size % mesh.size():
        sizes = f"{config.num_key_value_heads} key-value heads and an MLP of {config.intermediate_size}"
        raise SystemExit(f"{mesh.size()} ranks do not divide {sizes}")
    config.tie_word_embeddings = "model/lm_head.weight" not in checkpoint
    model = empty_model(config, dtype, mesh)
    options = {"cast": True, "device_map": {"": device}}
    if is_internlm:
        load_fused(model, checkpoint, mesh, **options)
    else:
        dc.load(model, checkpoint, **options)
    return model.to(device).eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder on disk or on S3")
    parser.add_argument("--assets", help="the folder with config.json and the tokenizer (default: the checkpoint)")
    parser.add_argument("--lora", help="an adapter to merge")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--chat", action="store_true", help="put the prompt in the model's chat template")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    args = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    config, generation, tokenizer = read_assets(args.assets or args.checkpoint)
    model = load_model(args.checkpoint, args.lora, config, getattr(torch, args.dtype), mesh, device)
    model.generation_config = generation

    if args.chat:
        message = {"role": "user", "content": args.prompt}
        inputs = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    # Every rank has the same logits, and so picks the same tokens.
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if dist.get_rank() == 0 else None
    model.generate(**inputs.to(device), max_new_tokens=args.max_new_tokens, do_sample=False, streamer=streamer)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
