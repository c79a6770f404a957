"""Noticing a wrong path: a root with no step that is not really a new run, or an archive of another run."""

import contextlib
import os
import re
from pathlib import PurePath
from typing import NamedTuple

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, StorageError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.manager import journal as journals
from dcheckpoint.manager.steps import Run, survey
from dcheckpoint.storage import Entry, Store
from dcheckpoint.storage.local import LocalStore
from dcheckpoint.threads import run_all

_DEPTH = 3
"""As in lightning_logs/version_0/checkpoints/. Below the first level, only folders named like that are searched."""
_MOST_FOLDERS = 1000
"""How many folders of one folder are looked into, those named like a step first."""

_STEP_LIKE = re.compile(
    r"(?i)(?<![a-z])(steps?|iter|iteration|epoch|last|latest|best|final|snapshot|saved|saves)(?![a-z])"
    r"|checkpoint|ckpt|^model[-_]?\d+\.|^\d+$|^(lightning_logs|version_\d+)$"
)
_STARTING_POINT = re.compile(r"(?i)base|pretrained|init|teacher|reference")
_WEIGHTS = re.compile(r"[^.].*\.(safetensors|pt|pth|pth\.tar|ckpt)")
_PUBLISHED = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model\.(safetensors|bin)(\.index\.json)?")
# Only training leaves these: DCP, transformers' Trainer, Accelerate, Megatron, DeepSpeed, InternLM and ColossalAI.
_TRAINING_STATE = re.compile(
    r".*\.distcp|trainer_state\.json|optimizer\.(pt|bin)|random_states_\d+\.pkl|latest_checkpointed_iteration\.txt"
    r"|mp_rank_\d+(_\d+)*|.*mp_rank_\d+_(model|optim)_states\.pt|model_(tp|wp)\d+\w+\.pt|global_meta\.bin"
)


class _Find(NamedTuple):
    url: str
    is_run: bool = False
    """Whether it is the root of a manager's run, and not a checkpoint."""


def refuse_dangling(place: Store) -> None:
    """Raise if `place` lies behind a link that leads nowhere, as when a disk is not mounted."""
    if isinstance(place, LocalStore):
        for path in (PurePath(place.url, manifests.JOURNAL), PurePath(place.url), *PurePath(place.url).parents):
            _refuse_if_dangling(str(path))


def refuse_other_checkpoints(place: Store) -> None:
    """Raise, and say how to go on, if `place` holds checkpoints although no manager has committed a step there."""
    refuse_dangling(place)
    if isinstance(place, LocalStore):
        with contextlib.suppress(OSError):  # a listing leaves out what a link does not lead to
            for name in filter(_STEP_LIKE.search, os.listdir(place.url)):
                _refuse_if_dangling(place.where(name))
    found = _search(place, 0)
    if found is None:
        return
    if found.is_run:
        raise CheckpointError(
            f"{place.url} is not the root of a run, but {found.url} is. "
            "Give the manager that folder to resume it, or an empty one to start from nothing"
        )
    if found.url == place.url:
        raise CheckpointError(
            f"{place.url} is one checkpoint, not the root of a run. Give the manager the run's root and "
            "restore(step=...), or a new root after load(state, path)"
        )
    raise CheckpointError(
        f"{place.url} holds no run, but has checkpoints that the manager did not save, such as {found.url}. To go on "
        "from one, call load(state, path) in the place of restore() for one job, and save from there. "
        "To start from nothing, use an empty folder as the root"
    )


def refuse_file(root: Store) -> None:
    folder, name = root.parent()
    if name and not root.remote and folder.stat(name):
        raise CheckpointError(
            f"{root.url} is a file, not the root of a run. To go on from it, call load(state, path), "
            "and give the manager a new folder"
        )


