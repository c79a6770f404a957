"""Ranks that freeze, come late, fork or are interrupted: every wait ends, and the next call works."""

import concurrent.futures
import logging
import os
import resource
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc
from dcheckpoint.ranks import Ranks
from dcheckpoint.threads import run_all
from tests.ranks.faults import Gate, freeze, host_store_on_rank_0, in_fork, interrupt_soon, process_ids, while_frozen
from tests.saving.states import assert_holds, failure, layout, part, whole
from tests.support.ranks import run_ranks


def gathered(value, timeout=60, between=lambda: None):
    """Every rank's value, by an operation of two rounds that always has the same label."""
    with Ranks(timeout=timeout).begin("gather") as operation:
        operation.meet()
        between()
        return operation.agree(value, list, (int, list[int]), last=True)


def test_a_frozen_host_of_the_store_costs_one_call(tmp_path):
    def job(rank):
        host_store_on_rank_0()
        host = process_ids()[0]
        assert gathered(rank) == [0, 1]
        if rank == 0:
            freeze()
            assert "gave up waiting for this one" in failure(gathered, 1, timeout=600)
        else:
            with while_frozen(host):
                assert "store did not answer within 0.5 s" in failure(gathered, 1, timeout=0.5)
                Ranks(timeout=0.5).connect()
                interrupt_soon()
                with pytest.raises(KeyboardInterrupt):
                    Ranks().store.peek("key")
        assert gathered(2) == [2, 2]
        dc.async_save(part(3), tmp_path, layout=layout()).result()

    run_ranks(2, job)
    assert_holds(tmp_path, whole(3))


def test_a_host_that_wakes_in_the_middle_of_an_operation_hears_that_the_others_left():
    def job(rank):
        host_store_on_rank_0()
        host = process_ids()[0]
        if rank == 0:
            error = failure(gathered, 1, timeout=600, between=lambda: (dist.barrier(), freeze()))
        else:
            frozen = while_frozen(host)
            error = failure(gathered, 1, timeout=2, between=lambda: (dist.barrier(), frozen.__enter__()))
            frozen.__exit__(None, None, None)
        assert "store did not answer" in error or (rank == 0 and "gave up waiting for this one" in error)
        return gathered(2)

    assert run_ranks(2, job) == [[2, 2]] * 2


def test_a_first_rank_that_decides_too_late_fails_with_the_others():
    def job(rank):
        store = dist.group.WORLD.get_group_store().clone()

        def decide():
            with Ranks(timeout=600 if rank == 0 else 0.4).begin("decide") as operation:
                operation.agree(None, lambda _: store.wait(["gave up"]), (None, None), last=True)

        dist.barrier()
        time.sleep(0.2 * rank)
        error = failure(decide)
        store.set("gave up", "")
        return error, gathered(1)

    for error, values in run_ranks(2, job):
        assert error.startswith("RankTimeoutError") and values == [1, 1]


@pytest.mark.parametrize("culprit", [0, 2])
def test_calls_that_look_alike_are_never_paired_wrongly(culprit):
    def job(rank):
        store, side_group = dist.group.WORLD.get_group_store(), dist.new_group()
        assert gathered(0) == [0] * 3

        # The culprit is two calls late, and no collective holds the others back.
        if rank == culprit:
            store.wait([f"gave up {other}" for other in range(3) if other != culprit])
        for call in (1, 2):
            assert "RankTimeoutError" in failure(gathered, call, timeout=600 if rank == culprit else 0.4)
        store.set(f"gave up {rank}", "")
        assert gathered(3) == [3] * 3

        # It skips a call, and a collective of the group shows that it is not late.
        if rank != culprit:
            failure(gathered, 4, timeout=0.4)
        dist.barrier()
        assert gathered(5) == [5] * 3

        # Nothing shows that, which costs one more call.
        if rank != culprit:
            failure(gathered, 6, timeout=0.4)
        dist.barrier(side_group)
        failure(gathered, 7, timeout=0.4)
        dist.barrier(side_group)
        assert gathered(8) == [8] * 3

    run_ranks(3, job)


