"""Running jobs side by side."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def cores() -> int:
    """This rank's share of the machine's cores."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def run_all(jobs: Sequence[T], work: Callable[[T, int], object], workers: int) -> None:
    """Call `work(job, worker)` for each job, starting them in order, on up to `workers` threads.

    The caller's thread is worker 0. After an error no further job starts, and the first error is
    raised once every thread has ended. Unlike an executor, this works while the interpreter exits.
    """
    pending = iter(jobs)
    errors: list[BaseException] = []

    def drain(worker: int) -> None:
        try:
            # A job that was taken is always run: a later one may be waiting for it.
            for job in pending:
                work(job, worker)
                if errors:
                    return
        except BaseException as error:
            errors.append(error)

    def assist(worker: int, ended: threading.Event) -> None:
        drain(worker)
        ended.set()

    # Not `Thread.join`, which takes a thread for ended once it has been interrupted.
    started: list[threading.Event] = []
    try:
        for worker in range(1, min(workers, len(jobs))):
            ended = threading.Event()
            threading.Thread(target=assist, args=(worker, ended), name="dcheckpoint-worker").start()
            started.append(ended)
    except BaseException as error:
        errors.append(error)
    else:
        drain(0)
    for ended in started:
        while not ended.is_set():
            try:
                ended.wait()
            except BaseException as interrupt:  # the workers still use the caller's buffers
                errors.insert(0, interrupt)
    if errors:
        raise errors[0]
