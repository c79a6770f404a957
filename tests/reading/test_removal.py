"""A checkpoint that is pruned or overwritten while it is being read."""

import os
import resource
import shutil

import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, NotFoundError, StorageError
from dcheckpoint.exporting.copying import copy_checkpoint
from dcheckpoint.storage import open_store
from dcheckpoint.storage.local_files import LocalReader
from tests.saving.states import assert_same, failure
from tests.support.ranks import run_ranks


def state_at(value, count=2):
    tensors = {f"w{n}": torch.full((20_000,), float(value + n)) for n in range(count)}
    return tensors | {"log": [value + n / 7 for n in range(30_000)]}


def prune(store):
    """The manifest goes first, as under retention."""
    store.delete(["manifest.json"])
    store.delete([entry.name for entry in store.list()])


def overwrite(store):
    dc.save(state_at(2), store, overwrite=True)


def lose_data(store):
    store.delete([entry.name for entry in store.list() if entry.name != "manifest.json"])


def before_first_data_file(store, event):
    """Have `event` happen after the manifest was read through this store, and before any data file is opened."""

    def open_late(name, shared=False):
        del store.open
        event(store)
        return store.open(name, shared)

    store.open, store.concurrency = open_late, 1
    return store


def read_twice(store, event, target):
    tensor = dc.open(store)["w0"]
    tensor.read()  # the file's header is known from here on
    event(store)
    tensor.read()


def opened_then(use):
    def read(store, event, target):
        opened = dc.open(store)
        event(store)
        use(opened, target)

    return read


READS = {
    "load": opened_then(lambda opened, target: dc.load(state_at(0), opened)),
    "lazy": opened_then(lambda opened, target: opened["w1"][:5]),
    "lazy again": read_twice,
    "value": opened_then(lambda opened, target: opened["log"]),
    "export": opened_then(lambda opened, target: dc.export(opened, target, format="torch", key="")),
    "copy": lambda store, event, target: copy_checkpoint(before_first_data_file(store, event), open_store(target)),
    "verify": lambda store, event, target: dc.verify(before_first_data_file(store, event)),
}


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "step"), None
    s3 = request.getfixturevalue("s3")
    return s3.new_bucket() + "/step", s3.options


@pytest.mark.parametrize("read", READS)
def test_only_a_checkpoint_that_is_still_there_is_called_damaged(place, tmp_path, read):
    for event, kind, words in (
        (prune, NotFoundError, "was removed while it was being read"),
        (overwrite, NotFoundError, "was replaced by another save while it was being read"),
        (lose_data, DamagedError, "is missing, although the manifest lists it"),
    ):
        store = open_store(*place).child(event.__name__)
        dc.save(state_at(1), store)
        if (read, kind) == ("verify", DamagedError):
            assert words in READS[read](store, event, None).problems[0]
        else:
            with pytest.raises(kind, match=words):
                READS[read](store, event, tmp_path / f"{event.__name__}.pt")


def test_all_ranks_hear_that_it_was_removed(place):
    def job(rank):
        store = open_store(*place)
        dc.save({"own": dc.PerRank(torch.full((9,), rank))}, store)
        opened = dc.open(store)
        dist.barrier()
        if rank:  # the other rank's file is yet to go
            store.delete(["manifest.json", *(entry.name for entry in store.list() if "-00001-" in entry.name)])
        dist.barrier()
        return failure(dc.load, {"own": dc.PerRank(torch.zeros(9, dtype=torch.int64))}, opened)

    for error in run_ranks(2, job):
        assert error.startswith("NotFoundError") and "was removed while" in error


class Slow:
    """While a load asks for its state, `event` happens."""

    def __init__(self, event=lambda: None):
        self.event, self.open_files = event, None

    def state_dict(self):
        self.event()
        return {"n": 0}

    def load_state_dict(self, state):
        self.open_files = descriptors()


def descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("event", [prune, overwrite])
def test_a_load_from_a_disk_outlives_the_checkpoint(tmp_path, event):
    dc.save(state_at(1, count=5) | {"slow": Slow()}, tmp_path, max_shard_size="100KB")
    state, slow, before = state_at(0, count=5), Slow(lambda: event(open_store(tmp_path))), descriptors()
    dc.load(state := state | {"slow": slow}, tmp_path)
    assert_same(state, state_at(1, count=5) | {"slow": slow})
    assert slow.open_files <= before


def test_a_failed_load_leaves_no_file_open(tmp_path):
    dc.save(state_at(1), tmp_path)
    before = descriptors()
    with pytest.raises(dc.CheckpointError, match="does not fit") as kept:
        dc.load(state_at(0, count=3), tmp_path)
    assert kept.value and descriptors() <= before


def test_of_many_files_a_load_holds_its_own_within_the_limit(tmp_path):
    saved = {f"w{n:03}": torch.full((300,), n) for n in range(200)}
    dc.save(saved, tmp_path / "a", max_shard_size="3KB")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert len(os.listdir(tmp_path / "a")) > 200

    def job(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 120, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        dc.load(state := {name: torch.zeros_like(tensor) for name, tensor in saved.items()}, tmp_path / "a")
        assert_same(state, saved)

        store = open_store(tmp_path / "b")
        store.concurrency = 1
        few = {name: torch.zeros_like(saved[name]) for name in list(saved)[-20:]}
        dc.load(few, store, progress=lambda done, total: prune(store))
        assert_same(few, {name: saved[name] for name in few})

    run_ranks(1, job)


def test_a_file_system_that_drops_open_files_says_that_it_was_removed(tmp_path, monkeypatch):
    def prune_as_on_nfs():
        def stale(*arguments):
            raise StorageError("Stale file handle")

        prune(open_store(tmp_path))
        monkeypatch.setattr(LocalReader, "read_into", stale)

    dc.save(state_at(1) | {"slow": Slow()}, tmp_path)
    with pytest.raises(NotFoundError, match="was removed while"):
        dc.load(state_at(0) | {"slow": Slow(prune_as_on_nfs)}, tmp_path)
