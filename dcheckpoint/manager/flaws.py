"""What makes a step that was saved whole a poor one to resume from. Pure: no I/O."""

import enum
import itertools

from dcheckpoint import names
from dcheckpoint.errors import some
from dcheckpoint.formats.manifest import NAN, Manifest
from dcheckpoint.state.roles import PARAMETERS


class Flaw(enum.IntFlag):
    """A larger value is worse. A step with no flaw is *good*."""

    NONE = 0
    DIVERGED = 1
    """The ranks held different values of a parameter, so a load refuses it unless told whose to take."""
    NAN = 2
    """A weight holds NaN."""
    EMPTY = 4
    """It has no tensor."""
    UNREADABLE = 8
    """Its manifest is damaged or missing."""


PASSED_OVER = Flaw.NAN | Flaw.EMPTY
"""The flaws for which a restore takes an older step instead."""


def flaws_of(manifest: Manifest) -> dict[Flaw, str]:
    """Each flaw of a step, with words for it that can follow "step 5"."""
    found = {}
    if diverged := _diverged(manifest):
        found[Flaw.DIVERGED] = f"has parameters that differ between ranks ({some(diverged, 3)})"
    if weights := nan_in(manifest):
        found[Flaw.NAN] = f"has NaN in {some(weights, 3)}"
    if not manifest.tensors:
        found[Flaw.EMPTY] = "has no tensor"
    return found


def nan_in(manifest: Manifest) -> list[str] | None:
    """The weights in which the save found NaN, or None if it did not look."""
    noted = manifest.notes.get(NAN)
    return list(map(str, noted)) if isinstance(noted, list) else None


def _diverged(manifest: Manifest) -> list[str]:
    """The parameters that differed between ranks, less `Replicate` copies and those saved through `PerRank`."""
    groups = (group for group in manifest.tensors if group.differs and not group.drifted and group.role in PARAMETERS)
    differing = [name for group in groups for name in group.names]
    if not differing:
        return []
    notes = {name for group in manifest.values for name in group.names if name.endswith(names.PER_RANK)}

    def is_per_rank(name: str) -> bool:
        return any(above + names.PER_RANK in notes for above in itertools.accumulate(name.split("/"), "{}/{}".format))

    return [name for name in differing if not is_per_rank(name)]
