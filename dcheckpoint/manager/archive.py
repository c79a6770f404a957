"""Keeping a second copy of the run, in the background. The archive is a run's root like any other."""

import threading
from collections.abc import Iterable
from dataclasses import replace

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, some
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager import retention
from dcheckpoint.manager.committing import Keeper
from dcheckpoint.manager.crew import Crew
from dcheckpoint.manager.journal import Claim, Line, Mark, Step, SupersededError
from dcheckpoint.manager.policy import Policy
from dcheckpoint.manager.steps import Run, survey
from dcheckpoint.progress import log
from dcheckpoint.ranks import Ranks
from dcheckpoint.storage import Store

_FIRST_PAUSE, _LAST_PAUSE = 0.25, 60.0


class Archiver:
    """A thread on each rank. The first rank's decides what to copy, and only that rank has news of it."""

    def __init__(self, ranks: Ranks, keeper: Keeper, store: Store, policy: Policy) -> None:
        self.store, self._keeper = store, keeper
        self._retention = retention.Retention(policy)
        self._stop, self._wake = threading.Event(), threading.Event()
        self.crew = Crew(ranks, keeper.root, store, self._stop)
        self._asked = self._served = 0
        self._settled: set[Step] = set()
        """Steps not to copy, or not to copy again if the archive's retention has removed them."""
        self._damaged: dict[int, str] = {}
        self._trouble: str | None = None
        keeper.on_commit = self.wake
        work = self._lead if ranks.rank == 0 else self.crew.serve
        self._thread = threading.Thread(target=work, name="dcheckpoint-archive", daemon=True)
        self._thread.start()

    def wake(self, damaged: Iterable[Step] = ()) -> None:
        """Have another look at what is owed, which `damaged` are not."""
        self._settled.update(damaged)
        self._asked += 1
        self._wake.set()

    @property
    def busy(self) -> bool:
        return self._served < self._asked and not self._keeper.veto

    def close(self, patience: float) -> None:
        """A request that hangs is not waited for. Nothing is committed or removed after it."""
        self._stop.set()
        self._wake.set()
        self._thread.join(patience)

    def shortfall(self) -> str | None:
        """What could not be archived, in words."""
        keeper, problems = self._keeper, []
        if self.busy or keeper.veto:
            with keeper.lock:
                owed = [step.step for step in keeper.retention.plan(survey(keeper.root)).owed]
            if owed:
                cause = keeper.veto or self._trouble or "the copy did not end in time"
                which = f"Step {owed[0]} is" if len(owed) == 1 else f"Steps {some(owed, 20)} are"
                problems.append(f"{which} in {keeper.root.url}, but not archived to {self.store.url}: {cause}")
        problems += [f"Step {step} was not archived: {cause}" for step, cause in self._damaged.items()]
        return ". ".join(problems) or None

    def _lead(self) -> None:
        pause = None
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            asked = self._asked
            try:
                while not self._stop.is_set() and self._advance():
                    pause = self._trouble = None
                if self._stop.is_set():
                    return
                self._served, pause, self._trouble = asked, None, None
            except SupersededError as error:
                self._keeper.veto, pause = error, None
            except Exception as error:
                if self._stop.is_set():
                    return
                self._trouble = str(error) if isinstance(error, CheckpointError) else repr(error)
                pause = min(2 * pause, _LAST_PAUSE) if pause else _FIRST_PAUSE
                log.warning("Archiving to %s failed, and will be tried again: %s", self.store.url, self._trouble)
            finally:
                self._keeper.spare = []

    def _advance(self) -> bool:
        """Prune the archive, and copy the newest step that it is owed. Gives whether there was one."""
        keeper, line = self._keeper, self._keeper.line
        there = survey(self.store)
        if self._stop.is_set():
            return False
        if line:
            self._claim(there, line)
        with keeper.lock:
            here = survey(keeper.root)
            if there.epoch > here.epoch:  # this root holds an older part of the run
                return False
            owed = self._reckon(here, there)
            keeper.spare = owed[-1:]
        oldest = min((step.order.epoch for step in [*owed, *there.steps]), default=here.epoch + 1)
        for missing in here.journal.lines - there.journal.lines:
            if oldest <= missing.epoch <= (line.epoch if line else here.epoch):
                journals.write(self.store, missing.name)
        if line:  # a job that has only restored removes nothing
            self._prune(there, line, owed)
        if owed:
            self._send(owed[-1])
        return bool(owed)

    def _claim(self, there: Run, line: Line) -> None:
        unseen = not self._keeper.restored and any(step.order.job != line.job for step in there.history)
        if unseen or there.epoch > line.epoch:
            raise SupersededError(self.store)
        if line not in there.journal.lines or line.epoch not in there.journal.claims:
            journals.take(self.store, line.epoch, Claim(line.job))

    def _reckon(self, here: Run, there: Run) -> list[Step]:
        """What the archive is owed. The root's marks are made to say the same."""
        root, marked = self._keeper.root, here.journal.marks[Mark.ARCHIVED]
        self._settled.intersection_update(here.folders)
        settled = self._settled.union(there.steps)
        owed = [step for step in self._keeper.retention.wanted(here) if step not in settled]
        journals.erase(root, [Mark.ARCHIVED.on(step) for step in owed if step in marked])
        for step in settled.intersection(here.steps) - marked:
            journals.write(root, Mark.ARCHIVED.on(step))
        return owed

    def _prune(self, there: Run, line: Line, owed: list[Step]) -> None:
        caught_up = any(step.order.epoch == line.epoch for step in there.steps)
        try:
            plan = self._retention.plan(there, spare=() if caught_up else there.steps)
            debris = list(there.unfinished.difference(owed))
            retention.clear(there, replace(plan, debris=debris), self._stop.is_set)
        except CheckpointError as error:
            log.warning("Old steps stay in %s for now: %s", self.store.url, error)

    def _send(self, step: Step) -> None:
        root = self._keeper.root
        source, target = root.child(step.folder), self.store.child(step.folder)
        try:
            data = source.read(manifests.NAME, manifests.SIZE_LIMIT)
            manifest = manifests.decode(data, source.where(manifests.NAME))
            journals.write(self.store, Mark.COPYING.on(step))
            target.tidy()
            self.crew.copy(step.folder, manifest)
        except (DamagedError, NotFoundError) as error:
            if step in survey(root).steps:
                self._damaged[step.step] = str(error)
                log.error("Step %d cannot be archived: %s", step.step, error)
        else:
            retention.check_sizes(target, manifest)
            if self._stop.is_set():
                return
            target.put(manifests.NAME, data)
            journals.write(self.store, Mark.DONE.on(step))
            self._damaged.pop(step.step, None)
            log.info("Archived step %d to %s", step.step, target.url)
        self._settled.add(step)
        journals.write(root, Mark.ARCHIVED.on(step))
