"""`ls` and `prune`, and which step a run's root stands for. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dcheckpoint.cli.output import counted, table
from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, StorageError, some
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.manager import retention, steps
from dcheckpoint.manager.flaws import Flaw
from dcheckpoint.manager.journal import Mark, Step
from dcheckpoint.manager.planning import Retention
from dcheckpoint.manager.policy import Policy
from dcheckpoint.manager.resuming import Search
from dcheckpoint.progress import log
from dcheckpoint.sizes import format_size
from dcheckpoint.storage import Store, open_store
from dcheckpoint.storage.location import locate
from dcheckpoint.threads import run_all

Report = dict[str, Any]

_FLAWS = {Flaw.DIVERGED: "diverged", Flaw.NAN: "NaN", Flaw.EMPTY: "empty"}


def resolve(path: str, step: int | None, options: Mapping[str, Any]) -> Store:
    """`path`, or if that is a run's root, the folder of `step` or else of the step that a job would resume.

    Each newer step that is passed over gets a warning.
    """
    store, skipped = find_step(path, step, options)
    for problem in skipped:
        log.warning("passing over %s", problem)
    return store


def find_step(path: str, step: int | None, options: Mapping[str, Any]) -> tuple[Store, list[str]]:
    """What `resolve` gives, and what is wrong with each newer step."""
    store = open_store(path, options)
    run = steps.survey(store)
    if not run.epoch:
        if step is not None:
            raise CheckpointError(f"{store.url} is not the root of a run, so it has no step {step}")
        return store, []
    if not run.steps:
        lost = f"has lost step {run.history[-1].step}, and has no other" if run.history else "has no finished step"
        archive = steps.archive_of(store)
        raise NotFoundError(f"the run {store.url} {lost}" + (f": try its archive, {archive}" if archive else ""))
    if step is None:
        choice = Search([store], None).next()
        assert choice.step
        if choice.nan:
            log.warning("step %d %s, and no kept step is free of NaN", choice.step.step, choice.nan)
        return store.child(choice.step.folder), [f"step {n}, which {fault}" for n, fault in choice.skipped.items()]
    if (found := steps.find(run.steps, step)) is None:
        numbers = list(dict.fromkeys(s.step for s in reversed(run.steps)))
        raise NotFoundError(f"the run {store.url} has no step {step}: it has {some(numbers, 10)}")
    return store.child(found.folder), []


def listing(root: Store, ask_archive: bool, options: Mapping[str, Any]) -> Report:
    run = steps.survey(root)
    if not run.epoch:
        return {"path": root.url, "archive": None, "steps": _loose(root), "unfinished": 0}
    archive = steps.archive_of(root)
    homes = dict.fromkeys(run.history, run)
    archived = run.journal.marks[Mark.ARCHIVED]
    # An archive on a disk costs little to ask, and needs no credentials.
    if archive and (ask_archive or locate(archive).protocol == "file"):
        try:
            far = steps.survey(open_store(archive, options))
            archived = _whole(far, far.steps if ask_archive else [step for step in far.steps if step in homes])
            homes |= {step: far for step in archived if ask_archive and step not in run.folders}
        except StorageError as error:
            if ask_archive:
                raise
            log.warning("going by the run's own record of what is archived: %s", error)
    ordered = steps.trace(homes, run.journal.lines)

    def details_of(at: int) -> steps.Details:
        home, step = homes[ordered[at]], ordered[at]
        return steps.amended(
            home.root, step, home.journal.revision(step), steps.checked_details(home.root.child(step.folder))
        )

    rows = _rows([homes[step].root.child(step.folder) for step in ordered], details_of)
    for row, step in zip(rows, ordered, strict=True):
        row.update(step=step.step, abandoned=step.abandoned, archived=step in archived, local=homes[step] is run)
        row.update(missing=step not in homes[step].folders)
    # A running job may have pruned a step since it was listed.
    rows = [
        row for row, s in zip(rows, ordered, strict=True) if not (row["problem"] and steps.was_pruned(homes[s].root, s))
    ]
    for row in rows:
        if row["problem"]:
            log.warning("step %d: %s", row["step"], row["problem"])
    return {"path": root.url, "archive": archive, "steps": rows, "unfinished": len(run.unfinished)}


def _whole(run: steps.Run, among: list[Step]) -> set[Step]:
    """Those steps that have their manifest and all their files."""
    folders = [run.root.child(step.folder) for step in among]
    rows = _rows(folders, lambda at: steps.checked_details(folders[at]))
    return {step for step, row in zip(among, rows, strict=True) if not row["problem"]}


def _loose(root: Store) -> list[Report]:
    """A checkpoint that no manager saved, or a folder of such."""
    entries = root.list()
    if not entries and not root.parent()[0].stat(root.parent()[1]):
        raise NotFoundError(f"{root.url} does not exist, or is empty")
    folders = [root] if root.stat(manifests.NAME) else [root.child(entry.name) for entry in entries if entry.is_folder]
    if not (folders := [folder for folder in folders if folder.stat(manifests.NAME)]):
        raise NotFoundError(f"{root.url} holds no run and no native checkpoint: `inspect` reads the other formats")
    return _rows(folders, lambda at: steps.checked_details(folders[at]))


def _rows(folders: list[Store], details_of: Callable[[int], steps.Details]) -> list[Report]:
    rows: list[Report] = [
        {"step": None, "path": folder.url, "bytes": None, "metrics": {}, "problem": None}
        | {"abandoned": False, "archived": False, "local": True, "missing": False, "flaws": []}
        for folder in folders
    ]

    def fill(at: int, worker: int) -> None:
        try:
            details = details_of(at)
            rows[at].update(bytes=details.size, metrics=dict(details.metrics))
            rows[at].update(flaws=[_FLAWS[flaw] for flaw in details.flaws])
        except (DamagedError, NotFoundError) as error:
            rows[at].update(problem=str(error))

    run_all(range(len(folders)), fill, max((folder.concurrency for folder in folders), default=1))
    return rows


def listing_lines(report: Report) -> Iterator[str]:
    rows = [["STEP", "SIZE", "METRICS", "STATE", "FOLDER"]]
    for row in report["steps"]:
        states = {
            "missing" if row["missing"] else "damaged": row["problem"],
            **dict.fromkeys(row["flaws"], True),
            "abandoned": row["abandoned"],
            "archived" if row["local"] else "only in the archive": row["archived"],
        }
        rows.append(
            [
                "-" if row["step"] is None else str(row["step"]),
                "-" if row["bytes"] is None else format_size(row["bytes"]),
                " ".join(f"{name}={value:.6g}" for name, value in row["metrics"].items()) or "-",
                ", ".join(state for state, holds in states.items() if holds) or "-",
                row["path"].rpartition("/")[2],
            ]
        )
    yield from table(rows, right=(0, 1)) if report["steps"] else [f"{report['path']} has no finished step"]
    if report["unfinished"]:
        yield counted(report["unfinished"], "unfinished save")
    if report["archive"]:
        yield f"archive: {report['archive']}"


def pruning(root: Store, policy: Policy, dry_run: bool, drop_owed: bool) -> Report:
    run = steps.survey(root)
    if not run.epoch:
        raise NotFoundError(f"{root.url} is not the root of a run: no CheckpointManager has saved there")
    if best := policy.keep_best:
        # With a mistyped name the rule would keep nothing, and the best step would go.
        known = Retention(policy).metric_names(run, run.steps)
        if best.metric not in known:
            raise CheckpointError(f"no step has the metric {best.metric!r}: they have {some(sorted(known)) or 'none'}")
    plan = retention.prune(root, policy, dry_run=dry_run, keep_owed=not drop_owed)

    def described(chosen: list[Step]) -> list[Report]:
        return [{"step": step.step, "path": root.where(step.folder)} for step in chosen]

    lists = {"removed": plan.removed, "kept": plan.kept, "owed": plan.owed, "debris": plan.debris}
    return {"path": root.url, "dry_run": dry_run} | {name: described(chosen) for name, chosen in lists.items()}


def pruning_lines(report: Report) -> Iterator[str]:
    verb = "would remove" if report["dry_run"] else "removed"
    yield from (f"{verb} step {row['step']}" for row in report["removed"])
    yield from (f"{verb} an unfinished save of step {row['step']}" for row in report["debris"])
    yield from (f"step {row['step']} stays until it is archived" for row in report["owed"])
    kept = [row["step"] for row in report["kept"]]
    yield f"{counted(len(kept), 'step')} {'would stay' if report['dry_run'] else 'left'}: {some(kept, 20) or 'none'}"
