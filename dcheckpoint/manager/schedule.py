"""Deciding what a call of `save` does. Every rank comes to the same decision."""

import enum
import time
from typing import Any

from dcheckpoint.manager.accumulation import Accumulation
from dcheckpoint.manager.alarms import Alarm, Alarms
from dcheckpoint.ranks import Ranks


class Action(enum.Enum):
    NOTHING = enum.auto()
    SAVE = enum.auto()
    SAVE_AND_STOP = enum.auto()
    RAISE_FAILURE = enum.auto()
    """A save has failed in the background."""


class Schedule:
    """A step is saved `every` so many steps, when the timer or a signal rings, or by force."""

    def __init__(self, ranks: Ranks, alarms: Alarms, every: int | None) -> None:
        self._ranks, self._alarms, self._every = ranks, alarms, every
        self._accumulation = Accumulation()
        self.previous: int | None = None
        """The step of the last call, or the one that was restored since."""
        self._held: frozenset[Alarm] = frozenset()
        """Alarms that have rung, and wait for the end of a gradient accumulation."""
        self._held_since = 0.0

    def decide(self, step: int, state: Any, force: bool, is_saved: bool) -> Action:
        """`is_saved` says that this job has saved `step` already."""
        every, previous, alarms = self._every, self.previous, self._alarms.ring(step)
        self.previous = step
        self._accumulation.observe(state, repeats_step=step == previous)
        due = force or (
            every is not None
            and (
                (step % every == 0 and (step != previous or not is_saved))
                or (previous is not None and step // every > previous // every)
            )
        )
        accumulation = self._accumulation
        # A step whose number comes with its first micro-batch is not over yet, and is held back as the timer is.
        may_be_early = due and not force and accumulation.repeats_steps
        if may_be_early and self._on_any_rank(accumulation.has_pending_gradients(), step):
            due, alarms = False, alarms | {Alarm.TIMER}
        if not (alarms or self._held):
            return Action.SAVE if due else Action.NOTHING
        if not self._held:
            self._held_since = time.monotonic()
        self._held |= alarms - {Alarm.FAILURE}
        holds_back = time.monotonic() - self._held_since < accumulation.patience()
        if self._held and (force or not self._on_any_rank(holds_back, step)):
            held, self._held = self._held, frozenset()
            return Action.SAVE_AND_STOP if Alarm.SIGNAL in held else Action.SAVE
        if due:
            return Action.SAVE
        return Action.RAISE_FAILURE if Alarm.FAILURE in alarms else Action.NOTHING

    def _on_any_rank(self, holds: bool, step: int) -> bool:
        try:
            with self._ranks.begin(f"deciding whether to save step {step}") as operation:
                return operation.agree(holds, any, (bool, bool), last=True)
        except BaseException:
            # The ranks may not all have heard the answer. Only a signal is worth another try.
            self._held &= {Alarm.SIGNAL}
            self._alarms.restart_timer()
            raise
