"""What a user wraps a part of the state in, to say how it is saved."""

import random
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from dcheckpoint.errors import CheckpointError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Parts:
    """Several pipeline chunks, or their optimizers or schedulers, under one key.

    Where each chunk numbers its layers from 0, a `Layout`'s `indices` run on through the chunks in order.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = list(parts)


class PerRank:
    """State that belongs to one rank: each gets its own back. A load puts a plain value in `.obj`.

    A change of the world size, of a mesh or of the splits is a resize. Then `on_resize` is "error", "keep" for
    the live state, or a function from the list of every saved rank's state to this rank's.

    With `group`, the state belongs to the rank's place in that process group. Only another size of the group is
    a resize, and the function gets one state for each saved place:

        PerRank(sampler, group=mesh["dp"].get_group())  # survives a change of the tensor-parallel degree
    """

    def __init__(
        self,
        obj: Any,
        on_resize: Literal["error", "keep"] | Callable[[list[Any]], Any] = "error",
        group: "ProcessGroup | None" = None,
    ) -> None:
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise CheckpointError(f"group must be a process group that this rank belongs to, not {group!r}")
        if not callable(on_resize) and on_resize not in ("error", "keep"):
            raise CheckpointError(f"on_resize must be 'error', 'keep' or a function, not {on_resize!r}")
        self.obj, self.on_resize, self.group = obj, on_resize, group


class RNG(PerRank):
    """This rank's global random streams: Python's, NumPy's, torch's and that of its current GPU or other accelerator.

    At another world size, mesh or splits the live streams are kept, and the load's report says so.
    """

    def __init__(self) -> None:
        super().__init__(Streams(), on_resize="keep")


class Streams:
    """Read and set after all else, since an object's `state_dict` or `load_state_dict` may draw from them."""

    def state_dict(self) -> dict[str, Any]:
        devices = {
            kind: module.get_rng_state().numpy()
            for kind, module in _accelerators().items()
            if getattr(module, "is_initialized", module.is_available)()  # asking for the state would start it
        }
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state().numpy(),
            # A load wants each of these keys from the checkpoint, so all machines have the same four.
            # This one holds CUDA's stream, None, or with another accelerator the streams by device type.
            "cuda": devices if devices.keys() - {"cuda"} else devices.get("cuda"),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(torch.from_numpy(state["torch"]))
        devices = state["cuda"] if isinstance(state["cuda"], dict) else {"cuda": state["cuda"]}
        for kind, module in _accelerators().items():
            if devices.get(kind) is not None and module.is_available():
                # Until a device has started, torch queues this call, and runs an earlier `manual_seed` after it.
                if hasattr(module, "init"):
                    module.init()
                module.set_rng_state(torch.from_numpy(devices[kind]))


def _accelerators() -> dict[str, Any]:
    """torch's modules for CUDA and for the accelerator that it was built for or extended with, by device type."""
    other = torch.accelerator.current_accelerator()
    modules = {kind: torch.get_device_module(kind) for kind in ("cuda", other.type if other else "cuda")}
    return {kind: module for kind, module in modules.items() if hasattr(module, "get_rng_state")}
