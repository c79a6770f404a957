"""Two torchrun agents on loopback, of which one dies. As a module, this is the job that they run."""

import random
import sys
import time
from collections import Counter
from pathlib import Path

import torch.distributed as dist

from launch.ranks import join
from scripts.faults.jobs import Run, live
from scripts.faults.states import Arrangement, Violation
from scripts.torchrun import Torchrun
from tests.support.s3 import Server, free_port

RANKS_PER_NODE = 2


def _run_in(folder: Path) -> Run:
    return Run(str(folder / "run"), folder / "diary", timeout=5)


def lose_node(count: int, draw: random.Random, server: Server, scratch: Path, tally: Counter[str]) -> None:
    """`count` jobs of two nodes, which must go on with one."""
    for number in range(count):
        folder = scratch / f"nodes-{number}"
        folder.mkdir()
        run, port = _run_in(folder), free_port()
        with _agent(folder, port, hosts=True) as survivor, _agent(folder, port, hosts=False) as doomed:
            try:
                run.await_event("finished", 1, lambda: survivor.process.poll() is not None)
                time.sleep(draw.random())
                doomed.kill()
                run.await_event("finished", 2, lambda: survivor.process.poll() is not None)
                if {job for job, _ in run.stamps("finished")} != {1, 2}:
                    raise Violation("the job did not run on two nodes and then on one")
            except Violation as error:
                raise type(error)(f"{error}\n{survivor.errors()[-5000:]}") from None
        run.audit(everything=True)
        tally["resumed on 2 of 4 ranks"] += 1


def _agent(folder: Path, port: int, hosts: bool) -> Torchrun:
    return Torchrun(
        "--nnodes=1:2",
        f"--nproc-per-node={RANKS_PER_NODE}",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        f"--rdzv-conf=is_host={int(hosts)},last_call_timeout=8,keep_alive_interval=1",
        "--module",
        __name__,
        folder,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )


if __name__ == "__main__":
    join()
    world = dist.get_world_size()
    job, arrangement = (1, Arrangement("split", 2, 2)) if world > RANKS_PER_NODE else (2, Arrangement("rows", world))
    live(dist.get_rank(), _run_in(Path(sys.argv[1])), job, arrangement, None)
