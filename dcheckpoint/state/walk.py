"""One walk over the live state, which gives both its tree and its flat entries."""

import collections
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dcheckpoint import names, torch_private
from dcheckpoint.errors import CheckpointError
from dcheckpoint.state import modules, nodes
from dcheckpoint.state.entries import Entries, Namer
from dcheckpoint.state.markers import Parts, PerRank, Streams, Trainable
from dcheckpoint.state.optimizers import describe_optimizer
from dcheckpoint.state.roles import Role
from dcheckpoint.state.schedulers import Path, group_lists, is_known, schedules, without
from dcheckpoint.state.values import MAX_DEPTH

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = (list, tuple, collections.deque)
_MARKERS = (Parts, PerRank, Trainable)


@dataclass(frozen=True)
class Live:
    root: nodes.Container
    entries: Entries
    modules: list[nodes.Module]
    optimizers: list[nodes.Optimizer]


def walk(state: Any, namer: Namer, pause: Callable[[], None] = lambda: None) -> Live:
    """Describe `state`. It is left as it is, except that FSDP2 modules reshard.

    `pause` is called before each use of FSDP1's collectives.
    """
    if isinstance(state.obj if isinstance(state, PerRank) else state, nn.Module | Parts | Trainable):
        state = {"model": state}
    if not isinstance(state, Mapping):
        raise CheckpointError(f"the state must be a dict or a module, not a {type(state).__name__}")
    namer.start_walk()
    walker = _Walker(Entries(namer), pause)
    with torch.no_grad():
        root = walker.container("", state, 0, walker.entries.namer.name)
        walker.finish()
    return Live(root, walker.entries, walker.modules, walker.optimizers)


def is_stateful(obj: Any) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))


def _is_plain(value: Any, name: str, depth: int) -> bool:
    if type(value) in _ATOMS:
        return True
    if depth > MAX_DEPTH:
        raise CheckpointError(f"{name} holds more than {MAX_DEPTH} levels, or itself")
    if isinstance(value, (torch.Tensor, *_MARKERS)) or is_stateful(value):
        return False
    if not isinstance(value, (Mapping, *_SEQUENCES)):
        return True
    items = value.values() if isinstance(value, Mapping) else value
    return set(map(type, items)) <= _ATOMS or all(_is_plain(item, name, depth + 1) for item in items)


def kind_of(container: Any, name: str) -> Any:
    """What a load needs in order to make this container anew. None for a dict with text keys."""
    if isinstance(container, collections.deque):
        return ["deque", container.maxlen]
    if isinstance(container, _SEQUENCES):
        return "list" if isinstance(container, list) else "tuple"
    kinds = set(map(type, container))
    if kinds <= {str}:
        return None
    if len({str(key) for key in container}) < len(container):
        raise CheckpointError(f"{name or 'the state'} has two keys that read the same, such as 1 and '1'")
    return "int dict" if kinds == {int} else ["dict", [key for key in container if type(key) is not str]]


