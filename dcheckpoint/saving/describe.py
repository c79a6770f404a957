"""A rank's side of planning: its tensors as bundles, and its shares as boxes of its tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from dcheckpoint import dtypes, names
from dcheckpoint.saving.files import KIND_OF, FilePlan, Item, lay_out
from dcheckpoint.saving.plan import Bundle, Description, Share
from dcheckpoint.sharding.box import Box, Shape, is_dense, strides_of
from dcheckpoint.sharding.cut import Cut, Piece
from dcheckpoint.sharding.kin import digest_of
from dcheckpoint.sharding.layout import Layout
from dcheckpoint.state.roles import Role
from dcheckpoint.state.tensors import Cuts, Held, check_usable, dtype_name, refusal

_NAMED_LIKE_A_WEIGHT = re.compile(r"(^|/)model(_state(_dict)?)?/|(^|[./])(weight|bias)$")


@dataclass(frozen=True)
class Signature:
    """All that a plan depends on. It holds no tensor, since storage may be replaced between saves."""

    tensors: list[tuple[Any, ...]]
    ties: dict[int, str]
    devices: set[torch.device] = field(compare=False)
    """Those other than the CPU that hold some tensor."""
    layout: Layout = field(compare=False)
    """It named the tensors, and knows which of its patterns matched."""


def signature_of(tensors: Sequence[Held], layout: Layout | None = None) -> Signature:
    """Also refuses tensors that have no memory to read, which can come about at any time."""
    addresses, described, devices = [], [], set()
    for held in tensors:
        local = held.local
        try:
            address = local.data_ptr()
        except RuntimeError:
            address = 0
        if address <= 1 << 32:  # a view of freed storage has its offset for an address
            _check_memory(held)
        addresses.append(address)
        described.append((held.name, held.role, local.shape, local.dtype, held.specs, held.frame, held.per_rank))
        if not local.is_cpu:
            devices.add(local.device)
    ties = _ties(tensors, addresses) if len(set(addresses)) < len(addresses) else {}
    return Signature(described, ties, devices, layout or Layout())


def _check_memory(held: Held) -> None:
    check_usable(held)
    if held.local.is_meta:
        raise refusal(held.name, "it is on the meta device, and so has no values")
    if held.local.numel() and not held.local.untyped_storage().nbytes():
        raise refusal(held.name, "its storage has been freed")


def _ties(tensors: Sequence[Held], addresses: list[int]) -> dict[int, str]:
    """For each tensor that is another one under a second name, the least of its names."""
    sharing: dict[int, list[int]] = {}
    for index, address in enumerate(addresses):
        sharing.setdefault(address, []).append(index)
    ties = {}
    for indices in (indices for address, indices in sharing.items() if address and len(indices) > 1):
        first: dict[tuple[Any, ...], str] = {}
        for index in sorted(indices, key=lambda index: tensors[index].name):
            held, local = tensors[index], tensors[index].local
            view = (local.shape, local.stride(), local.dtype, local.device, local.is_conj(), local.is_neg())
            name = first.setdefault((*view, held.specs, held.frame, held.role, held.per_rank), held.name)
            if name != held.name:
                ties[index] = name
    return ties


@dataclass(frozen=True)
class Described:
    description: Description
    lists: dict[int, list[str]]
    members: list[list[int]]
    """For each bundle, the positions of its tensors among the live ones, in the order of their names."""

    def tensors_of(self, share: Share) -> list[int]:
        return share.selection.of(self.members[share.bundle])[share.first :: share.step]


def describe(tensors: Sequence[Held], ties: dict[int, str]) -> Described:
    cuts = Cuts()
    numbers: dict[int, tuple[int, Cut]] = {}
    seen: dict[str, int] = {}
    bundled: dict[tuple[Any, ...], list[int]] = {}
    for index in sorted(range(len(tensors)), key=lambda index: tensors[index].name):
        held = tensors[index]
        check_usable(held)
        cut = cuts.of(held)
        number = numbers.setdefault(id(cut), (len(numbers), cut))[0]
        repeat = seen[held.name] = seen.get(held.name, 0) + 1
        key = (number, dtype_name(held), held.role, held.per_rank, ties.get(index), names.top_key(held.name), repeat)
        bundled.setdefault(key, []).append(index)
    lists, bundles = {}, []
    for key, members in bundled.items():
        listed = [tensors[index].name for index in members]
        lists[digest := digest_of(listed)] = listed
        bundles.append(Bundle(digest, *key[:5]))
    return Described(Description([cut for _, cut in numbers.values()], bundles), lists, list(bundled.values()))


class Source(msgspec.Struct, frozen=True, gc=False):
    """A piece of the live tensor at `index`. `at` is the element where it starts, if it is one run of them."""

    index: int
    piece: Piece
    at: int | None


def run_start(piece: Piece, local: Shape) -> int | None:
    start, shape = piece.flat or (0, local)
    strides = strides_of(shape)
    if not is_dense(piece.box.shape, strides):
        return None
    return start + sum(index * stride for index, stride in zip(piece.at, strides, strict=True))


def sources_of(described: Described, share: Share) -> list[Source]:
    at = run_start(share.piece, _cut_of(described, share).local)
    return [Source(index, share.piece, at) for index in described.tensors_of(share)]


def _cut_of(described: Described, share: Share) -> Cut:
    description = described.description
    return description.cuts[description.bundles[share.bundle].cut]


def plan_files(
    described: Described, shares: list[Share], tensors: Sequence[Held], rank: int, cap: int
) -> list[FilePlan]:
    """This rank's files, whose items each have a `Source`."""
    by_kind: dict[str, list[Item]] = {}
    for share in shares:
        bundle = described.description.bundles[share.bundle]
        dtype, box = dtypes.BY_NAME[bundle.dtype], share.piece.box
        by_kind.setdefault(KIND_OF[bundle.role], []).extend(
            Item((held := tensors[source.index]).name, share.shape, dtype, box, source, _is_weight(held))
            for source in sources_of(described, share)
        )
    files = [file for kind, items in sorted(by_kind.items()) for file in lay_out(kind, rank, items, cap)]
    for item in (item for file in files for item in file.items):
        if item.box is not item.source.piece.box:
            item.source = _narrowed(item.source, item.box, tuple(tensors[item.source.index].local.shape))
    return files


def _is_weight(held: Held) -> bool:
    """A state dict does not say which of its tensors are trained, so those go by their names."""
    if held.role is Role.LOOSE:
        return _NAMED_LIKE_A_WEIGHT.search(held.name) is not None
    return held.role is Role.PARAMETER or held.role is Role.MASTER


def _narrowed(source: Source, box: Box, local: Shape) -> Source:
    piece = source.piece.part(box)
    return Source(source.index, piece, run_start(piece, local))
