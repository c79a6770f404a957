import gc
import shutil
import subprocess
import sys
import threading
import time
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, MismatchError, NotFoundError, StorageError
from dcheckpoint.manager.arguments import parse_every
from tests.manager.runs import blocked, damage, folders, numbers, restored, state_at, train, weights
from tests.support.proxy import Proxy, error_reply
from tests.support.ranks import run_ranks


def test_a_job_resumes_where_the_last_one_saved(tmp_path):
    assert restored(tmp_path / "run") is None
    assert not (tmp_path / "run").exists()
    assert train(tmp_path / "run", range(1, 12), every=3, keep_last=2) == [6, 9]
    assert restored(tmp_path / "run") == 9


def test_a_steps_folder_is_a_plain_checkpoint(tmp_path):
    with dc.CheckpointManager(tmp_path) as manager:
        manager.save(np.int64(7), state_at(7))
        assert dc.verify(manager.path(7)).ok
        assert torch.equal(dc.open(manager.path(7))["weights"].read(), weights(7))
        with pytest.raises(NotFoundError, match="no step 8"):
            manager.path(8)
    with pytest.raises(dc.CheckpointError, match="closed"):
        manager.save(8, state_at(8))


def test_a_multiple_that_was_stepped_over_is_due(tmp_path):
    assert train(tmp_path, range(3, 25, 3), every=10) == [12, 21]


def test_force_saves_the_values_of_its_own_call(tmp_path):
    with dc.CheckpointManager(tmp_path, every=2, keep_best=("loss", "min")) as manager:
        assert manager.save(2, state_at(0), metrics={"loss": 1})
        assert not manager.save(2, state_at(1))
        assert manager.save(2, state_at(2), force=True)
        assert not manager.save(3, state_at(3))
        assert manager.save(3, state_at(3), metrics={"loss": 2}, force=True)
    assert numbers(tmp_path) == [2, 3]
    assert restored(tmp_path, 2) == 2


def test_without_every_only_force_saves(tmp_path):
    assert train(tmp_path, range(5), every=None) == []


@pytest.mark.parametrize(
    ("every", "seconds"),
    [
        *[("30s", 30), ("15min", 900), ("2h", 7200), (" 1.5 hours", 5400), (timedelta(minutes=2), 120)],
        *[("1 day", 86400), ("1h30m", 5400), ("1h 30min", 5400), ("2 Hrs", 7200), ("1 hour and 5 minutes", 3900)],
        *[("01:30:00", 5400), ("1-00:00:10", 86410), ("1w", 604800), (".5h", 1800)],
    ],
)
def test_times(every, seconds):
    assert parse_every(every) == (None, seconds)


@pytest.mark.parametrize("every", ["1000", " 1000\n", "1,000", "1_000", "1000 steps", np.int32(1000)])
def test_numbers_of_steps(every):
    assert parse_every(every) == (1000, None)


def test_saves_by_time(tmp_path):
    with dc.CheckpointManager(tmp_path / "rare", every="1h") as manager:
        assert not any(manager.save(step, state_at(step)) for step in range(50))
    with dc.CheckpointManager(tmp_path / "often", every="0.02s") as manager:
        time.sleep(0.03)
        assert manager.save(1, state_at(1))


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"every": every}
            for every in (0, -1, 1.5, True, "1M", "1.5", "0", "1h 30", "5ms", "0s", "soon", timedelta(0))
        ),
        *({"keep_last": count} for count in (0, 2.0, True)),
        *({"keep_best": best} for best in ("loss", 3, ("loss", "low"), ("loss", "min", 0), (1, "min"))),
        {"keep_every": "10"},
        {"archive_keep_last": 2},
        {"timeout": -1},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(tmp_path, options):
    with pytest.raises(dc.CheckpointError, match=next(iter(options))):
        dc.CheckpointManager(tmp_path, **options)