def test_a_forked_child_waits_for_nothing_of_its_parents(tmp_path):
    def job(rank):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        saver, gate = dc.Saver(overlap=True), Gate()
        done = saver.async_save(whole(1), tmp_path / "a")
        held = dc.Saver().start(whole(2), tmp_path / "a", overwrite=True, hooks=gate)
        # This one cannot even copy yet, so the optimizer's step has to wait in the parent.
        behind = saver.async_save({"model": model, "optimizer": optimizer}, tmp_path / "a", overwrite=True)

        assert "forked from" in in_fork(held.result)
        assert in_fork(lambda: len(concurrent.futures.wait([held, behind]).done)) == "2"
        assert in_fork(lambda: done.result().path) == repr(str(tmp_path / "a"))
        assert in_fork(optimizer.step) == in_fork(saver.close) == "None"
        assert "SaveReport" in in_fork(lambda: saver.async_save(whole(3), tmp_path / "b").result())
        assert "SaveReport" in in_fork(lambda: dc.save(whole(4), tmp_path / "a", overwrite=True))
        assert_holds(tmp_path / "a", whole(4))
        gate.open()
        assert behind.result().id != held.result().id
        assert_holds(tmp_path / "b", whole(3))

    run_ranks(1, job)


def test_a_forked_child_cannot_speak_for_its_rank(tmp_path):
    def job(rank):
        saver = dc.Saver(layout=layout())
        for call in (
            lambda: saver.save(part(1), tmp_path),
            lambda: dc.save(part(1), tmp_path),
            lambda: dc.load(part(1), tmp_path),
            lambda: saver.ranks.store.set("key", "value"),
        ):
            assert "forked from a rank" in in_fork(call)
        saver.save(part(2), tmp_path)

    run_ranks(2, job)
    assert_holds(tmp_path, whole(2))


@pytest.mark.parametrize("interrupted", [{0}, {1}, {0, 1}], ids=str)
def test_ctrl_c_in_a_wait_leaves_the_save_in_flight_and_later_ones_alone(tmp_path, interrupted):
    def job(rank):
        saver, gate = dc.Saver(layout=layout()), Gate()
        future = saver.start(part(1), tmp_path / "1", hooks=gate)
        if rank in interrupted:
            for wait in (future.result, saver.close, lambda: saver.save(part(2), tmp_path / "last")):
                interrupt_soon(0.2)
                with pytest.raises(KeyboardInterrupt):
                    wait()
        store = dist.group.WORLD.get_group_store()
        store.set(f"ready {rank}", "")
        store.wait(["ready 0", "ready 1"])
        gate.open()
        if rank not in interrupted:
            assert "KeyboardInterrupt" in failure(saver.save, part(2), tmp_path / "last")
        saver.async_save(part(3), tmp_path / "last").result()
        saver.close()

    run_ranks(2, job)
    assert_holds(tmp_path / "1", whole(1))
    assert_holds(tmp_path / "last", whole(3))


def test_saves_to_one_path_keep_their_order_around_an_interrupted_one(tmp_path):
    def job(rank):
        gate = Gate()
        first = dc.Saver().start(whole(1), tmp_path, overwrite=True, hooks=gate)
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            dc.save(whole(2), tmp_path, overwrite=True)
        third = dc.async_save(whole(3), tmp_path, overwrite=True)
        assert not concurrent.futures.wait([third], 0.3).done
        gate.open()
        concurrent.futures.wait([first, third])

    run_ranks(1, job)
    assert_holds(tmp_path, whole(3))


def test_an_interrupted_caller_still_waits_for_the_workers_that_use_its_buffers():
    def job(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        begun, finished = [], []

        def work(number, worker):
            begun.append(number)
            while len(begun) < 2:
                time.sleep(0.01)
            if worker:
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.3)
                finished.append(number)

        with pytest.raises(KeyboardInterrupt):
            run_all([0, 1], work, 2)
        return len(finished)

    assert run_ranks(1, job) == [1]


def test_all_background_work_shares_one_connection_and_can_do_without(tmp_path):
    def job(rank):
        def sockets():
            return len(psutil.Process().net_connections("tcp"))

        before = sockets()
        with dc.CheckpointManager(tmp_path / "run", archive=tmp_path / "far") as manager:
            manager.save(1, whole(1))
            dc.async_save(whole(2), tmp_path / "a").result()
            assert sockets() == before + 1

        group, said = dist.new_group(), []
        handler = logging.Handler()
        handler.emit = lambda record: said.append(record.getMessage())
        logging.getLogger("dcheckpoint").addHandler(handler)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        Ranks(group, timeout=0.5).connect()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert "second connection" in said[0] and "ulimit -n" in said[0]
        dc.async_save(whole(3), tmp_path / "b", group=group).result()

    run_ranks(2, job)
    assert_holds(tmp_path / "b", whole(3))


def test_the_mpi_backend_is_refused_by_name(tmp_path):
    def job(rank):
        pytest.MonkeyPatch().setattr(dist, "get_backend", lambda group: dist.Backend.MPI)  # wheels lack the real one
        return failure(dc.save, whole(1), tmp_path)

    assert all("MPI backend has no store" in error for error in run_ranks(2, job))
