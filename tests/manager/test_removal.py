"""Nothing is deleted that is not the manager's own, or that a run would miss."""

import ast
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, StorageError
from dcheckpoint.manager.retention import Policy, prune
from dcheckpoint.storage import open_store
from tests.manager.runs import blocked, contents, damage, folders, model_at, numbers, restored, state_at, train, tuned
from tests.support.proxy import Proxy, error_reply
from tests.support.ranks import run_ranks


def test_only_the_storage_layer_deletes_without_the_check():
    package = Path(dc.__file__).parent
    direct = {
        file.relative_to(package).parts[0]
        for file in package.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr in ("delete", "tidy", "unlink", "rmtree", "rmdir")
        and ast.unparse(node.value) not in ("removal", "leftovers")
    }
    assert direct == {"storage"}


@pytest.mark.parametrize("how", ["folder", "files", "unfinished", "archive"])
def test_another_runs_files_are_never_touched_through_a_link(tmp_path, how):
    old, new = tmp_path / "old", tmp_path / "new"
    train(old, [1, 2, 3], tuned)
    new.mkdir()
    if how == "unfinished":
        (folders(old, 1)[0] / "manifest.json").unlink()
    for folder in folders(old):
        if how == "files":
            shutil.copytree(folder, new / folder.name, copy_function=os.symlink)
        else:
            (new / folder.name).symlink_to(folder)
    before = contents(old)
    if how == "archive":
        train(tmp_path / "fast", [4, 5, 6], tuned, archive=new, archive_keep_last=1)
    else:
        train(new, [4, 5, 6], tuned, keep_last=1, keep_every=3)
    prune(open_store(new), Policy(1))
    assert contents(old) == before
    assert [number for number in numbers(new) if number > 3] == [6]


def test_a_root_that_is_a_link_is_pruned_as_any_other(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "run").symlink_to("disk")
    assert train(tmp_path / "run", [1, 2], keep_last=1) == numbers(tmp_path / "disk") == [2]


def test_the_root_under_another_name_is_no_archive(tmp_path, s3):
    (tmp_path / "backup").symlink_to(tmp_path / "run")
    with pytest.raises(dc.CheckpointError, match="another place"):
        dc.CheckpointManager(tmp_path / "run", archive=tmp_path / "backup")
    root = s3.new_bucket()
    alias = f"boto3:{root}.{s3.endpoint.removeprefix('http://')}"
    options = {"storage_options": s3.options, "archive_storage_options": s3.options}
    with pytest.raises(dc.CheckpointError, match="another place"):
        train(root, [1, 2], archive=alias, archive_keep_last=1, **options)
    assert restored(root, 1, storage_options=s3.options) == 1


def test_prune_reads_the_step_that_it_relies_on(tmp_path):
    train(tmp_path, [1, 2, 3])
    damage(folders(tmp_path, 3)[0])
    with pytest.raises(DamagedError, match="Nothing was pruned, because step 3 is damaged"):
        prune(open_store(tmp_path), Policy(1))
    assert numbers(tmp_path) == [1, 2, 3]


def test_a_debt_to_the_archive_outlives_jobs_that_have_none(tmp_path, caplog):
    root, far = tmp_path / "run", tmp_path / "far"
    with blocked(far), pytest.raises(StorageError):
        train(root, [2, 3], archive=far, keep_last=1, timeout=0.3)
    assert train(root, [4, 5], keep_last=1) == [2, 3, 5]
    assert "is still owed these steps, which therefore stay: 2, 3" in caplog.text
    assert train(root, [6, 7], keep_last=1) == [2, 3, 7]
    assert [step.step for step in prune(open_store(root), Policy(1), dry_run=True, keep_owed=False).kept] == [7]
    assert train(root, [8], keep_last=1, archive=far) == [8]
    assert numbers(far) == [2, 3, 7, 8]


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3500k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_on_a_full_disk_the_oldest_owed_steps_give_way(tmp_path, small_disk):
    def job(rank):
        events = []
        options = {"archive": tmp_path / "far", "keep_last": 1, "keep_every": 2, "on_event": events.append}
        manager = dc.CheckpointManager(small_disk, timeout=20, **options)
        for step in (1, 2, 3, 5, 7, 9):
            if step == 9:
                with pytest.raises(StorageError, match="No space left"):  # the rules keep all that is there
                    manager.save(step, {f"w{n}": torch.full((125_000,), float(step)) for n in range(2)})
                    manager.wait()
            else:
                manager.save(step, {f"w{n}": torch.full((125_000,), float(step)) for n in range(2)})
        manager.request_stop()
        manager.close()
        return [event.step for event in events if "is full" in (event.error or "")]

    with blocked(tmp_path / "far"):
        assert run_ranks(2, job)[0] == [1, 3]
    assert train(small_disk, [], lambda _: {}) == [2, 5, 7]


def test_debris_that_fills_the_disk_to_the_last_block_is_cleared(small_disk):
    train(small_disk, [1])
    dead = small_disk / "step-00000002-1.99-abcdef"
    dead.mkdir()
    with pytest.raises(OSError, match="No space"):
        (dead / "model-00000-0-0123456789ab.safetensors").write_bytes(bytes(10**7))
    assert train(small_disk, [2]) == numbers(small_disk) == [1, 2]


def test_a_torn_copy_in_the_archive_is_mended(tmp_path):
    root, far = tmp_path / "run", tmp_path / "far"
    train(root, [1, 2], archive=far)
    next(folders(far, 1)[0].glob("*.safetensors")).unlink()
    train(root, [3], archive=far)
    assert restored(far, 1) == 1


