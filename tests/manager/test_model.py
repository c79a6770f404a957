"""The manager under months of use, beside a model that knows each commit's parent and nothing of the journal."""

import contextlib
import math
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import dcheckpoint as dc
from dcheckpoint.cli import main
from dcheckpoint.errors import StorageError
from tests.manager.runs import blocked, contents, damage, model_at, resumed

LOSSES = st.integers(0, 9)
RULES = st.fixed_dictionaries(
    {"keep_last": st.sampled_from([1, 1, 2, 3])},
    optional={"keep_every": st.sampled_from([4, 10]), "keep_best": st.just(("loss", "min"))},
)
ARCHIVES = st.sampled_from([None, None, "all", "all", "last"])
RARELY = st.sampled_from([False, False, True])


@dataclass(eq=False)
class Commit:
    step: int
    value: float
    loss: int | None
    folder: Path
    parent: "Commit | None"
    damaged: bool = False
    linked: bool = False

    @property
    def is_there(self):
        return (self.folder / "manifest.json").exists()

    @property
    def is_good(self):
        return self.is_there and not self.damaged and not math.isnan(self.value)


def ancestry(commit):
    """Oldest first."""
    return [*ancestry(commit.parent), commit] if commit else []


def promised(commits, keep_last, keep_every=None, keep_best=None):
    """What the documented rules keep of these commits."""
    kept = set(commits[-keep_last:])
    for multiple in range(keep_every, commits[-1].step + 1, keep_every) if keep_every else ():
        kept.update([commit for commit in commits if multiple <= commit.step < multiple + keep_every][:1])
    if keep_best:
        rated = [commit for commit in reversed(commits) if commit.loss is not None and not commit.damaged]
        for among in (rated, [commit for commit in rated if commit.is_good]):
            kept.update(sorted(among, key=lambda commit: commit.loss)[:1])
    return kept


