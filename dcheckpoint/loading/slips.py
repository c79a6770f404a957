"""Which of a load's patterns matched, and what a mistake in one that did not would cost."""

from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.ranks.unmatched import aimed_at, resembled
from dcheckpoint.sharding.layout import Pattern
from dcheckpoint.sharding.specs import Flat
from dcheckpoint.state.roles import MOMENTS
from dcheckpoint.state.walk import Live


def patterns_of(wanted: Wanted, live: Live) -> dict[Pattern, bool]:
    """Tell for each pattern whether it matched. Those of `ignore` and `resize` may match a live or a stored name."""
    patterns, catalog = live.entries.namer.layout.usage(), wanted.stored.catalog
    for argument, globs in (("ignore", wanted.ignored), ("resize", wanted.resized)):
        if globs.unmatched:
            values = (name for plain in live.entries.values for name in plain.names)
            for name in (*(held.name for held in live.entries.tensors), *values, *catalog.tensors, *catalog.values):
                if globs(name) and not globs.unmatched:
                    break
        patterns |= {Pattern(argument, text): text not in globs.unmatched for text in globs.patterns}
    return patterns


def at_stake(wanted: Wanted, live: Live, pattern: Pattern) -> str | None:
    """Find an entry that would get other values or another shape if `pattern` was meant for it."""
    layout, stored = live.entries.namer.layout, wanted.stored.catalog.tensors
    if pattern.argument == "ignore":
        return resembled(pattern.text, sorted(wanted.taken))
    if layout.changes_nothing(pattern):
        return None
    if pattern.argument == "rename":
        return aimed_at(pattern.text, wanted.missing)
    if pattern.argument == "indices":
        return aimed_at(pattern.text, [live.entries.own_names.get(h.name, h.name) for h in live.entries.tensors])
    # A tensor that has its stored shape was meant neither to be split nor to be resized.
    misfits = [
        held.name
        for held in live.entries.tensors
        if not held.specs
        and held.name in wanted.taken
        and held.name in stored
        and stored[held.name].shape != held.shape
    ]
    if pattern.argument == "resize":
        return resembled(pattern.text, misfits)
    if any(isinstance(spec, Flat) for spec in layout.splits[pattern.text]):
        moments = (target for target in wanted.targets if target.held.role in MOMENTS)
        misfits += [target.name for target in moments if not any(isinstance(s, Flat) for s in target.held.specs)]
    return aimed_at(pattern.text, misfits)
