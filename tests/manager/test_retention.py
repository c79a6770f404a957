import math

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError
from dcheckpoint.manager.retention import Policy, prune
from dcheckpoint.storage import open_store
from tests.manager.runs import blocked, damage, folders, numbers, restored, state_at, train
from tests.support.proxy import Proxy, error_reply

DATA = "model-00000-0-0123456789ab.safetensors"


def test_rules_combine_across_jobs(tmp_path):
    losses = [5, torch.tensor(0.5, requires_grad=True), math.nan, 4, None, torch.tensor([1.0]), 3, 9, 8, 7]
    for part in (range(1, 6), range(6, 11)):
        with dc.CheckpointManager(tmp_path, keep_last=2, keep_every=4, keep_best=("loss", "min", 2)) as manager:
            manager.restore(state_at(0))
            for step in part:
                manager.save(step, state_at(step), metrics=None if step == 5 else {"loss": losses[step - 1]})
    assert manager.steps() == numbers(tmp_path) == [2, 4, 6, 8, 9, 10]


def test_abandoned_steps_go_as_new_ones_come(tmp_path):
    train(tmp_path, [1, 2, 30], keep_last=3)
    assert train(tmp_path, [3], resume=1, keep_last=3) == [1, 3]
    assert numbers(tmp_path) == [1, 2, 3, 30]
    assert train(tmp_path, [4, 5], keep_last=3) == numbers(tmp_path) == [3, 4, 5]


def test_other_peoples_files_stay(tmp_path):
    train(tmp_path, [1])
    dc.save(state_at(0), tmp_path / "step-00000000")
    theirs = [tmp_path / "log.txt", tmp_path / "journal" / "notes.done", folders(tmp_path, 1)[0] / "config.json"]
    for file in theirs:
        file.write_text("mine")
    assert train(tmp_path, [2, 3, 4], keep_last=1) == [4]
    assert [file.read_text() for file in theirs] == ["mine"] * 3
    assert list(theirs[2].parent.iterdir()) == [theirs[2]]
    assert dc.verify(tmp_path / "step-00000000").ok
    assert prune(open_store(tmp_path), Policy()).debris == []


def test_a_dead_saves_files_and_uploads_are_cleared(s3):
    root = s3.new_bucket()
    bucket, dead = root[5:], "step-00000002-1.2-abcdef"
    train(root, [1], storage_options=s3.options)
    s3.client.put_object(Bucket=bucket, Key=f"journal/{dead}.begun", Body=b"\n")
    s3.client.put_object(Bucket=bucket, Key=f"step-00000003-1.3-abcdef/{DATA}", Body=b"half")
    for key in (f"{dead}/{DATA}", "theirs/video.mp4"):
        s3.client.create_multipart_upload(Bucket=bucket, Key=key)
    assert restored(root, storage_options=s3.options) == 1
    assert train(root, [2], storage_options=s3.options) == [1, 2]
    # MinIO lists the uploads of other buckets too.
    uploads = {upload["Key"] for upload in s3.client.list_multipart_uploads(Bucket=bucket)["Uploads"]}
    assert uploads & {f"{dead}/{DATA}", "theirs/video.mp4"} == {"theirs/video.mp4"}
    keys = [item["Key"] for item in s3.client.list_objects_v2(Bucket=bucket)["Contents"]]
    assert not [key for key in keys if "abcdef" in key or key.endswith("begun")]


def test_a_removal_that_fails_fails_no_save(s3, caplog):
    root = s3.new_bucket()
    with Proxy(s3.endpoint) as proxy:
        proxy.inject(error_reply(403, "AccessDenied"), r"^DELETE|\?delete", times=10**6)
        assert train(root, [1, 2], keep_last=1, storage_options=proxy.options) == [1, 2]
    assert "Old steps stay" in caplog.text
    assert train(root, [3], keep_last=1, storage_options=s3.options) == [3]


def test_prune_by_hand_leaves_a_save_in_flight_alone(tmp_path):
    train(tmp_path, [1, 2, 3])
    for name in ("step-00000000-1.0-abcdef", "step-00000004-1.4-abcdef"):
        (tmp_path / name).mkdir()
        (tmp_path / name / DATA).write_text("half")
    before = sorted(tmp_path.rglob("*"))
    plan = prune(open_store(tmp_path), Policy(1), dry_run=True)
    assert ([step.step for step in plan.removed], [step.step for step in plan.debris]) == ([1, 2], [0])
    assert sorted(tmp_path.rglob("*")) == before
    assert prune(open_store(tmp_path), Policy(1)) == plan
    assert numbers(tmp_path) == [3, 4]


def test_prune_by_hand_keeps_what_the_archive_is_owed(tmp_path):
    root, far = tmp_path / "run", tmp_path / "far"
    train(root, [1], archive=far, archive_keep_last=2)
    with blocked(far), pytest.raises(dc.CheckpointError, match="not archived"):
        train(root, [2, 3, 4], archive=far, archive_keep_last=2, timeout=1)
    assert [step.step for step in prune(open_store(root), Policy(1)).owed] == numbers(root) == [3, 4]


def test_prune_by_hand_refuses_when_the_newest_step_is_damaged(tmp_path):
    train(tmp_path, [1, 2])
    damage(folders(tmp_path, 2)[0], "manifest.json")
    with pytest.raises(DamagedError, match="Nothing was pruned"):
        prune(open_store(tmp_path), Policy(1))
    assert restored(tmp_path) == 1
