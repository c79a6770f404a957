import shutil
from pathlib import Path

import accelerate
import peft
import torch
from torch import nn

import dcheckpoint as dc
from tests.weights import packers
from tests.weights.models import tiny


def introduction():
    layer, quantization, _ = packers.gptq()
    packers.write(Path("llama-gptq"), layer, quantization)
    model = nn.ModuleDict({"proj": nn.Linear(128, 64, bias=False)})
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["proj"]))
    adapted.save_pretrained("my-adapter")
    return {"dc": dc, "torch": torch, "model": adapted.unload()}


def empty_init():
    tiny(tie_word_embeddings=True).save_pretrained("smollm2")
    shutil.copytree("smollm2", "llama")
    return {}


def device_maps():
    # The example names a GPU, which accelerate would refuse on a machine without one.
    infer = accelerate.infer_auto_device_map
    accelerate.infer_auto_device_map = lambda model, _, **options: infer(model, {"cpu": 30_000}, **options)
    return {}


def staying_packed():
    model, quantization = nn.Module(), packers.gptq()[1]
    model.block = nn.Module()
    for name, outputs in {"q_proj": 32, "o_proj": 32, "gate_up_proj": 2 * 11008, "down_proj": 32}.items():
        model.block.add_module(name, module := nn.Module())
        for leaf, tensor in packers.gptq(32, 32)[0].items():
            module.register_buffer(leaf, tensor if leaf == "g_idx" else tensor.repeat(1, outputs // 32))
    packers.write(Path("llama-gptq"), {}, quantization, others=model.state_dict())
    return {"model": model, "rank": 0, "ranks": 1}


def lora():
    return {"peft": peft, "base": tiny(tie_word_embeddings=True), "config": peft.LoraConfig(target_modules=["q_proj"])}


def experts():
    tiny("mixtral", num_local_experts=4).save_pretrained("mixtral")
    model = tiny("mixtral", num_local_experts=4)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data = parameter.data[:3].clone()
    return {"model": model, "rank": 0}
