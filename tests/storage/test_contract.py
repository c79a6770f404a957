"""What every store promises."""

import time
import uuid

import fsspec
import pytest

from dcheckpoint.errors import CheckpointError, DamagedError, ExistsError, NotFoundError
from dcheckpoint.sizes import GIB, MIB
from dcheckpoint.storage import address, open_store
from dcheckpoint.threads import run_all
from tests.storage.helpers import aligned, names, noise, read_file, write_file


@pytest.fixture(params=["local", "s3", "memory"])
def store(request, tmp_path):
    if request.param == "s3":
        server = request.getfixturevalue("s3")
        yield open_store(f"{server.new_bucket()}/run [1]/step", server.options)
    elif request.param == "memory":
        root = f"memory://{uuid.uuid4().hex}"
        fsspec.filesystem("memory").makedirs(root)
        yield open_store(f"{root}/run [1]/step")
        fsspec.filesystem("memory").rm(root, recursive=True)
    else:
        yield open_store(tmp_path / "run [1]" / "step")


def test_a_missing_folder_is_empty(store):
    assert store.list() == store.list(recursive=True) == []
    assert store.stat("file") is None
    store.delete(["file"])
    store.sync()
    store.tidy()
    with pytest.raises(NotFoundError, match="step/file"):
        store.read("file", 10)
    with pytest.raises(NotFoundError, match="step/file"), store.open("file") as reader:
        reader.read(0, 1)


@pytest.mark.parametrize(("parts", "rest"), [(0, 0), (0, 1), (0, 300_001), (1, 0), (2, 4097)])
def test_a_file_reads_back(store, parts, rest):
    data = noise(parts * store.part_size(0) + rest)
    write_file(store, "deep/er/file", data)
    entry = store.stat("deep/er/file")
    assert (entry.name, entry.size) == ("deep/er/file", len(data))
    assert abs(entry.modified - time.time()) < 600
    assert read_file(store, "deep/er/file", len(data)) == data


def test_any_range_reads_into_any_buffer(store):
    data = noise(MIB + 5)
    store.put("file", data)
    for shared in (False, True):
        with store.open("file", shared) as reader:
            for offset, count in [(0, 0), (0, len(data)), (1, 300_000), (4096, 300_001), (MIB + 4, 1)]:
                for buffer in (aligned(count), aligned(count)[:count], aligned(count)[1:]):
                    reader.read_into(buffer, offset, count)
                    assert buffer[:count] == data[offset : offset + count]


@pytest.mark.parametrize(("offset", "count"), [(0, 400_001), (399_999, 2), (400_000, 1), (1 << 40, 5)])
def test_a_read_past_the_end_is_damage(store, offset, count):
    store.put("file", noise(400_000))
    with store.open("file") as reader, pytest.raises(DamagedError, match="step/file"):
        reader.read_into(aligned(count), offset, count)


def test_read_has_a_limit(store):
    store.put("file", b"12345")
    store.put("empty", b"")
    assert (store.read("file", 5), store.read("empty", 0)) == (b"12345", b"")
    with pytest.raises(CheckpointError, match="larger than"):
        store.read("file", 4)


def test_put_replaces_unless_exclusive(store):
    store.put("file", b"first", exclusive=True)
    store.put("file", b"first", exclusive=True)
    with pytest.raises(ExistsError):
        store.put("file", b"other", exclusive=True)
    assert store.read("file", 9) == b"first"
    store.put("file", b"new")
    assert (store.read("file", 9), names(store)) == (b"new", ["file"])


def test_one_of_many_exclusive_puts_wins(store, request):
    if store.url.startswith("s3") and not request.getfixturevalue("s3").is_minio:
        pytest.skip("moto's conditional writes are not atomic")
    winners = []

    def race(number, _):
        try:
            store.put("file", b"%d" % number, exclusive=True)
            winners.append(b"%d" % number)
        except ExistsError:
            pass

    run_all(range(8), race, 8)
    assert winners == [store.read("file", 9)]


def test_an_aborted_file_leaves_the_earlier_one(store):
    store.put("file", b"old")
    part = store.part_size(0)
    writer = store.create("file", part + 1)
    writer.write(aligned(part), 0, part)
    assert (store.read("file", 9), names(store)) == (b"old", ["file"])
    writer.abort()
    writer.abort()
    with pytest.raises(CheckpointError):
        writer.write(aligned(1), part, 1)
    with pytest.raises(CheckpointError):
        writer.finish()
    assert (store.read("file", 9), names(store)) == (b"old", ["file"])


def test_missing_bytes_never_make_a_file(store):
    writer = store.create("file", 5)
    with pytest.raises(CheckpointError, match="0 of its 5 bytes"):
        writer.finish()
    writer.abort()
    with pytest.raises(CheckpointError, match="buffer of 4"):
        store.create("file", 5).write(memoryview(b"1234"), 0, 5)
    assert names(store) == []


def test_abort_leaves_a_finished_file(store):
    writer = store.create("file", 1)
    writer.write(memoryview(b"x"), 0, 1)
    writer.finish()
    writer.abort()
    assert store.read("file", 1) == b"x"


def test_listing(store):
    for name in ("a", "sub/b", "sub/deep/c"):
        store.put(name, b"12")
    store.parent()[0].put("step-2/d", b"")
    assert [(e.name, e.size, e.is_folder) for e in store.list()] == [("a", 2, False), ("sub", 0, True)]
    assert names(store, recursive=True) == ["a", "sub/b", "sub/deep/c"]
    assert names(store.child("sub")) == ["b", "deep"]
    assert store.stat("sub") is store.stat("a/below") is None
    assert store.child("a").list() == []


def test_names_stay_text(store):
    odd = ["*", "a b", "a#b", "a%20b", "a+b", "a?b", "a?versionId=1", "[a]", "a", "é&<"]
    for name in odd:
        write_file(store, name, name.encode())
    assert {name: store.read(name, 99).decode() for name in names(store)} == {name: name for name in odd}
    store.delete(["*", "[a]", "a?b", "é&<"])
    assert set(names(store)) == set(odd) - {"*", "[a]", "a?b", "é&<"}


def test_child_and_parent(store):
    store.put("sub/file", b"x")
    assert store.child("sub").url == address(f"{store.url}/sub/")
    folder, name = store.child("sub/file").parent()
    assert (folder.url, folder.read(name, 1)) == (f"{store.url}/sub", b"x")
    assert open_store(store) is store


def test_a_linked_file_outlives_its_source(store):
    store.put("file", b"old")
    copy = store.child("copy")
    assert not copy.link(store, "missing", "file")
    linked = copy.link(store, "file", "file")
    assert linked != store.url.startswith("memory")
    write_file(store, "file", b"new")
    assert {name: copy.read(name, 9) for name in names(copy)} == ({"file": b"old"} if linked else {})


def test_tidy_removes_only_an_empty_folder(store):
    store.put("sub/file", b"x")
    store.create("dead", 5)
    store.tidy()
    assert names(store, recursive=True) == ["sub/file"]
    store.delete(["sub/file"])
    store.tidy()
    assert names(store.parent()[0]) == []


def test_buffers_in_flight_stay_small(store):
    assert store.concurrency * max(store.read_size, store.part_size(100 * GIB)) <= 256 * MIB
    assert all(store.part_size(size) % MIB == 0 for size in (0, GIB + 1, 4000 * GIB + 1))
