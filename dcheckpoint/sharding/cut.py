"""What one rank knows of its part of a tensor, and the boxes that follow once all ranks' parts are known."""

import itertools
import math
from collections.abc import Iterable, Sequence

import msgspec
import xxhash

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.sharding.box import Box, Shape, flat_boxes, replaced
from dcheckpoint.sharding.specs import Flat, Rows, Specs, Split

Segment = tuple[int, int, int]
"""Along one dimension: a local start, a global start and a length."""


class Piece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A box of the global tensor that lies at offset `at` of the local one.

    With `flat = (start, shape)`, `at` is an offset in the local tensor's elements from `start`, seen as `shape`.
    """

    box: Box
    at: Shape
    flat: tuple[int, Shape] | None = None

    def part(self, box: Box) -> "Piece":
        return Piece(box, box.within(self.box).moved(self.at).offset, self.flat)


class Cut(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A local tensor of shape `local` holds `pieces` of a tensor of `shape`, which `splits` cut from the global one."""

    local: Shape
    shape: Shape
    pieces: tuple[Piece, ...]
    splits: tuple[Rows | Split, ...] = ()
    mesh: int = 0
    """Ranks that agree on a number other than 0 are on one device mesh."""
    placements: tuple[int | None, ...] | None = None
    inner: tuple[int, int, int] | None = None
    """The `dim`, `parts` and `mesh` of a `Parting`, if a mesh dimension that may be tensor-parallel cut it."""
    seat: int = 0
    """A digest of the rank's place on the mesh and in the splits, whatever the shape. 0 if it has neither."""

    @staticmethod
    def whole(shape: Sequence[int]) -> "Cut":
        box = Box.whole(shape)
        return Cut(box.shape, box.shape, (Piece(box, box.offset),))

    @property
    def is_whole(self) -> bool:
        return not self.splits and self.local == self.shape and len(self.pieces) == 1

    def fingerprint(self) -> str:
        """Equal for cuts that give a rank the same elements in the same places."""
        return msgspec.json.encode((self.local, self.shape, self.pieces, self.splits)).decode()


class Placed(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A local tensor's pieces of a global tensor of `shape`. What they leave of the local one is padding."""

    shape: Shape
    pieces: tuple[Piece, ...]


def with_specs(cut: Cut, specs: Specs) -> Cut:
    """`cut`, of a tensor that is itself the part that `specs` describe."""
    if specs and isinstance(flat := specs[-1], Flat):
        if not cut.is_whole or cut.local != (flat.stop - flat.start,):
            raise CheckpointError(
                f"{flat} needs a plain tensor of shape [{flat.stop - flat.start}], not {list(cut.shape)}"
            )
        boxes = list(flat_boxes(flat.shape, flat.start, min(flat.stop, math.prod(flat.shape))))
        starts = itertools.accumulate((box.numel for box in boxes), initial=0)
        pieces = [Piece(box, (0,) * len(box.shape), (at, box.shape)) for box, at in zip(boxes, starts, strict=False)]
        cut = Cut(cut.local, flat.shape, tuple(pieces))
    splits: list[Rows | Split] = []
    for spec in specs:
        if isinstance(spec, Split):
            if not -len(cut.shape) <= spec.dim < len(cut.shape):
                raise CheckpointError(f"{spec} names a dimension that the shape {list(cut.shape)} does not have")
            splits.append(msgspec.structs.replace(spec, dim=spec.dim % len(cut.shape)))
        elif isinstance(spec, Rows):
            splits.append(spec)
    if not splits:
        return cut
    seat = seat_of([(s.dim, s.rank, s.parts) for s in splits if isinstance(s, Split) and s.parts > 1], cut.seat)
    return msgspec.structs.replace(cut, splits=tuple(splits), placements=None, seat=seat)


def seat_of(places: Sequence[object], inner: int = 0) -> int:
    """Digest a rank's places along mesh dimensions or in splits, on top of the seat `inner`."""
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(places), seed=inner) if places else inner


