"""A few elements of each frozen parameter, which show that it changed, or that it is another model's.

The fingerprint of a base is the elements at fixed places of each global tensor, so any layout can check those that
it holds. Values are compared, not digests, so that a cast to another floating-point type is still the same base.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from dcheckpoint.sharding.box import Shape, strides_of
from dcheckpoint.sharding.cut import Cut
from dcheckpoint.sharding.specs import Split
from dcheckpoint.state.tensors import PLAIN_TYPES, Cuts, Held

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FRACTIONS = (0.0, 0.37, 0.71, 1.0)
_SPREAD = 16
_DRIFT = 1 / 16
"""How far merging and unmerging in bfloat16 may move an element, as a share of the largest."""

Fingerprint = dict[str, tuple[Shape, bytes]]
"""For each name, a shape and the float32 elements at its `places`, with NaN for those that nobody held."""


class Sample(NamedTuple):
    """Elements of one local tensor, as float32."""

    cut: Cut
    spread: bytes
    """From all over the local tensor."""
    placed: bytes
    """At those places of the fingerprint that this rank holds."""


def can_sample(held: Held) -> bool:
    """Whether its memory holds its values as plain numbers, which a quantized or empty tensor's does not."""
    local = held.local
    return type(local) in PLAIN_TYPES and local.dtype in _FLOATS and not local.is_meta and local.layout is torch.strided


@torch.no_grad()
def take(tensors: Sequence[Held], cuts: Cuts) -> list[Sample]:
    """Sample tensors that `can_sample`. A device is waited for once for each distinct shape."""
    alike: dict[tuple[int, torch.dtype, torch.device], list[int]] = {}
    for position, held in enumerate(tensors):
        alike.setdefault((id(cuts.of(held)), held.local.dtype, held.local.device), []).append(position)
    samples: dict[int, Sample] = {}
    for (_, _, device), positions in alike.items():
        cut = cuts.of(tensors[positions[0]])
        count = tensors[positions[0]].local.numel()
        spread = [int(count * (step * 0.618 % 1)) for step in range(_SPREAD)] if count else []
        index = torch.tensor([*spread, *_held_places(cut)[1].values()], dtype=torch.int64, device=device)
        rows = torch.stack([tensors[position].local.take(index) for position in positions]).cpu().float().numpy()
        for position, row in zip(positions, map(np.ndarray.tobytes, rows), strict=True):
            samples[position] = Sample(cut, row[: 4 * len(spread)], row[4 * len(spread) :])
    return [samples[position] for position in range(len(tensors))]


@functools.lru_cache(maxsize=1024)
def places(shape: Shape) -> list[Shape]:
    """Where a tensor of `shape` is sampled: on its diagonal, and on each edge that starts at its first element."""
    diagonal = [tuple(round(fraction * (size - 1)) for size in shape) for fraction in _FRACTIONS]
    edges = [
        tuple(at if dim == edge else 0 for dim, at in enumerate(end)) for edge in range(len(shape)) for end in diagonal
    ]
    return [] if 0 in shape else list(dict.fromkeys(diagonal + edges))


@functools.lru_cache(maxsize=1024)
def _held_places(cut: Cut) -> tuple[Shape, dict[Shape, int]]:
    """The shape to sample, and the flat local index of each of its places that this rank holds.

    Where a split's parts start is known only to all ranks together, so only the first slice across it is sampled.
    """
    across = {split.dim if isinstance(split, Split) else 0 for split in cut.splits}
    shape = tuple(1 if dim in across else size for dim, size in enumerate(cut.shape))
    is_first = all(isinstance(split, Split) and split.rank == 0 for split in cut.splits)
    found: dict[Shape, int] = {}
    for piece in cut.pieces if is_first else ():
        for place in places(shape) if piece.flat is None else ():
            within = [at - start for at, start in zip(place, piece.box.offset, strict=True)]
            if all(0 <= at < size for at, size in zip(within, piece.box.shape, strict=True)):
                steps = zip(within, piece.at, strides_of(cut.local), strict=True)
                found[place] = sum((at + start) * stride for at, start, stride in steps)
    return shape, found


def _by_place(sample: Sample) -> dict[Shape, float]:
    return dict(zip(_held_places(sample.cut)[1], np.frombuffer(sample.placed, np.float32), strict=True))


def as_lines(samples: Iterable[tuple[str, Sample]]) -> list[str]:
    """One rank's part of a fingerprint, as text that is equal on ranks which hold the same."""
    lines = []
    for name, sample in samples:
        if sample.placed:
            shape, held = _held_places(sample.cut)[0], _by_place(sample)
            elements = np.array([held.get(place, np.nan) for place in places(shape)], "<f4")
            lines.append(f"{','.join(map(str, shape))} {elements.tobytes().hex()} {name}")
    return lines


def joined(lines: Iterable[str]) -> Fingerprint:
    """The fingerprint that the ranks' lines make together. Where replicas differ, the first line counts."""
    whole: Fingerprint = {}
    for line in lines:
        sizes, digits, name = line.split(" ", 2)
        shape, data = tuple(int(size) for size in sizes.split(",") if size), bytes.fromhex(digits)
        known_shape, known = whole.setdefault(name, (shape, data))
        if known_shape == shape and known != data:
            old, new = np.frombuffer(known, "<f4"), np.frombuffer(data, "<f4")
            whole[name] = (shape, np.where(np.isnan(old), new, old).tobytes())
    return whole


def fits(sample: Sample, shape: Shape, data: bytes, *, is_adapted: bool) -> bool:
    """Whether a live tensor has the elements of a fingerprint's entry, as far as both have the same places.

    A layer that `is_adapted` may differ by rounding, since peft computes its weights anew.
    """
    own_shape, own = _held_places(sample.cut)[0], _by_place(sample)
    if len(own_shape) != len(shape) or any(a != b and 1 not in (a, b) for a, b in zip(own_shape, shape, strict=True)):
        return False
    saved = zip(places(tuple(shape)), np.frombuffer(data, "<f4"), strict=True)
    pairs = [(own[place], element) for place, element in saved if place in own and not np.isnan(element)]
    live, stored = np.array(pairs, np.float32).reshape(-1, 2).T
    return are_alike(live, stored) or (
        is_adapted and are_near(live, stored, _DRIFT, np.frombuffer(sample.spread, np.float32))
    )


def are_near(one: np.ndarray, other: np.ndarray, share: float, typical: np.ndarray) -> bool:
    """Whether two arrays differ by no more than a share of the largest of the `typical` elements."""
    return bool(np.allclose(one, other, rtol=0, atol=share * np.abs(typical).max(initial=0)))


def are_alike(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two float32 arrays differ by no more than a cast explains, to a type that holds one of them exactly."""
    if np.array_equal(one, other, equal_nan=True):
        return True
    first, second = torch.tensor(one, device="cpu"), torch.tensor(other, device="cpu")
    for dtype in (torch.bfloat16, torch.float16):
        if any(torch.equal(each.to(dtype).float(), each) for each in (first, second)):
            return torch.allclose(first, second, rtol=torch.finfo(dtype).eps, atol=1e-7)
    return False
