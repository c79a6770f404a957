"""How tensor-parallel ranks had cut a tensor, recorded so that one rank's piece can be given again."""

from collections.abc import Sequence

import msgspec

from dcheckpoint.sharding.box import Box, Shape, replaced
from dcheckpoint.sharding.cut import Cut, Placed, chunk_sizes, place
from dcheckpoint.sharding.specs import Split

MOST_PARTS = 1 << 20


class Parting(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """`parts` pieces along `dim`, as for a `Split`. No parts means several cuts, of which none is known to be it."""

    dim: int
    parts: int
    lengths: Shape | None = None
    """Of the pieces, padding included. None means those that `torch.chunk` gives."""
    sections: Shape | None = None
    size: int | None = None
    mesh: int = 0
    """If this is the last dimension of a mesh that names none as tensor-parallel: how many that mesh has."""

    def piece(self, shape: Shape, rank: int) -> tuple[Shape, Placed]:
        """The shape of a rank's piece of a tensor of `shape`, and where it lies."""
        cuts = []
        for index, length in enumerate(self.lengths or chunk_sizes(shape[self.dim], self.parts)):
            split = Split(self.dim, index, self.parts, self.sections, self.size)
            cuts.append(msgspec.structs.replace(Cut.whole(replaced(shape, self.dim, length)), splits=(split,)))
        return cuts[rank].local, place(cuts)[rank]

    def is_sound(self, shape: Shape) -> bool:
        """Whether `piece` can be asked of one that came from a file."""
        lengths = self.lengths or ()
        return self.parts == 0 or (
            0 <= self.dim < len(shape)
            and 0 < self.parts <= MOST_PARTS
            and len(lengths) in (0, self.parts)
            and min(lengths, default=0) >= 0
        )


def parting_of(cuts: Sequence[Cut]) -> Parting | None:
    """From every holder's cut of one tensor. Experts' rows and flat ranges do not count as cuts."""
    splits = _real_splits(cuts[0])
    if not splits:
        inner = cuts[0].inner
        return None if inner is None else Parting(inner[0], inner[1], mesh=inner[2])
    first, lengths = splits[0], {}
    for cut in cuts:
        own = _real_splits(cut)
        of_rows = first.dim == 0 and not isinstance(cut.splits[0] if cut.splits else None, Split)
        if len(own) != 1 or of_rows or (own[0].dim, own[0].parts) != (first.dim, first.parts):
            return Parting(0, 0)
        lengths[own[0].rank] = cut.shape[first.dim]
    listed = [lengths[rank] for rank in range(first.parts)]
    usual = first.size is None and listed == chunk_sizes(sum(listed), first.parts)
    return Parting(first.dim, first.parts, None if usual else tuple(listed), first.sections, first.size)


def parting_of_chunks(shape: Shape, boxes: Sequence[Box]) -> Parting | None:
    """From the boxes of a DTensor's shards alone, the empty ones included."""
    dims = [dim for dim, length in enumerate(shape) if any(box.shape[dim] != length for box in boxes)]
    if len(dims) != 1:
        return Parting(0, 0) if dims else None
    return Parting(dims[0], len(boxes), tuple(box.shape[dims[0]] for box in sorted(boxes)), mesh=1)


def _real_splits(cut: Cut) -> list[Split]:
    """One of a single part counts only if it is alone, and pads."""
    splits = [split for split in cut.splits if isinstance(split, Split)]
    return [split for split in splits if split.parts > 1 or (len(splits) == 1 and split.size is not None)]