def test_bad_calls_are_refused_and_harm_nothing(tmp_path):
    with pytest.raises(dc.CheckpointError, match="another place"):
        dc.CheckpointManager(tmp_path, archive=f"{tmp_path}/")
    with dc.CheckpointManager(tmp_path) as manager:
        for step in (-1, 1.0, "1", True, 10**5000, state_at(1)):
            with pytest.raises(dc.CheckpointError, match="step must be"):
                manager.save(step, state_at(1))
        for metrics in (0.5, {"loss": "low"}, {"loss": torch.ones(2)}, {1: 2.0}):
            with pytest.raises(dc.CheckpointError, match="metric"):
                manager.save(1, state_at(1), metrics=metrics)
        manager.save(1, state_at(1))
    assert restored(tmp_path) == 1


def test_it_refuses_to_save_over_a_run_that_it_did_not_restore(tmp_path):
    train(tmp_path, [1, 2])
    with dc.CheckpointManager(tmp_path) as manager:
        with pytest.raises(dc.CheckpointError, match=r"call restore\(\)"):
            manager.save(1, state_at(1))
        with pytest.raises(MismatchError):
            manager.restore({"weights": torch.zeros(3, 3), "absent": torch.nn.Linear(1, 1)})
        with pytest.raises(dc.CheckpointError, match=r"call restore\(\)"):
            manager.save(3, state_at(3))
    assert numbers(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    "harm",
    [
        damage,
        lambda folder: damage(folder, "manifest.json"),
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: next(folder.glob("*.safetensors")).unlink(),
        shutil.rmtree,
    ],
)
def test_a_damaged_step_is_passed_over_and_saved_again(tmp_path, harm, caplog):
    train(tmp_path, [1, 2, 3])
    harm(folders(tmp_path, 3)[0])
    state = state_at(0)
    with dc.CheckpointManager(tmp_path) as manager:
        with pytest.raises((DamagedError, NotFoundError)):
            manager.restore(state, step=3)
        assert manager.restore(state) == 2
        assert torch.equal(state["weights"], weights(2))
        assert (manager.report.step, manager.report.path) == (2, manager.path(2))
        assert list(manager.report.skipped) == [3]
        assert "step 3" in caplog.text
        manager.save(3, state_at(3))
    assert numbers(tmp_path) == [1, 2, 3]
    assert restored(tmp_path) == 3


@pytest.mark.parametrize("harm", [damage, shutil.rmtree])
def test_a_run_with_no_sound_step_is_not_a_new_run(tmp_path, harm):
    train(tmp_path, [1, 2])
    for folder in folders(tmp_path):
        harm(folder)
    with pytest.raises(DamagedError, match="no sound step"):
        restored(tmp_path)


def test_a_mismatch_is_not_a_reason_to_fall_back(tmp_path):
    with dc.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"model": torch.nn.Linear(2, 2)})
        manager.save(2, {"model": torch.nn.Linear(2, 2, bias=False)})
        with pytest.raises(MismatchError):
            manager.restore({"model": torch.nn.Linear(2, 2)})
        assert manager.restore({"model": torch.nn.Linear(2, 2)}, strict=False) == 2
        assert list(manager.report.load.missing) == ["model/bias"]


@pytest.mark.parametrize("request_", ["list-type.*journal|journal.*list-type", r"GET \S+step-00000002\S+safetensors"])
def test_a_failing_storage_is_not_a_reason_to_fall_back(s3, request_):
    root = f"{s3.new_bucket()}/run"
    train(root, [1, 2], storage_options=s3.options)
    with Proxy(s3.endpoint) as proxy:
        proxy.inject(error_reply(403, "AccessDenied"), request_, times=1000)
        with pytest.raises(StorageError):
            restored(root, storage_options=proxy.options)


def test_a_rollback_starts_a_new_line(tmp_path):
    train(tmp_path, [10, 20, 30])
    assert restored(tmp_path, 10) == 10
    assert restored(tmp_path) == 30
    assert train(tmp_path, [15, 35], resume=10) == [10, 15, 35]
    damage(folders(tmp_path, 35)[0])
    assert restored(tmp_path) == 15
    damage(folders(tmp_path, 15)[0])
    assert restored(tmp_path) == 10
    assert train(tmp_path, [40], resume=30) == [10, 20, 30, 40]
    with pytest.raises(NotFoundError, match="no step 11"):
        restored(tmp_path, 11)


