"""Deciding which steps of a root may go. `retention.py` carries that out.

The rules only propose. A step goes only if another one that stays is *proven* sound and is at least as good: the
job has just written it, or every byte of it has just been checked. So NaN, damage and empty saves never push out the
last good step, whatever the rules say.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from dcheckpoint.errors import DamagedError, NotFoundError
from dcheckpoint.manager import steps as listing
from dcheckpoint.manager.flaws import Flaw
from dcheckpoint.manager.journal import Claim, Mark, Order, Step
from dcheckpoint.manager.policy import Policy
from dcheckpoint.manager.steps import Details, Run
from dcheckpoint.storage import removal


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
    """One root's rules, and the claim that says what its archive is owed.

    It reads a step's manifest once, and only if a rule needs it.
    """

    policy: Policy
    claim: Claim | None = None
    _details: dict[Step, tuple[int, Details]] = field(default_factory=dict)

    def learn(self, step: Step, details: Details) -> None:
        """Take the details of a step that is being saved, which need not be read then."""
        self._details[step] = 0, details

    def details(self, run: Run, step: Step) -> Details:
        if step not in self._details:
            try:
                self.learn(step, listing.details(run.root, step))
            except (DamagedError, NotFoundError) as error:
                return Details(0, {}, {Flaw.UNREADABLE: str(error)})
        known, found = self._details[step]
        if (revision := run.journal.revision(step)) > known:
            found = listing.amended(run.root, step, revision, found)
            self._details[step] = revision, found
        return found

    def metric_names(self, run: Run, steps: list[Step]) -> set[str]:
        """The names of the metrics that any of `steps` has."""
        return {name for step in steps for name in self.details(run, step).metrics}

    def newest_good(self, run: Run) -> Step | None:
        """The newest step that has no flaw, or if each has some, the newest of the least flawed."""
        chosen, least = None, None
        for step in reversed(run.lineage):
            flaw = self.details(run, step).flaw
            if least is None or flaw < least:
                chosen, least = step, flaw
            if not flaw:
                break
        return chosen

    def wanted(self, run: Run) -> list[Step]:
        """The steps of `run` that its archive should have, in commit order."""
        claim = self.claim
        if claim is None or claim.archive_policy is None:
            return []
        if claim.owed_until is not None:
            run = replace(run, history=[step for step in run.history if step.step <= claim.owed_until])
        chosen = {*self._select(run, claim.archive_policy, run.live), self.newest_good(run)}
        return [step for step in run.steps if step in chosen]

    def owed(self, run: Run) -> list[Step]:
        """Those of the wanted steps that the archive has yet to get."""
        settled = run.journal.marks[Mark.ARCHIVED] | run.journal.marks[Mark.WAIVED]
        return [step for step in self.wanted(run) if step not in settled]

    def plan(self, run: Run, proven: Step | None, spare: Collection[Step] = (), keep_owed: bool = True) -> Plan:
        """What stays and what goes, if `proven` is known to be sound. The steps in `spare` stay in any case.

        An abandoned step takes no live step's place, and stays while the policy would have kept it.
        """
        steps, live, owed = run.steps, run.live, self.owed(run)
        self._details = {step: found for step, found in self._details.items() if step in run.folders}
        named = set(({step.step: step for step in steps} | {step.step: step for step in live}).values())
        kept = {*spare, *(owed if keep_owed else ()), *self._select(run, self.policy, live)}
        kept.update(self._select(run, self.policy, [step for step in steps if step in named]))
        removed = self._safe_to_remove(run, [step for step in steps if step not in kept], proven)
        gone = set(removed)
        return Plan([s for s in steps if s not in gone], removed, [s for s in owed if s not in gone], dead(run))

    def _safe_to_remove(self, run: Run, unwanted: list[Step], proven: Step | None) -> list[Step]:
        """The check that every removal of a step passes."""
        if not unwanted or proven not in run.lineage:
            return []
        assert proven is not None
        flaw, pillars = self.details(run, proven).flaw, (proven, self.newest_good(run))
        return [
            step
            for step in unwanted
            if step not in pillars
            and (not flaw or flaw <= self.details(run, step).flaw)
            and not removal.leads_outside(run.root, step.folder)
        ]

    def _select(self, run: Run, policy: Policy, steps: list[Step]) -> set[Step]:
        """The steps that `policy` keeps."""
        best = policy.keep_best
        found = {step: self.details(run, step) for step in steps} if best else {}
        positions = policy.kept([(step.step, found[step].metrics if best else {}) for step in steps])
        chosen = {steps[at] for at in positions}
        if best and steps:
            given = self.metric_names(run, steps)
            least = min(details.flaw for details in found.values())
            # A step whose weights hold NaN may have the lowest loss, so the best of the good ones stay as well.
            good = [step for step in steps if found[step].flaw == least]
            # While no step has the metric, its name may be mistyped, and any of theirs may be the one meant.
            for metric in {best.metric} & given or given:
                ranked = replace(best, metric=metric).among([found[step].metrics for step in good])
                chosen.update(good[at] for at in ranked)
        return chosen


def dead(run: Run, horizon: Order | None = None) -> list[Step]:
    """The unfinished saves before `horizon`. By default, those that a later commit or a later job's claim has ended."""
    horizon = horizon or max([Order(run.epoch, 0, ""), *(step.order for step in run.history[-1:])])
    saves = run.unfinished - run.journal.marks[Mark.COPYING]
    over = (step for step in saves if step.order < horizon and not removal.leads_outside(run.root, step.folder))
    return sorted(over, key=lambda step: step.order)
