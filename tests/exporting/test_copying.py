import threading

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, ExistsError
from dcheckpoint.exporting.copying import StoppedError, copy_checkpoint, copy_file
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.storage import open_store


@pytest.fixture
def native(source, tmp_path):
    state = {"large": torch.randn(2_500_000), "small": torch.randn(9)}
    dc.export(source(state), tmp_path / "a", format="native", max_shard_size="9MB")
    return open_store(tmp_path / "a")


def contents(store):
    return {entry.name: store.read(entry.name, 10**8) for entry in store.list()}


def spoil(path, at):
    with path.open("r+b") as file:
        file.seek(at, 0 if at >= 0 else 2)
        file.write(b"??")


def test_a_copy_to_s3_and_back_is_identical(native, s3, tmp_path):
    far = open_store(s3.new_bucket() + "/run", s3.options)
    copy_checkpoint(native, far)
    copy_checkpoint(far, back := open_store(tmp_path / "b"))
    assert contents(back) == contents(native)


@pytest.mark.parametrize("at", [20, 8_500_000, -2], ids=["header", "data", "checksums"])
def test_damage_is_mended_at_the_target_and_refused_at_the_source(at, native, tmp_path):
    target = open_store(tmp_path / "b")
    manifest = copy_checkpoint(native, target)
    first, second = (file.name(manifest.id) for file in manifest.files)
    spoil(tmp_path / "b" / first, at)
    inode = (tmp_path / "b" / second).stat().st_ino
    copy_checkpoint(native, target)
    assert contents(target) == contents(native)
    assert (tmp_path / "b" / second).stat().st_ino == inode
    spoil(tmp_path / "a" / first, at)
    with pytest.raises(DamagedError, match=first):
        copy_checkpoint(native, open_store(tmp_path / "c"))
    assert not {first, manifests.NAME} & contents(open_store(tmp_path / "c")).keys()


def test_a_file_is_copied_once_and_counted_each_time(native, tmp_path):
    manifest, target, counts = manifests.read(native), open_store(tmp_path / "b"), []
    file = manifest.files[0]
    assert [copy_file(native, target, file, manifest.id, counts.append) for _ in range(2)] == [True, False]
    assert sum(counts) == 2 * file.size


def test_a_stopped_copy_commits_nothing(native, tmp_path):
    (stop := threading.Event()).set()
    with pytest.raises(StoppedError):
        copy_checkpoint(native, open_store(tmp_path / "b"), stop=stop)
    assert not (tmp_path / "b" / manifests.NAME).exists()


def test_another_checkpoint_is_replaced_only_when_asked(native, source, tmp_path):
    dc.export(source({"w": torch.ones(1)}), tmp_path / "b", format="native")
    (tmp_path / "b/notes.txt").write_text("mine")
    target = open_store(tmp_path / "b")
    with pytest.raises(ExistsError):
        copy_checkpoint(native, target)
    copy_checkpoint(native, target, overwrite=True)
    assert contents(target) == contents(native) | {"notes.txt": b"mine"}
