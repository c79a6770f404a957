"""One workload under torchrun. The first rank appends its rows to a file, as lines of JSON."""

import collections
import gc
import json
import math
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist

from dcheckpoint.storage import open_store
from scripts.benchmarks import limits, measure, peers
from scripts.benchmarks.workloads import WORKLOADS


class Job:
    def __init__(self, workload, root, device, tasks, repeats, only, out, place):
        self.workload, self.root, self.device, self.tasks = workload, root, device, tasks
        self.repeats, self.only, self.out, self.place = repeats, only, out, place
        self.work = WORKLOADS[workload](device, 0)
        self.gigabytes = self.work.share * dist.get_world_size() / 1e9
        self.is_local = not root.startswith("s3://")

    def slowest(self, value):
        shared = torch.tensor(float(value), dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()

    def timed(self, action):
        gc.collect()
        self.synchronize()
        self.slowest(0)
        return self.slowest(measure.seconds(lambda: (action(), self.synchronize())))

    def synchronize(self):
        if self.device == "cuda":
            torch.cuda.current_stream().synchronize()

    def report(self, task, values, unit="s"):
        if dist.get_rank() == 0 and values:
            measure.add_row(self.out, self.place, self.workload, task, values, unit, dist.get_world_size())

    def report_times(self, task, samples):
        """The first of each is the process's first, and is not in the median."""
        self.report(task, measure.medians({name: times[1:] or times for name, times in samples.items()}))
        if "first" in self.tasks and task in ("save", "load"):
            self.report(f"first {task}", {name: times[0] for name, times in samples.items()})

    def path(self, name, repeat):
        return f"{self.root}/{name.replace(' ', '-')}-{repeat}"

    def remove(self, path):
        self.slowest(0)
        if dist.get_rank() == 0:
            if self.is_local:
                shutil.rmtree(path, ignore_errors=True)
                os.sync()
            else:
                store = open_store(path)
                store.delete([entry.name for entry in store.list(recursive=True)])
        self.slowest(0)

    def rest(self):
        """Disks slow down for a while after a burst of writes, which would count against whoever comes next."""
        time.sleep(min(self.gigabytes, 2.5))

    def blocking(self):
        contenders = peers.blocking(self.work, self.root, self.device) | {"limit": limits.Raw(self.work, self.root)}
        with peers.closing(contenders, self.only) as contenders:
            samples = collections.defaultdict(list)
            # Large checkpoints that lie about slow a virtual disk down, so those are saved again for the loads.
            large = self.gigabytes > 1 and self.is_local
            for _, name in measure.alternating(contenders, self.repeats):
                self.remove(path := self.path(name, "saved"))
                self.rest()
                samples[name].append(self.timed(partial(contenders[name].save, self.work, path)))
                if large or not contenders[name].loads:
                    self.remove(path)
            self.report_times("save", samples)
            for name in (name for name, contender in contenders.items() if large and contender.loads):
                contenders[name].save(self.work, self.path(name, "saved"))
            total = self.total(self.work)
            self.loads("load", self.work, {name: c for name, c in contenders.items() if c.loads}, total)
            if "reshard" in self.tasks:
                columns = WORKLOADS[self.workload](self.device, 1)
                self.loads("reshard", columns, {name: c for name, c in contenders.items() if c.reshards}, total)
            if "memory" in self.tasks:
                self.memory({name: contenders[name] for name in (peers.OURS, "DCP") if name in contenders})
        self.remove(self.root)

    def total(self, work):
        total = torch.tensor(
            sum(float(tensor.sum(dtype=torch.float32)) for tensor in work.tensors), dtype=torch.float64
        )
        dist.all_reduce(total)
        return total.item()

    def loads(self, task, work, contenders, total):
        samples = collections.defaultdict(list)
        for repeat, name in measure.alternating(contenders, self.repeats):
            path = self.path(name, "saved")
            checked = name != "limit" and repeat == 0
            if checked:
                torch._foreach_zero_(work.tensors)
            if self.is_local:
                measure.evict(path)
            samples[name].append(self.timed(partial(contenders[name].load, work, path)))
            if checked and not math.isclose(self.total(work), total, rel_tol=1e-5):
                raise SystemExit(f"{name} did not load what it saved")
        self.report_times(task, samples)

    def memory(self, contenders):
        for task in ("save", "load"):
            rises = {
                name: self.slowest(measure.extra_memory(partial(getattr(each, task), self.work, self.path(name, "m"))))
                for name, each in contenders.items()
            }
            self.report(f"{task} memory", {name: rise / 1e6 for name, rise in rises.items()}, "MB")

    def background(self):
        contenders = peers.in_background(self.work, self.root, self.device)
        with peers.closing(contenders | {"limit": limits.BareCopy(self.work, self.device)}, self.only) as contenders:
            stalls, lost = collections.defaultdict(list), collections.defaultdict(list)
            train = Training(self.work, self.device)
            for repeat, name in measure.alternating(contenders, self.repeats):
                contender, path = contenders[name], self.path(name, "background")
                torch._foreach_add_(self.work.tensors, 1)  # or the manager would reuse its last files
                self.rest()
                if repeat == 0 or "lost" not in self.tasks or name == "limit":
                    stalls[name].append(self.timed(partial(contender.start, self.work, path)))
                    contender.wait()
                else:
                    stall, cost = self.while_training(train, contender, path)
                    stalls[name].append(stall)
                    lost[name].append(cost)
                self.remove(path)
            self.report_times("stall", stalls)
            self.report("time lost", measure.medians(lost))

    def while_training(self, train, contender, path):
        """The stall, and how much longer than usual the steps took until the save was durable, the stall included."""
        stall, steps = 0.0, 0

        def checkpointed():
            nonlocal stall, steps
            stall = measure.seconds(partial(contender.start, self.work, path))
            with ThreadPoolExecutor(1) as pool:
                durable = pool.submit(contender.wait)
                while not steps or self.slowest(not durable.done()):
                    train.run(1, contender)
                    steps += 1
                durable.result()

        before, whole, after = map(self.timed, (usual := partial(train.run, 3, contender), checkpointed, usual))
        stall = self.slowest(stall)
        return stall, max(whole - steps * (before + after) / 6, stall)


class Training:
    """Steps that keep the core or the GPU busy for about a fifth of a second, and end in the optimizer's `step`."""

    def __init__(self, work, device):
        width, batch, dtype = (4096, 65536, torch.bfloat16) if device == "cuda" else (512, 1024, torch.float32)
        layers = (torch.nn.Linear(width, width, device=device, dtype=dtype) for _ in range(16))
        self._model = torch.nn.Sequential(*(module for layer in layers for module in (layer, torch.nn.GELU())))
        self._batch = torch.randn(batch, width, device=device, dtype=dtype)
        self._optimizer = work.state.get("optimizer")
        self.run(2, peers.Contender())

    def run(self, steps, contender):
        for _ in range(steps):
            loss = self._model(self._batch).mean()
            loss.backward()
            contender.before_step()
            if self._optimizer is not None:
                self._optimizer.step()
            dist.all_reduce(loss.detach().float().cpu())


def main():
    settings = json.loads(sys.argv[1])
    if settings["device"] == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if settings["device"] == "cuda" else "gloo")
    job = Job(**settings)
    if "save" in job.tasks:
        job.blocking()
    if "stall" in job.tasks:
        job.background()
    job.remove(job.root)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
