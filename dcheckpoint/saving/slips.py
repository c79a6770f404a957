"""What a mistake in a `Layout` would cost a save: shards taken for replicas, or values dropped as padding."""

import warnings
from collections.abc import Sequence

import torch

from dcheckpoint.dtypes import BITS_AS
from dcheckpoint.errors import some
from dcheckpoint.progress import log
from dcheckpoint.ranks.unmatched import aimed_at
from dcheckpoint.saving.describe import Source
from dcheckpoint.sharding.layout import Layout, Pattern
from dcheckpoint.sharding.specs import Flat, Split
from dcheckpoint.state.tensors import Held, view_piece


def at_stake(layout: Layout, tensors: Sequence[Held], pattern: Pattern) -> str | None:
    """Find a tensor that would be stored with other values or another shape if `pattern` was meant for it."""
    if pattern.argument == "rename" or layout.changes_nothing(pattern):
        return None
    if pattern.argument == "splits":
        last = layout.splits[pattern.text][-1]
        tensors = [held for held in tensors if _could_take(held, last)]
    return aimed_at(pattern.text, [held.name for held in tensors])


def _could_take(held: Held, spec: object) -> bool:
    if any(isinstance(own, type(spec)) for own in held.specs):
        return False
    if isinstance(spec, Flat):
        return held.shape == (spec.stop - spec.start,)
    return isinstance(spec, Split) and -len(held.shape) <= spec.dim < len(held.shape)


def warn_of_dropped(
    padding: Sequence[Source], tensors: Sequence[Held], locals_: Sequence[torch.Tensor]
) -> list[Source]:
    """Warn of the tensors whose `padding` is not all zeros, and give the padding of the others."""
    dropped = {source.index for source in padding if _has_values(view_piece(locals_[source.index], source.piece))}
    if dropped:
        named = some(sorted(tensors[index].name for index in dropped))
        text = (
            f"values that are not zero lie beyond the Split(size=...) of {named}. "
            "They count as padding and are not saved. If they are in use, raise the size; otherwise zero them"
        )
        log.warning(text)
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    return [source for source in padding if source.index not in dropped]


def _has_values(view: torch.Tensor) -> bool:
    is_comparable = view.is_complex() or (view.is_floating_point() and view.dtype.itemsize > 1)
    return bool((view if is_comparable else view.view(BITS_AS[view.dtype.itemsize])).detach().any())
