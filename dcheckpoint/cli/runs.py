"""`ls` and `prune`, and which step a run's root stands for. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dcheckpoint.cli.output import counted, table
from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, some
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.manager import retention, steps
from dcheckpoint.manager.journal import Mark, Step
from dcheckpoint.manager.policy import Policy
from dcheckpoint.sizes import format_size
from dcheckpoint.storage import Store, open_store
from dcheckpoint.threads import run_all

Report = dict[str, Any]


def resolve(path: str, step: int | None, options: Mapping[str, Any]) -> Store:
    """`path`, or if that is a run's root, the folder of `step` or else of the step that a job would resume."""
    store = open_store(path, options)
    run = steps.survey(store)
    if not run.epoch:
        if step is not None:
            raise CheckpointError(f"{store.url} is not the root of a run, so it has no step {step}")
        return store
    if not run.steps:
        archive = steps.archive_of(store)
        raise NotFoundError(
            f"the run {store.url} has no finished step" + (f": try its archive, {archive}" if archive else "")
        )
    found = max(run.steps, key=lambda s: (not s.abandoned, s.order)) if step is None else steps.find(run.steps, step)
    if found is None:
        numbers = list(dict.fromkeys(s.step for s in reversed(run.steps)))
        raise NotFoundError(f"the run {store.url} has no step {step}: it has {some(numbers, 10)}")
    return store.child(found.folder)


def listing(root: Store, ask_archive: bool, options: Mapping[str, Any]) -> Report:
    run = steps.survey(root)
    if not run.epoch:
        return {"path": root.url, "archive": None, "steps": _loose(root), "unfinished": 0}
    archive = steps.archive_of(root)
    homes = dict.fromkeys(run.steps, root)
    archived = run.journal.marks[Mark.ARCHIVED]
    if ask_archive and archive:
        far = open_store(archive, options)
        archived = set(steps.list_steps(far))
        homes = dict.fromkeys(archived, far) | homes
    ordered = [step for step in steps.trace({*run.history, *homes}, run.journal.lines) if step in homes]
    rows = _rows(
        [homes[step].child(step.folder) for step in ordered], lambda at: steps.details(homes[ordered[at]], ordered[at])
    )
    for row, step in zip(rows, ordered, strict=True):
        row.update(step=step.step, abandoned=step.abandoned, archived=step in archived, local=homes[step] is root)
    return {"path": root.url, "archive": archive, "steps": rows, "unfinished": len(run.unfinished)}


def _loose(root: Store) -> list[Report]:
    """A checkpoint that no manager saved, or a folder of such."""
    entries = root.list()
    if not entries and not root.parent()[0].stat(root.parent()[1]):
        raise NotFoundError(f"{root.url} does not exist, or is empty")
    folders = [root] if root.stat(manifests.NAME) else [root.child(entry.name) for entry in entries if entry.is_folder]
    if not (folders := [folder for folder in folders if folder.stat(manifests.NAME)]):
        raise NotFoundError(f"{root.url} holds no run and no native checkpoint: `inspect` reads the other formats")
    return _rows(folders, lambda at: steps.Details(manifests.read(folders[at]).size, {}))


def _rows(folders: list[Store], details_of: Callable[[int], steps.Details]) -> list[Report]:
    rows: list[Report] = [
        {"step": None, "path": folder.url, "bytes": None, "metrics": {}, "problem": None}
        | {"abandoned": False, "archived": False, "local": True}
        for folder in folders
    ]

    def fill(at: int, worker: int) -> None:
        try:
            details = details_of(at)
            rows[at].update(bytes=details.size, metrics=dict(details.metrics))
        except (DamagedError, NotFoundError) as error:
            rows[at].update(problem=str(error))

    run_all(range(len(folders)), fill, max((folder.concurrency for folder in folders), default=1))
    return rows


def listing_lines(report: Report) -> Iterator[str]:
    rows = [["STEP", "SIZE", "METRICS", "STATE", "FOLDER"]]
    for row in report["steps"]:
        states = {
            "damaged": row["problem"],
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


def pruning(root: Store, policy: Policy, dry_run: bool) -> Report:
    if not steps.is_run(root):
        raise NotFoundError(f"{root.url} is not the root of a run: no CheckpointManager has saved there")
    if best := policy.keep_best:
        # With a mistyped name the rule would keep nothing, and the best step would go.
        known = {name for step in steps.list_steps(root) for name in steps.metrics_of(root, step)}
        if best.metric not in known:
            raise CheckpointError(f"no step has the metric {best.metric!r}: they have {some(sorted(known)) or 'none'}")
    plan = retention.prune(root, policy, dry_run=dry_run)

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