def seating_of(holders: Iterable[tuple[int, int]]) -> int:
    """Digest which rank has which seat, from pairs of the two. It fits a JSON number, and is 0 if none has a seat."""
    return sum((2 * rank + 1) * seat for rank, seat in set(holders)) % 2**53


def padding_of(cut: Cut, placed: Sequence[Piece]) -> tuple[Piece, ...]:
    """Find the parts of a local tensor that lie beyond a `Split`'s size, from those that were `placed`."""
    if not any(isinstance(split, Split) and split.size is not None for split in cut.splits):
        return ()
    padding = []
    for piece in (piece for piece in cut.pieces if piece.box.numel):
        boxes = [Box(piece.at, piece.box.shape)]
        for kept in (Box(other.at, other.box.shape) for other in placed if other.flat == piece.flat):
            boxes = [part for box in boxes for part in box.without(kept)]
        padding += [Piece(box, box.offset, piece.flat) for box in boxes]
    return tuple(padding)


def moved(pieces: Sequence[Piece], dim: int, segments: Sequence[Segment]) -> tuple[Piece, ...]:
    """`pieces` of a tensor, as pieces of the larger one that `segments` put it in."""
    result = []
    for piece in pieces:
        first, length = piece.box.offset[dim], piece.box.shape[dim]
        for local, start, count in segments:
            low, high = max(first, local), min(first + length, local + count)
            if low < high and 0 not in piece.box.shape:
                at = replaced(piece.at, dim, piece.at[dim] + low - first)
                result.append(Piece(piece.box.along(dim, start + low - local, high - low), at, piece.flat))
    return tuple(result)


