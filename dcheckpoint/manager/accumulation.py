"""Telling whether a call of `save` comes in the middle of a gradient accumulation.

Gradients are not saved, so a step that a signal or the timer takes there would lose the micro-batches so far. Either of
two habits of the loop shows it: the step's number stays the same, or gradients that are cleared at other calls are not.
"""

import math
import time
import weakref
from collections.abc import Mapping
from typing import Any

import torch

_LEAST_PATIENCE = 10.0
"""Seconds for which a call is taken to be part of an accumulation, however short the last one was."""


class Accumulation:
    """Watches the calls of `save` on one rank. `timeout` bounds the first accumulation, whose length is unknown."""

    def __init__(self, timeout: float) -> None:
        self._parameter: weakref.ref[torch.Tensor] | None = None
        self._clears_gradients = self._under_way = False
        self._boundary = -math.inf
        """When the last call between two accumulations was."""
        self._patience = timeout

    def observe(self, state: Any, repeats_step: bool) -> None:
        """Note a call of `save`. `repeats_step` says that it has the same step as the one before."""
        if self._boundary == -math.inf:
            self._boundary = time.monotonic()
            parameter = _trained_parameter(state, depth=2)
            self._parameter = None if parameter is None else weakref.ref(parameter)
            first = True
        else:
            first = False
        parameter = self._parameter() if self._parameter else None
        has_gradient = parameter is not None and parameter.grad is not None
        self._clears_gradients |= not has_gradient and not first
        self._under_way = repeats_step or (has_gradient and self._clears_gradients)
        if not self._under_way and not first:
            now = time.monotonic()
            self._patience, self._boundary = max(_LEAST_PATIENCE, 2 * (now - self._boundary)), now

    def is_under_way(self) -> bool:
        """Whether the last call was inside an accumulation. One that takes far longer than the last is none."""
        return self._under_way and time.monotonic() - self._boundary < self._patience


def _trained_parameter(value: Any, depth: int) -> torch.Tensor | None:
    """The first parameter of the first optimizer in the state that gets gradients."""
    if isinstance(value, torch.optim.Optimizer):
        parameters = (p for group in value.param_groups for p in group["params"])
        return next((p for p in parameters if p.requires_grad and p.is_leaf), None)
    if depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            if (found := _trained_parameter(item, depth - 1)) is not None:
                return found
    return None
