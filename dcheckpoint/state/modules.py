"""A module's state under names that show no wrappers."""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from dcheckpoint import torch_private


class Survey(NamedTuple):
    members: dict[str, nn.Module]
    """Every module inside, by its name without wrappers."""
    prefixes: dict[str, str]
    """The clean form of each key prefix that shows a wrapper."""
    is_fsdp1: bool
    has_proxies: bool
    """Whether some module was taken for a proxy of its `module`."""


def _proxied(module: nn.Module) -> nn.Module | None:
    """The module whose state dict a proxy gives as its own, as Fabric's, DeepSpeed's and Megatron's wrappers do."""
    inner = getattr(module, "module", None) if has_own_state_dict(type(module)) else None
    return inner if isinstance(inner, nn.Module) and inner is not module else None


def has_own_state_dict(kind: type[nn.Module]) -> bool:
    return kind.state_dict is not nn.Module.state_dict


def innermost(module: nn.Module) -> nn.Module:
    """The module without the wrappers around it."""
    key = torch_private.wrapped_child(module)
    inner = torch_private.children_of(module)[key] if key else _proxied(module)
    return module if inner is None else innermost(inner)


def survey(module: nn.Module, through_proxies: bool = True) -> Survey:
    """List the modules inside `module`, seeing through wrappers at any depth."""
    members: dict[str, nn.Module] = {}
    prefixes: dict[str, str] = {}
    kinds: dict[type, tuple[str | None, bool]] = {}
    proxies = []

    def descend(member: nn.Module, stored: str, clean: str) -> None:
        kind = type(member)
        if kind not in kinds:
            kinds[kind] = torch_private.wrapped_child(member), through_proxies and has_own_state_dict(kind)
        wrapped, may_be_proxy = kinds[kind]
        if may_be_proxy and not wrapped and (inner := _proxied(member)) is not None:
            proxies.append(member)
            descend(inner, stored, clean)
            return
        members[clean[:-1]] = member
        if stored != clean:
            prefixes[stored] = clean
        for key, child in torch_private.children_of(member).items():
            if child is None:
                continue
            if key != wrapped:
                descend(child, f"{stored}{key}.", f"{clean}{key}.")
            else:
                descend(child, stored if torch_private.hides_its_level(key) else f"{stored}{key}.", clean)

    descend(module, "", "")
    fsdp1 = torch_private.imported("torch.distributed.fsdp", "FullyShardedDataParallel")
    return Survey(members, prefixes, any(issubclass(kind, fsdp1) for kind in kinds), bool(proxies))


def confirmed(found: Survey, module: nn.Module, keys: Collection[str]) -> Survey:
    """The survey that explains the most `keys` of the state dict. What looks like a proxy may be none."""

    def unexplained(each: Survey) -> int:
        return sum(clean_key(key, each.prefixes).rpartition(".")[0] not in each.members for key in keys)

    if not found.has_proxies or not unexplained(found):
        return found
    return min(found, survey(module, through_proxies=False), key=unexplained)


def clean_key(key: str, prefixes: dict[str, str]) -> str:
    end = len(key)
    while (end := key.rfind(".", 0, end)) > 0:
        if key[: end + 1] in prefixes:
            return prefixes[key[: end + 1]] + key[end + 1 :]
    return key


@contextlib.contextmanager
def sharded_state(module: nn.Module, is_fsdp1: bool = True) -> Iterator[None]:
    """Within this, FSDP1 gives and takes each rank's shards. That takes collectives."""
    if not is_fsdp1:
        yield
        return

    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # these tell the caller, which is not the user, to use DCP
        with FullyShardedDataParallel.state_dict_type(module, StateDictType.SHARDED_STATE_DICT):
            yield


def read_state(module: nn.Module, is_fsdp1: bool, skip_quantizers: bool = False) -> dict[str, Any]:
    """The state dict, holding the module's own parameter objects wherever it can.

    With `skip_quantizers`, a layer with a frozen quantized weight is not asked for the form in which it saves that.
    """
    if is_fsdp1 or has_own_state_dict(type(module)):
        with sharded_state(module, is_fsdp1):
            return module.state_dict()
    if skip_quantizers:
        return torch_private.state_dict_of(module, _has_packed_weight)
    return module.state_dict(keep_vars=True)


def _has_packed_weight(module: nn.Module) -> bool:
    """bitsandbytes' layers repack such a weight when they are saved, or refuse."""
    weight = torch_private.own_parameters(module).get("weight")
    kind = type(weight)
    return kind is not nn.Parameter and issubclass(kind, nn.Parameter) and not weight.requires_grad  # type: ignore[union-attr]


def retie(state: dict[str, Any], keys: list[str], members: dict[str, nn.Module]) -> None:
    """FSDP1 gives a copy of a tied parameter under each name. Make those one again. `keys` are the clean ones."""
    first: dict[int, Any] = {}
    for (key, value), clean in zip(state.items(), keys, strict=True):
        owner, _, leaf = clean.rpartition(".")
        if isinstance(live := getattr(members.get(owner), leaf, None), torch.Tensor):
            state[key] = first.setdefault(id(live), value)


def live_tensor(members: dict[str, nn.Module], key: str) -> Any:
    """The parameter or buffer that a clean key names, or None if the key names neither."""
    owner, _, leaf = key.rpartition(".")
    member = members.get(owner)
    return None if member is None else torch_private.own_tensor(member, leaf)
