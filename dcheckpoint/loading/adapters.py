"""Loading a `Trainable`: the frozen parameters that were saved after all, and the check of the others."""

import logging

from dcheckpoint.errors import MismatchError, some
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import nodes, samples
from dcheckpoint.state.entries import Entries, Namer
from dcheckpoint.state.frozen import BASE, Frozen, History
from dcheckpoint.state.roles import Role

log = logging.getLogger("dcheckpoint")


def match_frozen(wanted: Wanted, node: nodes.Module, frozen: Frozen) -> None:
    """Make entries of the frozen parameters that the checkpoint has as trained, and check that the rest is its base."""
    kept = set(frozen.divide(wanted.cuts)[0])
    loaded, apart = [], Entries(Namer(None))
    for key, held in frozen.tensors.items():
        below = wanted.stored.below(held.name)
        found = [tensor for name in below if (tensor := wanted.stored.catalog.tensors.get(name))]
        if found and (key in kept or found[0].role is Role.PARAMETER) and not wanted.ignored(held.name):
            apart.add(held)  # which finds the tensors inside a subclass
            node.entries[frozen.keys[key]] = held
            loaded.append(key)
    wanted.finishers.append(lambda: History(node.members[""]).trained.update(loaded))
    if node.given.check_base and (note := wanted.stored.catalog.values.get(node.name + BASE)):
        _check_base(wanted, node, frozen, note.read())


def _check_base(wanted: Wanted, node: nodes.Module, frozen: Frozen, saved: samples.Fingerprint) -> None:
    base = [h for h in frozen.tensors.values() if h.name in saved and samples.can_sample(h)]
    base = [held for held in base if not wanted.ignored(held.name)]
    taken = zip(base, samples.take(base, wanted.cuts), strict=True)
    others = [held.name for held, sample in taken if not samples.fits(sample, *saved[held.name])]
    if not others:
        return
    text = (
        f"{node.name} was saved on another base: the frozen {some(others)} had other values or shapes then. Load the "
        "base that it was trained on first, or accept this one with Trainable(module, check_base=False)"
    )
    if frozen.optimizers:  # training cannot go on as it was, whereas an adapter alone may be meant for another base
        raise MismatchError(text)
    wanted.notes.append(text)
    log.warning(text)
