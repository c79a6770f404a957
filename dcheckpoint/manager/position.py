"""Where a job stands in its run. Every rank works this out alike, so naming a step takes no exchange and no I/O."""

import contextlib
from dataclasses import dataclass, field

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.manager.journal import Line, Order, Step
from dcheckpoint.manager.policy import Metrics
from dcheckpoint.manager.steps import survey
from dcheckpoint.ranks import Ranks
from dcheckpoint.storage import Store


@dataclass
class Position:
    epoch: int
    """The highest that this job has seen or used."""
    base: Step | None = None
    """The step that was restored or committed last."""
    line: Line | None = None
    metrics: Metrics = field(default_factory=dict)
    """Those of `base`."""
    revision: int = 0
    """How often `base` got more metrics after it was saved."""
    saved: bool = False
    """Whether this job saved `base`."""

    def has_saved(self, number: int) -> bool:
        return self.base is not None and self.base.step == number and self.saved

    def advance(self, number: int, job: str, serial: int) -> tuple[Step, Line]:
        """The next save's name and line. A step below the last one starts a new line, as a restore does."""
        base, line = self.base, self.line
        goes_back = base is not None and number < base.step
        # A line that began with a failed save must not abandon the steps that this one would have replaced.
        stillborn = base and line and base.order.epoch < line.epoch and line.first <= base.step < number
        if line is None or goes_back or stillborn:
            self.epoch += 1
            line = self.line = Line(self.epoch, job, number, base.order if base else None)
        return Step(number, Order(self.epoch, serial, job)), line


def start_afresh(ranks: Ranks, root: Store, archive: Store | None) -> Position:
    """The position of a job that did not restore, which is only right for a run that is new."""

    def look(_: object) -> int:
        runs = [survey(root)]
        with contextlib.suppress(StorageError):  # an archive that does not answer is checked before its first copy
            runs += [survey(archive)] if archive else []
        for run in runs:
            if run.history:
                raise CheckpointError(
                    f"{run.root.url} holds checkpoints, the newest of step {run.history[-1].step}: "
                    "call restore() before save(), or use another root"
                )
        return max(run.epoch for run in runs)

    with ranks.begin(f"the first save to {root.url}") as operation:
        return Position(operation.agree(None, look, (None, int), last=True))
