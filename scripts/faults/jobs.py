"""Jobs that resume and then save without end, and the record by which their run is judged."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dcheckpoint as dc
from dcheckpoint.errors import NotFoundError
from dcheckpoint.manager.steps import list_steps
from dcheckpoint.storage import open_store
from scripts.faults.states import Arrangement, Hang, Lost, Stamp, Trainee, Wrong, check_whole

KEEP_EVERY, SHARD_SIZE = 10, "32MB"

PATIENCE = 90
"""Seconds after which a job that makes no progress counts as hung."""


@dataclass(frozen=True)
class Run:
    """A series of jobs on one root. They tell `diary`, a file, what they begin, finish and restore."""

    root: str
    diary: Path
    archive: str | None = None
    overwrites: bool = False
    """One checkpoint that is saved over and over, with no manager."""
    options: dict[str, Any] = field(default_factory=dict)
    width: int = 1000
    timeout: float | None = None

    def note(self, event: str, stamp: Stamp) -> None:
        with self.diary.open("a") as diary:
            diary.write(f"{event} {stamp[0]} {stamp[1]}\n")

    def stamps(self, *events: str) -> list[Stamp]:
        lines = self.diary.read_text().split("\n")[:-1] if self.diary.exists() else []
        return [(int(job), int(step)) for event, job, step in map(str.split, lines) if event in events]

    def await_event(self, event: str, job: int, failed: Callable[[], bool] = lambda: False) -> None:
        """Return when job number `job`, or a later one, has noted `event`, or when it has `failed`."""
        deadline = time.monotonic() + PATIENCE
        while not any(stamp[0] >= job for stamp in self.stamps(event)) and not failed():
            if time.monotonic() > deadline:
                raise Hang(f"job {job} was not {event} within {PATIENCE} s")
            time.sleep(0.004)

    def judge(self, found: Stamp | None) -> None:
        """`found`, the newest stamp that a reader gets, must be no older than any that had finished."""
        finished = max(self.stamps("finished", "seen"), default=None)
        if finished and (found is None or found < finished):
            raise Lost(f"{finished} had finished, but the newest checkpoint is {found}")
        if found and found not in self.stamps("begun"):
            raise Wrong(f"the checkpoint claims to be {found}, which was never saved")

    def audit(self, everything: bool = False) -> None:
        """Read the newest checkpoint of each place, or `everything`, while no job runs."""
        if self.overwrites:
            found = None
            with contextlib.suppress(NotFoundError):
                found = self._read(self.root)
            return self.judge(found)
        for place in filter(None, (self.root, self.archive)):
            steps = list_steps(open_store(place, self.options))
            stamps = [self._read(f"{place}/{step.folder}") for step in (steps if everything else steps[-1:])]
            if place == self.root:
                self.judge(stamps[-1] if stamps else None)
                kept = {step for _, step in self.stamps("finished") if step % KEEP_EVERY == 0}
                if missing := kept - {step.step for step in steps}:
                    raise Lost(f"keep_every has not kept steps {sorted(missing)}")
        return None

    def _read(self, path: str) -> Stamp:
        return check_whole(dc.open(path, storage_options=self.options), self.width)


def live(rank: int, run: Run, job: int, arrangement: Arrangement, saves: int | None) -> None:
    """Job number `job` of `run`: restore, check every value, and save `saves` times or for ever."""
    trainee = Trainee(arrangement, rank, run.width)
    common = {"layout": trainee.layout, "storage_options": run.options, "timeout": run.timeout}
    blocks = random.Random(job).random() < 0.5

    def resumed(found: bool) -> Iterable[Stamp]:
        stamp = trainee.check() if found else None
        run.judge(stamp)
        if stamp:
            run.note("seen", stamp)
        run.note("restored", (job, 0))
        for step in itertools.islice(itertools.count(stamp[1] + 1 if stamp else 1), saves):
            trainee.become((job, step))
            run.note("begun", (job, step))
            yield job, step

    def keep_saving(stamps: Iterable[Stamp], start: Callable[[int], object], wait: Callable[[], object]) -> None:
        """Unless the job `blocks`, the state changes while the last save is in flight."""
        flying: list[Stamp] = []

        def land() -> None:
            wait()
            while flying:
                run.note("finished", flying.pop())

        for stamp in stamps:
            land()
            start(stamp[1])
            flying.append(stamp)
            if blocks:
                land()
        land()

    run.note("ready", (job, 0))
    if run.overwrites:
        found = False
        with contextlib.suppress(NotFoundError):
            found = bool(dc.load(trainee.state, run.root, **common))
        with dc.Saver(max_shard_size=SHARD_SIZE, **common) as saver:
            save, futures = saver.save if blocks else saver.async_save, []
            keep_saving(
                resumed(found),
                lambda step: futures.append(save(trainee.state, run.root, overwrite=True)),
                lambda: blocks or not futures or futures.pop().result(),
            )
        return
    if run.archive:
        common |= {"archive": run.archive, "archive_keep_last": 2, "archive_storage_options": run.options}
    with dc.CheckpointManager(
        run.root, keep_last=2, keep_every=KEEP_EVERY, max_shard_size=SHARD_SIZE, **common
    ) as manager:
        found = manager.restore(trainee.state) is not None
        if manager.report.skipped:
            raise Lost(f"restore passed over {manager.report.skipped}")
        keep_saving(resumed(found), lambda step: manager.save(step, trainee.state), manager.wait)
