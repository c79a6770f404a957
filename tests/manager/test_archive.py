import re
import shutil

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import StorageError
from dcheckpoint.manager.steps import archive_of, list_steps
from dcheckpoint.storage import open_store
from tests.manager.runs import blocked, damage, eventually, folders, numbers, restored, state_at, train, tuned, weights
from tests.support.proxy import Proxy, error_reply
from tests.support.ranks import run_ranks
from tests.support.s3 import KEY, SECRET

DENIED = error_reply(403, "AccessDenied")


def archived(url, options=None):
    return [step.step for step in list_steps(open_store(url, options)) if not step.abandoned]


def test_a_job_whose_disk_was_wiped_resumes_from_the_archive(tmp_path, s3):
    root, far = tmp_path / "run", f"{s3.new_bucket()}/far"
    options = {"archive": far, "archive_storage_options": s3.options, "keep_last": 1}
    assert train(root, [1, 2, 3], **options) == [3]
    assert archived(far, s3.options) == [1, 2, 3]
    shutil.rmtree(root)
    with dc.CheckpointManager(root, **options) as manager:
        with pytest.raises(dc.CheckpointError, match=r"call restore\(\)"):
            manager.save(1, state_at(1))
        assert dc.verify(manager.path(2), storage_options=s3.options).ok
    assert restored(root, **options) == 3
    assert train(root, [4], **options, archive_keep_last=2) == [4]
    assert archived(far, s3.options) == [3, 4]


def test_the_archives_address_is_recorded_without_credentials(tmp_path, s3):
    far = s3.new_bucket()
    options = {name: value for name, value in s3.options.items() if name not in ("key", "secret")}
    train(tmp_path, [1], archive=far.replace("//", f"//{KEY}:{SECRET}@"), archive_storage_options=options)
    assert archive_of(open_store(tmp_path)) == far
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_the_newest_sound_copy_wins_wherever_it_is(tmp_path):
    one, two, far = tmp_path / "one", tmp_path / "two", tmp_path / "far"
    train(one, [1, 2], archive=far)
    train(two, [3, 4], archive=far)
    assert restored(one, archive=far) == 4
    damage(folders(two, 4)[0])
    assert restored(two, archive=far) == 4
    damage(folders(far, 4)[0])
    assert restored(two, archive=far) == 3
    train(one, [5], resume=1, archive=far)
    assert archived(far) == [1, 5]
    assert restored(two, archive=far) == 5


def test_an_archive_that_is_down_stops_no_save_and_loses_no_owed_step(tmp_path, s3):
    far = s3.new_bucket()
    with Proxy(s3.endpoint) as proxy:
        options = {"archive": far, "archive_storage_options": proxy.options, "keep_last": 1, "archive_keep_last": 3}
        manager = dc.CheckpointManager(tmp_path, timeout=1.5, **options)
        manager.restore(state_at(0))
        proxy.faults = {"stall": 1}
        for step in range(1, 7):
            manager.save(step, state_at(step))
        with pytest.raises(StorageError, match=r"Steps 4, 5, 6 are .* not archived"):
            manager.close()
        assert numbers(tmp_path) == [4, 5, 6]
        with pytest.raises(StorageError, match="archive may hold newer steps"):
            restored(tmp_path, timeout=1, **options)
        proxy.heal()
        assert restored(tmp_path, **options) == 6
        assert archived(far, s3.options) == []
        train(tmp_path, [7], every=None, **options)
    assert archived(far, s3.options) == [4, 5, 6]


def test_an_outage_is_ridden_out(tmp_path, caplog):
    root, far = tmp_path / "run", tmp_path / "far"
    with dc.CheckpointManager(root, archive=far, keep_last=1) as manager, blocked(far):
        manager.save(1, state_at(1))
        manager.save(2, state_at(2))
        eventually(lambda: "will be tried again" in caplog.text)
    assert (numbers(root), archived(far)) == ([2], [1, 2])


