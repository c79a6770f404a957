"""Saving plain values: each distinct version is written once, by the lowest rank that holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import torch
import xxhash

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.manifest import VALUES, Values
from dcheckpoint.memory import Buffer
from dcheckpoint.saving.files import FilePlan, Item, lay_out
from dcheckpoint.saving.plan import Tables
from dcheckpoint.sharding.box import Box
from dcheckpoint.sharding.kin import digest_of, kin_of
from dcheckpoint.sizes import KIB, MIB
from dcheckpoint.state import values
from dcheckpoint.state.entries import Entries
from dcheckpoint.state.tensors import Cuts

_INLINE = 4 * KIB
_ALL_INLINE = 1 * MIB


@dataclass(frozen=True)
class Encoded:
    """The names under which this rank has one value."""

    names: list[str]
    data: bytes
    per_rank: bool


class Claim(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The digests of an `Encoded`'s names and data."""

    names: int
    data: bytes


def encode_values(entries: Entries) -> list[Encoded]:
    """The snapshot of the values, and of the notes that tie plain tensors to the shards they came from."""
    alike: dict[tuple[bytes, bool, str], list[str]] = {}
    for plain in entries.values:
        key = (values.encode(plain.value, plain.names[0]), plain.per_rank, names.top_key(plain.names[0]))
        alike.setdefault(key, []).extend(plain.names)
    cuts, anchors = Cuts(), {}
    for held in entries.tensors:
        if held.anchor is not None:
            cut = cuts.of(held.anchor)
            if id(cut) not in anchors:
                anchors[id(cut)] = values.encode(cut.fingerprint(), held.name)
            alike.setdefault((anchors[id(cut)], True, ""), []).append(held.name + names.BOXES)
    return [Encoded(listed, data, per_rank) for (data, per_rank, _), listed in alike.items()]


def claims_of(encoded: Sequence[Encoded]) -> tuple[list[Claim], dict[int, list[str]]]:
    claims, lists = [], {}
    for value in encoded:
        listed = sorted(set(value.names))
        lists[digest := digest_of(listed)] = listed
        claims.append(Claim(digest, xxhash.xxh3_128_digest(value.data)))
    return claims, lists


def plan_values(
    claims: Sequence[Sequence[Claim]], lists: Mapping[int, Sequence[str]], own: Sequence[Encoded], tables: Tables
) -> tuple[list[Values], list[list[tuple[int, str]]]]:
    """The manifest's entries, and for each rank which of its values to write under which name.

    `own` are the first rank's values. Small ones that nobody disputes go into the manifest.
    """
    entries: list[Values] = []
    writes: list[list[tuple[int, str]]] = [[] for _ in claims]
    room = _ALL_INLINE
    for kin in kin_of([[claim.names for claim in listed] for listed in claims], lists):
        owners, before = [-1] * len(claims), 0
        first: dict[bytes, tuple[int, int]] = {}
        for rank, index in kin.holders:
            owner = first.setdefault(claims[rank][index].data, (rank, index))[0]
            if owners[rank] >= 0 and claims[rank][index].data != claims[rank][before].data:
                raise CheckpointError(f"rank {rank} has two different values under the name {kin.names[0]}")
            owners[rank], before = owner, index
        rank, index = kin.holders[0]
        data = None
        if len(first) == 1 and rank == 0 and not own[index].per_rank and len(own[index].data) <= min(_INLINE, room):
            data = own[index].data
            room -= len(data)
        else:
            for rank, index in first.values():
                writes[rank].append((index, kin.names[0]))
        entries.append(Values(kin.names, data, tables.ranks(owners) if any(owners) else None))
    return entries, writes


def value_files(encoded: Sequence[Encoded], writes: list[tuple[int, str]], rank: int, cap: int) -> list[FilePlan]:
    items = []
    for index, name in writes:
        shape = (len(encoded[index].data),)
        items.append(Item(name, shape, torch.uint8, Box.whole(shape), encoded[index].data))
    return lay_out(VALUES, rank, items, cap)


def fill_values(file: FilePlan, buffer: Buffer, shift: int, start: int, stop: int) -> None:
    for number in file.items_in(start, stop):
        item, begin = file.items[number], file.starts[number]
        low, high = max(begin, start), min(file.starts[number + 1], stop)
        first = item.box.offset[0] + low - begin
        buffer.view[low + shift : high + shift] = memoryview(item.source)[first : first + high - low]
