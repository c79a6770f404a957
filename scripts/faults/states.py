"""A training state whose every value follows from its stamp, under several layouts.

The cuts here use nothing of dcheckpoint's, so they are an independent reference for what it loads.
"""

import itertools
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import dcheckpoint as dc

Stamp = tuple[int, int]
"""Which job saved, and at which step. A step that is saved twice has different values each time."""

BLOCKS, SECTIONS, MOMENTS = 4, (24, 12, 12), ("exp_avg", "exp_avg_sq")


class Violation(Exception):
    """dcheckpoint broke a promise."""


class Lost(Violation):
    """A checkpoint that was reported as finished cannot be had."""


class Wrong(Violation):
    """A load gave values that were not saved."""


class Hang(Violation):
    """A job neither went on nor ended."""


def shapes(width: int) -> dict[str, tuple[int, ...]]:
    return {"qkv": (sum(SECTIONS), width), "frozen": (7, width), "norm": (width,)}


def whole(block: int, kind: str, moment: str, stamp: Stamp, width: int) -> Tensor:
    """A global parameter, or one of its moments. Frozen ones are the same at every stamp."""
    seed = zlib.crc32(repr((block, kind, moment, kind == "frozen" or stamp)).encode())
    values = torch.rand(shapes(width)[kind], generator=torch.Generator().manual_seed(seed))
    return values.bfloat16() if kind == "norm" else values


def check_whole(checkpoint: Any, width: int) -> Stamp:
    """Compare all of an opened checkpoint with the reference, and give its stamp."""
    stamp = checkpoint["stamp"]
    for block, kind, moment in itertools.product(range(BLOCKS), shapes(width), ("", *MOMENTS)):
        name = f"optimizer/model/blocks.{block}.{kind}/{moment}" if moment else f"model/blocks.{block}.{kind}"
        if moment and kind == "frozen":
            continue
        if not torch.equal(checkpoint[name].read(), whole(block, kind, moment, stamp, width)):
            raise Wrong(f"{name} is not that of {stamp}")
    return stamp


@dataclass(frozen=True)
class Arrangement:
    """`parts` ranks share each tensor in the way that `how` names, in each of `stages` pipeline stages."""

    how: str
    parts: int
    stages: int = 1

    @property
    def world(self) -> int:
        return self.parts * self.stages


ARRANGEMENTS = (
    *(Arrangement("replicas", parts) for parts in (1, 2)),
    *(Arrangement(how, parts) for how in ("rows", "columns", "split", "flat") for parts in (2, 3)),
    *(Arrangement("replicas", 1, stages) for stages in (2, 3)),
    Arrangement("split", 2, 2),
)


def another(draw: random.Random, last: Arrangement | None) -> Arrangement:
    return draw.choice([arrangement for arrangement in ARRANGEMENTS if arrangement != last])


class Trainee:
    """One rank's module and AdamW before their first step, as `state` and `layout`."""

    def __init__(self, arrangement: Arrangement, rank: int, width: int) -> None:
        self._how, self._parts, self._width = arrangement.how, arrangement.parts, width
        stage, self._part = divmod(rank, arrangement.parts)
        self._mesh = init_device_mesh("cpu", (self._parts,)) if self._how in ("rows", "columns") else None
        self._blocks = list(range(stage, BLOCKS, arrangement.stages))
        self._model = nn.Module()
        self._model.blocks = nn.ModuleList(nn.Module() for _ in self._blocks)
        for module, kind in itertools.product(self._model.blocks, shapes(width)):
            blank = self._blank(kind)
            module.register_parameter(kind, nn.Parameter(blank, requires_grad=kind != "frozen"))
        self._optimizer = torch.optim.AdamW([p for p in self._model.parameters() if p.requires_grad])
        self.state = {"model": self._model, "optimizer": self._optimizer, "rng": dc.RNG(), "stamp": None}
        self.layout = dc.Layout(splits=self._splits(), indices={"model/blocks": self._blocks})

    def become(self, stamp: Stamp) -> None:
        self.state["stamp"] = stamp
        for block, kind, parameter in self._parameters():
            if parameter.requires_grad:
                moments = self._optimizer.state[parameter]
                moments.update({name: self._blank(kind) for name in MOMENTS if name not in moments})
                moments["step"] = torch.tensor(float(stamp[1]))
            for moment, local in self._locals(parameter):
                local.copy_(self._cut(kind, whole(block, kind, moment, stamp, self._width)))

    def check(self) -> Stamp:
        """Compare what was loaded with the reference, and give its stamp."""
        stamp = self.state["stamp"]
        for block, kind, parameter in self._parameters():
            if parameter.requires_grad and self._optimizer.state[parameter]["step"] != stamp[1]:
                raise Wrong(f"the optimizer's step for block {block}'s {kind} is not that of {stamp}")
            for moment, local in self._locals(parameter):
                if not torch.equal(local, self._cut(kind, whole(block, kind, moment, stamp, self._width))):
                    raise Wrong(f"block {block}'s {kind} {moment} is not that of {stamp}")
        return stamp

    def _parameters(self) -> Iterator[tuple[int, str, nn.Parameter]]:
        for block, module in zip(self._blocks, self._model.blocks, strict=True):
            for kind, parameter in module.named_parameters():
                yield block, kind, parameter

    def _locals(self, parameter: nn.Parameter) -> Iterator[tuple[str, Tensor]]:
        for moment in ("", *MOMENTS) if parameter.requires_grad else ("",):
            tensor = (self._optimizer.state[parameter][moment] if moment else parameter).detach()
            yield moment, tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def _blank(self, kind: str) -> Tensor:
        zeros = torch.zeros_like(whole(0, kind, "", (0, 0), self._width))
        local = self._cut(kind, zeros).clone(memory_format=torch.contiguous_format)
        if self._mesh is None:
            return local
        return DTensor.from_local(
            local, self._mesh, [Shard(self._dim(zeros))], shape=zeros.shape, stride=zeros.stride()
        )

    def _dim(self, tensor: Tensor) -> int:
        return 0 if self._how == "rows" else tensor.dim() - 1

    def _range(self, size: int) -> tuple[int, int]:
        return size * self._part // self._parts, size * (self._part + 1) // self._parts

    def _cut(self, kind: str, tensor: Tensor) -> Tensor:
        if self._mesh is not None:
            return tensor.chunk(self._parts, self._dim(tensor))[self._part]
        if self._how == "flat":
            return tensor.flatten()[slice(*self._range(tensor.numel()))]
        if self._how == "split" and kind == "qkv":
            return torch.cat([section.chunk(self._parts)[self._part] for section in tensor.split(SECTIONS)])
        if self._how == "split" and kind == "frozen":
            return tensor.tensor_split(self._parts, 1)[self._part]
        return tensor

    def _splits(self) -> dict[str, Any]:
        if self._how == "flat":
            return {
                f"*.{kind}": dc.Flat(shape, *self._range(torch.Size(shape).numel()))
                for kind, shape in shapes(self._width).items()
            }
        if self._how == "split":
            part = (self._part, self._parts)
            return {"*.qkv": dc.Split(0, *part, sections=SECTIONS), "*.frozen": dc.Split(1, *part)}
        return {}
