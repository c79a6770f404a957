"""Removing old steps and debris. A kill at any point leaves every step either whole or not committed."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from dcheckpoint.errors import DamagedError, NotFoundError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager import sharing
from dcheckpoint.manager.journal import Mark, Order, Step
from dcheckpoint.manager.policy import Best, Metrics, Policy
from dcheckpoint.manager.steps import Run, metrics_of, survey
from dcheckpoint.storage import Store

__all__ = ["Best", "Plan", "Policy", "Retention", "check_sizes", "clear", "dead", "prune", "remove"]


@dataclass(frozen=True)
class Plan:
    kept: list[Step]
    removed: list[Step]
    owed: list[Step]
    """Those of `kept` that the archive does not have yet."""
    debris: list[Step]
    """The folders of saves that died."""


@dataclass
class Retention:
    """One root's rules. It reads a step's metrics once, and only if a rule needs them."""

    policy: Policy
    archive_policy: Policy | None = None
    metrics: dict[Step, Metrics] = field(default_factory=dict)

    def select(self, root: Store, policy: Policy, steps: list[Step]) -> list[Step]:
        if policy.keep_best:
            self.metrics.update({step: metrics_of(root, step) for step in steps if step not in self.metrics})
        return [steps[at] for at in sorted(policy.kept([(s.step, self.metrics.get(s, {})) for s in steps]))]

    def wanted(self, run: Run) -> list[Step]:
        """The steps of `run` that the archive's own retention would keep."""
        live = [step for step in run.steps if not step.abandoned]
        return self.select(run.root, self.archive_policy, live) if self.archive_policy else []

    def plan(self, run: Run, spare: Collection[Step] = ()) -> Plan:
        """An abandoned step takes no live step's place, and stays while the policy would have kept it."""
        steps = run.steps
        self.metrics = {step: metrics for step, metrics in self.metrics.items() if step in run.folders}
        live = [step for step in steps if not step.abandoned]
        named = set(({step.step: step for step in steps} | {step.step: step for step in live}).values())
        owed = [step for step in self.wanted(run) if step not in run.journal.marks[Mark.ARCHIVED]]
        kept = {*owed, *spare, *self.select(run.root, self.policy, live)}
        kept.update(self.select(run.root, self.policy, [step for step in steps if step in named]))
        return Plan([s for s in steps if s in kept], [s for s in steps if s not in kept], owed, dead(run))


def prune(root: Store, policy: Policy, *, dry_run: bool = False) -> Plan:
    """Remove the steps that `policy` does not keep, and the debris of dead saves.

    This is safe beside a running job: it touches no save in flight and no step that is owed to the
    archive. It refuses if the newest step lacks a file, since the older ones are then all there is.
    """
    run = survey(root)
    claim = journals.read_claim(root, run.journal)
    plan = Retention(policy, claim.archive_policy if claim else None).plan(run)
    if plan.removed:
        newest = next((step for step in reversed(plan.kept) if not step.abandoned), plan.kept[-1])
        _check_whole(root.child(newest.folder))
    if not dry_run:
        clear(run, plan)
    return plan


def dead(run: Run) -> list[Step]:
    """The saves that can no longer commit: a later one has, or a later job has claimed the root."""
    horizon = max([Order(run.epoch, 0, ""), *(step.order for step in run.history[-1:])])
    saves = run.unfinished - run.journal.marks[Mark.COPYING]
    return sorted((step for step in saves if step.order < horizon), key=lambda step: step.order)


def clear(run: Run, plan: Plan, stop: Callable[[], bool] = lambda: False) -> None:
    """Carry out `plan`, or as much of it as is done before `stop` says so."""
    removed = set(plan.removed)
    live = [step for step in run.steps if not step.abandoned]
    neighbours = set(itertools.pairwise(live))
    left = [step for step in live if step not in removed]
    for at, pair in enumerate(itertools.pairwise(left)):
        if pair not in neighbours:
            sharing.separate(run.root, left[:at], *pair, stop)
    for step in [*plan.debris, *plan.removed]:
        if stop():
            return
        remove(run, step)
    journals.erase(run.root, _stale(run, removed.union(plan.debris)))


def remove(run: Run, step: Step) -> None:
    """Remove the step's own files. Those that others put in its folder stay."""
    folder = run.root.child(step.folder)
    # The mark goes before the manifest, or a kill between the two would look like damage.
    if step not in run.unfinished:
        journals.erase(run.root, [Mark.DONE.on(step)])
    folder.delete([manifests.NAME])
    names = [entry.name for entry in folder.list(recursive=True)]
    own = [name for name in names if manifests.DATA_FILE.fullmatch(name)]
    folder.delete(own)
    folder.tidy()
    if len(own) < len(names):
        journals.write(run.root, Mark.GONE.on(step))


def _stale(run: Run, removed: set[Step]) -> list[str]:
    """The journal's files that say nothing any more, now that `removed` are gone."""
    marks, steps = run.journal.marks, run.steps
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
        Mark.GONE: marks[Mark.GONE] - run.folders,
    }
    oldest = min(step.order.epoch for step in there)
    return [
        *(mark.on(step) for mark, marked in stale.items() for step in marked),
        *(journals.claim_name(epoch) for epoch in run.journal.claims if epoch < oldest),
        *(line.name for line in run.journal.lines if line.epoch < oldest),
    ]


def _check_whole(folder: Store) -> None:
    try:
        check_sizes(folder, manifests.read(folder))
    except (DamagedError, NotFoundError) as error:
        raise DamagedError(f"Nothing was pruned, because the newest step is damaged: {error}") from error


def check_sizes(folder: Store, manifest: manifests.Manifest) -> None:
    """Raise `DamagedError` unless `folder` holds each of the manifest's files, at its size."""
    sizes = {entry.name: entry.size for entry in folder.list()}
    for file in manifest.files:
        if sizes.get(name := file.name(manifest.id)) != file.size:
            raise DamagedError(f"{folder.where(name)} is missing, or does not have {file.size} bytes")