def test_the_newest_step_is_the_last_one_saved(tmp_path):
    assert train(tmp_path, [10, 20, 30, 15, 35, 36], keep_last=2, keep_every=10) == [10, 35, 36]
    assert train(tmp_path, [12]) == [10, 12]
    assert restored(tmp_path) == 12


def test_a_failed_save_abandons_nothing(tmp_path):
    train(tmp_path, [1, 2])
    with dc.CheckpointManager(tmp_path) as manager:
        manager.restore(state_at(0))
        with pytest.raises(dc.CheckpointError):
            manager.save(2, {"unknown": object()})
        manager.save(3, state_at(3))
    assert manager.steps() == [1, 2, 3]


def test_the_job_that_saved_last_supersedes_the_others(tmp_path):
    with (
        dc.CheckpointManager(tmp_path, keep_last=1) as old,
        dc.CheckpointManager(tmp_path) as stale,
        dc.CheckpointManager(tmp_path, keep_last=2) as new,
    ):
        old.save(1, state_at(1))
        old.wait()
        assert stale.restore(state_at(0)) == 1
        old.save(2, state_at(2))  # a restore takes nothing from a running job
        old.wait()
        assert new.restore(state_at(0)) == 2
        new.save(3, state_at(3))
        new.wait()
        for manager, step in [(old, 9), (old, 1), (old, 0), (stale, 2), (stale, 0)]:
            manager.save(step, state_at(step))
            with pytest.raises(dc.CheckpointError, match="superseded"):
                manager.wait()
        assert numbers(tmp_path) == [2, 3]
        new.save(4, state_at(4))
    assert restored(tmp_path) == 4


def test_a_job_that_is_superseded_during_a_save_does_not_commit(s3):
    root = s3.new_bucket()
    train(root, [1], storage_options=s3.options)
    with Proxy(s3.endpoint) as proxy, dc.CheckpointManager(root, storage_options=proxy.options) as old:
        old.restore(state_at(0))
        old.save(2, state_at(2))
        old.wait()
        proxy.inject("503", r"PUT \S+safetensors", times=10**6)
        old.save(3, state_at(3))
        while not proxy.counts()["503"]:
            time.sleep(0.01)
        train(root, [4], storage_options=s3.options)
        proxy.heal()
        with pytest.raises(dc.CheckpointError, match="superseded"):
            old.wait()
    assert train(root, [5], storage_options=s3.options) == [1, 2, 4, 5]
    assert "step-00000003" not in str(s3.client.list_objects_v2(Bucket=root[5:])["Contents"])


def test_it_works_off_the_main_thread(tmp_path):
    found = []
    thread = threading.Thread(target=lambda: found.append(train(tmp_path, [1, 2], keep_last=1)))
    thread.start()
    thread.join()
    assert found == [[2]]


def test_overlap_and_shard_size_reach_the_saver(tmp_path):
    model = torch.nn.Linear(256, 256)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}
    with dc.CheckpointManager(tmp_path, overlap=True, max_shard_size="100kB") as manager:
        before = model.weight.detach().clone()
        manager.save(1, state)
        model(torch.ones(256)).sum().backward()
        state["optimizer"].step()
        assert manager.restore(state) == 1
    assert torch.equal(model.weight, before)
    assert len(list(folders(tmp_path)[0].glob("model-*"))) > 2