class _Walker:
    def __init__(self, entries: Entries, pause: Callable[[], None]) -> None:
        self.entries, self._pause = entries, pause
        self.modules: list[nodes.Module] = []
        self.optimizers: list[nodes.Optimizer] = []
        self._later: list[nodes.Later] = []
        self._schedulers: dict[str, tuple[dict[str, Any], list[Path]]] = {}

    def node(self, own: str, value: Any, depth: int, rename: Callable[[str], str] | None) -> nodes.Node:
        """`rename` is None below a name that is global already, where the layout has no more to say."""
        entries = self.entries
        if isinstance(value, torch.Tensor):
            role = _parameter_role(value) if isinstance(value, nn.Parameter) else Role.LOOSE
            return entries.add_tensor(own, value, role) if rename else entries.hold(own, value, role)
        name = rename(own) if rename else own
        if _is_plain(value, name, depth):
            entries.add_value([name], value)
            return nodes.Value(name, value)
        if isinstance(value, PerRank):
            outer, entries.per_rank = entries.per_rank, False
            entries.add_value([name + names.PER_RANK], True)
            entries.per_rank = True
            inner = self.node(own, value.obj, depth + 1, rename)
            entries.per_rank = outer
            return nodes.Own(name, value, inner)
        if isinstance(value, Parts):
            return self._parts(own, name, value, depth, rename)
        if isinstance(value, nn.Module | Trainable):
            return self._module(own, name, value, depth, {})
        if isinstance(value, torch.optim.Optimizer | Streams) or _is_scheduler(value):
            self._later.append(nodes.Later(name, value, entries.per_rank))
            return self._later[-1]
        if is_stateful(value):
            return nodes.Object(name, value, self.node(own, value.state_dict(), depth + 1, rename))
        return self.container(own, value, depth, rename)

    def container(self, own: str, value: Any, depth: int, rename: Callable[[str], str] | None) -> nodes.Container:
        name, prefix = rename(own) if rename else own, own + "/" if depth else ""
        if (kind := kind_of(value, name)) and depth:
            self.entries.add_value([name + names.KIND], kind)
        if not depth and "" in value:
            raise CheckpointError("the state has an empty key. Give each of its top-level entries a name")
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        children = {key: self.node(prefix + names.escape(key), item, depth + 1, rename) for key, item in items}
        return nodes.Container(name, value, children)

    def _parts(self, own: str, name: str, marker: Parts, depth: int, rename: Callable[[str], str] | None) -> nodes.Node:
        used: dict[str, int] = {}
        parts = [
            self._module(own, name, part, depth, used)
            if isinstance(part, nn.Module | Trainable)
            else self.node(own, part, depth + 1, rename)
            for part in marker.parts
        ]
        if not all(isinstance(part, nodes.Module | nodes.Later) for part in parts):
            raise CheckpointError(f"{name}: Parts takes modules, optimizers or schedulers. Put anything else in a list")
        return nodes.Several(name, marker, parts)

    def _module(
        self, own: str, name: str, given: nn.Module | Trainable, depth: int, used: dict[str, int]
    ) -> nodes.Node:
        """`used` has, for each numbered container, how many numbers the earlier chunks of a `Parts` took."""
        entries, partial = self.entries, isinstance(given, Trainable)
        module = given.module if isinstance(given, Trainable) else given
        members, prefixes, is_fsdp1 = modules.survey(module)
        if is_fsdp1:
            self._pause()
        state = modules.read_state(module, is_fsdp1)
        cleaned = [modules.clean_key(key, prefixes) for key in state] if prefixes else list(state)
        if is_fsdp1:
            modules.retie(state, cleaned, members)
        owns = [f"{own}/{names.escape(key)}" for key in cleaned]
        if entries.namer.layout.indices:
            owns = self._numbered_on(owns, used)
        held: dict[str, nodes.Node] = {}
        extra, has_copies = set(), False
        for (key, value), clean, entry in zip(state.items(), cleaned, owns, strict=True):
            if not isinstance(value, torch.Tensor) or key.endswith(torch_private.EXTRA_STATE):
                held[key] = self.node(entry, value, depth + 1, entries.namer.name)
                extra.add(key)
                continue
            live = value if type(value) is nn.Parameter else modules.live_tensor(members, clean)
            role = _parameter_role(live) if isinstance(live, nn.Parameter) else Role.BUFFER
            if live is None:  # made by a hook, or one of FSDP1's: nothing shows that ranks may differ in it
                role = Role.PARAMETER
            has_copies = has_copies or live is not value
            first = len(entries.tensors), len(entries.values)
            tensor = entries.add_tensor(entry, value, role)
            if live is not value and live is not None:
                entries.by_identity.setdefault(id(live), tensor)
            if partial and role is Role.FROZEN:
                del entries.tensors[first[0] :], entries.values[first[1] :]
            else:
                held[key] = tensor
        node = nodes.Module(name, given, module, state, held, frozenset(extra), members, prefixes, is_fsdp1, has_copies)
        self.modules.append(node)
        return node

    def _numbered_on(self, owns: list[str], used: dict[str, int]) -> list[str]:
        numbers = [self.entries.namer.first_number(own) for own in owns]
        seen: dict[str, set[int]] = {}
        for number in filter(None, numbers):
            seen.setdefault(number.string[: number.start()], set()).add(int(number[0]))
        shifts = {key: used.get(key, 0) if min(found) < used.get(key, 0) else 0 for key, found in seen.items()}
        used.update({key: max(found) + shifts[key] + 1 for key, found in seen.items()})
        if not any(shifts.values()):
            return owns
        return [
            own if n is None else f"{own[: n.start()]}{int(n[0]) + shifts[own[: n.start()]]}{own[n.end() :]}"
            for own, n in zip(owns, numbers, strict=True)
        ]

    def finish(self) -> None:
        while self._later:
            pending, self._later = self._later, []
            for later in sorted(pending, key=nodes.Later.turn):
                self.entries.per_rank = later.per_rank
                describe = (self._optimizer, self._scheduler, lambda name, streams: None)[later.turn()]
                later.node = describe(later.name, later.obj) or nodes.Object(
                    later.name, later.obj, self._global(later.name, later.obj.state_dict())
                )
        self.entries.per_rank = False

    def _global(self, name: str, value: Any) -> nodes.Node:
        return self.node(name, value, 1, None)

    def _optimizer(self, name: str, optimizer: Any) -> nodes.Node | None:
        node = describe_optimizer(self.entries, name, optimizer, self.modules, self._global, self._pause)
        self.optimizers += [node] if node else []
        return node

    def _scheduler(self, name: str, scheduler: Any) -> nodes.Node:
        entries, state = self.entries, scheduler.state_dict()
        optimizer = next((node for node in self.optimizers if node.optimizer is scheduler.optimizer), None)
        if optimizer is not None:
            groups = [[parameter.held.name for parameter in group] for group in optimizer.groups]
        else:
            known = entries.by_identity
            groups = [
                [known[id(p)].name for p in g["params"] if id(p) in known] for g in scheduler.optimizer.param_groups
            ]
        for group, schedule in zip(groups, schedules(state, len(groups)), strict=True):
            entries.add_value([f"{name}/{parameter}{names.SCHEDULE}" for parameter in group], tuple(schedule))
        # The schedulers of a Parts share a name, so they may differ only in what their notes hold.
        paths = [path for path, _ in group_lists(state, len(groups)) if is_known(path)]
        first, listed = self._schedulers.setdefault(name, (state, paths))
        if first is state:
            entries.add_value([name], state)
        elif without(first, listed) != without(state, paths):
            raise CheckpointError(f"the schedulers under {name} are not in step. Put them in a list, not in Parts")
        return nodes.Scheduler(name, scheduler, state, groups, optimizer)


def _parameter_role(parameter: torch.Tensor) -> Role:
    return Role.PARAMETER if parameter.requires_grad else Role.FROZEN


def _is_scheduler(obj: Any) -> bool:
    """Other libraries' schedulers, such as timm's, are not subclasses of torch's."""
    return isinstance(obj, torch.optim.lr_scheduler.LRScheduler) or (
        is_stateful(obj)
        and isinstance(getattr(obj, "optimizer", None), torch.optim.Optimizer)
        and isinstance(state := obj.state_dict(), MutableMapping)
        and _is_plain(state, type(obj).__name__, 1)
    )
