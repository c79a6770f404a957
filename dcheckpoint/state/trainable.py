"""`Trainable`: saving a module without its frozen base."""

import torch
from torch import nn

from dcheckpoint import torch_private
from dcheckpoint.errors import CheckpointError
from dcheckpoint.state import modules
from dcheckpoint.state.entries import Entries, Namer
from dcheckpoint.state.frozen import History, grown_embeddings
from dcheckpoint.state.peft_layers import peft_keys


class Trainable:
    """A module without its frozen base, such as an adapter on a model that is loaded from elsewhere.

    A frozen parameter is saved all the same if it was trained, or changed after the module's first marker was made.
    So make the marker once the base is loaded, and before training:

        state = {"model": dc.Trainable(model), "optimizer": optimizer}

    A load checks that the live base is the one that was left out, unless `check_base` is false.
    """

    def __init__(self, module: nn.Module, *, check_base: bool = True) -> None:
        if not isinstance(module, nn.Module):
            raise CheckpointError(f"Trainable takes a module, not a {type(module).__name__}")
        self.module, self.check_base = module, check_base
        if (history := History(modules.innermost(module))).is_new:
            _take_first_look(module, history)


def _take_first_look(module: nn.Module, history: History) -> None:
    found, entries = modules.survey(module), Entries(Namer(None))
    if found.is_fsdp1:  # its parameters have their shapes only in its state dict, which takes collectives
        return
    history.trained |= grown_embeddings(found.members)
    with torch.no_grad():
        tensors = {
            key: entries.name_frozen(key, parameter)
            for name, member in found.members.items()
            for leaf, parameter in torch_private.own_parameters(member).items()
            if parameter is not None and (key := f"{name}.{leaf}".lstrip("."))
        }
        history.look(tensors, entries.cuts, peft_keys(found.members, tensors))
