"""Who writes what. Pure functions from the ranks' descriptions to plans, which run on the first rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from dcheckpoint import dtypes
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.manifest import Tensors
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sharding.cut import Cut, Piece, Placed, chunk_sizes, padding_of, place, seating_of
from dcheckpoint.sharding.kin import Selection, Selector, kin_of
from dcheckpoint.sharding.parting import Parting, parting_of
from dcheckpoint.sharding.tiling import Tiling, tile
from dcheckpoint.sizes import MIB
from dcheckpoint.state.roles import PARAMETERS, Role

_WORTH_A_WRITER = 4 * MIB
_FEWEST_WRITERS = 8
_WORTH_CUTTING = 16 * MIB
_MOST_CELLS_TO_CUT = 64


class Bundle(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Tensors that are alike on one rank: the digest of their sorted names, and an index into its cuts."""

    names: int
    cut: int
    dtype: str
    role: Role
    per_rank: bool = False
    tied_to: str | None = None


class Description(msgspec.Struct, frozen=True, array_like=True, gc=False):
    cuts: list[Cut]
    bundles: list[Bundle]


class Share(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A piece of every `step`th selected tensor of one of a rank's bundles, to be hashed or written."""

    bundle: int
    selection: Selection
    shape: Shape
    piece: Piece
    first: int = 0
    step: int = 1


_Holding = tuple[int, int, Piece]
"""A rank, the index of its bundle, and its piece."""


@dataclass(frozen=True)
class Family:
    """Tensors that all ranks hold alike."""

    names: list[str]
    bundle: Bundle
    """That of the lowest rank."""
    placements: tuple[int | None, ...] | None
    tiling: Tiling
    cells: list[list[_Holding]]
    """Who holds each cell of the tiling, the lowest rank first."""
    ranks: list[int]
    parting: Parting | None
    seating: int


@dataclass(frozen=True)
class Survey:
    descriptions: Sequence[Description]
    selector: Selector
    families: list[Family] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    checks: list[list[Share]] = field(default_factory=list)
    """For each rank, what it has to hash at each save."""
    replicas: list[tuple[int, list[tuple[int, int]]]] = field(default_factory=list)
    """A family's index, and the ranks and indices of the checks that have to agree."""
    padding: list[list[Share]] = field(default_factory=list)
    """For each rank, what lies beyond the size of a `Split`, and should be zeros."""

    def share(self, holding: _Holding, family: Family, chosen: "_Chosen", first: int = 0, step: int = 1) -> Share:
        rank, bundle, piece = holding
        shape = family.tiling.shape if len(family.cells) > 1 else piece.box.shape
        return Share(bundle, chosen[self.descriptions[rank].bundles[bundle].names], shape, piece, first, step)


class _Chosen(dict[int, Selection]):
    """The selection of some names from each bundle, by its digest."""

    def __init__(self, selector: Selector, names: list[str]) -> None:
        self._selector, self._names = selector, names

    def __missing__(self, digest: int) -> Selection:
        self[digest] = self._selector.select(digest, self._names)
        return self[digest]


def survey(descriptions: Sequence[Description], lists: Mapping[int, Sequence[str]]) -> Survey:
    """Fit the ranks' tensors together. Gaps and overlaps are refused."""
    found = Survey(descriptions, Selector(lists), checks=[[] for _ in descriptions], padding=[[] for _ in descriptions])
    for kin in kin_of([[bundle.names for bundle in d.bundles] for d in descriptions], lists):
        bundles = [descriptions[rank].bundles[index] for rank, index in kin.holders]
        cuts = [descriptions[rank].cuts[bundle.cut] for (rank, _), bundle in zip(kin.holders, bundles, strict=True)]
        ties = {bundle.tied_to for bundle, cut in zip(bundles, cuts, strict=True) if 0 not in cut.local}
        if len(ties) == 1 and (target := ties.pop()) is not None:
            found.aliases.update(dict.fromkeys(kin.names, target))
            continue
        try:
            tiling, cells, placed = _fit(kin.holders, bundles, cuts)
        except CheckpointError as error:
            raise CheckpointError(f"{kin.names[0]} cannot be saved: {error}. Check the ranks' layouts") from None
        ranks = [rank for rank, _ in kin.holders]
        seating = seating_of((rank, cut.seat) for rank, cut in zip(ranks, cuts, strict=True))
        family = Family(kin.names, bundles[0], cuts[0].placements, tiling, cells, ranks, parting_of(cuts), seating)
        chosen = _Chosen(found.selector, kin.names)
        for (rank, index), cut, own in zip(kin.holders, cuts, placed, strict=False):
            for piece in padding_of(cut, own.pieces) if cut.splits else ():
                found.padding[rank].append(found.share((rank, index, piece), family, chosen))
        for cell in cells:
            if len(cell) > 1:
                positions = []
                for holding in cell:
                    positions.append((holding[0], len(found.checks[holding[0]])))
                    found.checks[holding[0]].append(found.share(holding, family, chosen))
                found.replicas.append((len(found.families), positions))
        found.families.append(family)
    for alias, target in found.aliases.items():
        while target in found.aliases:  # each tie points to a lesser name, so this ends
            target = found.aliases[target]
        found.aliases[alias] = target
    return found


def _fit(
    holders: list[tuple[int, int]], bundles: list[Bundle], cuts: list[Cut]
) -> tuple[Tiling, list[list[_Holding]], list[Placed]]:
    """Give the tiling, the holders of each cell and, unless all hold it whole, where each holder's part lies."""
    if all(cut.is_whole for cut in cuts):  # even in different shapes, which makes them different versions
        whole = [(rank, index, cut.pieces[0]) for (rank, index), cut in zip(holders, cuts, strict=True)]
        return tile(cuts[0].shape, [whole[0][2].box])[0], [whole], []
    placed = place(cuts)
    cells: dict[Box, list[_Holding]] = {}
    for (rank, index), bundle, own in zip(holders, bundles, placed, strict=True):
        if own.shape != placed[0].shape or bundle.dtype != bundles[0].dtype:
            raise CheckpointError(
                f"it is {bundles[0].dtype} {list(placed[0].shape)} on rank {holders[0][0]}, "
                f"but {bundle.dtype} {list(own.shape)} on rank {rank}"
            )
        for piece in own.pieces:
            if 0 not in piece.box.shape:
                cells.setdefault(piece.box, []).append((rank, index, piece))
    tiling, order = tile(placed[0].shape, cells)
    return tiling, [cells[box] for box in order], placed


def suspects(found: Survey, digests: Sequence[Sequence[int]]) -> list[int]:
    """The families in which some replicas differ, from each rank's digest of each of its checks."""
    return sorted({family for family, checks in found.replicas if len({digests[r][i] for r, i in checks}) > 1})


def second_look(found: Survey, families: list[int]) -> list[list[Share]]:
    """For each rank, all that it holds of these families, to be hashed tensor by tensor."""
    shares: list[list[Share]] = [[] for _ in found.descriptions]
    for family in (found.families[index] for index in families):
        chosen = _Chosen(found.selector, family.names)
        for cell in family.cells:
            for holding in cell:
                shares[holding[0]].append(found.share(holding, family, chosen))
    return shares


Differences = dict[tuple[int, tuple[int, ...], bool], list[str]]
"""The tensors that differ in one way, by a family's index, each rank's owner, and whether they only drifted."""


def differences(found: Survey, families: list[int], digests: Sequence[Sequence[Sequence[int]]]) -> Differences:
    """`digests[rank]` has, for each of that rank's shares in `second_look`, the digest of each tensor."""
    streams = [iter(own) for own in digests]
    differing: Differences = {}
    for index in families:
        family = found.families[index]
        cells = [[(rank, next(streams[rank])) for rank, _, _ in cell] for cell in family.cells]
        firsts = [_first_of_each_mesh(found, cell) for cell in family.cells]
        for position, name in enumerate(family.names):
            if all(len({each[position] for _, each in cell}) == 1 for cell in cells):
                continue
            held: dict[int, dict[int, int]] = {}
            for number, cell in enumerate(cells):
                for rank, each in cell:
                    if held.setdefault(rank, {}).setdefault(number, each[position]) != each[position]:
                        raise CheckpointError(
                            f"rank {rank} has two different tensors under the name {name}. Give the chunks of a "
                            "Parts their global numbers with Layout(indices=...), and keep redundant experts equal"
                        )
            owners = [-1] * len(digests)
            first: dict[tuple[tuple[int, int], ...], int] = {}
            for rank in sorted(held):
                owners[rank] = first.setdefault(tuple(held[rank].items()), rank)
            drifted = all(
                len({cell[at][1][position] for at in chosen}) == 1 for cell, chosen in zip(cells, firsts, strict=True)
            )
            differing.setdefault((index, tuple(owners), drifted), []).append(name)
    return differing


def _first_of_each_mesh(found: Survey, cell: list[_Holding]) -> list[int]:
    """List the positions of a cell's holders, less those that hold a `Replicate` copy of an earlier one's."""
    firsts: dict[object, int] = {}
    for at, (rank, bundle, _) in enumerate(cell):
        description = found.descriptions[rank]
        firsts.setdefault(description.cuts[description.bundles[bundle].cut].mesh or (at,), at)
    return list(firsts.values())


class Tables:
    """The manifest's lists of tilings and of ranks, each stored once."""

    def __init__(self) -> None:
        self.tilings: dict[Tiling, int] = {}
        self.rank_lists: dict[tuple[int, ...], int] = {}

    def tiling(self, tiling: Tiling) -> int:
        return self.tilings.setdefault(tiling, len(self.tilings))

    def ranks(self, ranks: Sequence[int]) -> int:
        return self.rank_lists.setdefault(tuple(ranks), len(self.rank_lists))


@dataclass(frozen=True)
class Plan:
    shares: list[list[Share]]
    """What each rank writes."""
    tensors: list[Tensors]
    aliases: dict[str, str]
    tables: Tables
    diverged: list[str]
    """Parameters that differ, although nothing says that they may."""


def assign(found: Survey, differing: Differences) -> Plan:
    """Give every cell one writer, so that the holders of replicas have about as much to write as each other."""
    plan = Plan([[] for _ in found.descriptions], [], found.aliases, Tables(), [])
    for (index, owners, drifted), names in differing.items():
        _assign_versions(found, found.families[index], names, owners, drifted, plan)
    apart = {name for names in differing.values() for name in names}
    turns: dict[tuple[int, int], int] = {}
    for family in sorted(found.families, key=_cell_bytes, reverse=True):
        names = [name for name in family.names if name not in apart] if apart else family.names
        if names:
            _assign_replicas(found, family, names, turns, plan)
    return plan


def _cell_bytes(family: Family) -> int:
    return family.cells[0][0][2].box.numel * dtypes.BY_NAME[family.bundle.dtype].itemsize if family.cells else 0


def _assign_versions(
    found: Survey, family: Family, names: list[str], owners: tuple[int, ...], drifted: bool, plan: Plan
) -> None:
    chosen, bundle, tables = _Chosen(found.selector, names), family.bundle, plan.tables
    for cell in family.cells:
        for rank, holding in {holding[0]: holding for holding in cell}.items():
            if owners[rank] == rank:
                plan.shares[rank].append(found.share(holding, family, chosen))
    tiling, writers = tables.tiling(family.tiling), tables.ranks([cell[0][0] for cell in family.cells])
    plan.tensors.append(
        Tensors(
            names,
            bundle.dtype,
            bundle.role,
            tiling,
            writers,
            tables.ranks(owners),
            True,
            family.placements,
            family.parting,
            drifted=drifted,
            seating=family.seating,
        )
    )
    if bundle.role in PARAMETERS and not (bundle.per_rank or drifted):
        plan.diverged.extend(names)


def _assign_replicas(
    found: Survey, family: Family, names: list[str], turns: dict[tuple[int, int], int], plan: Plan
) -> None:
    tiling, cells, size = family.tiling, family.cells, _cell_bytes(family)
    chosen, bundle, tables = _Chosen(found.selector, names), family.bundle, plan.tables
    # Small tensors keep to a few writers, or else every rank of a load would open a file of every rank.
    writers = min(min(map(len, cells), default=1), max(_FEWEST_WRITERS, size * len(names) // _WORTH_A_WRITER))
    slabs = min(writers, size // _WORTH_CUTTING)
    if slabs > 1 and len(names) % writers and len(names) < 4 * writers and len(cells) <= _MOST_CELLS_TO_CUT:
        tiling, cells = _cut_cells(family, slabs, writers, len(names))
        family = replace(family, tiling=tiling, cells=cells)
    else:
        slabs = 1
    holders = (cells[0][0][0] if cells else 0, writers)
    turn = turns.get(holders, 0)
    turns[holders] = turn + len(names) * slabs
    owners = None
    if bundle.role is Role.LOOSE and len(held := set(family.ranks)) < len(plan.shares):
        owners = tables.ranks([family.ranks[0] if rank in held else -1 for rank in range(len(plan.shares))])
    tiling_index = tables.tiling(tiling)
    for first in range(min(writers, len(names))):
        writing = [cell[(turn + first) % writers] for cell in cells]
        for holding in writing:
            plan.shares[holding[0]].append(found.share(holding, family, chosen, first, writers))
        ranks = tables.ranks([holding[0] for holding in writing])
        plan.tensors.append(
            Tensors(
                names[first::writers],
                bundle.dtype,
                bundle.role,
                tiling_index,
                ranks,
                owners,
                False,
                family.placements,
                family.parting,
                seating=family.seating,
            )
        )


def _cut_cells(family: Family, slabs: int, writers: int, tensors: int) -> tuple[Tiling, list[list[_Holding]]]:
    """Each cell in slabs whose holders take turns, so that one huge replica is not one rank's burden."""
    cut: dict[Box, list[_Holding]] = {}
    for cell in family.cells:
        box = cell[0][2].box
        evenly = (d for d, length in enumerate(box.shape) if length % slabs == 0 or length >= 8 * slabs)
        dim = next(evenly, box.shape.index(max(box.shape)))
        start = box.offset[dim]
        for index, length in enumerate(filter(None, chunk_sizes(box.shape[dim], slabs))):
            slab, lead = box.along(dim, start, length), index * (tensors if slabs < writers else 1) % writers
            cut[slab] = [(rank, bundle, piece.part(slab)) for rank, bundle, piece in cell[lead:writers] + cell[:lead]]
            start += length
    tiling, order = tile(family.tiling.shape, cut)
    return tiling, [cut[box] for box in order]