@pytest.mark.parametrize("order", ["one after the other", "at the same moment"])
def test_two_jobs_on_a_server_that_ignores_conditions(s3, order):
    root, outcomes = s3.new_bucket(), {}
    train(root, [1], storage_options=s3.options)

    def go_on(manager, first):
        try:
            for step in range(first, first + 3):
                manager.save(step, state_at(step))
                manager.wait()
            outcomes[first] = "saved"
        except dc.CheckpointError as error:
            outcomes[first] = "superseded" if "superseded" in str(error) else repr(error)

    with Proxy(s3.endpoint) as proxy:
        proxy.ignores_conditions = True
        jobs = {first: dc.CheckpointManager(root, keep_last=1, storage_options=proxy.options) for first in (10, 20)}
        for manager in jobs.values():
            manager.restore(state_at(0))
        threads = [threading.Thread(target=go_on, args=(manager, first)) for first, manager in jobs.items()]
        if order == "at the same moment":
            # Each job writes its claim, and then its line, only once the other one is about to.
            together = threading.Barrier(2, timeout=30)

            def meet():
                together.wait()

            proxy.inject(meet, r"^PUT \S+/epoch-2 ", times=2)
            proxy.inject(meet, r"^PUT \S+/epoch-2-", times=2)
            proxy.inject(error_reply(404, "NoSuchKey"), r"^GET \S+/epoch-2 ", times=10**6)
            proxy.inject(error_reply(403, "AccessDenied"), r"^HEAD \S+/epoch-2 ", times=10**6)
        for thread in threads:
            thread.start()
            thread.join(None if order == "one after the other" else 0)
        for thread, manager in zip(threads, jobs.values(), strict=True):
            thread.join()
            manager.close()
    assert sorted(outcomes.values()) == ["saved", "superseded"]
    winner = next(first for first, outcome in outcomes.items() if outcome == "saved")
    assert restored(root, storage_options=s3.options) == winner + 2


def test_a_pruned_step_that_is_copied_back_is_found(tmp_path):
    train(tmp_path / "run", [1])
    (folder,) = folders(tmp_path / "run")
    shutil.copytree(folder, tmp_path / "backup")
    (folder / "notes.txt").write_text("mine")
    assert train(tmp_path / "run", [2], keep_last=1) == [2]
    shutil.copytree(tmp_path / "backup", folder, dirs_exist_ok=True)
    assert restored(tmp_path / "run", 1) == 1


LOSSES = {10: 0.9, 20: 0.1, 30: 0.6, 40: 0.7}
BEST = {"every": 10, "keep_last": 1, "keep_best": ("loss", "min")}


def test_a_metric_outlives_a_later_jobs_save_of_the_same_step(tmp_path):
    for last in (20, 20, 40):
        with dc.CheckpointManager(tmp_path, **BEST) as manager:
            for step in range((manager.restore(model_at(0)) or 0) + 10, last + 1, 10):
                manager.save(step, model_at(step), metrics={"loss": LOSSES[step]})
            manager.save(last, model_at(last), force=True)
    assert numbers(tmp_path) == [20, 40]


def test_a_metric_from_a_second_call_counts_in_later_jobs_and_in_the_archive(tmp_path):
    root, far = tmp_path / "run", tmp_path / "far"
    for step, loss in LOSSES.items():
        with dc.CheckpointManager(root, archive=far, archive_keep_last=1, **BEST) as manager:
            manager.restore(model_at(0))
            assert manager.save(step, model_at(step), metrics={"loss": 5 - step, "rate": 1})
            assert not manager.save(step, model_at(-1), metrics={"loss": torch.tensor(loss)})
    assert numbers(root) == numbers(far) == [20, 40]
    assert len(list(root.glob("journal/*.metrics-*"))) == 2


def test_a_step_restored_from_the_archive_takes_a_metric_too(tmp_path):
    options = {"every": None, "archive": tmp_path / "far", "archive_keep_last": 1, "keep_best": ("loss", "min")}
    train(tmp_path / "far", [10])
    with dc.CheckpointManager(tmp_path / "wiped", **options) as manager:
        manager.save(manager.restore(state_at(0)), state_at(10), metrics={"loss": 0.1})
        for step in (20, 30):
            manager.save(step, state_at(step), metrics={"loss": 0.5}, force=True)
    assert numbers(tmp_path / "far") == [10, 30]


def test_a_mistyped_metric_is_named_and_costs_no_best_step(tmp_path, caplog):
    with dc.CheckpointManager(tmp_path, **BEST) as manager:
        for step, loss in LOSSES.items():
            manager.save(step, model_at(step), metrics={"val_loss": loss})
    assert numbers(tmp_path) == [20, 40]
    assert caplog.text.count("keep_best goes by 'loss', which no saved step has. They have val_loss") == 1


def test_keep_every_takes_the_first_step_after_a_multiple_that_was_not_saved(tmp_path):
    assert train(tmp_path, range(7, 330, 30), keep_last=1, keep_every=100) == [127, 217, 307]


def test_a_step_found_damaged_on_its_way_to_the_archive_lets_no_other_go(tmp_path):
    root, far = tmp_path / "run", tmp_path / "far"
    refusal = pytest.raises(StorageError, match="Step 2 was not archived")
    with refusal, dc.CheckpointManager(root, archive=far, keep_last=1) as manager, blocked(far):
        for step in (1, 2):
            manager.save(step, state_at(step))
        damage(manager.path(2))
    assert restored(root) == 1
