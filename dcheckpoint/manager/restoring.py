"""Loading the step that a job resumes from, on all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from dcheckpoint.errors import DamagedError, MismatchError, NotFoundError
from dcheckpoint.loading import Attempts, LoadReport
from dcheckpoint.manager.events import Tier
from dcheckpoint.manager.resuming import Choice, Search
from dcheckpoint.progress import log
from dcheckpoint.ranks import Ranks
from dcheckpoint.storage import Store

_TIERS: tuple[Tier, Tier] = ("root", "archive")


@dataclass(frozen=True)
class RestoreReport:
    step: int | None
    """None if nothing was ever committed."""
    path: str | None
    load: LoadReport | None
    skipped: dict[int, str]
    """What is wrong with each step that was passed over, or with one of its copies."""
    tier: Tier | None = None
    """Where the step was read from."""


def restore(
    ranks: Ranks, places: Sequence[Store], number: int | None, attempts: Attempts
) -> tuple[Choice, RestoreReport]:
    """Load the newest good step, or step `number`, from the first of `places` where it is sound."""
    search = Search(places, number)
    failed: list[tuple[Choice, str]] = []
    told: dict[int, str] = {}

    def choose(_: object) -> Choice:
        while failed:
            choice, fault = failed.pop()
            assert choice.step
            search.reject(choice.step, choice.place, fault)
        choice = search.next()
        for step, fault in choice.skipped.items():
            if told.get(step) != fault:
                log.warning("Passing over step %d, which %s", step, fault)
        if choice.step and choice.nan and number is None:
            log.warning("Step %d %s, and no kept step is free of NaN", choice.step.step, choice.nan)
        told.update(choice.skipped)
        return choice

    label = f"restore {'the newest step' if number is None else f'step {number}'} of {places[0].url}"
    while True:
        with ranks.begin(label) as operation:
            choice = operation.agree(None, choose, (None, Choice), last=True)
        if choice.step is None:
            return choice, RestoreReport(None, None, None, {})
        folder = places[choice.place].child(choice.step.folder)
        try:
            loaded = attempts.load(folder, last=number is not None and choice.place == len(places) - 1)
            return choice, RestoreReport(choice.step.step, folder.url, loaded, choice.skipped, _TIERS[choice.place])
        except (DamagedError, NotFoundError) as error:
            failed[:] = [(choice, str(error))]  # the error itself would keep the attempt's tensors alive
        except MismatchError as error:
            if choice.advice:
                raise MismatchError(f"{error}. {choice.advice}") from error
            raise
