"""After a kill at any moment, a new job restores exact values, no older than the last save that had finished.

tests/test_chaos.py kills real processes, on disk and S3.
"""

import os
import shutil
import threading

import dcheckpoint as dc
from dcheckpoint.storage.local_files import is_temporary
from tests.manager.runs import assert_tuned, blank_tuned, damage, folders, train, tuned
from tests.support.ranks import run_ranks


def resume(root, **options):
    state = blank_tuned()
    with dc.CheckpointManager(root, **options) as manager:
        step = manager.restore(state)
    if step is not None:
        assert_tuned(state, step)
    return step, manager.report.skipped


def film(rank, scene, reel):
    """Run three jobs, and copy all files as they are after each change of a name.

    Gives, for each copy, the steps that a restore may give.
    """
    frames, allowed, lock = [], {None}, threading.RLock()

    def filmed(change):
        def call(*arguments, **options):
            with lock:
                change(*arguments, **options)
                if not is_temporary(os.path.basename(arguments[-1])):
                    frame = reel / str(len(frames))
                    for folder, _, names in os.walk(scene):
                        copy = frame / os.path.relpath(folder, scene)
                        copy.mkdir(parents=True)
                        for name in names:
                            shutil.copyfile(os.path.join(folder, name), copy / name)
                    frames.append(set(allowed))

        return call

    for name in ("replace", "link", "unlink", "rmdir"):
        setattr(os, name, filmed(getattr(os, name)))

    def job(steps, back_to=None):
        options = {"keep_last": 2, "keep_every": 4, "archive": scene / "far", "archive_keep_last": 1}
        with dc.CheckpointManager(scene / "run", **options) as manager:
            manager.restore(blank_tuned(), back_to)
            for step in steps:
                allowed.add(step)
                manager.save(step, tuned(step), force=True)
                manager.wait()
                allowed.intersection_update({step})

    job([3, 4, 5, 6, 7, 7])
    job([5], back_to=4)
    for place in ("run", "far"):
        damage(folders(scene / place, 5)[-1], "model-*")
    allowed.add(4)
    job([5])
    return frames


def test_between_any_two_changes_on_disk(tmp_path):
    (frames,) = run_ranks(1, film, tmp_path / "scene", tmp_path / "frames")
    assert len(frames) > 100
    for index, allowed in enumerate(frames):
        frame = tmp_path / "frames" / str(index)
        step, skipped = resume(frame / "run")
        assert step in allowed, index
        assert not skipped or allowed == {4, 5}, index
        assert not resume(frame / "far")[1] or allowed >= {5}, index
        if index % 20 == 0:
            train(frame / "run", [9], tuned, keep_last=1, archive=frame / "far", archive_keep_last=1)
            for place in ("run", "far"):
                assert [folder.name[:13] for folder in folders(frame / place)] == ["step-00000009"], index
        shutil.rmtree(frame)
