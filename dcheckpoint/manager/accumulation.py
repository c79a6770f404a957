"""Telling whether a call of `save` comes in the middle of a gradient accumulation.

Gradients are not saved, so a step that a signal or the timer takes there would lose the micro-batches so far. Either of
two things shows it: the step's number stays the same, or a gradient grows while its parameter stays as it is. Loops
that do not accumulate show these now and then too, so only a steady rhythm holds an alarm back for long.
"""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from dcheckpoint.state.optimizer_wrappers import groups_of, is_optimizer
from dcheckpoint.torch_private import version_of

_DOUBTFUL_SECONDS = 10.0
"""For how long an alarm waits for the end of what may not be an accumulation at all."""


class _Rhythm:
    """Counts the calls from one boundary between accumulations to the next."""

    def __init__(self) -> None:
        self._calls = 0
        self._last, self._before_last = math.inf, 0.0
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


class _Gradient:
    """Watches one parameter of the optimizer, and its gradient, from call to call."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter, self._version = weakref.ref(parameter), version_of(parameter)
        self._seen: tuple[weakref.ref[torch.Tensor], int] | None = None
        """The gradient at the last call, and its version."""
        self._shows_steps = False
        """Some optimizers write in ways that torch does not count."""
        self.has_stepped = False
        """Whether the optimizer has surely stepped since the last call."""
        self.rhythm = _Rhythm()
        self._note(parameter.grad)

    def observe(self) -> None:
        if (parameter := self._parameter()) is None:
            return
        gradient, seen, version = parameter.grad, self._seen, version_of(parameter)
        changed, self._version = version != self._version, version
        self._shows_steps |= changed
        self.has_stepped = changed or (gradient is None and seen is not None and not self._shows_steps)
        if changed or gradient is None or (seen and seen[0]() is not gradient):
            self.rhythm.count(is_at_boundary=True)
        elif seen is None or seen[1] != version_of(gradient):
            self.rhythm.count(is_at_boundary=False)
        self._note(gradient)

    def _note(self, gradient: torch.Tensor | None) -> None:
        self._seen = None if gradient is None else (weakref.ref(gradient), version_of(gradient))


class Accumulation:
    """Watches the calls of `save` on one rank."""

    def __init__(self) -> None:
        self._is_first = True
        self._numbers = _Rhythm()
        self._gradient: _Gradient | None = None
        self.repeats_steps = False
        """Whether the loop has ever called twice with one step. This is the same on all ranks."""

    def observe(self, state: Any, repeats_step: bool) -> None:
        """Note a call of `save`. `repeats_step` says that it has the same step as the one before."""
        if repeats_step or not self._is_first:  # the first call ends no accumulation that could be counted
            self._numbers.count(not repeats_step)
        self.repeats_steps |= repeats_step and not self._is_first
        if self._gradient:
            self._gradient.observe()
        elif self._is_first and (parameter := _trained_parameter(state, depth=2)) is not None:
            self._gradient = _Gradient(parameter)
        self._is_first = False

    def patience(self) -> float:
        """For how many seconds an alarm should be held back at the last call: 0 if that was between accumulations."""
        if self._gradient is None:
            return self._numbers.patience()
        return 0 if self._gradient.has_stepped else max(self._numbers.patience(), self._gradient.rhythm.patience())

    def has_pending_gradients(self) -> bool:
        """Whether the last call surely came before the optimizer had taken the gradients so far."""
        return self._gradient is not None and self._gradient.rhythm.patience() == math.inf


def _trained_parameter(value: Any, depth: int) -> torch.Tensor | None:
    """The first parameter of the first optimizer in the state that gets gradients."""
    if is_optimizer(value):
        parameters = (p for group in groups_of(value) for p in group["params"])
        return next((p for p in parameters if p.requires_grad and p.is_leaf and not p.is_inference()), None)
    if depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            if (found := _trained_parameter(item, depth - 1)) is not None:
                return found
    return None
