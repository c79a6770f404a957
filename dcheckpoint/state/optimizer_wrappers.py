"""Recognising optimizers, and seeing through the objects that wrap them.

A wrapper is known by its shape: it steps, clears gradients, has a state dict, and holds one of torch's optimizers in
an attribute. That fits Accelerate's and Fabric's, Lookahead, and Megatron's chain of optimizers.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dcheckpoint.state.plain import is_stateful
from dcheckpoint.state.tensors import PLAIN_TYPES, unwrap


def is_optimizer(value: Any) -> bool:
    """Tell whether this is one of torch's optimizers, or wraps one."""
    return isinstance(value, torch.optim.Optimizer) or (_steps(value) and is_stateful(value) and bool(cores_of(value)))


def layers_of(optimizer: Any) -> list[Any]:
    """List an optimizer and all those inside it, the outermost first."""
    layers = [optimizer]
    for layer in layers:
        layers += [inner for inner in _wrapped_by(layer) if all(inner is not known for known in layers)]
    return layers


def cores_of(optimizer: Any) -> list[torch.optim.Optimizer]:
    """List the innermost of torch's optimizers in this one. One that wraps no other is its own core."""
    layers = [layer for layer in layers_of(optimizer) if isinstance(layer, torch.optim.Optimizer)]
    position = {id(layer): index for index, layer in enumerate(layers)}
    return [
        layer
        for index, layer in enumerate(layers)
        if all(position.get(id(inner), 0) <= index for inner in layers_of(layer))  # a core may refer to its wrapper
    ]


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Give an optimizer's parameter groups, which not every wrapper shows."""
    groups = getattr(optimizer, "param_groups", None)
    if isinstance(groups, list):
        return groups
    return [group for core in cores_of(optimizer) for group in core.param_groups]


def leaves_in(value: Any) -> Iterator[Any]:
    """Yield the values of nested containers."""
    if isinstance(value, Mapping | list | tuple | collections.deque):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves_in(item)
    else:
        yield value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors among the values of nested containers."""
    return (leaf for leaf in leaves_in(value) if isinstance(leaf, torch.Tensor))


def memory_of(tensor: torch.Tensor) -> int:
    """Give a number that is the same for all views of one storage on this rank."""
    local = unwrap("", tensor)[0]
    is_plain = type(local) in PLAIN_TYPES and local.layout is torch.strided
    return (is_plain and local.untyped_storage().data_ptr()) or id(local)


def _steps(value: Any) -> bool:
    kind = type(value)  # asking the object would run the `__getattr__` of every config in a state
    is_module = isinstance(value, torch.nn.Module)
    return not is_module and hasattr(kind, "step") and (hasattr(kind, "zero_grad") or hasattr(kind, "param_groups"))


def _wrapped_by(layer: Any) -> Iterator[Any]:
    for value in getattr(layer, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else (value,)
        yield from itertools.takewhile(_steps, items)
