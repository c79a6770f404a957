import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc
from dcheckpoint.errors import StorageError
from tests.manager.runs import blocked, eventually, numbers, restored, state_at
from tests.support.ranks import run_ranks
from tests.support.s3 import free_port


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture
def heard():
    calls = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    yield calls
    signal.signal(signal.SIGTERM, earlier)


def test_the_earlier_handler_runs_and_comes_back(tmp_path, heard):
    own = signal.getsignal(signal.SIGTERM)
    with dc.CheckpointManager(tmp_path, every=100) as manager:
        assert not manager.save(1, state_at(1))
        terminate()
        assert not manager.preempted
        assert manager.save(2, state_at(2))
        assert manager.preempted
        assert restored(tmp_path) == 2
    assert heard == [1]
    assert signal.getsignal(signal.SIGTERM) is own


def test_managers_may_close_in_any_order(tmp_path, heard):
    own = signal.getsignal(signal.SIGTERM)
    first, second = dc.CheckpointManager(tmp_path / "a"), dc.CheckpointManager(tmp_path / "b")
    first.save(1, state_at(1))
    second.save(1, state_at(1))
    first.close()
    terminate()
    second.close()
    assert (first.preempted, second.preempted, heard) == (False, True, [1])
    assert signal.getsignal(signal.SIGTERM) is own


def test_an_earlier_failure_does_not_cost_the_last_save(tmp_path):
    with dc.CheckpointManager(tmp_path / "run") as manager:
        with blocked(tmp_path / "run"):
            manager.save(1, state_at(1))
            with pytest.raises(dc.CheckpointError):
                manager.path(1)
        terminate()
        with pytest.raises(StorageError):
            manager.save(2, state_at(2))
    assert restored(tmp_path / "run") == 2


def test_a_forked_child_can_still_be_terminated(tmp_path):
    def job(rank):
        with dc.CheckpointManager(tmp_path) as manager:
            manager.save(1, state_at(1))
            if (child := os.fork()) == 0:
                terminate()
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert run_ranks(1, job) == [-signal.SIGTERM]


def test_drifting_ranks_agree_wherever_the_signal_lands(tmp_path):
    last = 24

    def job(rank):
        outcomes, drift = [], random.Random(rank)
        for seed in range(16):
            draw = random.Random(seed)
            victim, stride, lockstep = draw.randrange(3), draw.choice([1, 3]), draw.random() < 0.6
            moment = [0, last - 1, last, last + 1][seed] if seed < 4 else draw.randrange(1, 12)
            every = draw.choice([5, 100, "0.03s"])
            with dc.CheckpointManager(tmp_path / str(seed), every=every, timeout=30) as manager:
                manager.restore(state_at(0))
                if rank == victim and moment == 0:
                    manager.request_stop()
                saved, seen = [], None
                for step in range(1, last + 1):
                    if rank == victim and step == moment:
                        (terminate if step > stride else manager.request_stop)()
                    time.sleep(drift.random() * 0.01)
                    if lockstep:
                        dist.all_reduce(torch.ones(1))
                    if step % stride == 0 and manager.save(step, state_at(step)):
                        saved.append(step)
                    if manager.preempted:
                        seen = step
                        assert manager.steps() == saved
                        break
                if rank == victim and moment > last:
                    terminate()
            outcomes.append((saved, seen, manager.preempted))
        return outcomes

    first, second, third = run_ranks(3, job)
    assert first == second == third
    assert sum(seen is not None for _, seen, _ in first) >= 10
    for seed, (saved, seen, preempted) in enumerate(first):
        assert preempted
        assert numbers(tmp_path / str(seed)) == saved
        assert seen is None or restored(tmp_path / str(seed)) == seen


def test_ranks_save_by_time_at_the_same_steps(tmp_path):
    def job(rank):
        saved = []
        with dc.CheckpointManager(tmp_path, every="0.05s") as manager:
            for step in range(1, 10**4):
                time.sleep(0.002 * (1 + 3 * rank))
                if manager.save(step, state_at(step)):
                    saved.append(step)
                if len(saved) == 5:
                    return saved
        return None

    first, second = run_ranks(2, job)
    assert first == second == numbers(tmp_path)


def test_a_signal_during_close_frees_all_ranks(tmp_path):
    def job(rank):
        with dc.CheckpointManager(tmp_path / "run", archive=tmp_path / "far") as manager:
            manager.save(1, state_at(1))
            manager.wait()
            if rank == 1:
                threading.Timer(0.3, terminate).start()
        return manager.preempted

    with blocked(tmp_path / "far"):
        assert run_ranks(2, job) == [True, True]


def test_under_torchrun_with_loader_workers_and_a_restart(tmp_path):
    """The first attempt is preempted through one rank, and its successor through torchrun."""

    def log(name):
        file = tmp_path / name
        return [[int(word) for word in line.split()] for line in file.read_text().splitlines()] if file.exists() else []

    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", Path(__file__).with_name("job.py"), tmp_path]
    with subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as torchrun:
        try:
            eventually(lambda: len(log("running")) == 2, 120)
            os.killpg(log("running")[1][0], signal.SIGTERM)
            eventually(lambda: len(log("running")) == 4, 120)
            family = psutil.Process(torchrun.pid).children(recursive=True)
        finally:
            torchrun.terminate()
    (first,), (same,), (second,), (again,) = log("preempted")
    assert first == same < second == again
    assert [done for _, done in log("running")] == [0, 0, first, first]
    assert numbers(tmp_path / "run") == [first, second]
    state = {"total": torch.zeros((), dtype=torch.int64)}
    with dc.CheckpointManager(tmp_path / "run") as manager:
        assert manager.restore(state) == second
    assert state["total"] == 2 * sum(range(1, second + 1))
    assert len(family) >= 4
    eventually(lambda: not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