def chunk_sizes(length: int, parts: int) -> list[int]:
    """As `torch.chunk` cuts, with empty parts at the end where it would give fewer."""
    size = -(-length // parts)
    return [max(0, min(size, length - part * size)) for part in range(parts)]


def _balanced_sizes(length: int, parts: int) -> list[int]:
    """As `torch.tensor_split` cuts."""
    return [length // parts + (part < length % parts) for part in range(parts)]


def place(cuts: Sequence[Cut], stored: Shape | None = None) -> list[Placed]:
    """Where the ranks' parts of one tensor lie. In a load, the `stored` shape stands in for absent parts."""
    placed = [Placed(cut.shape, cut.pieces) for cut in cuts]
    schemes: dict[tuple[object, ...], list[int]] = {}
    for index, cut in enumerate(cuts):
        if cut.splits:
            scheme = tuple(isinstance(s, Split) and (s.dim, s.parts, s.sections, s.size) for s in cut.splits)
            schemes.setdefault(scheme, []).append(index)
    for members in schemes.values():
        model = cuts[members[0]].splits
        for level in reversed(range(len(model))):
            families: dict[tuple[Rows | Split, ...], list[int]] = {}
            for index in members:
                families.setdefault(cuts[index].splits[:level], []).append(index)
            dims = [spec.dim if isinstance(spec, Split) else 0 for spec in model]
            known = stored is not None and dims[level] < len(stored) and dims[level] not in dims[:level]
            length = stored[dims[level]] if stored is not None and known else None
            for family in families.values():
                parts = [(cuts[index].splits[level], placed[index]) for index in family]
                for index, joined in zip(family, _join(parts, dims[level], stored is not None, length), strict=True):
                    placed[index] = joined
    return placed


def _join(parts: list[tuple[Rows | Split, Placed]], dim: int, loading: bool, stored: int | None) -> list[Placed]:
    spec, shape = parts[0][0], parts[0][1].shape
    for _, part in parts:
        if not shape or len(part.shape) != len(shape) or replaced(part.shape, dim, 0) != replaced(shape, dim, 0):
            raise CheckpointError(f"parts of shapes {list(shape)} and {list(part.shape)} do not join along dim {dim}")
    segments: dict[Rows | Split, list[Segment]] = {}
    if isinstance(spec, Rows):
        length = stored or 0
        for rows, part in parts:
            assert isinstance(rows, Rows)
            if part.shape[0] != len(rows.indices):
                raise CheckpointError(f"the layout has {len(rows.indices)} indices for its {part.shape[0]} rows")
            segments[rows] = [(local, row, 1) for local, row in enumerate(rows.indices)]
            length = max(length, max(rows.indices, default=-1) + 1)
    else:
        sizes: dict[int, int] = {}
        for split, part in parts:
            assert isinstance(split, Split)
            if sizes.setdefault(split.rank, part.shape[dim]) != part.shape[dim]:
                raise CheckpointError(
                    f"the layouts overlap: part {split.rank} has the lengths {sizes[split.rank]} and {part.shape[dim]}"
                )
        if len(sizes) < spec.parts and not loading:
            absent = [rank for rank in range(min(spec.parts, len(sizes) + 8)) if rank not in sizes]
            raise CheckpointError(f"the layouts leave a gap: of {spec.parts} parts, no rank holds {some(absent)}")
        length, by_rank = _segments(spec, sizes, stored)
        segments = {split: by_rank[split.rank] for split, _ in parts if isinstance(split, Split)}
    return [Placed(replaced(shape, dim, length), moved(part.pieces, dim, segments[own])) for own, part in parts]


def _segments(split: Split, sizes: dict[int, int], stored: int | None) -> tuple[int, dict[int, list[Segment]]]:
    """The global length, and the segments of each part whose length is among `sizes`."""
    ranks, complete = range(split.parts), len(sizes) == split.parts
    if split.sections is None:
        tables = [[[sizes.get(rank, max(sizes.values())) for rank in ranks]]]
        if not complete and stored is not None and split.size is None:
            tables = _fitting([[cut(stored, split.parts)] for cut in (chunk_sizes, _balanced_sizes)], sizes) or tables
    else:
        total = sum(split.sections)
        tables = [[cut(section, split.parts) for section in split.sections] for cut in (chunk_sizes, _balanced_sizes)]
        if complete and total and all(s * n % total == 0 for s in split.sections for n in sizes.values()):
            tables.append([[section * sizes[rank] // total for rank in ranks] for section in split.sections])
        tables = [table for table in _fitting(tables, sizes) if sum(map(sum, table)) == total]
    answers = [_table_segments(table, sizes, split.size) for table in tables]
    if not answers or any(answer != answers[0] for answer in answers):
        problem = "could be cut in more than one way" if answers else "cannot be cut"
        whole = f"the length {stored}" if split.sections is None else f"the sections {list(split.sections)}"
        lengths = some([f"{n} (part {rank})" for rank, n in sorted(sizes.items())])
        raise CheckpointError(f"{whole} {problem} into {split.parts} parts with the lengths {lengths}")
    return answers[0]


def _fitting(tables: list[list[list[int]]], sizes: dict[int, int]) -> list[list[list[int]]]:
    return [table for table in tables if all(sum(row[rank] for row in table) == n for rank, n in sizes.items())]


def _table_segments(
    table: list[list[int]], sizes: dict[int, int], size: int | None
) -> tuple[int, dict[int, list[Segment]]]:
    """`table[section][rank]` is how much of a section a part holds."""
    total = sum(map(sum, table))
    if size is not None and size > total:
        raise CheckpointError(f"its parts have the length {total} together, which is less than size={size}")
    length = total if size is None else size
    segments: dict[int, list[Segment]] = {rank: [] for rank in sizes}
    local, start = dict.fromkeys(sizes, 0), 0
    for row in table:
        for rank, count in enumerate(row):
            if rank in sizes:
                segments[rank].append((local[rank], start, max(0, min(count, length - start))))
                local[rank] += count
            start += count
    return length, segments
