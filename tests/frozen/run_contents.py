"""What `run-1/` holds, and the jobs that wrote it. That folder must never be written again.

`root/` is a run of two ranks, and `archive/` a copy of its archive, which was `s3://archive/run`. The first job saved
steps 10, 20 and 30. The second rolled back to 20 and saved 25 and 35. The third saved 45 while the archive refused
all uploads, so that step is still owed. `expected.safetensors` has each rank's tensors at each step, as safetensors
itself wrote them from the live state.
"""

import pathlib

import torch
from torch import nn

import dcheckpoint as dc

FOLDER = pathlib.Path(__file__).with_name("run-1")
WORLD = 2
LOSS = {10: 0.9, 20: 0.2, 30: 0.1, 25: 0.6, 35: 0.7, 45: 0.8}


def live(rank, seed=0):
    """A rank's state and layout. Adafactor's states need the `%boxes` note, and torchao's `%subclass` and `%recipe`."""
    from torchao.optim import AdamW8bit

    torch.manual_seed(seed)
    whole = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
    torch.manual_seed(seed + 1 + rank)
    split = nn.Linear(4, 2, bias=False)
    state = {
        "whole": whole,
        "split": split,
        "quantized": AdamW8bit(whole.parameters(), lr=0.01),
        "factored": torch.optim.Adafactor(split.parameters()),
    }
    return state, dc.Layout({"split/weight": dc.Split(0, rank, WORLD)})


def train_step(state):
    for module, optimizer in ((state["whole"], state["quantized"]), (state["split"], state["factored"])):
        module.weight.grad = module.weight.detach().flip(1) + 0.5
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()


def tensors_of(state):
    found = {name: state[name].weight for name in ("whole", "split")}
    for key, value in state["factored"].state[state["split"].weight].items():
        found[f"factored.{key}"] = value
    for key, value in state["quantized"].state[state["whole"].weight].items():
        parts = {"codes": value.codes, "scale": value.scale} if key != "step" else {"count": value}
        found |= {f"quantized.{key}.{part}": tensor for part, tensor in parts.items()}
    return {name: tensor.detach().clone() for name, tensor in found.items()}
