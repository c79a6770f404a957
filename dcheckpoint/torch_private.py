"""Every use of a private torch name. tests/test_torch_private.py holds each to what is assumed here."""

import contextlib
import copy
import datetime
import functools
import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

COMPILED_CHILD = "_orig_mod"
EXTRA_STATE = "_extra_state"
"""The last level of the key under which a state dict has a module's extra state."""

INNER_SCHEDULERS = "_schedulers"
PER_GROUP_LISTS = frozenset({"_last_lr"})
OTHER_LISTS = frozenset({INNER_SCHEDULERS, "_milestones", "_schedule_phases"})
"""Keys of the state dicts of torch's schedulers."""


def imported(module: str, name: str) -> Any:
    """A class of torch's, or an empty tuple if its module was never imported, in which case nothing is one."""
    return getattr(sys.modules.get(module), name, ())


def strided_shard_factor(placement: Any) -> int | None:
    """The split factor of FSDP2's placement on top of tensor parallelism. None for any other placement."""
    strided = imported("torch.distributed.tensor.placement_types", "_StridedShard")
    return int(placement.split_factor) if isinstance(placement, strided) else None


def pending_tensor_type() -> Any:
    """The result of a collective that may still be running. Its `wait` gives the plain tensor."""
    return imported("torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def sharded_tensor_type() -> Any:
    return imported("torch.distributed._shard.sharded_tensor", "ShardedTensor")


def sharded_like(model: Any, local: torch.Tensor) -> Any:
    """A ShardedTensor that is cut like `model`, of which this rank holds `local`. No collective runs."""
    from torch.distributed._shard.sharded_tensor import Shard

    metadata = copy.deepcopy(model.metadata())
    metadata.tensor_properties.dtype, metadata.tensor_properties.requires_grad = local.dtype, False
    shards = [Shard(local, shard.metadata) for shard in model.local_shards()]
    return type(model)._init_from_local_shards_and_global_metadata(shards, metadata, model._process_group)


def wrapped_child(module: nn.Module) -> str | None:
    """The attribute under which a wrapper holds the module that it wraps. None for any other module."""
    for where, name, attribute in (
        ("torch.nn.parallel", "DistributedDataParallel", "module"),
        ("torch.nn.parallel", "DataParallel", "module"),
        ("torch._dynamo.eval_frame", "OptimizedModule", COMPILED_CHILD),
        ("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
        (
            "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
            "ActivationWrapper",
            "_checkpoint_wrapped_module",
        ),
    ):
        if isinstance(module, imported(where, name)):
            return attribute
    return None


def hides_its_level(attribute: str) -> bool:
    """Whether the wrapper with this attribute leaves it out of its state dict's keys."""
    return attribute.endswith("_wrapped_module")


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    return module._modules


def loads_its_own_way(kind: type[nn.Module]) -> bool:
    """Whether a class from outside torch.nn has its own way to load. Those of torch.nn only convert old formats."""
    return kind.load_state_dict is not nn.Module.load_state_dict or not (
        kind._load_from_state_dict.__module__.startswith("torch.nn.")
    )


def has_load_hooks(module: nn.Module) -> bool:
    """Whether `load_state_dict` runs hooks on this module other than torch's own."""
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    homes = (getattr(getattr(hook, "hook", hook), "__module__", None) or "" for hook in hooks)
    return any(not home.startswith("torch.distributed.") for home in homes)


def may_upgrade(module: nn.Module) -> bool:
    """Whether the module has code of its own that sees a state dict before it is loaded."""
    own_way = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return own_way or (bool(module._load_state_dict_pre_hooks) and has_load_hooks(module))


class _HooksDone(BaseException):
    """Ends `_load_from_state_dict` where it would start to copy."""


def after_load_hooks(module: nn.Module, state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """`state`, of no known version, as the module's own code leaves it for torch to copy. A stand-in runs that code."""

    def stop(*_: Any) -> None:
        raise _HooksDone

    stand_in = object.__new__(type(module))
    vars(stand_in).update({k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in vars(module).items()})
    for own in (vars(stand_in)["_parameters"], vars(stand_in)["_buffers"]):
        own.update({key: tensor.detach().clone() for key, tensor in own.items() if tensor is not None})
    hooks: Any = stand_in._load_state_dict_pre_hooks
    for key, hook in list(hooks.items()):
        if (getattr(getattr(hook, "hook", hook), "__module__", None) or "").startswith("torch.distributed."):
            del hooks[key]
        elif getattr(hook, "with_module", False):
            hooks[key] = functools.partial(hook.hook, stand_in)
    hooks[-1] = stop
    with contextlib.suppress(_HooksDone):
        stand_in._load_from_state_dict(state, prefix, {}, True, [], [], [])
    return state


def has_optimizer_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    hooks = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return any(getattr(optimizer, name, None) for name in hooks)


def transient_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def version_of(tensor: torch.Tensor) -> int:
    """A count of the writes to the tensor and its views that autograd saw."""
    return tensor._version


def writes_to(tensor: torch.Tensor) -> int | None:
    """`version_of` a parameter. None for any other tensor, which may be a copy or have no count."""
    return tensor._version if isinstance(tensor, nn.Parameter) and not tensor.is_inference() else None


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def flattened_parameters(module: nn.Module) -> dict[tuple[int, str], bool]:
    """Whether each parameter that FSDP1 has flattened needs a gradient, by the `id` of its module and its name."""
    found = {}
    flat: Any
    for flat in (getattr(vars(member).get("_handle"), "flat_param", None) for member in module.modules()):
        for info in () if flat is None else (*flat._param_infos, *flat._shared_param_infos):
            own = info.module._parameters.get(info.param_name)
            found[id(info.module), info.param_name] = (flat if own is None else own).requires_grad
    return found


def state_dict_of(module: nn.Module, is_plain: Callable[[nn.Module], bool]) -> dict[str, Any]:
    """`state_dict(keep_vars=True)`, in which the layers that `is_plain` picks give only what any module would."""

    def add(member: nn.Module, state: Any, prefix: str) -> Any:
        if type(member).state_dict is not nn.Module.state_dict:
            return member.state_dict(destination=state, prefix=prefix, keep_vars=True)
        metadata = state._metadata[prefix[:-1]] = {"version": member._version}
        for hook in member._state_dict_pre_hooks.values():
            hook(member, prefix, True)
        (nn.Module if is_plain(member) else type(member))._save_to_state_dict(member, state, prefix, True)
        for key, child in member._modules.items():
            if child is not None:
                add(child, state, f"{prefix}{key}.")
        for hook in member._state_dict_hooks.values():
            state = hook(member, state, prefix, metadata) or state
        return state

    empty: Any = OrderedDict()
    empty._metadata = OrderedDict()
    return add(module, empty, "")


def own_tensor(module: nn.Module, key: str) -> torch.Tensor | None:
    """The module's own parameter or buffer of this name, without the cost or side effects of `getattr`."""
    found = module._parameters.get(key)
    return module._buffers.get(key) if found is None else found


def swap(live: torch.Tensor, new: torch.Tensor) -> None:
    """`swap_tensors`, also for a plain tensor that has weak references, as an RNN's weights do. They stay valid."""
    held: Any = live
    if type(live) is type(new) in (torch.Tensor, nn.Parameter) and weakref.getweakrefs(live) and held._use_count() == 1:
        torch._C._swap_tensor_impl(live, new)
    else:
        torch.utils.swap_tensors(live, new)


def dtensor_like(model: Any, local: torch.Tensor) -> Any:
    """A DTensor like `model`, in its dtype too, that holds `local`. `from_local` takes ten times as long."""
    return type(model)(local, model._spec, requires_grad=False)


def dtensor_of(local: torch.Tensor, mesh: Any, placements: Any, shape: Any, strides: Any) -> Any:
    """A DTensor that holds `local` itself. `from_local` would hold a copy if the mesh is on another device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def offloaded_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that FSDP2 manages for this module and keeps on the CPU, under `CPUOffloadPolicy`."""
    wrapped: Any = module
    if not isinstance(wrapped, imported("torch.distributed.fsdp", "FSDPModule")):
        return []
    state = wrapped._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [each.sharded_param for group in groups if group for each in group.fsdp_params if each.offload_to_cpu]


def collectives_run(group: Any) -> int:
    """How many collectives a process group has run. Only gloo, NCCL and UCC count them, and others give 0."""
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return 0


def gloo_group(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """A gloo group of our own, which the job's other ranks need not know of. It leaves no key in `store`."""
    group: Any = torch.distributed.ProcessGroupGloo(store, rank, size, timeout)
    # Under TORCH_GLOO_LAZY_INIT a pair of ranks connects, and reads its keys, only when it first talks.
    group.alltoall_base(torch.empty(size, device="cpu"), torch.zeros(size, device="cpu"), [], []).wait()
    group.barrier().wait()
    for device in range(len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))):
        for key in (f"{device}/{rank}", f"{device}/rank_{rank}"):
            store.delete_key(key)
    return group
