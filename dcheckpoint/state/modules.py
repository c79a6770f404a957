"""A module's state under names that show no wrappers."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from dcheckpoint import torch_private


def survey(module: nn.Module) -> tuple[dict[str, nn.Module], dict[str, str], bool]:
    """The modules inside by clean name, the clean form of each wrapped key prefix, and whether FSDP1 is there."""
    members: dict[str, nn.Module] = {}
    prefixes: dict[str, str] = {}
    wrappers: dict[type, str | None] = {}

    def descend(member: nn.Module, stored: str, clean: str) -> None:
        kind = type(member)
        if kind not in wrappers:
            wrappers[kind] = torch_private.wrapped_child(member)
        wrapped = wrappers[kind]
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
    return members, prefixes, any(issubclass(kind, fsdp1) for kind in wrappers)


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


def read_state(module: nn.Module, is_fsdp1: bool) -> dict[str, Any]:
    """The state dict, holding the module's own parameter objects wherever it can."""
    if is_fsdp1 or type(module).state_dict is not nn.Module.state_dict:
        with sharded_state(module, is_fsdp1):
            return module.state_dict()
    return module.state_dict(keep_vars=True)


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
