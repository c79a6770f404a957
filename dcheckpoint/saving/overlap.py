"""Copying parameters and optimizer state while the next forward and backward pass run."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch.utils.hooks import RemovableHandle

from dcheckpoint import torch_private
from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.memory import wait_for
from dcheckpoint.state.optimizer_wrappers import layers_of
from dcheckpoint.state.optimizers import Optimizer
from dcheckpoint.state.roles import MOMENTS, Role
from dcheckpoint.state.walk import Live

_STILL_BETWEEN_STEPS = MOMENTS | {Role.FROZEN, Role.STATE}


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream on which all overlapped saves copy from this device.

    torch hands out a pool of 32 in turn, so a new one for each save would soon be NCCL's or FSDP's, and the
    allocator would keep blocks for each of them.
    """
    return torch.cuda.Stream(device)


def _parameters(optimizers: list[Optimizer]) -> set[int]:
    """Collect the `id` of each tensor that these optimizers update."""
    return {id(p.tensor) for optimizer in optimizers for group in optimizer.groups for p in group}


class Overlap:
    """Holds the optimizers' next step back until the copy is done. All else is cloned at once."""

    def __init__(self, live: Live, devices: set[torch.device]) -> None:
        wait_for(devices)  # a gather or a step on another stream may still be writing
        self._copied, self._lock = threading.Event(), threading.Lock()
        self._changed: dict[str, None] = {}
        self.locals: list[torch.Tensor] = []
        self._watched: list[tuple[str, torch.Tensor, int]] = []
        self._hooks: list[RemovableHandle] = []
        try:
            self._take(live, unguarded=[node for node in live.optimizers if not self._guard(node)])
            cuda = [device for device in devices if device.type == "cuda"]
            self._ready = {device: torch.cuda.current_stream(device).record_event() for device in cuda}
        except BaseException:
            self.remove_hooks()
            raise

    def _guard(self, node: Optimizer) -> bool:
        """Make an optimizer's step wait for the copy, and tell whether that worked.

        A wrapper that is no torch optimizer has no hooks, and may write before the one inside it steps.
        """
        if not isinstance(node.optimizer, torch.optim.Optimizer):
            return False
        before = len(self._hooks)
        for layer in layers_of(node.optimizer):
            with contextlib.suppress(AttributeError):  # Accelerate's only passes the step on, and has no hooks
                self._hooks.append(layer.register_step_pre_hook(self._wait))
        return len(self._hooks) > before

    def _take(self, live: Live, unguarded: list[Optimizer]) -> None:
        """Watch the tensors that stay still until a guarded step, and clone all others."""
        stepped, moving = _parameters(live.optimizers), _parameters(unguarded)
        moving_states = tuple(node.name + "/" for node in unguarded)
        version_of = torch_private.version_of
        with torch.no_grad():
            for held in live.entries.tensors:
                tensor, local = held.tensor, held.local
                is_still = held.role in _STILL_BETWEEN_STEPS or id(tensor) in stepped
                if unguarded and (id(tensor) in moving or held.name.startswith(moving_states)):
                    is_still = False
                if is_still and not local.is_inference():
                    # An alias keeps the memory alive even if the tensor's `data` is replaced.
                    self.locals.append(local.detach())
                    self._watched.append((held.name, local, version_of(local)))
                    if tensor is not local and not isinstance(tensor, torch_private.sharded_tensor_type()):
                        self._watched.append((held.name, tensor, version_of(tensor)))
                else:
                    self.locals.append(local.clone())

    def _wait(self, *step: object) -> None:
        self._copied.wait()
        self.stop_watching()

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Around the copy, on its thread: work goes to side streams."""
        try:
            with contextlib.ExitStack() as streams:
                for device, ready in self._ready.items():
                    # Leaving a stream sets the earlier device, which would make a context on this thread's cuda:0.
                    streams.enter_context(torch.cuda.device(device))
                    side = _copy_stream(device)
                    side.wait_event(ready)
                    streams.enter_context(torch.cuda.stream(side))
                yield
        finally:
            self.release()

    def stop_watching(self) -> None:
        """Note the writes so far. Later ones, such as the step's own, cannot reach the copy."""
        version_of = torch_private.version_of
        with self._lock:
            watched, self._watched = self._watched, []
            self._changed |= {name: None for name, tensor, version in watched if version_of(tensor) != version}

    def confirm(self) -> None:
        """Refuse the copy if anything wrote before the next step, or before now if that has not begun.

        A write only counts once it has ended, so right after the copy one might still be under way.
        """
        self.stop_watching()
        if self._changed:
            raise CheckpointError(
                f"{some(self._changed)} changed during the save, and not by an optimizer's step. "
                "Nothing was saved. Turn overlap off, or wait for the save before such a write"
            )

    def release(self) -> None:
        self.locals = []
        self._copied.set()

    def remove_hooks(self) -> None:
        """On the training thread, which may otherwise be going through the hooks."""
        for hook in self._hooks:
            hook.remove()
