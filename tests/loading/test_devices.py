"""What a load and a save do for devices that are not here, on stand-ins. Real ones are for test_cuda.py."""

import contextlib
import time

import pytest
import torch
from torch import nn

import dcheckpoint as dc
from dcheckpoint.formats.catalog import Computed
from dcheckpoint.reading import Request, read
from dcheckpoint.saving import snapshot
from dcheckpoint.sharding.box import Box
from dcheckpoint.sizes import MIB
from dcheckpoint.threads import run_all
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


@contextlib.contextmanager
def posing_as_cuda(mesh):
    """With shards on the CPU, this is how things are under `CPUOffloadPolicy`. A move to the mesh's device fails."""
    mesh._device_type = "cuda"
    assert mesh.device_type == "cuda"
    try:
        yield
    finally:
        mesh._device_type = "cpu"


class Tracking(torch.optim.SGD):
    """Its states are a moment in another dtype than the parameter's, and sums of rows, which are sharded too."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"half": parameter.detach().bfloat16(), "rows": parameter.detach().sum(1)}


def test_an_offloaded_model_and_its_optimizer_stay_on_the_cpu(tmp_path):
    def job(rank):
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
        from torch.distributed.tensor import init_device_mesh

        mesh = init_device_mesh("cpu", (2,))

        def make(seed, device, offload=True):
            torch.manual_seed(seed)
            model = nn.Sequential(*(nn.Linear(4, 6, bias=False, device=device) for _ in range(2)))
            policy = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
            for part in (*model, model):
                fully_shard(part, mesh=mesh, **policy)
            return {"model": model, "optimizer": Tracking(model.parameters())}

        saved = make(0, "cpu")
        saved["optimizer"].step()
        dc.save(saved, tmp_path)
        for state, options in (
            (make(1, "cpu"), {}),
            (make(1, "meta"), {}),
            (make(1, "meta", offload=False), {"device_map": "cpu"}),
        ):
            with posing_as_cuda(mesh):
                dc.load(state, tmp_path, **options)
            assert_same(state, saved)

    run_ranks(2, job)


class Doubled(Computed):
    def __init__(self, source):
        self.source, self.shape, self.dtype = source, source.shape, source.dtype

    def inputs(self, box):
        return [(self.source, box)]

    def compute(self, box, inputs):
        return inputs[0] * 2


class Accelerator:
    """Stands for the meta device as an accelerator that takes one thread at a time, and queues its work."""

    def __init__(self):
        self.users = self.most_users = self.queued = 0

    def use(self, *arguments):
        self.users += 1
        self.most_users = max(self.most_users, self.users)
        time.sleep(0.02)
        self.users -= 1
        self.queued += 1

    def synchronize(self, device):
        self.use()
        self.queued = 0

    def tensor(self, shape):
        accelerator = self

        class OnDevice(torch.Tensor):
            def copy_(self, source, non_blocking=False):
                accelerator.use()

        return torch.empty(shape, device="meta").as_subclass(OnDevice)


@pytest.fixture
def accelerator(monkeypatch):
    stand_in = Accelerator()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(torch.accelerator, "synchronize", stand_in.synchronize)
    return stand_in


@pytest.mark.parametrize("view", [lambda stored: stored, Doubled], ids=["stored", "computed"])
def test_a_read_uses_such_a_device_from_one_thread_at_a_time_and_waits_for_it(tmp_path, accelerator, view):
    dc.save({"w": torch.ones(6 * MIB)}, tmp_path)
    stored = view(dc.open(tmp_path).catalog.tensors["w"])
    read([Request(stored, Box.whole(stored.shape), accelerator.tensor(stored.shape))])
    assert (accelerator.most_users, accelerator.queued) == (1, 0)


def test_a_blocking_save_does_so_too(accelerator, monkeypatch):
    monkeypatch.setattr(snapshot, "_fill", accelerator.use)
    fill = snapshot.streaming([], None, {torch.device("meta")})
    run_all(range(6), lambda part, worker: fill(None, 0, 0, 0), 3)
    assert (accelerator.most_users, accelerator.queued) == (1, 0)
