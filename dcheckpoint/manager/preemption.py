"""Hearing the signals that announce a preemption, without taking them from any other handler.

A process has one handler for each signal, and frameworks replace it whenever they like. Each time that a manager finds
another handler in place, it puts a `_Relay` in front of it. A relay tells all open managers, and then calls the handler
that it displaced. So every other handler is called just as it would be if there were no manager.
"""

import _signal  # type: ignore[import-not-found]
import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from dcheckpoint.errors import CheckpointError

# The first two never reach a handler. After the others, a handler that returns meets the same fault again.
_UNCATCHABLE = {"SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"}

_listening: list["SignalHandlers"] = []
_called: dict[int, list[object]] = {}
"""For each signal that is being handled right now, the handlers that relays have passed it to."""


def parse_signals(signals: str | int | Iterable[str | int]) -> tuple[signal.Signals, ...]:
    """Check the manager's `signals` option: one or several of "SIGTERM", "usr1", 15 or `signal.SIGTERM`."""
    several = isinstance(signals, Iterable) and not isinstance(signals, str | bytes)
    given: Any = signals if several else [signals]
    return tuple(dict.fromkeys(map(_parse_signal, given)))


def _parse_signal(given: object) -> signal.Signals:
    found = None
    if isinstance(given, str | int):
        name = (given.name if isinstance(given, signal.Signals) else str(given)).strip().upper()
        numbered = {str(member.value): member for member in signal.Signals}
        found = numbered.get(name) or signal.Signals.__members__.get("SIG" + name.removeprefix("SIG"))
    if found is None:
        raise CheckpointError(
            f"signals has {given!r}, which is not a signal. Give names or numbers, "
            'as in signals=("SIGTERM", "SIGUSR1"), or signals=() for none'
        )
    if found.name in _UNCATCHABLE:
        raise CheckpointError(
            f"signals has {found.name}, which a program cannot catch and go on from. "
            "Name the signal that the scheduler sends as a warning, such as SIGTERM"
        )
    return found


class SignalHandlers:
    """Calls `notify` when one of `signals` arrives, from the first `install` until `close`.

    `notify` may interrupt any code of the main thread, and so must take no lock.
    """

    def __init__(self, notify: Callable[[], object], signals: Iterable[signal.Signals]) -> None:
        self.notify, self.signals = notify, tuple(signals)
        self._closed = False

    def install(self) -> None:
        """Take the signals, or take them back from a handler that came since. Off the main thread, do nothing."""
        if self._closed or not _on_main_thread():
            return
        if self not in _listening:
            _listening.append(self)
        for number in self.signals:
            # This runs at every training step, and `signal.getsignal` spends microseconds on looking for an enum.
            if type(_signal.getsignal(number)) is not _Relay:
                signal.signal(number, _Relay(signal.getsignal(number) or signal.SIG_DFL))

    def close(self) -> None:
        """Stop listening, and give each signal that no other manager wants back to its earlier handler."""
        self._closed = True
        if self in _listening:
            _listening.remove(self)
        if _on_main_thread():  # otherwise a relay steps aside when its signal comes
            for number in self.signals:
                _step_aside(number)


class _Relay:
    """The handler of one signal, in front of the `earlier` one."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number in _called:  # a framework's handler, called by a later relay, chains to this one
            self._pass_on(number, frame)
            return
        _called[number] = []
        try:
            for listener in _listeners(number):
                listener.notify()
            self._pass_on(number, frame)
        finally:
            del _called[number]

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        current: object = signal.getsignal(number)
        if current is self and _step_aside(number) and self.earlier is signal.SIG_DFL:
            signal.raise_signal(number)
        if self.earlier is signal.default_int_handler and _listeners(number):
            return  # its KeyboardInterrupt would end the loop before the save
        if callable(self.earlier) and self.earlier not in _called[number]:
            _called[number].append(self.earlier)
            self.earlier(number, frame)


def has_default_action(number: int) -> bool:
    """Whether this signal would end the process if no manager had taken it."""
    current: object = signal.getsignal(number)
    return isinstance(current, _Relay) and current.earlier is signal.SIG_DFL


def _listeners(number: int) -> list[SignalHandlers]:
    return [listener for listener in _listening.copy() if number in listener.signals]


def _step_aside(number: int) -> bool:
    """Put the earlier handler back, if a relay has the signal and no manager listens for it."""
    current: object = signal.getsignal(number)
    if not isinstance(current, _Relay) or _listeners(number):
        return False
    signal.signal(number, current.earlier)
    return True


_forking = threading.local()


def _before_fork() -> None:
    # Python forgets a signal that a handler caught in a child's first moments. A blocked one waits.
    taken = {number for listener in _listening.copy() for number in listener.signals}
    _forking.blocked = taken - signal.pthread_sigmask(signal.SIG_BLOCK, taken)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.blocked)


def _after_fork_in_child() -> None:
    """The parent's managers do not listen in a child, so a signal does there what it would without them."""
    for listener in _listening.copy():
        listener.close()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
