"""The ways in which a plain tensor can be a part of a global one."""

import operator
from collections.abc import Iterable
from typing import Any

import msgspec

from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.box import Shape


def whole_numbers(numbers: Iterable[Any], what: str) -> Shape:
    try:
        checked = tuple(map(operator.index, numbers))
    except TypeError:
        raise CheckpointError(f"{what} must be whole numbers, not {numbers!r}") from None
    if min(checked, default=0) < 0:
        raise CheckpointError(f"{what} cannot be negative: {numbers!r}")
    return checked


class Split(msgspec.Struct, frozen=True, array_like=True, tag="s", gc=False):
    """Part `rank` of `parts` along `dim`. The parts, which may be uneven, join in rank order.

    `sections` are the global sizes of fused blocks, each of which is split on its own. `size` is the true
    length of the dimension: what lies beyond is padding, which is not stored and which a load zeroes.
    """

    dim: int
    rank: int
    parts: int
    sections: Shape | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        rank, parts = whole_numbers((self.rank, self.parts), "a Split's rank and parts")
        if rank >= parts or not isinstance(self.dim, int):
            raise CheckpointError(f"{self} needs an integer dim, and a rank below parts")
        if self.sections is not None and self.size is not None:
            raise CheckpointError(f"{self} has both sections and size, which leaves the padding's place open")
        assign = msgspec.structs.force_setattr
        assign(self, "rank", rank)
        assign(self, "parts", parts)
        if self.sections is not None:
            assign(self, "sections", whole_numbers(self.sections, "a Split's sections"))
        if self.size is not None:
            assign(self, "size", whole_numbers([self.size], "a Split's size")[0])


class Rows(msgspec.Struct, frozen=True, array_like=True, tag="r", gc=False):
    """Row `i` of the local tensor is row `indices[i]` of the global one."""

    indices: Shape


class Flat(msgspec.Struct, frozen=True):
    """Elements `start` to `stop` of a flattened tensor of `shape`. Any past its end are padding."""

    shape: Shape
    start: int
    stop: int

    def __post_init__(self) -> None:
        start, stop = whole_numbers((self.start, self.stop), "a Flat's start and stop")
        if start > stop:
            raise CheckpointError(f"{self} starts after it stops")
        for field, value in (("shape", whole_numbers(self.shape, "a Flat's shape")), ("start", start), ("stop", stop)):
            msgspec.structs.force_setattr(self, field, value)


Specs = tuple[Rows | Split | Flat, ...]
"""From the global tensor to the local one. Only the last can be a `Flat`."""
