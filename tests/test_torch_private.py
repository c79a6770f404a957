"""What the package assumes of torch's private names holds in the installed torch."""

import datetime
import pathlib
import re
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import dcheckpoint
from dcheckpoint import torch_private as private
from tests.support.ranks import run_ranks


def test_no_other_module_imports_a_private_part_of_torch():
    imports = re.compile(r"^\s*(from|import) torch\S*(\._|.* import .*\b_)|(?<![\"\w.])torch(\.\w+)*\._[A-Za-z]", re.M)
    users = [
        file.name
        for file in pathlib.Path(dcheckpoint.__file__).parent.rglob("*.py")
        if imports.search(file.read_text())
    ]
    assert users == ["torch_private.py"]


def test_a_class_that_was_never_imported_has_no_instances():
    assert private.imported("torch.nn", "Linear") is nn.Linear
    assert not isinstance(nn.Linear(1, 1), private.imported("torch.never_imported", "Linear"))


def test_a_modules_members():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return 1

    layer = Extra(1, 1, bias=False)
    layer.register_buffer("kept", torch.ones(1))
    layer.register_buffer("table", torch.ones(1), persistent=False)
    assert set(layer.state_dict()) == {"weight", "kept", private.EXTRA_STATE}
    assert private.transient_buffers(layer) == {"table"}
    assert all(private.own_tensor(layer, key) is getattr(layer, key) for key in ("weight", "bias", "table"))
    assert private.children_of(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_hooks_and_overrides_are_seen():
    class Converting(nn.Module):
        def _load_from_state_dict(self, *arguments):
            self.called = True

    module = Converting()
    module.load_state_dict({})
    assert module.called and private.loads_its_own_way(Converting) and not private.loads_its_own_way(nn.BatchNorm1d)
    for register in ("register_load_state_dict_pre_hook", "register_load_state_dict_post_hook"):
        layer = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(layer.parameters())
        for owner, has_hooks in ((layer, private.has_load_hooks), (optimizer, private.has_optimizer_load_hooks)):
            assert not has_hooks(owner)
            getattr(owner, register)(lambda *arguments: None)
            assert has_hooks(owner)


def test_a_write_through_a_view_changes_the_version():
    tensor = torch.ones(2)
    before = private.version_of(tensor)
    tensor[0].add_(1)
    assert private.version_of(tensor) > before


def test_a_swap_keeps_weak_references():
    live = nn.Parameter(torch.empty(2, device="meta"))
    reference = weakref.ref(live)
    private.swap(live, nn.Parameter(torch.ones(2)))
    live.sum().backward()
    assert reference() is live and live.tolist() == live.grad.tolist() == [1, 1]


def test_the_schedulers_lists():
    optimizer = torch.optim.SGD([{"params": nn.Linear(1, 1).parameters()} for _ in range(3)])
    inner = [lr_scheduler.LinearLR(optimizer), lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)]
    state = lr_scheduler.SequentialLR(optimizer, inner, [2]).state_dict()
    states = [state, *state[private.INNER_SCHEDULERS]]
    lengths = {key: len(item) for each in states for key, item in each.items() if key[0] == "_" and type(item) is list}
    assert {key for key, length in lengths.items() if length == 3} == private.PER_GROUP_LISTS
    assert {key for key, length in lengths.items() if length != 3} == private.OTHER_LISTS


def test_wrappers_tensors_and_groups_of_real_ranks():
    def wrappers():
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        from torch.distributed.fsdp import FullyShardedDataParallel

        assert private.wrapped_child(nn.Linear(1, 1)) is None
        for wrap in (
            nn.parallel.DistributedDataParallel,
            nn.DataParallel,
            checkpoint_wrapper,
            lambda module: torch.compile(module, backend="eager"),
            lambda module: FullyShardedDataParallel(module, device_id=torch.device("cpu")),
        ):
            wrapper = wrap(layer := nn.Linear(2, 2, bias=False))
            attribute = private.wrapped_child(wrapper)
            assert private.children_of(wrapper)[attribute] is layer
            assert list(wrapper.state_dict()) == [
                "weight" if private.hides_its_level(attribute) else f"{attribute}.weight"
            ]
        return wrapper

    def job(rank):
        from torch.distributed._functional_collectives import all_reduce
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
        from torch.distributed.tensor import Shard, init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        from dcheckpoint.state.modules import read_state

        sharded = read_state(wrappers(), is_fsdp1=True)["weight"]
        local, whole = torch.full((1, 2), rank), torch.empty(2, 2, dtype=torch.int64)
        like = private.sharded_like(sharded, local)
        like.gather(0, None if rank else whole, dtype=torch.int64)
        assert isinstance(like, private.sharded_tensor_type()) and (rank or whole.tolist() == [[0, 0], [1, 1]])

        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        layer = parallelize_module(nn.Linear(2, 2), mesh["tp"], ColwiseParallel())
        assert private.dtensor_like(layer.weight, local.float()).full_tensor().tolist() == [[0, 0], [1, 1]]
        made = private.dtensor_of(local, mesh["tp"], [Shard(0)], (2, 2), (2, 1))
        assert made.to_local().data_ptr() == local.data_ptr() and made.full_tensor().tolist() == [[0, 0], [1, 1]]
        offloaded = fully_shard(nn.Linear(2, 2), mesh=mesh["tp"], offload_policy=CPUOffloadPolicy(pin_memory=False))
        assert list(map(id, private.offloaded_parameters(offloaded))) == list(map(id, offloaded.parameters()))
        strided = fully_shard(layer, mesh=mesh["dp"]).weight.placements[0]
        assert (private.strided_shard_factor(strided), private.strided_shard_factor(Shard(0))) == (2, None)
        assert private.offloaded_parameters(layer) == []

        pending = all_reduce(torch.ones(1), "sum", dist.group.WORLD)
        assert isinstance(pending, private.pending_tensor_type()) and type(pending.wait()) is torch.Tensor

        ports = [dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)]
        server, ports[0] = ports[0], ports[0].port
        dist.broadcast_object_list(ports)
        store, before = dist.TCPStore("127.0.0.1", ports[0]), server.num_keys()
        dist.barrier()
        group, total = private.gloo_group(store, rank, 2, datetime.timedelta(seconds=60)), torch.ones(1)
        group.allreduce([total]).wait()
        assert total.item() == 2 and server.num_keys() == before
        dist.barrier()

    run_ranks(2, job)
