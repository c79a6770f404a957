"""Which step a job resumes from. Nothing here writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dcheckpoint.errors import DamagedError, NotFoundError, StorageError, some
from dcheckpoint.manager import foreign
from dcheckpoint.manager.flaws import PASSED_OVER, Flaw
from dcheckpoint.manager.journal import Step
from dcheckpoint.manager.steps import Details, Run, details, find, survey, trace, was_pruned
from dcheckpoint.storage import Store

Copy = tuple[Step, int]
"""A step in one place: 0 for the root, 1 for the archive."""

_MOST_PRUNED = 3
"""How many steps a running job may prune under a reader before that gives up."""


@dataclass(frozen=True)
class Choice:
    """What to load next."""

    epoch: int
    """The highest that any job has used."""
    step: Step | None = None
    """None for a new run."""
    place: int = 0
    size: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    revision: int = 0
    """The number of the journal's file that has those metrics, or 0."""
    damaged: list[Step] = field(default_factory=list)
    """The steps whose copy in the root is damaged."""
    skipped: dict[int, str] = field(default_factory=dict)
    """What is wrong with each step that was passed over, or with one of its copies."""
    nan: str = ""
    """Says where this step has NaN, if it has."""
    advice: str = ""
    """What to do if this step does not fit the state."""
    run: str | None = None
    """The run's id, if there is an archive and either place has one."""


class _PrunedError(Exception):
    """The listing is out of date."""


