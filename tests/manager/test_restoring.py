"""`restore` gives None only for a new run, writes nothing, and works beside a running job."""

import os
import re
import shutil
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import dcheckpoint as dc
from dcheckpoint.errors import NotFoundError, StorageError
from tests.manager.runs import contents, folders, restored, state_at, train, weights
from tests.support.proxy import Proxy
from tests.support.ranks import run_ranks


def files(*names):
    def make(root):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            torch.save({}, root / name)

    return make


def loose(root):
    for step in (9, 100):
        dc.save(state_at(step), root / f"step-{step}")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (loose, "step-100"),
        (lambda root: dc.save(state_at(1), root / "warm"), "warm"),
        (lambda root: dcp.save(state_at(1), checkpoint_id=root / "checkpoint/step-5"), "checkpoint/step-5"),
        (lambda root: dcp.save(state_at(1), checkpoint_id=root), ""),
        (lambda root: train(root / "llama", [1]), "llama"),
        (lambda root: train(root / "llama/checkpoints", [1]), "llama/checkpoints"),
        (files("checkpoint-500/trainer_state.json", "checkpoint-500/model.safetensors"), "checkpoint-500"),
        (files("checkpoint-8/adapter_model.safetensors"), "checkpoint-8"),
        (files("iter_0000003/mp_rank_00/model_optim_rng.pt"), "iter_0000003"),
        (files("global_step7/mp_rank_00_model_states.pt", "latest"), "global_step7"),
        (files("lightning_logs/version_0/checkpoints/a.ckpt"), "lightning_logs/version_0/checkpoints/a.ckpt"),
        (files("train/weights/last.pt"), "train/weights/last.pt"),
        (files("models/model_100.pt"), "models/model_100.pt"),
        (files("saved/1000.pt"), "saved/1000.pt"),
        (files("last.ckpt"), "last.ckpt"),
        (files("model_epoch_3.pt"), "model_epoch_3.pt"),
        (files("model.safetensors", "config.json"), ""),
    ],
)
def test_other_checkpoints_are_no_new_run(tmp_path, make, named):
    make(tmp_path / "run")
    with pytest.raises(dc.CheckpointError, match=re.escape(str(tmp_path / "run" / named)) + "[ .]"):
        restored(tmp_path / "run")
    with pytest.raises(dc.CheckpointError, match=re.escape(str(tmp_path / "run" / named)) + "[ .]"):
        restored(tmp_path / "wiped", archive=tmp_path / "run")


def test_the_way_on_that_the_error_gives_works(s3):
    root, options = s3.new_bucket(), {"storage_options": s3.options}
    dc.save(state_at(500), f"{root}/step-500", **options)
    state = state_at(0)
    with dc.CheckpointManager(root, keep_last=1, **options) as manager:
        with pytest.raises(dc.CheckpointError, match=r"such as (\S+)\. .*load\(state, path\)") as refusal:
            manager.restore(state)
        dc.load(state, re.search(r"such as (\S+)\. ", str(refusal.value))[1], **options)
        manager.save(500, state)
    assert restored(root, **options) == 500
    assert dc.verify(f"{root}/step-500", **options).ok


def test_what_a_new_job_has_beside_its_steps_is_no_run(tmp_path):
    files("data/train.bin", "logs/events.out", "config.yaml", "tokenizer/tokenizer.json", "mean.pt")(tmp_path)
    files("data/0/train.bin", "data/epoch_0.bin")(tmp_path)
    for base in ("llama", "base-checkpoint"):
        (tmp_path / base).mkdir()
        save_file({"w": weights(1)}, tmp_path / base / "model.safetensors")
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "wandb").symlink_to("nowhere")
    files("step-00000001-1.1-abcdef/model-00000-0-0123456789ab.safetensors")(tmp_path)
    assert restored(tmp_path) is None


@pytest.mark.parametrize(("link", "root"), [("run", "run"), ("disk", "disk/a/run"), ("step-00000005-1.1-abcdef", "")])
def test_a_link_that_leads_nowhere_is_no_new_run(tmp_path, link, root):
    (tmp_path / link).symlink_to("/not/mounted")
    with pytest.raises(StorageError, match=f"{link} is a link to /not/mounted, which does not exist"):
        restored(tmp_path / root)


def test_an_archive_is_no_stand_in_for_a_root_that_is_not_mounted(tmp_path):
    train(tmp_path / "far", [1])
    (tmp_path / "run").symlink_to("/not/mounted")
    with pytest.raises(StorageError, match="run is a link to /not/mounted"):
        restored(tmp_path / "run", archive=tmp_path / "far")


@pytest.mark.parametrize("has_claims", [True, False])
def test_another_runs_archive_is_refused(tmp_path, has_claims):
    train(tmp_path / "ours", [10])
    train(tmp_path / "theirs", [100], archive=tmp_path / "far")
    train(tmp_path / "theirs", [200], archive=tmp_path / "far", archive_keep_last=1 if has_claims else None)
    for claim in () if has_claims else tmp_path.glob("*/journal/epoch-?"):
        claim.unlink()
    before = contents(tmp_path)
    with pytest.raises(dc.CheckpointError, match="holds another run"):
        train(tmp_path / "ours", [20], archive=tmp_path / "far", archive_keep_last=1, keep_last=1)
    assert contents(tmp_path) == before
    assert restored(tmp_path / "theirs", archive=tmp_path / "far") == 200


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_root_and_an_archive_that_have_both_gone_on_make_the_user_choose(tmp_path, jobs):
    here, options = tmp_path / "here", {"archive": tmp_path / "far", "archive_keep_last": 2}
    train(here, [20], **options)
    train(tmp_path / "elsewhere", [500, 1000], **options)
    for job in range(jobs):
        train(here, [30 + job], keep_last=1)
    with pytest.raises(dc.CheckpointError, match=rf"restore\(step={29 + jobs}\) or restore\(step=1000\)"):
        restored(here, **options)
    train(here, [1500], resume=1000, **options)
    assert restored(here, **options) == restored(tmp_path / "elsewhere", **options) == 1500