def test_an_interrupted_copy_resumes(tmp_path, s3):
    far = s3.new_bucket()
    with Proxy(s3.endpoint) as proxy:
        options = {"archive": far, "archive_storage_options": proxy.options}
        proxy.inject(DENIED, r"PUT \S+/model-", times=10**6)
        with pytest.raises(StorageError, match="AccessDenied"):
            train(tmp_path, [1], tuned, timeout=2, **options)
        assert archived(far, s3.options) == []
        proxy.heal()
        proxy.heads.clear()
        train(tmp_path, [2], tuned, every=None, **options)
        uploads = [match[1] for head in proxy.heads if (match := re.match(r"PUT /[^/]+/step-[^/]+/(\w+)", head))]
    assert "frozen" not in uploads
    assert uploads[-1] == "manifest"
    assert dc.verify(f"{far}/{folders(tmp_path)[0].name}", storage_options=s3.options).ok


def test_a_damaged_step_is_reported_and_not_archived(tmp_path):
    root, far = tmp_path / "run", tmp_path / "far"
    train(root, [1, 2])
    damage(folders(root, 1)[0])
    with pytest.raises(StorageError, match=r"Step 1 was not archived.*damaged"):
        train(root, [3], archive=far)
    assert archived(far) == numbers(far) == [2, 3]


def test_two_roots_cannot_both_go_on_in_one_archive(tmp_path):
    far = tmp_path / "far"
    old = dc.CheckpointManager(tmp_path / "old", archive=far, archive_keep_last=1)
    old.save(1, state_at(1))
    eventually(lambda: archived(far) == [1])
    train(tmp_path / "new", [2], archive=far)
    old.save(7, state_at(7))
    with pytest.raises(StorageError, match="superseded"):
        old.close()
    assert archived(far) == [1, 2]


def test_a_job_that_never_restored_leaves_an_archived_run_alone(tmp_path, s3):
    far = s3.new_bucket()
    train(tmp_path / "old", [5], archive=far, archive_storage_options=s3.options)
    with Proxy(s3.endpoint) as proxy:
        proxy.inject(DENIED, times=1)
        manager = dc.CheckpointManager(
            tmp_path / "new", archive=far, archive_storage_options=proxy.options, archive_keep_last=1
        )
        manager.save(1, state_at(1))
        with pytest.raises(StorageError, match="superseded"):
            manager.close()
    assert archived(far, s3.options) == [5]


def test_a_signal_ends_the_wait_for_the_archive(tmp_path, caplog):
    with blocked(tmp_path / "far"), dc.CheckpointManager(tmp_path / "run", archive=tmp_path / "far") as manager:
        manager.request_stop()
        manager.save(1, state_at(1))
    assert manager.preempted
    assert "not archived" in caplog.text


def test_the_ranks_share_the_copy_and_its_failure(tmp_path, s3):
    far = s3.new_bucket()

    def job(rank, endpoints, timeout):
        state = {f"weights{index}": weights(index, 300_000) for index in range(4)}
        options = {"archive": far, "archive_storage_options": endpoints[rank], "timeout": timeout}
        try:
            with dc.CheckpointManager(tmp_path, max_shard_size="1.3MB", **options) as manager:
                manager.save((manager.restore(state) or 0) + 1, state)
        except StorageError as error:
            return str(error)
        return None

    with Proxy(s3.endpoint) as first, Proxy(s3.endpoint) as second:
        assert run_ranks(2, job, [first.options, second.options], None) == [None, None]
        assert min(first.counts()["uploaded"], second.counts()["uploaded"]) > 2_000_000
        second.inject(DENIED, "PUT", times=10**6)
        errors = run_ranks(2, job, [first.options, second.options], 3)
    assert errors[0] == errors[1]
    assert re.search(r"Step 2 is .* rank 1: .*AccessDenied", errors[0])
    assert archived(far, s3.options) == [1]
    copy = dc.open(f"{far}/{folders(tmp_path)[0].name}", storage_options=s3.options)
    assert torch.equal(copy["weights3"].read(), weights(3, 300_000))
