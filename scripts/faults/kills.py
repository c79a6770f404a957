"""Killing jobs at random moments, and resuming each under another layout."""

import faulthandler
import itertools
import multiprocessing.connection
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

import dcheckpoint as dc
from dcheckpoint.manager import retention
from dcheckpoint.manager.steps import survey
from dcheckpoint.storage import open_store
from scripts.faults.jobs import PATIENCE, Run, live
from scripts.faults.states import Arrangement, Hang, Violation, another
from tests.support.ranks import Job
from tests.support.s3 import Server

KILLS_PER_RUN = 20
LONE_SHARE, LONE_TIMEOUT = 0.04, 2
"""The share of kills that take one rank only, and the `timeout` after which the others must give up."""

AMBUSH_SHARE = 0.2
"""The share of a manager's kills that wait for a removal, which is too brief to be hit by chance."""

ACTIVITIES = {
    "restoring": ("manager/restoring.py", "loading/loader.py"),
    "saving": ("saving/job.py", "saving/agreement.py", "saving/snapshot.py"),
    "pruning": ("manager/retention.py",),
    "archiving": ("manager/crew.py",),
}
"""The files in a dying rank's stacks that show what it was doing."""


def kill_often(count: int, draw: random.Random, server: Server, scratch: Path, tally: Counter[str]) -> None:
    """`count` kills, spread over runs of every kind."""
    kinds = [("disk", "manager"), ("disk", "archive"), ("s3", "manager"), ("disk", "overwrite"), ("s3", "overwrite")]
    runs = max(len(kinds), -(-count // KILLS_PER_RUN))
    for number, (place, use) in zip(range(runs), itertools.cycle(kinds)):
        folder = scratch / f"kills-{number}"
        folder.mkdir()
        run = Run(
            root=str(folder / "run") if place == "disk" else f"{server.new_bucket()}/run",
            diary=folder / "diary",
            archive=f"{server.new_bucket()}/run" if use == "archive" else None,
            overwrites=use == "overwrite",
            options=server.options,
        )
        _torment(run, len(range(number, count, runs)), draw, tally)
        tally["saves finished"] += len(set(run.stamps("finished")))
        shutil.rmtree(folder)


def finish(job: Job, may_die: Collection[int] = (), patience: float = PATIENCE) -> list[Any]:
    """What the ranks of a job that must succeed return."""
    try:
        return job.results(patience, may_die)
    except AssertionError as error:
        raise (Hang if "finished within" in str(error) else Violation)(str(error)) from None


def _torment(run: Run, kills: int, draw: random.Random, tally: Counter[str]) -> None:
    arrangement = None
    for number in range(kills):
        arrangement = another(draw, arrangement)
        if draw.random() < LONE_SHARE and arrangement.world > 1:
            _kill_one(run, number, arrangement, draw)
            tally["of one rank alone"] += 1
        else:
            tally.update(_kill_all(run, number, arrangement, draw))
        tally["kills"] += 1
        run.audit()
    arrangement = another(draw, arrangement)
    finish(Job(arrangement.world, live, run, kills, arrangement, 1))
    run.audit(everything=True)
    for place in () if run.overwrites else filter(None, (run.root, run.archive)):
        if debris := survey(open_store(place, run.options)).unfinished:
            raise Violation(f"{place} still holds the debris of {debris}")
    if run.archive:
        shutil.rmtree(run.root)
        arrangement = another(draw, arrangement)
        finish(Job(arrangement.world, live, run, kills + 1, arrangement, 0))
        tally["resumed from the archive alone"] += 1


def _ambush(delay: float) -> None:
    """End this process `delay` seconds after one of its threads is seen removing a step."""

    def removing(top: FrameType) -> bool:
        return any(frame.f_code is retention.remove.__code__ for frame, _ in traceback.walk_stack(top))

    while not any(map(removing, sys._current_frames().values())):
        time.sleep(0.0005)
    time.sleep(delay)
    os.kill(os.getpid(), signal.SIGUSR2)


def _victim(
    rank: int, run: Run, number: int, arrangement: Arrangement, may_fail: bool, ambush: float | None = None
) -> None:
    with run.diary.with_name(f"stacks-{rank}").open("w") as stacks:
        # SIGUSR2 still ends the process with no clean-up, as SIGKILL does, but shows where its threads were.
        faulthandler.register(signal.SIGUSR2, stacks, chain=True)
        if rank == 0 and ambush is not None:
            threading.Thread(target=_ambush, args=(ambush,), daemon=True).start()
        try:
            live(rank, run, number, arrangement, None)
        except Exception as error:
            run.note("failed", (number, 0))
            if not (may_fail and isinstance(error, dc.CheckpointError)):
                raise


def _start(run: Run, number: int, arrangement: Arrangement, draw: random.Random, may_fail: bool) -> Job:
    """Start a job, and return at a random moment of its life."""
    event, delay = draw.choice(["ready", "restored", "restored", "finished"]), draw.random()
    job = Job(arrangement.world, _victim, run, number, arrangement, may_fail)
    sentinels = [process.sentinel for process in job.processes]

    def failed() -> bool:
        return (number, 0) in run.stamps("failed") or bool(multiprocessing.connection.wait(sentinels, 0))

    try:
        run.await_event("restored" if may_fail else event, number, failed)
        time.sleep(delay * (0.3 if run.archive or run.root.startswith("s3:") else 0.08))
        if failed() and not may_fail:
            finish(job)
    except BaseException:
        job.kill()
        raise
    return job


def _kill_all(run: Run, number: int, arrangement: Arrangement, draw: random.Random) -> list[str]:
    """Gives what the first rank was doing."""
    if run.overwrites or draw.random() >= AMBUSH_SHARE:
        job = _start(run, number, arrangement, draw, may_fail=False)
        os.kill(job.processes[0].pid, signal.SIGUSR2)
        for process in job.processes[1:]:
            process.kill()
    else:
        delay = draw.random() * (0.02 if run.root.startswith("s3:") else 0.001)
        job = Job(arrangement.world, _victim, run, number, arrangement, False, delay)
    job.processes[0].join(PATIENCE)
    if not (stacks := run.diary.with_name("stacks-0").read_text()):  # it failed or hung before the signal
        finish(job, patience=1)
    job.kill()
    doing = [activity for activity, files in ACTIVITIES.items() if any(file in stacks for file in files)]
    return [f"while {'overwriting' if run.overwrites and activity == 'saving' else activity}" for activity in doing]


def _kill_one(run: Run, number: int, arrangement: Arrangement, draw: random.Random) -> None:
    """The other ranks must end by themselves, with a `CheckpointError`."""
    job = _start(replace(run, timeout=LONE_TIMEOUT), number, arrangement, draw, may_fail=True)
    job.processes[victim := draw.randrange(arrangement.world)].kill()
    finish(job, may_die=[victim])
