"""Saves that go wrong: all ranks hear why, nothing is lost, and the next save works."""

import os
import resource
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc
from dcheckpoint.saving import commit
from dcheckpoint.saving.hooks import SaveHooks
from dcheckpoint.storage.local import LocalStore
from dcheckpoint.storage.local_files import LocalWriter
from tests.saving.states import assert_holds, failure, files_in, layout, part, store_keys, whole
from tests.support.proxy import Proxy, error_reply
from tests.support.ranks import run_ranks
from tests.support.s3 import KEY, SECRET


def in_background(*arguments, **options):
    return dc.async_save(*arguments, **options).result()


def make_old(paths):
    for path in paths:
        os.utime(path, (time.time() - 25 * 3600,) * 2)


def test_refused_saves_leave_the_folder_as_it_was(tmp_path):
    def job(rank):
        dc.save(part(1), tmp_path / "a", layout=layout())
        before, keys = files_in(tmp_path / "a"), store_keys()
        for save in (dc.save, in_background):

            def refused(state=None, path=tmp_path / "a", save=save, **options):
                return failure(save, state or part(2), path, **{"layout": layout(), "overwrite": True} | options)

            assert "ExistsError" in (error := refused(overwrite=False)) and "overwrite=True" in error
            error = refused(path=tmp_path / ("b" if rank == 2 else "a"))
            assert f"rank 0 came to save to {tmp_path}/a, but rank 2 to save to {tmp_path}/b" in error
            assert "rank 1: A path must be text" in refused(path=None if rank == 1 else tmp_path / "a")
            assert "rank 2: 'big' is not a size" in refused(max_shard_size="big" if rank == 2 else "1GB")
            assert "leave a gap" in refused(layout=dc.Layout(splits={"split": dc.Split(0, rank, 4)}))
            flat = dc.Layout(splits={"w": dc.Flat((8,), 2 * rank, 2 * rank + 4)})
            assert "parts overlap at element [2]" in refused({"w": torch.ones(4)}, layout=flat)
            assert "rank 1: w" in refused({"w": torch.ones(4, device="meta" if rank == 1 else "cpu")})
            for culprit in (0, 2):  # the kernel refuses this rank's bytes, as it does on a full disk
                limits = resource.getrlimit(resource.RLIMIT_FSIZE)
                resource.setrlimit(resource.RLIMIT_FSIZE, (100 if rank == culprit else limits[0], limits[1]))
                assert refused().startswith(f"StorageError: rank {culprit}: Cannot write {tmp_path}/a/")
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert store_keys() == keys and files_in(tmp_path / "a") == before
        if rank != 1:
            assert "rank 1 did not arrive" in failure(dc.save, part(2), tmp_path / "c", layout=layout(), timeout=0.8)
        dist.barrier()
        dc.save(part(3), tmp_path / "c", layout=layout())

    run_ranks(3, job)
    assert files_in(tmp_path) == ["a", "c"]
    assert_holds(tmp_path / "a", whole(1))
    assert_holds(tmp_path / "c", whole(3))


