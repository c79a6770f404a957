"""Handing an optimizer the states and options that a load has read."""

from collections.abc import Iterable
from typing import Any

import torch

from dcheckpoint import torch_private
from dcheckpoint.state import nodes
from dcheckpoint.state.modules import sharded_state
from dcheckpoint.state.optimizer_wrappers import groups_of


def install(
    node: nodes.Optimizer, states: dict[Any, tuple[Any, dict[Any, Any]]], options: list[dict[str, Any]], extra: Any
) -> None:
    holder = node.holder
    for optimizer in {id(each): each for each in (node.optimizer, holder)}.values():
        for group, saved in zip(groups_of(optimizer), options, strict=True):
            for option, setting in saved.items():
                group[option] = _option(group.get(option), setting)
    stock = getattr(type(holder), "load_state_dict", None) is torch.optim.Optimizer.load_state_dict
    if stock and not extra and node.fsdp1 is None and not torch_private.has_optimizer_load_hooks(holder):
        # `load_state_dict` would cast each state to its parameter's dtype, through DTensor's dispatch.
        for tensor, own in states.values():
            holder.state.pop(tensor, None)
            if own:
                holder.state[tensor] = own
        holder.__setstate__({"state": holder.state, "param_groups": holder.param_groups})
        return
    loaded = node.state["state"] | {key: own for key, (_, own) in states.items()} | extra.pop("state", {})
    groups = [
        listed | {option: group[option] for option in saved}
        for listed, group, saved in zip(node.state["param_groups"], groups_of(holder), options, strict=True)
    ]
    state = {**extra, "state": {key: own for key, own in loaded.items() if own != {}}, "param_groups": groups}
    if node.fsdp1 is not None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        with sharded_state(node.fsdp1):
            state = FullyShardedDataParallel.optim_state_dict_to_load(node.fsdp1, holder, state)
    holder.load_state_dict(state)
    for layer in node.layers if node.fsdp1 is None else ():
        for tensor, own in states.values():
            _restore_dtypes(getattr(layer, "state", {}).get(tensor), own)


def _restore_dtypes(now: Any, saved: Any) -> None:
    """Undo the casts of torch's `load_state_dict`, wherever the states kept their structure."""
    if isinstance(now, dict) and isinstance(saved, dict):
        keys: Iterable[Any] = now.keys() & saved.keys()
    elif isinstance(now, list) and isinstance(saved, list) and len(now) == len(saved):
        keys = range(len(now))
    else:
        return
    for key in keys:
        if not (torch.is_tensor(now[key]) and torch.is_tensor(saved[key])):
            _restore_dtypes(now[key], saved[key])
        elif now[key].dtype != saved[key].dtype and now[key].shape == saved[key].shape:
            now[key] = saved[key]


def _option(live: Any, saved: Any) -> Any:
    """A live tensor stays the same object, which a compiled step or a CUDA graph may hold."""
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor | float | int):
        return live.fill_(saved) if not torch.is_tensor(saved) else live.copy_(saved)
    if isinstance(live, tuple) and isinstance(saved, tuple | list) and len(live) == len(saved):
        return tuple(map(_option, live, saved))
    return saved
