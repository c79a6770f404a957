"""Telling whether a call of `save` comes in the middle of a gradient accumulation.

Gradients are not saved, so a step that a signal or the timer takes there would lose the micro-batches so far. Either of
two habits of the loop shows it: the step's number stays the same, or gradients that are cleared at other calls are not.
Loops that do not accumulate show these now and then too, so only a steady rhythm holds an alarm back for long.
"""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch

_DOUBTFUL_SECONDS = 10.0
"""For how long an alarm waits for the end of what may not be an accumulation at all."""


class _Rhythm:
    """Counts the calls from one boundary between accumulations to the next."""

    def __init__(self, first_guess: float) -> None:
        self._calls = 0
        self._last, self._before_last = first_guess, 0.0
        self.is_at_boundary = True

    def count(self, is_at_boundary: bool) -> None:
        self._calls, self.is_at_boundary = self._calls + 1, is_at_boundary
        if is_at_boundary:
            self._calls, self._last, self._before_last = 0, self._calls, self._last

    def patience(self) -> float:
        """For how many seconds an alarm should wait for the next boundary."""
        if self.is_at_boundary or self._calls >= 2 * self._last:
            return 0
        return math.inf if self._calls < self._last == self._before_last else _DOUBTFUL_SECONDS


class Accumulation:
    """Watches the calls of `save` on one rank."""

    def __init__(self) -> None:
        self._is_first = True
        self._parameter: weakref.ref[torch.Tensor] | None = None
        self._shows_gradients = False
        """Some wrappers keep the gradients elsewhere, and then their absence says nothing."""
        self._by_number, self._by_gradient = _Rhythm(first_guess=math.inf), _Rhythm(first_guess=0)

    def observe(self, state: Any, repeats_step: bool) -> None:
        """Note a call of `save`. `repeats_step` says that it has the same step as the one before."""
        if self._is_first:
            parameter = _trained_parameter(state, depth=2)
            self._parameter = None if parameter is None else weakref.ref(parameter)
        if repeats_step or not self._is_first:  # the first call ends no accumulation that could be counted
            self._by_number.count(not repeats_step)
        self._is_first = False
        if (parameter := self._parameter and self._parameter()) is not None:
            is_cleared = parameter.grad is None
            self._shows_gradients |= not is_cleared
            self._by_gradient.count(is_cleared)

    def patience(self) -> float:
        """For how many seconds an alarm should be held back at the last call: 0 if that was between accumulations."""
        if self._shows_gradients and self._by_gradient.is_at_boundary:
            return 0
        return max(self._by_number.patience(), self._by_gradient.patience())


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
