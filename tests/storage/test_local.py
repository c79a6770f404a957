import errno
import fcntl
import os
import stat
import subprocess
import sys

import pytest

from dcheckpoint.errors import DamagedError, ExistsError, NotFoundError, StorageError
from dcheckpoint.sizes import MIB
from dcheckpoint.storage import open_store, posix
from tests.storage.helpers import aligned, names, noise, read_file, write_file

DATA = noise(MIB + 17)


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0))


def intercept(monkeypatch, handler):
    """Route each transfer through `handler(real call, descriptor, buffer, offset)`."""
    for name in ("preadv", "pwritev"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, views, at, real=real: handler(real, fd, views[0], at))


def test_only_large_aligned_private_transfers_are_direct(tmp_path, monkeypatch):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        pytest.skip("no direct I/O here")
    routes, store = [], open_store(tmp_path)
    intercept(monkeypatch, lambda real, fd, view, at: routes.append(is_direct(fd)) or real(fd, [view], at))
    write_file(store, "file", DATA)
    for shared, offset, count in [(False, 0, len(DATA)), (True, 0, MIB), (False, 1, MIB), (False, 0, 4096)]:
        with store.open("file", shared) as reader:
            reader.read_into(aligned(count), offset, count)
    assert routes == [True, True, False, False, False]
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("trouble", ["open", "transfer", 65536, 65537])
def test_refused_direct_io_and_short_transfers(tmp_path, monkeypatch, trouble):
    real_open = os.open

    def open_plainly(path, flags, *args, **kwargs):
        direct = flags & getattr(os, "O_DIRECT", 0)
        return (failing(errno.EINVAL) if direct else real_open)(path, flags, *args, **kwargs)

    if trouble == "open":
        monkeypatch.setattr(os, "open", open_plainly)
    elif trouble == "transfer":
        refuse = failing(errno.EINVAL)
        intercept(monkeypatch, lambda real, fd, view, at: (refuse if is_direct(fd) else real)(fd, [view], at))
    else:
        intercept(monkeypatch, lambda real, fd, view, at: real(fd, [view[:trouble]], at))
    write_file(open_store(tmp_path), "file", DATA)
    assert (tmp_path / "file").read_bytes() == read_file(open_store(tmp_path), "file", len(DATA)) == DATA


@pytest.mark.parametrize(("module", "call"), [(posix, "reserve"), (os, "pwritev"), (os, "fsync")])
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch, module, call):
    monkeypatch.setattr(module, call, failing(errno.ENOSPC))
    store = open_store(tmp_path)
    for write in (store.put, lambda *args: write_file(store, *args)):
        with pytest.raises(StorageError, match=f"{tmp_path}/file: No space left"):
            write("file", DATA)
    assert os.listdir(tmp_path) == []


def test_files_and_new_folders_are_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    write_file(open_store(tmp_path / "a/b"), "c/file", b"x")
    assert set(synced) == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}
    synced.clear()
    open_store(tmp_path).put("small", b"x", exclusive=True)
    assert synced == [(tmp_path / "small").stat().st_ino, tmp_path.stat().st_ino]


@pytest.mark.parametrize("supported", [True, False])
def test_the_drives_cache_is_flushed_where_fsync_does_not(tmp_path, monkeypatch, supported):
    calls, command = [], 51

    def control(descriptor, given):
        assert given == command
        return calls.append("full") if supported else failing(errno.ENOTSUP)()

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", command, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    open_store(tmp_path).put("file", b"x")
    assert calls == ["full" if supported else "plain"] * 2  # the file and its folder


def test_a_system_that_is_not_posix_is_named():
    script = "import subprocess, sys; sys.modules['fcntl'] = None; import dcheckpoint as dc; dc.open('step')"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "CheckpointError: dcheckpoint needs a POSIX system" in error


def test_modes_follow_the_umask(tmp_path):
    before = os.umask(0o002)
    try:
        open_store(tmp_path / "a").put("small", b"x", exclusive=True)
        write_file(open_store(tmp_path / "a"), "large", DATA)
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"a": 0o775, "small": 0o664, "large": 0o664}


@pytest.mark.parametrize("renames_exclusively", [True, False])
def test_without_hard_links(tmp_path, monkeypatch, renames_exclusively):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    if not renames_exclusively:
        monkeypatch.setattr(posix, "_rename_if_absent", lambda *paths: False)
    store = open_store(tmp_path)
    store.put("file", b"first", exclusive=True)
    with pytest.raises(ExistsError):
        store.put("file", b"other", exclusive=True)
    assert not store.link(store, "file", "copy")
    assert (os.listdir(tmp_path), store.read("file", 9)) == (["file"], b"first")


def test_symbolic_links_and_pipes(tmp_path):
    (tmp_path / "blob").write_bytes(b"abc")
    folder = tmp_path / "snapshot"
    folder.mkdir()
    for name, target in {"file": "../blob", "broken": "gone", "loop": "loop", "self": "."}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    store = open_store(folder)
    assert (names(store, recursive=True), store.stat("file").size) == (["file"], 3)
    with pytest.raises(NotFoundError):
        store.read("pipe", 9)
    assert store.link(store, "file", "copy")
    assert not (folder / "copy").is_symlink()
    write_file(store, "file", b"new")
    assert (tmp_path / "blob").read_bytes() == b"abc"


def test_an_open_file_stays_the_same_file(tmp_path):
    store, buffer = open_store(tmp_path), aligned(MIB)
    store.put("file", DATA)
    with store.open("file") as reader:
        store.put("file", noise(MIB, seed=1))
        reader.read_into(buffer, 0, MIB)
    assert buffer[:MIB] == DATA[:MIB]
    with store.open("file") as reader, pytest.raises(DamagedError):
        os.truncate(tmp_path / "file", 5000)
        reader.read_into(buffer, 0, MIB)


def test_failures_do_not_look_like_absence(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.put("file", b"")
    store.put("folder/inner", b"")
    with pytest.raises(StorageError, match="is not a folder"):
        store.put("file/below", b"")
    with pytest.raises(StorageError, match="folder"):
        store.delete(["folder", "file"])
    assert names(store) == ["folder"]
    for name in ("a\0b", "\ud800", "x" * 5000):
        with pytest.raises(StorageError):
            store.read(name, 9)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Input/output error"):
        patch.setattr(os, "listdir", failing(errno.EIO))
        store.list()
