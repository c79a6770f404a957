"""What a load has to know of an optimizer's tensors beside their values: their order in memory, and sparsity."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from dcheckpoint.state.entries import Entries
from dcheckpoint.state.roles import Role
from dcheckpoint.state.tensors import Held

DIM_ORDER = "/%dim_order"
"""`NAME/%dim_order`: the dimensions of the optimizer state NAME, from the largest stride to the smallest."""

SPARSE = "/%sparse"
"""`NAME/%sparse`: the shape of the sparse optimizer state NAME, and whether it is coalesced."""


def dim_order(tensor: torch.Tensor) -> list[int] | None:
    """Sort a tensor's dimensions by falling stride. None for a contiguous one."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return None
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def note_dim_orders(entries: Entries, states: Iterable[Held], parameter: Held | None) -> None:
    """Record the order of each state that a load would make otherwise: a moment like its parameter, others contiguous.

    Strides choose the matrix kernel and so the rounding, which makes them part of an exact resume.
    """
    inherited = dim_order(parameter.local) if parameter else None
    for held in states:
        order = dim_order(held.local)
        if order != (inherited if held.role is Role.MOMENT else None):
            entries.add_value([held.name + DIM_ORDER], order or list(range(held.local.ndim)))


def reorder(tensor: torch.Tensor, order: list[int]) -> None:
    """Give a dense tensor that has no values yet this order in memory."""
    if sorted(order) == list(range(tensor.ndim)):
        tensor.as_strided_(tensor.shape, torch.empty_permuted(tensor.shape, order, device="meta").stride())


def sparse_parts(entries: Entries, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Take a sparse state apart. It is not coalesced first, which would change how later steps round."""
    entries.add_value([name + SPARSE], (list(tensor.shape), tensor.is_coalesced()))
    return {"indices": tensor._indices(), "values": tensor._values()}


class Sparse(NamedTuple):
    """A sparse state whose parts are yet to be read."""

    parts: dict[str, Any]
    shape: list[int]
    is_coalesced: bool

    def build(self) -> torch.Tensor:
        indices, values = self.parts["indices"], self.parts["values"]
        return torch.sparse_coo_tensor(
            indices, values, self.shape, is_coalesced=self.is_coalesced, check_invariants=True
        )