def test_folders_that_the_nodes_do_not_share_are_refused(tmp_path):
    def job(rank):
        os.mkdir(tmp_path / str(rank))
        os.chdir(tmp_path / str(rank))
        return failure(dc.save, part(), "/proc/self/cwd/run", layout=layout())  # one path, and a folder for each

    for error in run_ranks(2, job):
        assert "StorageError: the first rank cannot see" in error and "All ranks must share the folder" in error
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_manifest_that_cannot_be_written_or_loses_a_race_takes_its_files_along(tmp_path):
    class Rival(SaveHooks):
        def before_commit(self, manifest):
            shutil.copytree(tmp_path / "rival", tmp_path / "a", dirs_exist_ok=True)

    dc.save(whole(1), tmp_path / "rival")
    assert "ExistsError" in failure(dc.Saver().start(whole(2), tmp_path / "a", hooks=Rival()).result)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "rival")

    def job(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        return failure(dc.save, {"w": torch.ones(2), "text": "x" * 3000}, tmp_path / "a", overwrite=True)

    assert "manifest.json" in run_ranks(1, job)[0]
    assert files_in(tmp_path / "a") == files_in(tmp_path / "rival")
    assert_holds(tmp_path / "a", whole(1))


@pytest.mark.parametrize(
    ("victim", "owner", "method", "survivor"),
    [(1, LocalWriter, "finish", 1), (0, LocalStore, "put", 1), (0, LocalStore, "delete", 2)],
    ids=["writing", "committing", "clearing"],
)
def test_an_overwrite_that_is_killed_leaves_a_whole_checkpoint(tmp_path, victim, owner, method, survivor):
    def job(rank):
        dc.save(part(1), tmp_path, layout=layout())
        if rank == victim:
            setattr(owner, method, lambda *arguments, **options: os.kill(os.getpid(), signal.SIGKILL))
        dist.barrier()
        return failure(in_background, part(2), tmp_path, layout=layout(), overwrite=True, timeout=1.5)

    error = run_ranks(2, job, may_die=[victim])[1 - victim]
    assert error.startswith("RankTimeoutError") and f"rank {victim} did not answer" in error
    assert_holds(tmp_path, whole(survivor))
    (tmp_path / "notes.txt").write_text("mine")
    make_old(tmp_path.iterdir())
    report = dc.save(whole(3), tmp_path, overwrite=True)
    assert [name for name in files_in(tmp_path) if report.id not in name] == ["manifest.json", "notes.txt"]
    assert_holds(tmp_path, whole(3))


def test_an_overwrite_spares_the_files_of_a_save_that_may_still_commit(tmp_path):
    dc.save(whole(1), tmp_path)
    recent = [".dcheckpoint-0123456789abcdef.tmp", "model-00000-0-0123456789ab.safetensors"]
    for name in recent:
        (tmp_path / name).touch()
    report = dc.save(whole(2), tmp_path, overwrite=True)
    assert [name for name in files_in(tmp_path) if report.id not in name] == [recent[0], "manifest.json", recent[1]]


def test_a_damaged_checkpoint_can_be_overwritten_but_a_newer_one_cannot(tmp_path):
    dc.save(whole(1), tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_bytes(manifest.read_bytes()[:50])
    assert "ExistsError" in failure(dc.save, whole(2), tmp_path)
    dc.save(whole(2), tmp_path, overwrite=True)
    assert_holds(tmp_path, whole(2))
    manifest.write_text(manifest.read_text().replace('"version":1', '"version":99'))
    before = files_in(tmp_path)
    assert "upgrade dcheckpoint" in failure(dc.save, whole(3), tmp_path, overwrite=True)
    assert files_in(tmp_path) == before


def test_a_failure_that_nobody_took_is_raised_once_by_the_next_call(tmp_path):
    dc.save(whole(1), tmp_path / "a")
    with dc.Saver() as saver:
        saver.async_save(whole(2), tmp_path / "a")
        assert "ExistsError" in failure(saver.save, whole(3), tmp_path / "b")
        saver.save(whole(3), tmp_path / "b")
        saver.async_save(whole(2), tmp_path / "a")
        assert "ExistsError" in failure(saver.close)
    assert_holds(tmp_path / "b", whole(3))


def test_s3_that_refuses_or_stalls_for_one_rank_fails_all(s3):
    root, direct = s3.new_bucket(), s3.options
    with Proxy(s3.endpoint) as proxy:
        proxied = proxy.options
        if not s3.is_minio:  # moto takes any credentials
            proxy.inject(error_reply(403, "SignatureDoesNotMatch"), "Credential=nobody", times=-1)
        proxy.inject("stall", rf"(?s)^PUT /\S*/a/model-00001.*Credential={KEY}", times=-1)

        def job(rank):
            def save(seed, path, options, **more):
                return dc.save(part(seed), path, layout=layout(), storage_options=options, **more)

            save(1, f"{root}/a", direct)
            wrong = proxied | {"key": "nobody", "secret": "not-the-secret"} if rank == 1 else direct
            errors = [
                failure(save, 2, "s3://no-such-bucket/a", direct),
                failure(save, 2, f"{root}/a", wrong, overwrite=True),
                failure(save, 2, f"{root}/a", proxied, overwrite=True, timeout=4),
            ]
            save(3, f"{root}/b", direct)
            return tuple(errors)

        ((bucket, credentials, stalled),) = set(run_ranks(2, job))
    assert bucket.startswith("StorageError") and "the bucket does not exist" in bucket
    assert credentials.startswith("StorageError: rank 1") and "check the credentials" in credentials
    assert stalled.startswith("StorageError: rank 1") and "stalled" in stalled
    assert not any(secret in bucket + credentials + stalled for secret in (SECRET, "not-the-secret"))
    assert_holds(f"{root}/a", whole(1), storage_options=direct)
    assert_holds(f"{root}/b", whole(3), storage_options=direct)
    assert s3.client.list_objects_v2(Bucket=root[5:], Prefix="a/")["KeyCount"] == 3


def test_a_commit_on_s3_whose_reply_is_lost_or_that_is_refused(s3, monkeypatch):
    path = s3.new_bucket() + "/a"
    with Proxy(s3.endpoint) as proxy:
        proxy.inject("drop", r"^PUT \S*manifest.json")
        dc.save(whole(1), path, storage_options=proxy.options)
        assert proxy.counts()["drop"] == 1
        proxy.inject(error_reply(403, "AccessDenied"), r"^PUT \S*manifest.json")
        assert "AccessDenied" in failure(dc.save, whole(2), path, storage_options=proxy.options, overwrite=True)
    assert_holds(path, whole(1), storage_options=s3.options)
    bucket = {"Bucket": path.split("/")[2]}
    key = "a/model-00000-0-0123456789ab.safetensors"
    s3.client.create_multipart_upload(**bucket, Key=key)
    for age, uploads, files in ((3600, 1, 3), (-3600, 0, 2)):
        monkeypatch.setattr(commit, "_DEBRIS_AGE", age if s3.is_minio else age + 10**9 * (age > 0))  # moto's is 2010
        dc.save(whole(3), path, storage_options=s3.options, overwrite=True)
        assert len(s3.client.list_multipart_uploads(**bucket, Prefix=key).get("Uploads", ())) == uploads
        assert s3.client.list_objects_v2(**bucket)["KeyCount"] == files
