"""Which steps to keep. Pure: no I/O."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dcheckpoint.errors import CheckpointError

Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Best:
    """The `count` steps with the lowest (`mode="min"`) or highest (`"max"`) value of a metric."""

    metric: str
    mode: str
    count: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or self.mode not in ("min", "max"):
            raise _bad_best((self.metric, self.mode, self.count))
        check_count("The count in keep_best", self.count)

    @classmethod
    def of(cls, given: Any) -> "Best":
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise _bad_best(given)
        return cls(*given)

    def among(self, steps: Sequence[Metrics]) -> list[int]:
        """The positions of the best steps. One whose metric is missing or not finite is never among them.

        Of equals, the newer wins.
        """
        sign = 1 if self.mode == "min" else -1
        scores = {at: sign * steps[at].get(self.metric, math.nan) for at in reversed(range(len(steps)))}
        return sorted((at for at in scores if math.isfinite(scores[at])), key=scores.__getitem__)[: self.count]


@dataclass(frozen=True)
class Policy:
    """A step stays if any rule keeps it, and the newest always does. With no rule, all stay."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: Best | None = None

    def __post_init__(self) -> None:
        check_count("keep_last", self.keep_last, optional=True)
        check_count("keep_every", self.keep_every, optional=True)

    def kept(self, steps: Sequence[tuple[int, Metrics]]) -> set[int]:
        """The positions to keep in `steps`, which are (step, metrics) in commit order."""
        positions = range(len(steps))
        if self == Policy():
            return set(positions)
        kept = set(positions[-(self.keep_last or 1) :])
        if self.keep_every:
            # Saves by time, or at a stride, seldom hit a multiple. The first step after it then takes its place.
            firsts: dict[int, int] = {}
            for at in sorted(positions, key=lambda at: steps[at][0]):
                if not 0 < steps[at][0] < self.keep_every:
                    firsts.setdefault(steps[at][0] // self.keep_every, at)
            kept.update(firsts.values())
        if self.keep_best:
            kept.update(self.keep_best.among([metrics for _, metrics in steps]))
        return kept


def check_count(name: str, value: object, optional: bool = False) -> None:
    if not (optional and value is None) and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise CheckpointError(f"{name} must be a whole number of at least 1, not {value!r}")


def _bad_best(given: object) -> CheckpointError:
    return CheckpointError(
        f"keep_best must be (metric, 'min' or 'max') or (metric, 'min' or 'max', count), "
        f"such as ('loss', 'min', 3), not {given!r}"
    )
