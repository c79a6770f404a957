"""Real ranks for tests, forked from a warm server so that each costs a fraction of a second."""

import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback

import cloudpickle

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "dcheckpoint.saving",
        "dcheckpoint.loading",
        "dcheckpoint.manager.manager",
        "dcheckpoint.storage.s3",
        "s3fs",
        "pytest",
        __name__,
    ]
)


def _rank_main(job, rank, world, port, env, pipe):
    import torch
    import torch.distributed as dist

    os.environ.update(env, RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
    os.environ["RES_OPTIONS"] = "timeout:1"  # c10d looks up each connection's name, and a lost query costs 5 s
    gc.freeze()  # or the first full collection copies every page that the server's objects are on
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # data loaders start their workers as in any script
    try:
        store = dist.TCPStore("127.0.0.1", port, is_master=False)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world, timeout=datetime.timedelta(seconds=90)
        )
        function, arguments = cloudpickle.loads(job)
        pipe.send_bytes(cloudpickle.dumps((True, function(rank, *arguments))))
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
    pipe.recv_bytes()  # a rank that left early would break the others' connections
    os._exit(0)


class Job:
    """`function(rank, *arguments)` running on `world` fresh gloo ranks. Closures and lambdas are fine."""

    def __init__(self, world, function, *arguments, env=None):
        import torch.distributed as dist

        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        job = cloudpickle.dumps((function, arguments))
        self.processes, self._pipes = [], []
        for rank in range(world):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_rank_main, args=(job, rank, world, self.store.port, env or {}, theirs))
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def results(self, timeout=150, may_die=()):
        """What each rank returned, or None for one in `may_die` that did. The first failure is raised."""
        results, deadline = {}, time.monotonic() + timeout
        try:
            while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"only ranks {sorted(results)} finished within {timeout} s"
                rank = self._pipes.index(ready[0])
                try:
                    fine, results[rank] = cloudpickle.loads(ready[0].recv_bytes())
                except (EOFError, ConnectionResetError):
                    fine, results[rank] = rank in may_die, None
                assert fine, f"rank {rank} failed:\n{results[rank] or 'it died'}"
        finally:
            self.kill()
        return [results[rank] for rank in sorted(results)]

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def run_ranks(world, function, *arguments, env=None, may_die=()):
    return Job(world, function, *arguments, env=env).results(may_die=may_die)
