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
    trained, untrained, _ = frozen.divide(wanted.cuts)
    kept = {*trained, *untrained}
    loaded, apart = [], Entries(Namer(None))
    for key, held in frozen.tensors.items():
        below = wanted.stored.below(held.name)
        found = [tensor for name in below if (tensor := wanted.stored.catalog.tensors.get(name))]
        if found and (key in kept or found[0].role is Role.PARAMETER) and not wanted.ignored(held.name):
            apart.add(held)  # which finds the tensors inside a subclass
            node.entries[frozen.keys[key]] = held
            if found[0].role is Role.PARAMETER or key not in untrained:
                loaded.append(key)
    wanted.finishers.append(lambda: History(node.members[""]).trained.update(loaded))
    if node.given.check_base and (note := wanted.stored.catalog.values.get(node.name + BASE)):
        _check_base(wanted, node, frozen, note.read())


def _check_base(wanted: Wanted, node: nodes.Module, frozen: Frozen, saved: samples.Fingerprint) -> None:
    base = {key: held for key, held in frozen.tensors.items() if held.name in saved and samples.can_sample(held)}
    refilled = {key for key in frozen.peft.residual if frozen.keys[key] in node.entries}
    base = {key: held for key, held in base.items() if key not in refilled and not wanted.ignored(held.name)}
    others = [
        held.name
        for (key, held), sample in zip(base.items(), samples.take(list(base.values()), wanted.cuts), strict=True)
        if not samples.fits(sample, *saved[held.name], is_adapted=key in frozen.peft.adapted)
    ]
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
