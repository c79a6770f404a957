"""What users give the manager, checked."""

import contextlib
import math
import operator
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from dcheckpoint.errors import CheckpointError

_UNITS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_SECONDS = {word: seconds for seconds, words in _UNITS.items() for word in words.split()}
_STEPS = re.compile(r"([0-9]{1,18}|[0-9]{1,3}(?:[,_][0-9]{3}){1,5})\s*(?:steps?)?", re.IGNORECASE)
_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5][0-9]):([0-5][0-9])")
_AMOUNT = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?|\.[0-9]{1,18}) ?([a-zA-Z]{1,7})(?:,? ?(?:and )?(?=[0-9])|$)")
_STEP_LIMIT = 10**18


def parse_every(every: object) -> tuple[int | None, float | None]:
    """`every` as (steps, seconds), of which at most one is set."""
    if every is None:
        return None, None
    text = " ".join(every.split()) if isinstance(every, str) else ""
    if steps := _whole(int(re.sub("[,_]", "", match[1])) if (match := _STEPS.fullmatch(text)) else every):
        return steps, None
    seconds = every.total_seconds() if isinstance(every, timedelta) else _parse_time(text)
    if not 0 < seconds < math.inf:
        raise CheckpointError(
            f"every must be a whole number of steps, a time such as '30s', '1h30m' or '1 day', a timedelta, "
            f"or None, and above zero; not {every!r}"
        )
    return None, seconds


def _parse_time(text: str) -> float:
    """The seconds in "1h30m", "2 days" or Slurm's "1-12:00:00", or 0 if the text is no time."""
    if clock := _CLOCK.fullmatch(text):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    seconds, at = 0.0, 0
    while at < len(text):
        amount = _AMOUNT.match(text, at)
        # "1M" may well mean a million steps.
        if not amount or amount[2].lower() not in _SECONDS or (at == 0 and amount[2] == "M"):
            return 0
        seconds, at = seconds + float(amount[1]) * _SECONDS[amount[2].lower()], amount.end()
    return seconds


def parse_step(step: object, name: str = "step") -> int:
    if (number := _whole(step)) is None:
        raise CheckpointError(f"{name} must be a whole number from 0 to 10**18, not {_brief(step)}")
    return number


def parse_metrics(metrics: object) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise CheckpointError(f"metrics must be a dict such as {{'loss': 0.5}}, not {_brief(metrics)}")
    return {name: _metric(name, value) for name, value in (metrics or {}).items()}


def _metric(name: object, value: Any) -> float:
    if isinstance(name, str) and name.isprintable() and not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            return math.nan if value is None else float(value.item() if hasattr(value, "item") else value)
    raise CheckpointError(
        f"The metric {name!r} is {_brief(value)}: a metric has a name, and is a number or a tensor of one element"
    )


def _whole(value: Any) -> int | None:
    try:
        number = operator.index(value)
    except TypeError:
        return None
    return number if 0 <= number <= _STEP_LIMIT and not isinstance(value, bool) else None


def _brief(value: object) -> str:
    return repr(value) if isinstance(value, float | bool) or _is_small(value) else f"a {type(value).__name__}"


def _is_small(value: object) -> bool:
    return isinstance(value, int) and abs(value) < _STEP_LIMIT**2
