"""Cuts put each element where torch's own operations do."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.cut import Cut, place, with_specs
from dcheckpoint.sharding.parting import parting_of
from dcheckpoint.sharding.placements import mesh_cut
from dcheckpoint.sharding.specs import Flat, Rows, Split
from dcheckpoint.state.tensors import sharding_of, view_piece
from tests.support.ranks import run_ranks

shapes = st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple)


def numbered(shape):
    """From 1, since padding is 0."""
    return torch.arange(1, math.prod(shape) + 1).view(shape)


def filled(whole, local, pieces):
    tensor = torch.zeros(local, dtype=whole.dtype)
    for piece in pieces:
        view_piece(tensor, piece).copy_(whole[piece.box.slices])
    return tensor


def chunks(tensor, parts, dim):
    found = list(tensor.chunk(parts, dim))
    return found + [tensor.narrow(dim, 0, 0)] * (parts - len(found))


def splitter(data, ndim, length):
    """A function from a tensor to its parts, each with its `Split`. `length(dim)` is None where ranks differ."""
    dim, parts = data.draw(st.integers(-ndim, ndim - 1)), data.draw(st.integers(1, 4))
    kind = data.draw(st.sampled_from(["uneven", "sections", "padded"])) if length(dim) else "uneven"
    edges = sorted(data.draw(st.integers(0, length(dim) or 7)) for _ in range(parts - 1 if kind == "uneven" else 2))
    cut = data.draw(st.sampled_from([chunks, torch.tensor_split]))

    def split(tensor):
        if kind == "uneven":
            return [(t, Split(dim, rank, parts)) for rank, t in enumerate(tensor.tensor_split(edges, dim))]
        if kind == "padded":
            padded = torch.cat([tensor, torch.zeros_like(tensor).narrow(dim, 0, edges[0])], dim)
            return [(t, Split(dim, r, parts, size=length(dim))) for r, t in enumerate(cut(padded, parts, dim))]
        blocks = tensor.tensor_split(edges, dim)
        sections = tuple(block.shape[dim] for block in blocks)
        each = zip(*(cut(block, parts, dim) for block in blocks), strict=True)
        return [(torch.cat(own, dim), Split(dim, rank, parts, sections)) for rank, own in enumerate(each)]

    return split, dim % ndim


@given(shapes, st.data())
def test_rows_splits_and_flat_ranges_compose(shape, data):
    whole, used = numbered(shape), set()
    held = [(whole, ())]
    if data.draw(st.booleans()):
        order = data.draw(st.permutations(range(shape[0])))
        held = [(whole[rows], (Rows(tuple(rows)),)) for rows in (order[::2], order[1::2] + order[:1])]
        used.add(0)
    for _ in range(data.draw(st.integers(1, 2))):
        split, dim = splitter(data, len(shape), lambda dim: None if dim % len(shape) in used else shape[dim])
        held = [(part, (*specs, spec)) for tensor, specs in held for part, spec in split(tensor)]
        used.add(dim)
    if size := data.draw(st.sampled_from([0, 5, 40])):
        held = [
            (part, (*specs, Flat(tensor.shape, at * size, (at + 1) * size)))
            for tensor, specs in held
            for at, part in enumerate(
                torch.nn.functional.pad(tensor.flatten(), (0, size - tensor.numel() % size)).split(size)
            )
        ]
    cuts = [with_specs(Cut.whole(tensor.shape), specs) for tensor, specs in held]
    for stored in (None, shape):
        try:
            placed = place(cuts, stored)
        except CheckpointError as error:
            assert "more than one way" in str(error)
            return
        for (tensor, _), where in zip(held, placed, strict=True):
            assert where.shape == shape and torch.equal(filled(whole, tensor.shape, where.pieces), tensor)


@given(shapes, st.data())
def test_a_recorded_parting_gives_each_part_again(shape, data):
    whole = numbered(shape)
    held = splitter(data, len(shape), shape.__getitem__)[0](whole)
    cuts = [with_specs(Cut.whole(tensor.shape), (split,)) for tensor, split in held]
    parting = parting_of(cuts)
    assert (parting is None) == (len(held) == 1 and held[0][1].size is None)
    for rank, (tensor, _) in enumerate(held if parting else ()):
        try:
            local, placed = parting.piece(shape, rank)
        except CheckpointError as error:
            assert "more than one way" in str(error)
            return
        assert parting.is_sound(shape) and torch.equal(filled(whole, local, placed.pieces), tensor)


def local_part(whole, placements, mesh, coordinate):
    shardings = [sharding_of(placement, whole.ndim) for placement in placements]
    cut = mesh_cut(tuple(whole.shape), shardings, mesh, coordinate, 1)
    return filled(whole, cut.local, cut.pieces)


@given(shapes, st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_placements_cut_as_torch_does(shape, mesh, data):
    dims = st.integers(0, len(shape) - 1)
    strided = st.builds(_StridedShard, dims, split_factor=st.integers(2, 3))
    placements = [data.draw(st.just(Replicate()) | st.builds(Shard, dims) | strided) for _ in mesh]
    coordinate = [data.draw(st.integers(0, size - 1)) for size in mesh]
    cut_dims = [placement.dim for placement in placements if not placement.is_replicate()]
    if any(isinstance(placement, _StridedShard) and cut_dims.count(placement.dim) > 1 for placement in placements):
        # On uneven rows FSDP2 holds other ones than torch's strided cut gives. layouts/test_changes.py covers that.
        factors = [getattr(placement, "split_factor", 1) for placement in placements]
        shape = (math.prod(mesh) * math.prod(factors),)
        placements = [
            p if p.is_replicate() else _StridedShard(0, split_factor=f) if f > 1 else Shard(0)
            for p, f in zip(placements, factors, strict=True)
        ]
    expected = whole = numbered(shape)
    for placement, size, index in zip(placements, mesh, coordinate, strict=True):
        if not placement.is_replicate():
            expected = placement._split_tensor(expected, size, with_padding=False)[0][index]
    assert torch.equal(local_part(whole, placements, tuple(mesh), coordinate), expected)


def test_fsdp2_over_tensor_parallelism_cuts_uneven_rows_as_assumed():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for rows, dim in itertools.product(range(1, 14), (0, 1)):
            whole, module = numbered((rows, 3)).float(), torch.nn.Module()
            module.weight = torch.nn.Parameter(distribute_tensor(whole, mesh["tp"], [Shard(dim)], src_data_rank=None))
            weight = fully_shard(module, mesh=mesh["dp"]).weight
            found = local_part(whole, weight.placements, (2, 2), mesh.get_coordinate())
            assert isinstance(weight, DTensor) and found.flatten().tolist() == weight.to_local().flatten().tolist()

    run_ranks(4, job)