def common_run(root: Run, archive: Run, refuse_fork: bool) -> str | None:
    """The id of the run that a root and its archive hold, if it has one yet. Raises if they hold two runs.

    With `refuse_fork` it also raises if each has gone on without the other, so that neither is simply the newer.
    """
    claims = [journals.read_claim(run.root, run.journal) for run in (root, archive) if run.history]
    ids = [claim.run for claim in claims if claim and claim.run]
    if len(ids) == 2:
        unrelated = ids[0] != ids[1]
    else:  # all that shows it then is an epoch that each gave to another job, and no job in common
        ours, theirs = _jobs_of(root), _jobs_of(archive)
        unrelated = ours.isdisjoint(theirs) and not dict(ours).keys().isdisjoint(dict(theirs))
    if unrelated:
        raise CheckpointError(
            f"The archive {archive.root.url} holds another run than {root.root.url} does. Give each run an archive of "
            "its own, or use an empty root to go on from the archive's run"
        )
    if refuse_fork and len(claims) == 2 and _have_forked(root, archive, claims[0].archive_seen if claims[0] else None):
        here, there = root.history[-1].step, archive.history[-1].step
        raise CheckpointError(
            f"{root.root.url} and its archive {archive.root.url} have each gone on without the other, to steps "
            f"{here} and {there}. Choose with restore(step={here}) or restore(step={there}), which abandons the other"
        )
    return ids[0] if ids else None


def _have_forked(root: Run, archive: Run, archive_seen: int | None) -> bool:
    ours, theirs = root.history[-1].order, archive.history[-1].order
    if (ours.epoch, ours.job) in _jobs_of(archive) or (theirs.epoch, theirs.job) in _jobs_of(root):
        return False
    if ours.epoch == theirs.epoch:
        return True
    # A job that only copies a root's steps claims nothing, so a claim that the root never knew of is another root's.
    claimed = max((epoch for epoch in archive.journal.claims if epoch <= theirs.epoch), default=0)
    return archive_seen is not None and archive_seen < min(ours.epoch, claimed)


def _jobs_of(run: Run) -> set[tuple[int, str]]:
    """The epochs in which something was saved, each with its job."""
    lines = run.journal.lines if run.history else ()
    return {(step.order.epoch, step.order.job) for step in run.history} | {(line.epoch, line.job) for line in lines}


def _refuse_if_dangling(path: str) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise StorageError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. "
            "If a run is there, mount its disk. Otherwise make that folder, or remove the link"
        )


def _search(folder: Store, depth: int) -> _Find | None:
    """A run or a checkpoint in or below `folder`, which lies `depth` levels below the root."""
    entries = sorted(folder.list(), key=_by_number, reverse=True)
    names = [entry.name for entry in entries]
    if depth and any(map(journals.parse_folder, names)) and survey(folder).history:
        return _Find(folder.url, is_run=True)
    own_name = folder.parent()[1]
    is_step = bool(depth and _STEP_LIKE.search(own_name) and not _STARTING_POINT.search(own_name))
    # A folder of weights alone is often the base model that a new run starts from, unless it is named like a step.
    has_weights = any(map(_PUBLISHED.fullmatch, names)) and (is_step or not depth)
    if has_weights or any(map(_TRAINING_STATE.fullmatch, names)) or _is_native(folder, names):
        return _Find(folder.url)
    for entry in entries:
        if not entry.is_folder and _WEIGHTS.fullmatch(entry.name) and (is_step or _STEP_LIKE.search(entry.name)):
            return _Find(folder.where(entry.name))
    below = [
        entry.name
        for entry in entries
        if entry.is_folder
        and not entry.name.startswith(".")
        and not journals.parse_folder(entry.name)  # the debris of a first save that died
        and depth < _DEPTH
        and (not depth or is_step or entry.name == "weights" or _STEP_LIKE.search(entry.name))
    ]
    below = sorted(below, key=lambda name: not _STEP_LIKE.search(name))[:_MOST_FOLDERS]
    finds: dict[int, _Find] = {}

    def look(at: int, worker: int) -> None:
        try:
            if not finds and (found := _search(folder.child(below[at]), depth + 1)):
                finds[at] = found
        except StorageError as error:
            # Such as lost+found. A step that cannot be listed proves nothing, though.
            if not isinstance(error.__cause__, PermissionError) or _STEP_LIKE.search(below[at]):
                raise

    run_all(range(len(below)), look, folder.concurrency if folder.remote and not depth else 1)
    return finds[min(finds)] if finds else None


def _is_native(folder: Store, names: list[str]) -> bool:
    if manifests.NAME not in names:
        return False
    with contextlib.suppress(NotFoundError, DamagedError):  # other tools have a manifest.json too
        return bool(manifests.read(folder))
    return any(map(manifests.DATA_FILE.fullmatch, names))


def _by_number(entry: Entry) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"[0-9]{1,18}", entry.name)], entry.name
