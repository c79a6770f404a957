"""What a user wraps a part of the state in, to say how it is saved."""

import random
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from dcheckpoint.errors import CheckpointError


class Parts:
    """Several pipeline chunks, or their optimizers or schedulers, under one key.

    Where each chunk numbers its layers from 0, a `Layout`'s `indices` run on through the chunks in order.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = list(parts)


class PerRank:
    """State that belongs to one rank: each gets its own back. A load puts a plain value in `.obj`.

    At another world size, `on_resize` is "error", "keep" for the live state, or a function from the list
    of every saved rank's state to this rank's.
    """

    def __init__(self, obj: Any, on_resize: Literal["error", "keep"] | Callable[[list[Any]], Any] = "error") -> None:
        if not callable(on_resize) and on_resize not in ("error", "keep"):
            raise CheckpointError(f"on_resize must be 'error', 'keep' or a function, not {on_resize!r}")
        self.obj, self.on_resize = obj, on_resize


class RNG(PerRank):
    """This rank's global random streams: Python's, NumPy's, torch's and that of its current CUDA device.

    At another world size the live streams are kept, and the load's report says so.
    """

    def __init__(self) -> None:
        super().__init__(Streams(), on_resize="keep")


class Streams:
    """Read and set after all else, since an object's `state_dict` or `load_state_dict` may draw from them."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state().numpy(),
            "cuda": torch.cuda.get_rng_state().numpy() if torch.cuda.is_initialized() else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(torch.from_numpy(state["torch"]))
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(torch.from_numpy(state["cuda"]))


class Trainable:
    """A module without its frozen parameters, such as an adapter on a base that is loaded from elsewhere."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise CheckpointError(f"Trainable takes a module, not a {type(module).__name__}")
        self.module = module
