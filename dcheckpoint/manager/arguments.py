"""What users give the manager, checked."""

import contextlib
import math
import operator
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from dcheckpoint.errors import CheckpointError

_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600, "d": 86400}
_STEP_LIMIT = 10**18


def parse_every(every: object) -> tuple[int | None, float | None]:
    """`every` as (steps, seconds), of which at most one is set."""
    if every is None:
        return None, None
    if steps := _whole(every):
        return steps, None
    seconds = every.total_seconds() if isinstance(every, timedelta) else 0.0
    if isinstance(every, str) and (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", every)):
        unit = match[2] if len(match[2]) < 3 else match[2].removesuffix("s")
        seconds = float(match[1]) * _SECONDS.get(unit, 0)
    if not 0 < seconds < math.inf:
        raise CheckpointError(
            f"every must be a whole number of steps, a time such as '30s', '15min' or '2h', a timedelta, "
            f"or None, and above zero; not {every!r}"
        )
    return None, seconds


def parse_step(step: object) -> int:
    if (number := _whole(step)) is None:
        raise CheckpointError(f"step must be a whole number from 0 to 10**18, not {_brief(step)}")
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
