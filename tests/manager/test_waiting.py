"""A manager's waits end when a rank freezes, leaves or dies, and a rank that is only slow costs nothing."""

import contextlib
import ctypes
import os
import signal
import time

import pytest
import torch.distributed as dist

import dcheckpoint as dc
from dcheckpoint.manager.alarms import Alarm, Alarms
from dcheckpoint.ranks import Ranks, watchdog
from tests.manager.runs import numbers, restored, state_at
from tests.ranks.faults import Gate, freeze, host_store_on_rank_0, in_fork, interrupt_soon, process_ids, while_frozen
from tests.saving.states import assert_holds, failure, layout, part, whole
from tests.support.ranks import run_ranks


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def spread_over_machines(machine, silence):
    """Have this rank's watchdog take only ranks with the same `machine` for its own."""
    patch, real = pytest.MonkeyPatch(), watchdog._this_process()
    patch.setattr(watchdog, "_this_process", lambda: watchdog._Process(str(machine), real.id, real.started))
    patch.setattr(watchdog, "SILENCE", silence)


def ring_until(alarms, wanted, first):
    """The step in which `wanted` rings."""
    for step in range(first, first + 5000):
        dist.barrier()
        if wanted in alarms.ring(step):
            return step
        time.sleep(0.005)
    raise AssertionError(f"{wanted} never rang")


@pytest.mark.parametrize("victim", [0, 1], ids=["the host of the store", "another rank"])
def test_alarms_raised_around_a_stall_ring_in_one_call(victim):
    def job(rank):
        host_store_on_rank_0()
        process = process_ids()[victim]
        ranks = Ranks(channel="alarms")
        ranks.timeout = 0.5
        alarms = Alarms(ranks, None)
        dist.barrier()
        if rank == victim:
            freeze()
        else:
            with while_frozen(process):
                alarms.fail()
                alarms.signal()
                culprit = "rank 1" if victim else "the job's store, whose host is rank 0 or torchrun,"
                assert f"{culprit} did not answer within 0.5 s" in failure(alarms.ring, 1)
        ranks.timeout = 60
        step = ring_until(alarms, Alarm.SIGNAL, first=2)
        alarms.fail()
        return step, ring_until(alarms, Alarm.FAILURE, first=step + 1)

    first, second = run_ranks(2, job)
    assert first == second


def test_a_freeze_longer_than_the_timeout_costs_no_later_save(tmp_path):
    def job(rank):
        process, saved = process_ids()[1], []
        with dc.CheckpointManager(tmp_path, every="0.5s", timeout=1.5) as manager:
            dist.barrier()
            if rank == 1:
                freeze()
            with while_frozen(process) if rank == 0 else contextlib.nullcontext():
                time.sleep(0.8)  # the timer is due
                assert not manager.save(1, state_at(1))
            for step in range(2, 5000):
                dist.barrier()
                saved += [step] * manager.save(step, state_at(step))
                if saved:
                    return saved
                time.sleep(0.005)
        return None

    first, second = run_ranks(2, job)
    assert first == second == numbers(tmp_path)


def test_ctrl_c_in_ring_on_one_rank_leaves_the_ranks_in_line():
    def job(rank):
        process, alarms = process_ids()[1], Alarms(Ranks(channel="alarms"), None)
        dist.barrier()
        if rank == 1:
            freeze()
        else:
            with while_frozen(process):
                alarms.signal()
                interrupt_soon()
                with pytest.raises(KeyboardInterrupt):
                    alarms.ring(1)
                assert "forked from a rank" in in_fork(lambda: alarms.ring(1))
                assert in_fork(alarms.close) == "None"
        return ring_until(alarms, Alarm.SIGNAL, first=2)

    first, second = run_ranks(2, job)
    assert first == second


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_that_departs_finishes_its_save_and_ends_all_other_waits(tmp_path, leaver):
    def job(rank):
        saver, gate, alarms = dc.Saver(layout=layout()), Gate(), Alarms(Ranks(channel="alarms"), None)
        alarms.guard(saver.ranks)
        future = saver.start(part(1), tmp_path / "1", hooks=gate)
        if rank == leaver:
            alarms.depart("OSError: no luck")
            time.sleep(1)
        gate.open()
        future.result()
        if rank != leaver:
            cause = f"rank {leaver} has left after OSError: no luck"
            assert cause in failure(saver.save, part(2), tmp_path / "2")
        alarms.close(0.1)
        dc.save(part(3), tmp_path / "3", layout=layout())

    run_ranks(3, job)
    assert_holds(tmp_path / "1", whole(1))
    assert_holds(tmp_path / "3", whole(3))


def wait_in_ring(manager):
    terminate()
    manager.save(2, state_at(2))


def wait_in_a_first_round(manager):
    manager.save(2, state_at(2), force=True)


def wait_in_close(manager):
    manager.close()


@pytest.mark.parametrize(
    ("victim", "wait"), [(0, wait_in_ring), (1, wait_in_a_first_round), (0, wait_in_a_first_round), (2, wait_in_close)]
)
def test_waits_for_a_rank_that_was_killed_end(tmp_path, victim, wait):
    def job(rank):
        with pytest.raises(dc.CheckpointError) as caught, dc.CheckpointManager(tmp_path, every=None) as manager:
            manager.save(1, state_at(1), force=True)
            manager.wait()
            dist.barrier()
            if rank == victim:
                die()
            wait(manager)
        return str(caught.value)

    errors = run_ranks(4, job, may_die=[victim])
    assert all(f"the process of rank {victim} has ended" in error for error in errors[:victim] + errors[victim + 1 :])
    assert restored(tmp_path) == 1


def test_a_save_in_flight_ends_when_a_rank_on_another_machine_falls_silent(tmp_path):
    def job(rank):
        spread_over_machines(rank, silence=1)
        saver, gate, alarms = dc.Saver(layout=layout()), Gate(), Alarms(Ranks(channel="alarms"), None)
        alarms.guard(saver.ranks)
        future = saver.start(part(1), tmp_path, hooks=gate)
        dist.barrier()
        if rank == 1:
            die()
        gate.open()
        alarms.signal()
        return failure(future.result)

    assert "rank 1 has given no sign of life" in run_ranks(2, job, may_die=[1])[0]


def test_slow_ranks_do_not_cost_the_last_save(tmp_path):
    """Rank 1 holds the GIL, and rank 0 on its machine answers for it. Rank 2, on another, has a long step."""

    def job(rank):
        spread_over_machines(rank // 2, silence=1.5)
        with dc.CheckpointManager(tmp_path, every=None) as manager:
            manager.save(1, state_at(1))
            dist.barrier()
            [terminate, lambda: hold_the_gil(2.5), lambda: time.sleep(2.5)][rank]()
            for step in range(2, 5000):
                manager.save(step, state_at(step))
                if manager.preempted:
                    return step
                dist.barrier()
        return None

    steps = run_ranks(3, job)
    assert steps == [restored(tmp_path)] * 3 and steps[0]


def test_an_idle_manager_writes_nothing_to_a_store_that_is_a_file(tmp_path):
    def job(rank):
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        with dc.CheckpointManager(tmp_path / "run", every="1h", archive=tmp_path / "far"):
            dist.barrier()
            size = (tmp_path / "store").stat().st_size
            time.sleep(0.6)
            growth = (tmp_path / "store").stat().st_size - size
            dist.barrier()
        return growth

    assert run_ranks(2, job) == [0, 0]