class Months(RuleBasedStateMachine):
    @initialize(rules=RULES, archive=ARCHIVES)
    def begin(self, rules, archive):
        self.home = Path(tempfile.mkdtemp())
        self.root, self.far, self.outside = (self.home / name for name in ("run", "far", "outside"))
        self.outside.mkdir()
        self.outside_files, self.strays = {}, []
        self.outage, self.is_down = contextlib.ExitStack(), False
        self.newest = self.base = self.manager = None
        self.owed, self.saves, self.ever_archived = set(), 0, False
        self.open(rules, archive)
        assert self.manager.restore(model_at(-1)) is None
        self.commit(1, False, None)

    def teardown(self):
        if hasattr(self, "home"):
            self.close()
            self.outage.close()
            shutil.rmtree(self.home)

    def open(self, rules, archive):
        self.rules, self.archive, self.has_saved = rules, archive, False
        options = {"archive": self.far, "archive_keep_last": 1 if archive == "last" else None} if archive else {}
        self.manager = dc.CheckpointManager(
            self.root, every=None, timeout=0.1 if self.is_down else 60, **rules, **options
        )
        self.is_patient, self.ever_archived = not self.is_down, self.ever_archived or archive is not None

    def close(self):
        if self.is_down and self.is_patient:  # or this job would wait a minute for the archive
            self.outage.close()
            self.is_down = False
        with contextlib.suppress(StorageError):  # the archive is down, or a step is too damaged for it
            self.manager.close()
            if self.archive and self.has_saved:
                assert resumed(self.far) == (self.newest_sound_anywhere.step, self.newest_sound_anywhere.value)

    @property
    def live(self):
        """The newest commit's ancestors, less those whose step was saved again."""
        return list({commit.step: commit for commit in ancestry(self.newest)}.values())

    @property
    def good(self):
        return [commit for commit in ancestry(self.newest) if commit.is_good]

    @property
    def newest_sound_anywhere(self):
        found = [c for c in ancestry(self.newest) if c.is_good or (self.is_archived(c) and not math.isnan(c.value))]
        return found[-1]

    def is_archived(self, commit):
        places = (self.far, Path(f"{self.far}.aside"))
        return any((place / commit.folder.name / "manifest.json").exists() for place in places)

    def commit(self, step, nan, loss):
        self.saves, self.has_saved = self.saves + 1, True
        value = math.nan if nan else float(self.saves)
        before = {commit for commit in ancestry(self.base) if commit.is_there}
        good = [commit for commit in ancestry(self.base) if commit.is_good]
        self.manager.save(step, model_at(value), None if loss is None else {"loss": loss}, force=True)
        self.manager.wait()
        if loss is None and self.base and self.base.step == step:
            loss = self.base.loss
        self.newest = self.base = Commit(step, value, loss, Path(self.manager.path(step)), self.base)
        if self.archive == "last":
            self.owed.clear()
        if self.archive:
            self.owed.add(self.newest)
        wanted = promised([c for c in self.live if c in before or c is self.newest], **self.rules)
        assert all(commit.is_there for commit in wanted)
        assert all(commit.is_there for commit in good[-1:]) or not nan
        if not nan and not self.ever_archived:
            # A damaged step may still hold its place by the rules, and a linked one is not the manager's to remove.
            assert {c for c in self.live if c.is_there and not (c.linked or c.damaged)} <= wanted

    @rule(gap=st.sampled_from([1, 1, 2, 3]), nan=RARELY, loss=st.none() | LOSSES)
    def save(self, gap, nan, loss):
        self.commit(self.base.step + gap, nan, loss)

    @rule(nan=RARELY, loss=st.none() | LOSSES)
    def save_again(self, nan, loss):
        self.commit(self.base.step, nan, loss)

    @rule(loss=LOSSES)
    def report_a_metric_later(self, loss):
        if not self.base.is_there or self.base.damaged:
            return
        assert not self.manager.save(self.base.step, model_at(0), {"loss": loss})
        self.base.loss = loss

    @rule(back=st.integers(0, 2), harm=st.sampled_from(["bit", "file", "manifest"]))
    def damage(self, back, harm):
        if self.archive:  # what has been archived is pruned at the close, and the harm is to come after that
            self.restart(self.rules, self.archive, None)
        commit = self.good[-1 - back % len(self.good)]
        if commit.linked or len(self.good) == 1 or self.base is not self.newest:
            return
        commit.damaged = True
        if harm == "bit":
            damage(commit.folder)
        elif harm == "file":
            next(commit.folder.glob("model-*")).unlink()
        else:
            (commit.folder / "manifest.json").write_text("{")

    @rule(rules=RULES, archive=ARCHIVES, back=st.sampled_from([None, None, 1, 2]))
    def restart(self, rules, archive, back):
        self.close()
        self.open(rules, archive)
        state, choices = model_at(-1), [commit for commit in self.live if commit.is_good]
        if back and choices:
            self.base = choices[max(len(choices) - 1 - back, 0)]
            self.manager.restore(state, self.base.step)
        else:
            self.base = self.newest_sound_anywhere if archive and not self.is_down else self.good[-1]
            self.manager.restore(state)
        assert (self.manager.report.step, state["model"].weight[0].item()) == (self.base.step, self.base.value)

    @rule()
    def start_or_end_an_outage(self):
        if self.is_down:
            self.outage.close()
        else:
            self.close()
            self.outage.enter_context(blocked(self.far))
        self.is_down = not self.is_down
        if self.is_down:
            self.restart(self.rules, self.archive, None)

    @rule(back=st.integers(0, 2))
    def move_a_step_away_and_link_it(self, back):
        commit = self.good[-1 - back % len(self.good)]
        if not commit.linked and not self.archive:
            commit.folder.symlink_to(commit.folder.rename(self.outside / commit.folder.name))
            commit.linked, self.outside_files = True, contents(self.outside)

    @rule(place=st.sampled_from(["root", "journal", "step"]), name=st.sampled_from(["notes.txt", "eval/scores.json"]))
    def leave_a_file(self, place, name):
        if place != "step" or not self.good[-1].linked:
            file = {"root": self.root, "journal": self.root / "journal", "step": self.good[-1].folder}[place] / name
            file.parent.mkdir(exist_ok=True)
            file.write_text("mine")
            self.strays.append(file)

    @rule(rules=RULES)
    def prune(self, rules):
        if self.base is not self.newest:  # it could take the step that the open job has rolled back to
            return
        words = ["prune", str(self.root), "--keep-last", str(rules["keep_last"])]
        words += ["--keep-every", str(rules["keep_every"])] if "keep_every" in rules else []
        words += ["--keep-best", "loss:min"] if "keep_best" in rules else []
        wanted = promised([commit for commit in self.live if commit.is_there], **rules) | {self.good[-1]}
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0 or "is damaged" in result.stderr or "no step has the metric" in result.stderr
        assert all(commit.is_there for commit in wanted)

    @invariant()
    def the_newest_good_step_restores(self):
        assert resumed(self.root) == (self.good[-1].step, self.good[-1].value)

    @invariant()
    def nothing_else_has_changed(self):
        assert contents(self.outside) == self.outside_files
        assert all(file.read_text() == "mine" for file in self.strays)

    @invariant()
    def what_the_archive_is_owed_is_somewhere(self):
        for commit in self.owed.intersection(self.live):
            assert commit.is_there or commit.damaged or self.is_archived(commit)


TestMonths = Months.TestCase
TestMonths.settings = settings(
    max_examples=60, stateful_step_count=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
