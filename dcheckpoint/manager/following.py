"""`follow`: the steps of a run as they commit, for an evaluation job. Nothing here writes, or imports torch."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.manager import foreign
from dcheckpoint.manager.arguments import parse_step
from dcheckpoint.manager.journal import Step
from dcheckpoint.manager.steps import survey
from dcheckpoint.storage import Store, open_store

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_LONGEST_REMOTE_PAUSE = 5.0


def follow(
    root: str | os.PathLike[str],
    *,
    after: int | None = None,
    timeout: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[tuple[int, str]]:
    """Yield `(step, path)` for each step of the run at `root`: those that are there, then the others as they commit.

    Steps come in the order in which they were saved. One that is saved again, as after a rollback, comes again. One
    that was pruned or abandoned while the caller was busy does not come.

    Args:
        root: The root of a `CheckpointManager`, or its archive. It need not exist yet.
        after: Leave out the steps up to and including this one.
        timeout: End after waiting this many seconds with no new step. By default, never.
        storage_options: For the file system of `root`.

    Example:
        for step, path in dc.follow("runs/llama", timeout=3600):
            dc.load({"model": model}, path)
            evaluate(model, step)
    """
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0):
        raise CheckpointError(f"timeout must be a number of seconds or None, not {timeout!r}")
    first = 0 if after is None else parse_step(after, "after") + 1
    return _follow(open_store(root, storage_options), first, math.inf if timeout is None else timeout)


def _follow(root: Store, first: int, timeout: float) -> Iterator[tuple[int, str]]:
    seen: set[Step] = set()
    run = survey(root)
    if not run.epoch:
        foreign.refuse_file(root)
        foreign.refuse_other_checkpoints(root)
    pause, idle_since = _FIRST_PAUSE, time.monotonic()
    while True:
        listed = time.monotonic()
        new = [step for step in run.live if step.step >= first and step not in seen]
        for step in new:
            seen.add(step)
            folder = root.child(step.folder)
            if folder.stat(manifests.NAME):
                yield step.step, folder.url
                pause, idle_since = _FIRST_PAUSE, time.monotonic()
            if time.monotonic() - listed > _LONGEST_PAUSE:  # the run may have been rolled back since
                break
        if not new:
            if (left := idle_since + timeout - time.monotonic()) <= 0:
                return
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_REMOTE_PAUSE if root.remote else _LONGEST_PAUSE)
        run = survey(root, quick=True)
