"""launch/slurm.sbatch, with the stand-ins of slurm/ in the place of a Slurm installation."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import dcheckpoint as dc
from tests.launch.jobs import FOLDER
from tests.support.s3 import free_port

RUNNING = "JobState=RUNNING Reason=None\n PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime=None"
IN_GRACE_TIME = RUNNING.replace("PreemptTime=None", "PreemptTime=2026-01-01T01:00:00")
CANCELLED = RUNNING.replace("RUNNING", "COMPLETING")


@contextlib.contextmanager
def batch_job(folder, torchrun, *arguments, nodes=1, state=RUNNING):
    """The script, running in `folder`. `torchrun` is the shell code that the command of that name runs."""
    (folder / "job").write_text(state)
    (folder / "torchrun").write_text(f"#!/bin/bash\n{torchrun}\n")
    (folder / "torchrun").chmod(0o755)
    if not (folder / "launch").exists():
        (folder / "launch").symlink_to(FOLDER)
    path = [folder, Path(__file__).with_name("slurm"), Path(sys.executable).parent, os.environ["PATH"]]
    env = {"PATH": os.pathsep.join(map(str, path)), "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_NUM_NODES": str(nodes)}
    env |= {"SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = ["bash", "launch/slurm.sbatch", *arguments]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.PIPE, text=True) as shell:
        try:
            yield shell
        finally:
            if shell.poll() is None:
                for process in [*psutil.Process(shell.pid).children(recursive=True), shell]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def requeued(folder):
    return (folder / "requeued").read_text().split() if (folder / "requeued").exists() else []


def test_a_warned_job_saves_is_requeued_and_then_finishes(tmp_path):
    torchrun = f'exec {sys.executable} -m torch.distributed.run "$@"'
    with batch_job(tmp_path, torchrun, "run", "--every=1h", "--steps=1000000", nodes=2) as shell:
        for _ in range(2):  # the second step comes after a call of `save`, and so after the handlers
            assert shell.stdout.readline().startswith("step")
        shell.send_signal(signal.SIGUSR1)
        last = 2 + len(shell.stdout.readlines())
        shell.wait()
    with dc.CheckpointManager(tmp_path / "run") as manager:
        assert manager.steps() == [last]
    assert requeued(tmp_path) == ["77"]

    with batch_job(tmp_path, torchrun, "run", "--every=1h", f"--steps={last + 2}") as shell:
        assert [int(line.split()[1]) for line in shell.stdout] == [last + 1, last + 2]
        assert shell.wait() == 0
    assert requeued(tmp_path) == ["77"]
    assert not list(tmp_path.glob("*.finished"))


@pytest.mark.parametrize(
    ("to_shell", "state", "finishes", "again"),
    [
        pytest.param(signal.SIGUSR1, RUNNING, False, True, id="warned"),
        pytest.param(signal.SIGUSR1, RUNNING, True, False, id="warned in the last step"),
        pytest.param(signal.SIGUSR1, CANCELLED, False, False, id="warned and cancelled"),
        pytest.param(None, IN_GRACE_TIME, False, True, id="preempted"),
        pytest.param(signal.SIGTERM, CANCELLED, False, False, id="cancelled"),
        pytest.param(None, RUNNING, False, False, id="crashed"),
    ],
)
def test_only_an_interrupted_job_is_requeued(to_shell, state, finishes, again, tmp_path):
    """This torchrun takes a moment to save, and then fails as the real one does after any signal."""
    torchrun = "trap : USR1; echo ready; until [[ -e go ]]; do sleep 0.02; done; sleep 0.1; touch saved"
    torchrun += '; touch "${@: -1}"' * finishes + "; exit 3"
    with batch_job(tmp_path, torchrun, state=state) as shell:
        assert shell.stdout.readline() == "ready\n"
        if to_shell:
            shell.send_signal(to_shell)
        (tmp_path / "go").touch()
        assert shell.wait(60) == (0 if finishes else 3)
        assert (tmp_path / "saved").exists()
    assert requeued(tmp_path) == ["77"] * again