class Search:
    """Offers the steps of `places` from the newest on, or only step `number`, until one is found to be sound."""

    def __init__(self, places: Sequence[Store], number: int | None) -> None:
        self._places, self._number = places, number
        self._damaged: dict[Copy, str] = {}
        self._pruned: list[int] = []

    def next(self) -> Choice:
        """The best step that has not been rejected. Raises if the run has steps, but none is left."""
        while True:
            try:
                return self._choose(self._survey())
            except _PrunedError:
                continue

    def reject(self, step: Step, place: int, fault: str) -> None:
        """Note that a step could not be read. If a running job has pruned it, that is no damage."""
        store = self._places[place]
        if not was_pruned(store, step):
            self._damaged[step, place] = fault
            return
        self._pruned.append(step.step)
        if len(self._pruned) == _MOST_PRUNED:
            raise NotFoundError(
                f"A running job prunes the steps of {store.url} faster than this one reads them: it removed steps "
                f"{some(self._pruned)} in turn. Give that job a larger keep_last, or restore a step that it keeps"
            )

    def _survey(self) -> list[Run]:
        foreign.refuse_dangling(self._places[0])
        runs = [survey(self._places[0])]
        if runs[0].epoch and not runs[0].history:  # the two listings may have missed a running job's only step
            runs = [survey(self._places[0])]
        for archive in self._places[1:]:
            try:
                foreign.refuse_dangling(archive)
                runs.append(survey(archive))
            except StorageError as error:
                raise StorageError(
                    f"The archive may hold newer steps than the root, and cannot be listed: {error}. "
                    "Try again later, or leave out archive= to go on from the root alone"
                ) from error
        return runs

    def _choose(self, runs: list[Run]) -> Choice:
        root, epoch = self._places[0], max(run.epoch for run in runs)
        history = trace({s for run in runs for s in run.history}, [line for run in runs for line in run.journal.lines])
        if not history:
            foreign.refuse_file(root)
            for store in self._places:
                foreign.refuse_other_checkpoints(store)
            if self._number is None:
                return Choice(epoch)
        run_id = foreign.common_run(runs[0], runs[1], self._number is None) if len(runs) > 1 else None
        if self._number is None:
            steps = [step for step in reversed(history) if not step.abandoned or step.replaced]
        else:
            there = [step for step in history if any(step in run.folders for run in runs)]
            if (found := find(there, self._number)) is None:
                numbers = list(dict.fromkeys(step.step for step in reversed(there)))
                raise NotFoundError(f"{root.url} has no step {self._number}. It has: {some(numbers, 10) or 'none'}")
            steps = [found]
        chosen, skipped = self._first_fit(runs, steps)
        if chosen is None:
            problems = some([f"step {step} {fault}" for step, fault in skipped.items()], 3)
            if self._number is not None:
                raise DamagedError(f"Cannot restore from {root.url}: {problems}")
            raise DamagedError(
                f"{root.url} has no sound step left ({problems}). restore(step=...) loads a step that is only "
                "flawed. To start again from nothing, use another root"
            )
        (step, place), found_details = chosen
        return Choice(
            epoch=epoch,
            step=step,
            place=place,
            size=found_details.size,
            metrics=dict(found_details.metrics),
            revision=runs[place].journal.revision(step),
            damaged=[step for step, place in self._damaged if place == 0],
            skipped=skipped,
            advice=self._advice(runs, steps) if Flaw.DIVERGED in found_details.flaws else "",
            nan=found_details.flaws.get(Flaw.NAN, ""),
            run=run_id,
        )

    def _first_fit(self, runs: list[Run], steps: list[Step]) -> tuple[tuple[Copy, Details] | None, dict[int, str]]:
        """Find the first of `steps` that is sound and as free of flaws as any, and say why the others will not do."""
        seen: dict[Copy, Details] = {}
        chosen, least = None, Flaw.UNREADABLE
        for copy, found in self._copies(runs, steps):
            seen[copy] = found
            flaw = found.flaw & PASSED_OVER
            if flaw < least:  # even of a damaged step: it shows that the flaw is not the run's normal state
                chosen, least = None, flaw
            if chosen is None and flaw == least and copy not in self._damaged:
                chosen = copy
                if not flaw:
                    break
        passed = set(steps[: steps.index(chosen[0]) + 1] if chosen else steps)
        faults = {copy: f"is damaged: {fault}" for copy, fault in self._damaged.items() if copy[0] in passed}
        for copy, found in seen.items():
            if copy[0] in passed and found.flaw & PASSED_OVER > least:
                faults[copy] = " and ".join(found.flaws.values())
        skipped: dict[int, dict[str, None]] = {}
        for (step, _), fault in sorted(faults.items(), key=lambda item: item[0][0].order, reverse=True):
            skipped.setdefault(step.step, {})[fault] = None
        return (chosen, seen[chosen]) if chosen else None, {step: "; ".join(texts) for step, texts in skipped.items()}

    def _copies(self, runs: list[Run], steps: list[Step]) -> Iterator[tuple[Copy, Details]]:
        """Each copy of `steps` whose manifest can be read, the root's before the archive's."""
        held, suspects = [set(run.history) for run in runs], list[str]()
        for step in steps:
            for place, run in enumerate(runs):
                if step not in held[place]:
                    continue
                try:
                    found = details(run.root, step, run.journal.revision(step))
                    if found.nan is None and (nan := _holding_nan(run.root.child(step.folder), suspects)):
                        found.flaws[Flaw.NAN] = f"has NaN in {nan}"
                    suspects = found.nan or suspects
                    yield (step, place), found
                except (DamagedError, NotFoundError) as error:
                    self.reject(step, place, str(error))
                    if (step, place) not in self._damaged:
                        raise _PrunedError from None

    def _advice(self, runs: list[Run], steps: list[Step]) -> str:
        good = next((copy[0] for copy, found in self._copies(runs, steps) if not found.flaw), None)
        return f"The newest step in which the ranks agreed is {good.step}: restore(step={good.step})" if good else ""


def _holding_nan(folder: Store, suspects: list[str]) -> str | None:
    """One of the tensors `suspects` that holds NaN in a step which was not checked when it was saved.

    If a newer step's NaN has always been there, as in padding, going back to this step would only lose work.
    """
    if not suspects:
        return None
    from dcheckpoint.weights.verify import holds_nan  # this brings torch

    return next((name for name in suspects if holds_nan(folder, name)), None)
