"""Finding the step to resume from, and loading it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, StorageError, some
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.manager.journal import Step
from dcheckpoint.manager.steps import Run, find, survey, trace
from dcheckpoint.progress import log
from dcheckpoint.ranks import Ranks
from dcheckpoint.storage import Store

if TYPE_CHECKING:
    from dcheckpoint.loading import LoadReport


@dataclass(frozen=True)
class RestoreReport:
    step: int | None
    """None if nothing was ever committed."""
    path: str | None
    load: "LoadReport | None"
    skipped: dict[int, str]
    """What is wrong with each step that was passed over, or with one of its copies."""


@dataclass(frozen=True)
class Choice:
    """The first rank's word on what to load next."""

    epoch: int
    """The highest that any job has used."""
    step: Step | None = None
    place: int = 0
    """0 for the root, 1 for the archive."""
    damaged: list[Step] = field(default_factory=list)
    """The steps whose copy in the root is damaged."""
    skipped: dict[int, str] = field(default_factory=dict)


def restore(
    ranks: Ranks, places: Sequence[Store], number: int | None, load: Callable[[Store], "LoadReport"]
) -> tuple[Choice, RestoreReport]:
    """Load the newest sound step, or step `number`, from the first of `places` where it is sound."""
    faults: dict[tuple[Step, int], str] = {}
    label = f"restore {'the newest step' if number is None else f'step {number}'} of {places[0].url}"
    while True:
        with ranks.begin(label) as operation:
            choice = operation.agree(None, lambda _: _choose(places, number, faults), (None, Choice), last=True)
        if choice.step is None:
            return choice, RestoreReport(None, None, None, {})
        folder = places[choice.place].child(choice.step.folder)
        try:
            return choice, RestoreReport(choice.step.step, folder.url, load(folder), choice.skipped)
        except (DamagedError, NotFoundError) as error:
            if ranks.rank == 0:
                _note(faults, choice.step, choice.place, str(error))


def _choose(places: Sequence[Store], number: int | None, faults: dict[tuple[Step, int], str]) -> Choice:
    # Listed anew each time: what looked like damage may have been a running job's retention.
    runs = [survey(places[0]), *map(_survey_archive, places[1:])]
    epoch = max(run.epoch for run in runs)
    held = [set(run.history) for run in runs]
    history = trace(set().union(*held), [line for run in runs for line in run.journal.lines])
    if number is None:
        if not history:
            _refuse_checkpoint(places[0])
            return Choice(epoch)
        candidates = [step for step in reversed(history) if not step.abandoned]
    else:
        there = [step for step in history if any(step in run.folders for run in runs)]
        if (found := find(there, number)) is None:
            numbers = list(dict.fromkeys(step.step for step in reversed(there)))
            raise NotFoundError(f"{places[0].url} has no step {number}. It has: {some(numbers, 10) or 'none'}")
        candidates = [found]
    for step in candidates:
        for place, store in enumerate(places):
            if step not in held[place] or (step, place) in faults:
                continue
            if store.child(step.folder).stat(manifests.NAME):
                damaged = [step for step, place in faults if place == 0]
                return Choice(epoch, step, place, damaged, _by_step(faults))
            _note(faults, step, place, f"{store.child(step.folder).where(manifests.NAME)} is missing")
    problems = some([f"step {step}: {fault}" for step, fault in _by_step(faults).items()], 3)
    if number is not None:
        raise DamagedError(f"Cannot restore {problems}")
    raise DamagedError(
        f"{places[0].url} has no sound step left ({problems}). To start again from nothing, use another root"
    )


def _refuse_checkpoint(root: Store) -> None:
    """Whoever gives a step's folder for the root means to resume from it, not to start from nothing."""
    try:
        manifests.read(root)
    except (NotFoundError, DamagedError):
        return
    raise CheckpointError(
        f"{root.url} is one checkpoint, not the root of a run. Give the manager the run's root and restore(step=...), "
        "or a new root after load(state, path)"
    )


def _survey_archive(archive: Store) -> Run:
    try:
        return survey(archive)
    except StorageError as error:
        raise StorageError(
            f"The archive may hold newer steps than the root, and cannot be listed: {error}. "
            "Try again later, or leave out archive= to go on from the root alone"
        ) from error


def _note(faults: dict[tuple[Step, int], str], step: Step, place: int, fault: str) -> None:
    faults[step, place] = fault
    log.warning("Passing over step %d, which is damaged: %s", step.step, fault)


def _by_step(faults: dict[tuple[Step, int], str]) -> dict[int, str]:
    grouped: dict[int, list[str]] = {}
    for (step, _), fault in faults.items():
        grouped.setdefault(step.step, []).append(fault)
    return {step: "; ".join(texts) for step, texts in grouped.items()}