def test_a_script_that_never_closes_finishes_its_save_and_its_archive(tmp_path):
    code = (
        "import sys, dcheckpoint as dc; from tests.manager.runs import state_at\n"
        "dc.CheckpointManager(sys.argv[1], archive=sys.argv[2]).save(3, state_at(3))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "run", tmp_path / "far"], check=True)
    assert restored(tmp_path / "far") == 3


def test_ranks_resume_under_another_layout_and_skip_damage_together(tmp_path):
    def job(rank, world, dim, steps):
        def sharded(step):
            mesh = init_device_mesh("cpu", (world,))
            return {"weights": distribute_tensor(weights(step, 600).view(20, 30), mesh, [Shard(dim)])}

        state = sharded(0)
        with dc.CheckpointManager(tmp_path) as manager:
            done = manager.restore(state)
            for step in steps:
                manager.save(step, sharded(step))
        return done, list(manager.report.skipped), state["weights"].full_tensor()

    run_ranks(2, job, 2, 0, [1, 2, 3])
    damage(folders(tmp_path, 3)[0], "*-00001-*")
    for done, skipped, found in run_ranks(3, job, 3, 1, []):
        assert (done, skipped) == (2, [3])
        assert torch.equal(found, weights(2, 600).view(20, 30))


def test_ranks_fail_together_and_go_on(tmp_path):
    def job(rank):
        with pytest.raises(dc.CheckpointError, match="different"):
            dc.CheckpointManager(tmp_path / "run", every=rank + 1)
        with dc.CheckpointManager(tmp_path / "run", every=10**6) as manager:
            manager.restore(state_at(0))
            with pytest.raises(dc.CheckpointError, match=r"rank 1: .*metric"):
                manager.save(1, state_at(1), metrics={"loss": "low" if rank else 1.0}, force=True)
            with blocked(tmp_path / "run") if rank == 0 else torch.no_grad():
                manager.save(2, state_at(2), force=True)
                with pytest.raises(StorageError):
                    for step in range(3, 3000):
                        time.sleep(0.01)
                        torch.distributed.barrier()
                        manager.save(step, state_at(step))
            manager.save(step, state_at(step), force=True)
        return step

    first, second = run_ranks(2, job)
    assert first == second == restored(tmp_path / "run")


def test_ranks_hear_of_a_failing_root_before_they_time_out(s3):
    def job(rank, root, options):
        with (
            dc.CheckpointManager(root, timeout=3, storage_options=options) as manager,
            pytest.raises(StorageError, match="InternalError"),
        ):
            manager.restore(state_at(0))

    with Proxy(s3.endpoint, {"500": 1}) as proxy:
        run_ranks(2, job, s3.new_bucket(), proxy.options)


def test_a_step_that_is_not_due_needs_no_other_rank(tmp_path):
    def job(rank):
        with dc.CheckpointManager(tmp_path, every=1000, timeout=20) as manager:
            for turn in range(2):
                if turn == rank:
                    assert not any(manager.save(step, None) for step in range(1, 1000))
                torch.distributed.barrier()
            return manager.save(1000, state_at(1000))

    assert run_ranks(2, job) == [True, True]


def test_many_saves_and_managers_leave_nothing_behind(tmp_path):
    def job(rank):
        store, counts = torch.distributed.group.WORLD.get_group_store(), []
        for first in range(1, 40, 10):
            train(
                tmp_path / "run", range(first, first + 10), keep_last=2, archive=tmp_path / "far", archive_keep_last=2
            )
            gc.collect()
            torch.distributed.barrier()
            files = len(list(tmp_path.rglob("*")))
            counts.append((store.num_keys(), threading.active_count(), psutil.Process().num_fds(), files))
            torch.distributed.barrier()
        return counts

    for counts in run_ranks(2, job):
        assert counts[-1][:3] == counts[1][:3]
        assert counts[-1][3] <= counts[0][3] + 4


def test_a_steps_folder_is_not_taken_for_a_new_run(tmp_path):
    with dc.CheckpointManager(tmp_path) as manager:
        manager.save(7, state_at(7))
        folder = manager.path(7)
    with pytest.raises(dc.CheckpointError, match="one checkpoint, not the root of a run"):
        restored(folder)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/manifest.json").write_text('{"name": "of another tool"}')
    assert restored(tmp_path / "other") is None