def test_metrics_that_are_replaced_under_a_reader_are_no_damage(s3):
    root = s3.new_bucket()
    with Proxy(s3.endpoint) as proxy, dc.CheckpointManager(root, storage_options=s3.options) as trainer:

        def go_on():
            trainer.save(1, {}, metrics={"loss": 2})
            trainer.save(2, state_at(2))
            trainer.wait()

        trainer.save(1, state_at(1))
        trainer.save(1, {}, metrics={"loss": 1})
        trainer.wait()
        proxy.inject(go_on, r"^GET \S+metrics-1")
        assert restored(root, storage_options=proxy.options) == 1


def test_a_file_is_no_new_run(tmp_path):
    torch.save(state_at(1), tmp_path / "model.pt")
    with pytest.raises(dc.CheckpointError, match="is a file, not the root of a run"):
        restored(tmp_path / "model.pt")


def test_a_job_that_only_restores_writes_nothing(tmp_path, caplog):
    train(tmp_path / "run", [1, 2, 3])
    shutil.rmtree(folders(tmp_path / "run", 3)[0])
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    assert restored(tmp_path / "run", keep_last=1, archive=tmp_path / "far") == 2
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
    assert "Steps 1, 2 are" in caplog.text and "Any call of save() goes on with the copy" in caplog.text


def test_a_root_that_may_only_be_read_restores(s3):
    root = s3.new_bucket()
    train(root, [1], storage_options=s3.options)
    with Proxy(s3.endpoint) as proxy:
        options = {"storage_options": proxy.options, "archive_storage_options": proxy.options}
        assert restored(f"{root}/", archive=s3.new_bucket(), keep_last=1, **options) == 1
        assert {head.split()[0] for head in proxy.heads} == {"GET"}


@pytest.mark.parametrize("moment", [r"^GET \S+manifest\.json", r"^GET \S+safetensors"])
@pytest.mark.parametrize("prunes", [1, 10])
def test_a_step_pruned_under_a_reader_is_not_damage_and_is_not_chased_for_ever(s3, caplog, moment, prunes):
    root, lock = s3.new_bucket(), threading.Lock()
    with Proxy(s3.endpoint) as proxy, dc.CheckpointManager(root, keep_last=1, storage_options=s3.options) as trainer:

        def train_on():
            with lock:
                step = max(trainer.steps(), default=0) + 1
                trainer.save(step, state_at(step))
                trainer.wait()

        train_on()
        proxy.inject(train_on, moment, times=prunes)
        with dc.CheckpointManager(root, storage_options=proxy.options) as reader:
            if prunes == 1:
                assert (reader.restore(state_at(0)), reader.report.skipped) == (2, {})
            else:
                with pytest.raises(NotFoundError, match=r"prunes the steps .* faster than this one reads"):
                    reader.restore(state_at(0))
    assert "damaged" not in caplog.text


def test_follow_gives_each_step_as_it_commits(tmp_path):
    root, seen = tmp_path / "run", []

    def evaluate():
        for step, path in dc.follow(root, after=1):
            seen.append(step)
            assert torch.equal(dc.open(path)["weights"].read(), weights(step))
            handed_over.release()
            if step == 9:
                return

    handed_over, reader = threading.Semaphore(0), threading.Thread(target=evaluate, daemon=True)
    reader.start()
    for steps, back_to in [([1, 2], None), ([3], None), ([4], None), ([3], 2), ([9], None)]:
        train(root, steps, resume=back_to)
        assert handed_over.acquire(timeout=60)
    reader.join()
    assert seen == [2, 3, 4, 3, 9]
    assert [step for step, _ in dc.follow(root, timeout=0)] == [1, 2, 3, 9]


def test_follow_leaves_out_what_was_pruned_meanwhile_and_ends_on_time(tmp_path):
    train(tmp_path, [1, 2, 3])
    seen = []
    for step, _ in dc.follow(tmp_path, timeout=0.2):
        seen.append(step)
        if step == 1:
            train(tmp_path, [4], keep_last=2)
    assert seen == [1, 3, 4]


def test_follow_refuses_what_would_never_give_a_step(tmp_path):
    train(tmp_path / "run", [1])
    with pytest.raises(dc.CheckpointError, match="is not the root of a run, but"):
        next(dc.follow(tmp_path))
    for options in ({"after": "5"}, {"timeout": -1}, {"timeout": "1h"}):
        with pytest.raises(dc.CheckpointError, match=next(iter(options))):
            dc.follow(tmp_path / "run", **options)


def test_all_ranks_hear_that_the_root_holds_something_else(tmp_path):
    def job(rank):
        with pytest.raises(dc.CheckpointError, match="step-100"):
            restored(tmp_path)
        return os.listdir(tmp_path)

    loose(tmp_path)
    assert [sorted(names) for names in run_ranks(2, job)] == [["step-100", "step-9"]] * 2
