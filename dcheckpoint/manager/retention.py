"""Removing old steps and debris, as `planning.py` has decided.

A kill at any point leaves every step either whole or not committed.
"""

import itertools
import time
from collections.abc import Callable

from dcheckpoint.errors import DamagedError, NotFoundError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.checksums import check_file
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager import sharing
from dcheckpoint.manager.flaws import Flaw
from dcheckpoint.manager.journal import Mark, Step
from dcheckpoint.manager.planning import Plan, Retention
from dcheckpoint.manager.policy import Policy
from dcheckpoint.manager.steps import Run, survey, was_pruned
from dcheckpoint.progress import Progress
from dcheckpoint.storage import Store, removal

Pruned = Callable[[Step, int, float], object]
"""Is told of each step that was removed, its bytes, and the seconds that this took."""


def prune(root: Store, policy: Policy, *, dry_run: bool = False, keep_owed: bool = True) -> Plan:
    """Remove the steps that `policy` does not keep, and the debris of dead saves.

    This is safe beside a running job: it touches no save in flight and, with `keep_owed`, no step that is owed to the
    archive. It first reads all of the newest step and the newest good one, and refuses if either is damaged.
    """
    run = survey(root)
    retention = Retention(policy, journals.read_claim(root, run.journal))
    newest = retention.newest_good(run)
    plan = retention.plan(run, newest, keep_owed=keep_owed)
    # A job resumes from one of these two: from the last if it has no flaw, or is told to accept it.
    for step in dict.fromkeys(filter(None, [*run.lineage[-1:], newest])):
        if plan.removed or (policy != Policy() and Flaw.UNREADABLE in retention.details(run, step).flaws):
            _prove(root, step)
    if not dry_run:
        clear(run, plan)
    return plan


def _prove(root: Store, step: Step) -> None:
    folder = root.child(step.folder)
    try:
        manifest = manifests.read(folder)
        with Progress(f"check step {step.step}", manifest.size) as progress:
            for file in manifest.files:
                check_file(folder, file, manifest.id, progress.add)
    except (DamagedError, NotFoundError) as error:
        if was_pruned(root, step):
            raise NotFoundError(
                f"Nothing was pruned, because a running job removed step {step.step} while it was being checked"
            ) from error
        raise DamagedError(
            f"Nothing was pruned, because step {step.step} is damaged, and a job would fall back on the older ones: "
            f"{error}"
        ) from error


def clear(run: Run, plan: Plan, stop: Callable[[], bool] = lambda: False, pruned: Pruned = lambda *_: None) -> None:
    """Carry out `plan`, or as much of it as is done before `stop` says so."""
    removed, live = set(plan.removed), run.live
    neighbours = set(itertools.pairwise(live))
    left = [step for step in live if step not in removed]
    for at, pair in enumerate(itertools.pairwise(left)):
        if pair not in neighbours:
            sharing.separate(run.root, left[max(at - 3, 0) : at], *pair, stop)
    for step in [*plan.debris, *plan.removed]:
        if stop():
            return
        started = time.perf_counter()
        size = remove(run, step)
        if step in removed:
            pruned(step, size, time.perf_counter() - started)
    journals.erase(run.root, _stale(run, removed.union(plan.debris)))


def remove(run: Run, step: Step) -> int:
    """Remove the step's own files, and give their size. Those that others put in its folder stay."""
    root = run.root
    # The mark goes before the manifest, or a kill between the two would look like damage.
    if step not in run.unfinished:
        journals.erase(root, [Mark.DONE.on(step)])
    removal.remove(root, [manifests.NAME], step.folder)
    entries = root.child(step.folder).list()
    own = [entry for entry in entries if not entry.is_folder and manifests.DATA_FILE.fullmatch(entry.name)]
    removal.remove(root, [entry.name for entry in own], step.folder)
    if len(own) < len(entries):
        journals.write(root, Mark.GONE.on(step))
    removal.tidy(root, step.folder)
    return sum(entry.size for entry in own)


def _stale(run: Run, removed: set[Step]) -> list[str]:
    """The journal's files that say nothing any more, now that `removed` are gone."""
    journal, marks, steps = run.journal, run.journal.marks, run.steps
    if not steps:
        return []
    there = {*steps, *run.unfinished} - removed
    vanished = {step for step in marks[Mark.DONE] - run.folders if step.order < steps[-1].order}
    over = removed.union(run.history)
    stale = {
        Mark.DONE: vanished,
        Mark.BEGUN: marks[Mark.BEGUN] & (over | marks[Mark.GONE]),
        Mark.COPYING: marks[Mark.COPYING] & (over | marks[Mark.GONE]),
        Mark.ARCHIVED: marks[Mark.ARCHIVED] - there,
        Mark.WAIVED: marks[Mark.WAIVED] - there,
        Mark.GONE: marks[Mark.GONE] - run.folders,
    }
    # A step that is not here may be in the archive, or its save may not have made a folder yet.
    metrics = [
        journals.metrics_name(step, revision)
        for step, revisions in journal.metrics.items()
        for revision in revisions
        if revision < max(revisions) or step in removed or step in vanished
    ]
    oldest = min(step.order.epoch for step in there)
    return [
        *(mark.on(step) for mark, marked in stale.items() for step in marked),
        *metrics,
        *(journals.claim_name(epoch) for epoch in journal.claims if epoch < oldest),
        *(line.name for line in journal.lines if line.epoch < oldest),
    ]
