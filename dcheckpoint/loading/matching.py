"""Matching the whole live state to a checkpoint."""

import logging
from collections.abc import Sequence
from typing import Any

from dcheckpoint import dtypes
from dcheckpoint.errors import some
from dcheckpoint.loading import trees
from dcheckpoint.loading.instances import match_instance, match_object
from dcheckpoint.loading.levels import opened
from dcheckpoint.loading.modules import match_module
from dcheckpoint.loading.optimizers import match_optimizer
from dcheckpoint.loading.per_rank import match_per_rank
from dcheckpoint.loading.placing import Placing
from dcheckpoint.loading.schedulers import match_scheduler
from dcheckpoint.loading.state_dicts import refuse_optimizers
from dcheckpoint.loading.stored import Stored
from dcheckpoint.loading.trees import Within
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.state import nodes
from dcheckpoint.state.optimizers import hold_lone_masters, masters_of
from dcheckpoint.state.tensors import Held, OnMesh
from dcheckpoint.state.walk import Live

log = logging.getLogger("dcheckpoint")


def match_state(live: Live, stored: Stored, ignore: Sequence[str], cast: bool, placing: Placing) -> Wanted:
    whole, stored.catalog = stored.catalog, opened(stored.catalog, live.root)
    mesh = next((held.frame.mesh for held in live.entries.tensors if isinstance(held.frame, OnMesh)), None)
    wanted = trees.Typed(live.examples, stored, ignore, cast, mesh)
    matcher = _Matcher(live, wanted, placing)
    refuse_optimizers(wanted, live.root)
    wanted.taken |= whole.values.keys() - stored.catalog.values.keys()  # this rank answers for their items
    matcher.match(live.root, Within.USER)
    matcher.finish()
    if wanted.untyped:
        wanted.notes.append(
            f"loaded {some(wanted.untyped)} as plain data, because the live state holds no "
            f"{some(sorted(set(wanted.untyped.values())))}. A load takes a class only from a live object"
        )
        log.warning(wanted.notes[-1])
    return wanted


class _Matcher:
    def __init__(self, live: Live, wanted: trees.Typed, placing: Placing) -> None:
        self.live, self.wanted, self.placing = live, wanted, placing
        self._later: list[tuple[nodes.Later, bool]] = []

    def match(self, node: nodes.Node, within: Within) -> Any:
        """What will be in the node's place."""
        wanted = self.wanted
        if isinstance(node, Held):
            first = len(wanted.targets)
            new = trees.match_tensor(wanted, node, within)
            if within is not Within.USER:
                wanted.of_objects += wanted.targets[first:]
            return new
        if isinstance(node, nodes.Value):
            return trees.match_value(wanted, node.name, node.value, within)
        if isinstance(node, nodes.Container):
            return trees.match_container(wanted, node, within, self.match)
        if isinstance(node, nodes.Instance):
            return match_instance(wanted, node, within, self.match)
        if isinstance(node, nodes.Object):
            match_object(wanted, node, self.match)
            return node.obj
        if isinstance(node, nodes.Module):
            match_module(wanted, node, self.placing, self.match)
            return node.given
        if isinstance(node, nodes.Several):
            for part in node.parts:
                self.match(part, within)
            return node.marker
        if isinstance(node, nodes.Own):
            match_per_rank(wanted, node, self.match)
            return node.marker
        assert isinstance(node, nodes.Later)
        self._later.append((node, wanted.stored.per_rank))  # its parameters have to be given memory first
        return node.obj

    def finish(self) -> None:
        wanted, entries, loaded = self.wanted, self.live.entries, set()
        while self._later:
            pending, self._later = self._later, []
            for later, wanted.stored.per_rank in sorted(pending, key=lambda pair: pair[0].turn()):
                if isinstance(later.node, nodes.Optimizer):
                    loaded |= match_optimizer(wanted, later.node, entries, self.match)
                elif isinstance(later.node, nodes.Scheduler):
                    match_scheduler(wanted, later.node, entries)
                elif later.node is not None:
                    self.match(later.node, Within.OBJECT)
        wanted.stored.per_rank = False
        self._refresh_masters(loaded)

    def _refresh_masters(self, loaded: set[int]) -> None:
        """Master weights that get no saved ones take what their parameter gets."""
        wanted, entries = self.wanted, self.live.entries
        stale = {key: pair for key, pair in masters_of(entries).items() if key not in loaded}
        if not stale:
            return
        masters = {id(p.tensor): p.master for node in self.live.optimizers for g in node.groups for p in g}
        lone = {key: pair for key, pair in stale.items() if masters.get(key) is None and wanted.target_of(pair[1])}
        masters |= zip(lone, hold_lone_masters(entries, lone.values()), strict=True)
        for key, (_, parameter) in stale.items():
            if (held := masters.get(key)) is None or (target := wanted.target_of(parameter)) is None:
                continue
            if held.specs == parameter.specs and dtypes.holds(parameter.local.dtype, target.stored.dtype):
                wanted.copy_later(held.local, parameter.local)
            else:
                wanted.want(target.name, target.stored, held, target.placed_as, cast=True)
