"""Giving a module's tensors memory as they load: from the meta device, and by a device map."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from dcheckpoint import torch_private
from dcheckpoint.errors import CheckpointError, MismatchError, some
from dcheckpoint.loading.wanted import Wanted, as_dtensor
from dcheckpoint.state import nodes
from dcheckpoint.state.modules import clean_key, live_tensor
from dcheckpoint.state.tensors import Held, OnMesh, refusal

Device = torch.device | str | int
DeviceMap = Mapping[str, Device] | Device


def _device(given: Device) -> torch.device:
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
        if device.type != "meta":
            return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).partition("\n")[0]
    else:
        cause = "it holds no values"
    raise CheckpointError(
        f"device_map names {given!r}, which tensors cannot be loaded onto ({cause}). Give GPUs and 'cpu': accelerate's "
        "infer_auto_device_map makes such a map, and its dispatch_model offloads to disk"
    )


def _default_device(node: nodes.Module) -> Callable[[], torch.device]:
    """Give a function for the device that the module computes on. The device is not touched until it is called."""
    meshes = (e.frame.mesh for e in node.entries.values() if isinstance(e, Held) and isinstance(e.frame, OnMesh))
    mesh = next(meshes, None)
    device = torch.get_default_device() if mesh is None else torch.device(mesh.device_type)
    return functools.cache(lambda: _device("cpu" if device.type == "meta" else device))


class Placing:
    """New memory is set aside while the state is matched, and takes the place of the old once it is filled."""

    def __init__(self, device_map: DeviceMap | None) -> None:
        given = device_map if isinstance(device_map, Mapping | None) else {"": device_map}
        self._map = None if given is None else {name: _device(device) for name, device in given.items()}
        self._moves: dict[int, tuple[Held, torch.Tensor]] = {}
        """By the `id` of a live tensor: its entry, which has the new local tensor, and the old one."""
        self._pending: list[int] = []
        self._ties: list[tuple[nn.Module, str, Any]] = []

    def _mapped(self, key: str) -> torch.device | None:
        name = key
        while self._map is not None and name not in self._map:
            if not name:
                raise CheckpointError(f"device_map gives {key} no device. Name it, a module above it, or '' for all")
            name = name.rpartition(".")[0]
        return None if self._map is None else self._map[name]

    def allocate(self, node: nodes.Module) -> None:
        tensors = {key: e for key, e in node.entries.items() if isinstance(e, Held) and key not in node.extra}
        if self._map is None and not any(held.local.is_meta for held in tensors.values()):
            return
        default = _default_device(node)
        offloaded = {id(p) for member in node.members.values() for p in torch_private.offloaded_parameters(member)}
        for key, held in tensors.items():
            old, clean = held.local, clean_key(key, node.prefixes)
            device = self._mapped(clean) or old.device
            if device.type == "meta":
                device = torch.device("cpu") if id(held.tensor) in offloaded else default()
            if id(held.tensor) in self._moves:  # tied, so it goes where its first name does
                held.local = self._moves[id(held.tensor)][0].local
            elif device != old.device:
                live = live_tensor(node.members, clean)
                if live is None or held.inner is not None or node.is_fsdp1:
                    raise refusal(held.name, f"it cannot be moved to {device} as it loads. Build it there")
                if live is not held.tensor:  # the module's own `state_dict` gave a copy
                    node.state[key] = held.tensor = live
                if id(live) not in self._moves:
                    held.local = torch.empty_like(old, device=device, requires_grad=False)
                    self._moves[id(live)] = (held, old)
                    self._pending.append(id(live))
                held.local = self._moves[id(live)][0].local

    def is_empty(self, held: Held) -> bool:
        return id(held.tensor) in self._moves and self._moves[id(held.tensor)][1].is_meta

    def tie(self, node: nodes.Module, key: str, twin: str) -> bool:
        """Tie an empty parameter to its twin, as its model says it is. Building on the meta device can undo ties."""
        held = node.entries[key]
        other = next((e for e in node.entries.values() if isinstance(e, Held) and e.name == twin), None)
        if other is None or not isinstance(held, Held) or not self.is_empty(held):
            return False
        if (held.local.shape, held.frame, held.specs) != (other.local.shape, other.frame, other.specs):
            return False
        owner, _, leaf = clean_key(key, node.prefixes).rpartition(".")
        self._ties.append((node.members[owner], leaf, other.tensor))
        node.state[key] = other.tensor
        return True

    def finish(self, node: nodes.Module, wanted: Wanted) -> None:
        """Check that nothing stays empty, and plan the swaps."""
        moves, ties = [self._moves[key] for key in self._pending], self._ties
        self._pending, self._ties = [], []
        if not moves and self._map is None:
            return
        transient, empty, default = [], [], _default_device(node)
        for name, member in node.members.items():
            for leaf in torch_private.transient_buffers(member):
                buffer, key = torch_private.own_tensor(member, leaf), f"{name}.{leaf}".lstrip(".")
                if buffer is not None and buffer.is_meta:
                    empty.append(key)
                elif buffer is not None:
                    transient.append((member, leaf, buffer, self._mapped(key) or default()))
            empty += [f"{name}.{k}".lstrip(".") for k, v in vars(member).items() if torch.is_tensor(v) and v.is_meta]
        if empty := [key for key in empty if not wanted.ignored(f"{node.name}/{key}")]:
            raise MismatchError(
                f"{node.name}: {some(empty)} would stay empty, since no checkpoint holds a non-persistent buffer or a "
                "plain attribute. Put only the parameters on the meta device, as accelerate's init_empty_weights() "
                "does, or give these their values before the load"
            )

        def swap() -> None:
            for held, old in moves:
                if wanted.target_of(held) is None:
                    if old.is_meta:
                        continue
                    held.local.copy_(old)
                _replace(held)
            for member, leaf, tensor in ties:
                setattr(member, leaf, tensor)
            for member, leaf, buffer, device in transient:
                setattr(member, leaf, buffer.to(device))

        wanted.finishers.append(swap)


def _replace(held: Held) -> None:
    """Give the live object the new memory, so that ties, optimizers and hooks keep their references."""
    live = held.tensor
    new = as_dtensor(held.local, held.frame) if isinstance(held.frame, OnMesh) else held.local.detach()
    if isinstance(live, nn.Parameter):
        new = nn.Parameter(new, live.requires_grad)
    vars(new).update(vars(live))
    try:
        torch_private.swap(live, new)
    except RuntimeError as error:
        raise refusal(held.name, f"it cannot be given new memory while it is in use: {error}") from error
