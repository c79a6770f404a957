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
        """The positions to keep in `steps`, which are (step, metrics) in commit order.

        A step whose metric is missing or not finite is never among the best. Of equals, the newer wins.
        """
        positions = range(len(steps))
        if self == Policy():
            return set(positions)
        kept = set(positions[-(self.keep_last or 1) :])
        if self.keep_every:
            kept.update(at for at in positions if steps[at][0] % self.keep_every == 0)
        if best := self.keep_best:
            sign = 1 if best.mode == "min" else -1
            scores = {at: sign * steps[at][1].get(best.metric, math.nan) for at in reversed(positions)}
            ranked = sorted((at for at in scores if math.isfinite(scores[at])), key=scores.__getitem__)
            kept.update(ranked[: best.count])
        return kept


def check_count(name: str, value: object, optional: bool = False) -> None:
    if not (optional and value is None) and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
        raise CheckpointError(f"{name} must be a whole number of at least 1, not {value!r}")


def _bad_best(given: object) -> CheckpointError:
    return CheckpointError(
        f"keep_best must be (metric, 'min' or 'max') or (metric, 'min' or 'max', count), "
        f"such as ('loss', 'min', 3), not {given!r}"
    )
