"""`resize=`: loading the part that a live tensor and a stored one of another shape have in common."""

from collections.abc import Collection, Sequence

from dcheckpoint.errors import MismatchError
from dcheckpoint.loading.wanted import Target, Wanted
from dcheckpoint.sharding.box import Box
from dcheckpoint.sharding.cut import Cut, Placed, padding_of
from dcheckpoint.sharding.specs import Split
from dcheckpoint.state.roles import MOMENTS, PARAMETERS, Role
from dcheckpoint.state.walk import Live


def resizable_names(wanted: Wanted, live: Live) -> set[str]:
    """List the live tensors that `resize` matches, with every name of those that are tied."""
    entries, found = live.entries, set[str]()
    if wanted.resized.patterns:
        tied = [[entries.by_identity[key].name, *aliases] for key, aliases in entries.aliases.items()]
        for names in [*tied, *(twin.names for twin in wanted.twins), *([held.name] for held in entries.tensors)]:
            if any(map(wanted.resized, names)):
                found.update(names)
    return found


def overlap(target: Target, cut: Cut, where: Placed, empty: Collection[str]) -> Placed:
    """Narrow a target's pieces to the stored tensor, and note in the target what the load leaves of it.

    `empty` names the live tensors that had no values before the load.
    """
    stored = target.stored.shape
    shapes = f"{target.name} cannot be resized from {list(stored)} to {list(where.shape)}"
    if len(stored) != len(where.shape):
        raise MismatchError(f"{shapes}, which has another number of dimensions")
    if any(isinstance(s, Split) and s.sections and stored[s.dim] != where.shape[s.dim] for s in cut.splits):
        raise MismatchError(f"{shapes}: the stored sizes of its fused sections are unknown. Leave it out with ignore=")
    if target.held.role not in (Role.MOMENT, Role.LOCAL_MOMENT):
        if target.held.name in empty and any(new > old for new, old in zip(where.shape, stored, strict=True)):
            raise MismatchError(f"{shapes}: on the meta device it has no values for its new elements. Initialize it")
        target.padding = padding_of(cut, where.pieces)
    common = ((piece, piece.box.intersect(Box.whole(stored))) for piece in where.pieces)
    return Placed(where.shape, tuple(piece.part(box) for piece, box in common if box is not None))


def check_states(targets: Sequence[Target], resized: Sequence[Target], live: Live) -> None:
    """Refuse the optimizer states of a resized parameter that are neither scalars nor shaped like it."""
    parameters = {target.held.name for target in resized if target.held.role in PARAMETERS}
    for parameter in (p for node in live.optimizers for g in node.groups for p in g if p.held.name in parameters):
        for target in targets:
            if target.name.startswith(parameter.name + "/") and target.stored.shape and target.held.role not in MOMENTS:
                raise MismatchError(
                    f"{target.name} is not shaped like its parameter, so it cannot be resized with it. "
                    f"Pass ignore={parameter.name!r} to start that parameter's states afresh"
                )
