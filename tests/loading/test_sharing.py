"""Ranks that load from S3 together, with every byte and request counted by a proxy."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc
from dcheckpoint.loading import exchange
from dcheckpoint.sizes import MIB
from dcheckpoint.storage import open_store
from dcheckpoint.storage.s3 import S3Store
from tests.saving.states import assert_same, failure, store_keys
from tests.support.proxy import Proxy, _Address, error_reply
from tests.support.ranks import run_ranks


def weights():
    return {
        name: torch.arange(n << 20, (n + 1) << 20, dtype=torch.int32).view(1024, -1) for n, name in enumerate("abc")
    }


SIZE = 12 * MIB


@pytest.fixture
def saved(s3):
    path = s3.new_bucket() + "/a"
    dc.save(weights(), path, storage_options=s3.options, max_shard_size="5MB")
    with Proxy(s3.endpoint) as proxy:
        yield path, proxy


def zeros(state):
    return {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in state.items()}


def test_eight_ranks_fetch_each_byte_once(saved):
    path, address = saved[0], _Address(saved[1].endpoint)
    options = address.options

    def job(rank):
        S3Store.read_size = MIB  # so that a small checkpoint takes several steps
        counts, keys, store = {}, store_keys(), open_store(path, options)

        def load(name, expected, source=store, **more):
            dc.load(state := zeros(expected), source, **more)
            assert_same(state, expected)
            counts[name] = address.counts(reset=True) if rank == 0 else None
            dist.barrier()

        def split(dim, index, parts):
            pieces = {name: tensor.chunk(parts, dim)[index] for name, tensor in weights().items()}
            return pieces, dc.Layout(splits={"*": dc.Split(dim, index, parts)})

        load("replicas", weights())
        for name, place in {"rows": (0, rank, 8), "columns": (1, rank, 8), "both": (0, rank % 2, 2)}.items():
            pieces, layout = split(*place)
            load(name, pieces, layout=layout)
        # The same name is another tensor on each rank, and some ranks want nothing that the others do.
        own = "abc"[rank % 3]
        view = dc.open(store).renamed(lambda name: "w" if name == own else None)
        load("views", {"w": weights()[own]}, view)
        assert store_keys() == keys
        return counts

    for name, counts in run_ranks(8, job)[0].items():
        assert SIZE <= counts["downloaded"] < (1.02 if name in ("replicas", "columns", "views") else 1.15) * SIZE, name
        # Each rank reads the manifest, and each file's header and checksums. Each range is then read once.
        assert counts["requests"] <= 8 * (1 + 2 * 3) + 3 * 5 + 3 * 8 * (name in ("rows", "both")), name


def test_one_tensor_parallel_rank_alone_fetches_little_more_than_its_share(saved):
    path, proxy = saved
    expected = {name: tensor.chunk(4)[1] for name, tensor in weights().items()}
    layout = dc.Layout(splits={"*": dc.Split(0, 1, 4)})
    dc.load(state := zeros(expected), path, layout=layout, storage_options=proxy.options)
    assert_same(state, expected)
    assert proxy.counts()["downloaded"] < 1.1 * SIZE / 4


def test_a_failure_on_one_rank_reaches_all_and_the_next_load_works(saved, s3):
    (path, proxy), direct = saved, s3.options
    proxy.inject(error_reply(403, "AccessDenied"), r"(?i)range: bytes=\d*-\d{7}\r.*", times=-1)
    refusing = proxy.options

    def job(rank):
        store = open_store(path, direct)

        def load(source=store, **more):
            dc.load(state := zeros(weights()), source, **more)
            assert_same(state, weights())

        def fail(*arguments):
            raise dc.CheckpointError("broken")

        def break_once(culprit, owner, name):
            with pytest.MonkeyPatch.context() as patch:
                if rank == culprit:
                    patch.setattr(owner, name, fail)
                assert f"rank {culprit}: broken" in failure(load)

        keys = store_keys()
        for culprit in (0, 2):
            assert f"rank {culprit}: broken" in failure(load, progress=fail if rank == culprit else None)
            break_once(culprit, exchange.Readers, "read")
        error = failure(load, open_store(path, refusing) if rank == 1 else store)
        assert error.startswith("StorageError: rank 1") and "AccessDenied" in error
        assert store_keys() == keys
        break_once(1, exchange, "Buffer")
        load()

    run_ranks(3, job)


def test_a_rank_killed_during_the_exchange_is_named(saved, s3):
    path, options = saved[0], s3.options

    def job(rank):
        dc.open(path, storage_options=options)
        dist.barrier()
        if rank == 1:
            exchange.Readers.read = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        return failure(dc.load, zeros(weights()), path, storage_options=options, timeout=3)

    for error in run_ranks(3, job, may_die=[1])[::2]:
        assert error.startswith("RankTimeoutError") and "rank 1 did not answer" in error


def test_a_rank_with_little_to_read_waits_for_one_that_makes_progress(saved, s3):
    path, options = saved[0], s3.options

    def job(rank):
        S3Store.read_size, S3Store.concurrency = MIB // 4, 1
        dc.open(path, storage_options=options)
        dist.barrier()
        expected = weights() if rank else {}
        slowly = lambda done, total: time.sleep(0.06)  # noqa: E731
        dc.load(state := zeros(expected), path, storage_options=options, timeout=2, progress=slowly)
        assert_same(state, expected)

    run_ranks(2, job)


def test_ranks_share_when_gloo_connects_them_only_on_first_use(saved):
    path, options = saved[0], saved[1].options

    def job(rank):
        S3Store.read_size, keys = MIB, store_keys()
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        dc.load(state := zeros(weights()), path, storage_options=options, timeout=20)
        assert_same(state, weights())
        assert store_keys() == keys

    run_ranks(6, job)
    assert saved[1].counts()["downloaded"] < 1.1 * SIZE
