"""What bad disks and careless copies do to a native checkpoint."""

import json
import random
import shutil

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError
from tests.saving.states import assert_holds, assert_same, failure, layout, part, whole
from tests.support.ranks import run_ranks


def state(seed):
    return whole(seed, rows=600) | {"blob": bytes([seed]) * 5000}


@pytest.fixture
def folder(tmp_path):
    dc.save(state(1), tmp_path / "a", max_shard_size=80_000)
    return tmp_path / "a"


def assert_damaged(folder, name):
    with pytest.raises(DamagedError, match=name):
        dc.load(state(2), folder)
    (problem,) = dc.verify(folder).problems
    assert name in problem


def test_any_flipped_bit_or_lost_end_of_any_file_is_caught(folder):
    draw = random.Random(0)
    for path in folder.iterdir():
        data = path.read_bytes()
        for at in [0, 8, 40, len(data) - 2, len(data) - 9, *draw.sample(range(len(data) - 1), 15)]:
            path.write_bytes(data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :])
            assert_damaged(folder, path.name)
            path.write_bytes(data[:at])
            assert_damaged(folder, path.name)
        path.write_bytes(data)
    assert_holds(folder, state(1))


def test_missing_swapped_and_stale_files_are_caught(folder, tmp_path):
    dc.save(state(3), tmp_path / "b", max_shard_size=80_000)
    paths = sorted(folder.glob("*.safetensors"))
    for path, stale in zip(paths, sorted((tmp_path / "b").glob("*.safetensors")), strict=True):
        data = path.read_bytes()
        assert stale.stat().st_size == len(data)
        for other in (stale, paths[paths.index(path) - 1]):
            shutil.copy(other, path)
            assert_damaged(folder, path.name)
        path.unlink()
        assert_damaged(folder, f"{path.name} is missing")
        path.write_bytes(data)
    shutil.copy(tmp_path / "b" / "manifest.json", folder)
    assert "is missing" in failure(dc.load, state(2), folder)
    (folder / "manifest.json").unlink()
    assert failure(dc.load, state(2), folder).startswith("NotFoundError") and not dc.verify(folder).ok
    assert "unfinished save" in failure(dc.open, folder)


def test_a_partial_read_checks_the_blocks_that_it_takes(tmp_path):
    weight = torch.randn(1000, 100)
    dc.save({"w": weight}, tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    with path.open("r+b") as file:
        file.seek(300_000)
        file.write(b"oops")
    assert torch.equal(dc.open(tmp_path)["w"][:600], weight[:600])
    assert "DamagedError" in failure(dc.open(tmp_path)["w"].__getitem__, (slice(700, 701), 3))


def test_a_newer_version_is_no_damage_and_a_reformatted_manifest_reads_the_same(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert_holds(folder, state(1))
    path.write_text('{"format": "dcheckpoint", "version": 99, "all else": "may change"}')
    for error in (failure(dc.load, state(2), folder), failure(dc.verify, folder)):
        assert error.startswith("CheckpointError") and "version 99" in error and "upgrade" in error


def test_damage_that_one_rank_meets_is_raised_on_all(tmp_path):
    def job(rank):
        for name in "abc":
            dc.save({"split": part(1)["split"]}, tmp_path / name, layout=layout())
        if rank == 1:
            next(tmp_path.glob("a/model-00001-*")).unlink()
            path = next(tmp_path.glob("b/model-00001-*"))
            path.write_bytes(path.read_bytes()[:-20] + b"oops" + path.read_bytes()[-16:])
        live = {"split": part(2)["split"]}
        missing = failure(dc.load, live, tmp_path / "a", layout=layout())
        assert_same(live, {"split": part(2)["split"]})
        flipped = failure(dc.load, live, tmp_path / "b", layout=layout())
        different = failure(dc.load, live, tmp_path / "bc"[rank], layout=layout())
        dc.load(live, tmp_path / "c", layout=layout())
        assert_same(live, {"split": part(1)["split"]})
        return missing, flipped, different

    ((missing, flipped, different),) = set(run_ranks(2, job))
    assert missing.startswith("DamagedError: rank 1: ") and "is missing" in missing
    assert flipped.startswith("DamagedError: rank 1: ") and "checksum" in flipped
    assert "different" in different
