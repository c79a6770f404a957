"""Ranks that leave a manager by an exception or Ctrl-C, and what the others do."""

import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import dcheckpoint as dc
from dcheckpoint.storage.local_files import LocalWriter
from scripts.torchrun import Torchrun
from tests.manager.runs import numbers, restored, state_at
from tests.ranks.faults import Gate, interrupt_soon
from tests.support.ranks import run_ranks


def hold_writes():
    """No file of this rank is finished until the gate opens."""
    gate, finish = Gate(), LocalWriter.finish
    LocalWriter.finish = lambda *arguments, **options: (gate.may_reuse(None), finish(*arguments, **options))[1]
    return gate


def own_state(step):
    return state_at(step) | {"rank": dc.PerRank(state_at(dist.get_rank())["weights"])}


@pytest.mark.parametrize(("leaver", "last_step"), [(0, 2), (1, 2), (1, 1)], ids=["first", "other", "in close"])
def test_an_exception_on_one_rank_ends_the_others_waits_and_a_new_manager_works(tmp_path, leaver, last_step):
    def job(rank):
        with pytest.raises(Exception) as caught, dc.CheckpointManager(tmp_path) as manager:
            manager.save(1, state_at(1))
            if rank == leaver:
                raise MemoryError("no room")
            if last_step == 2:
                manager.save(2, state_at(2))
        with dc.CheckpointManager(tmp_path) as manager:
            assert manager.restore(state_at(0)) == 1
            manager.save(2, state_at(2))
        return str(caught.value)

    assert f"rank {leaver} has left after MemoryError" in run_ranks(2, job)[1 - leaver]
    assert restored(tmp_path) == 2


@pytest.mark.parametrize("interrupted", [{0}, {1}, {0, 1}], ids=str)
def test_ctrl_c_while_a_save_is_in_flight_costs_one_save_at_most(tmp_path, interrupted):
    def job(rank):
        gate, store = hold_writes(), dist.group.WORLD.get_group_store()
        with dc.CheckpointManager(tmp_path) as manager:
            manager.save(1, own_state(1))
            for wait in (manager.wait, lambda: manager.save(2, own_state(2))) if rank in interrupted else ():
                interrupt_soon(0.2)
                with pytest.raises(KeyboardInterrupt):
                    wait()
            store.set(f"ready {rank}", "")
            store.wait(["ready 0", "ready 1"])
            gate.open()
            if rank not in interrupted:
                with pytest.raises(dc.CheckpointError, match="gave up waiting"):
                    manager.save(2, own_state(2))
            manager.save(3, own_state(3))

    run_ranks(2, job)
    assert numbers(tmp_path) == [1, 3]


def test_a_last_save_works_wherever_ctrl_c_found_each_rank(tmp_path):
    def job(rank):
        gate = hold_writes()
        with dc.CheckpointManager(tmp_path) as manager:
            manager.save(1, own_state(1))
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                manager.save(2, own_state(2)) if rank else time.sleep(60)
            gate.open()
            manager.save(2, own_state(2), force=True)

    run_ranks(2, job)
    assert numbers(tmp_path) == [1, 2]


def test_under_torchrun_the_survivor_of_a_crash_leaves_by_itself(tmp_path):
    options = ("--standalone", "--nproc-per-node=2", "--max-restarts=1")
    with Torchrun(*options, Path(__file__).with_name("crashing_job.py"), tmp_path) as torchrun:
        torchrun.process.wait(150)
        assert signal.SIGKILL.name not in torchrun.errors()
    assert "rank 1 has left after MemoryError" in (tmp_path / "error-0").read_text()
    assert "the process of rank 1 has ended" in (tmp_path / "error-1").read_text()
    assert numbers(tmp_path / "0") == numbers(tmp_path / "1") == [5]
