"""Naming the tensors, values and optimizers of a nested state."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats import optimizers
from dcheckpoint.formats.catalog import Catalog, StoredTensor, StoredValue
from dcheckpoint.formats.optimizers import Optimizer
from dcheckpoint.formats.pickles import Record
from dcheckpoint.formats.plain import plain, value_of
from dcheckpoint.state.roles import Role
from dcheckpoint.storage import Store

MODEL = "model"
OPTIMIZER = "optimizer"
NAME_LIMIT = 1024

_SMALL_ITEMS = 10_000


def in_model(key: str) -> str:
    """The full name of a key of a state dict."""
    return f"{MODEL}/{names.escape(key)}"


class Entries:
    """Collects the entries of a catalog. A tree's leaves are stored tensors and values, or plain nodes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tensors: dict[str, StoredTensor] = {}
        self._values: dict[str, StoredValue] = {}
        self._models: dict[str, dict[str, StoredTensor]] = {}
        self._unresolved: dict[str, dict[Any, Any]] = {}
        self._positions: dict[str, list[list[str]]] = {}
        self._by_position: set[str] = set()

    def add_all(self, tree: Mapping[Any, Any], prefix: str = "") -> None:
        for key, node in tree.items():
            self.add(prefix + names.escape(key if type(key) is str else plain(key)), node)

    def add(self, name: str, node: Any) -> None:
        if len(name) > NAME_LIMIT:
            raise CheckpointError(f"{self._store.url}: the name {name[:60]!r}... is beyond {NAME_LIMIT} characters")
        if name in self._tensors or name in self._values:
            raise CheckpointError(f"{self._store.url} has two entries that would both be named {name!r}")
        if isinstance(node, StoredTensor):
            self._tensors[name] = node
        elif isinstance(node, StoredValue):
            self._values[name] = node
        elif optimizers.is_state_dict(node):
            self._unresolved[name] = node
        elif not _holds_entries(node):
            small = not isinstance(node, dict | list | tuple) or len(node) < _SMALL_ITEMS
            self._values[name] = value_of(lambda: node, small)
        elif isinstance(node, dict):
            if other_keys := [key for key in node if type(key) is not str]:
                numbered = all(type(key) is int for key in node)
                self.add(
                    name + names.KIND, "int dict" if numbered else StoredValue(partial(plain, ["dict", other_keys]))
                )
            if tensors := {k: v for k, v in node.items() if type(k) is str and isinstance(v, StoredTensor)}:
                self._models[name] = tensors
            self.add_all(node, name + "/")
        else:
            self.add(name + names.KIND, type(node).__name__)
            self.add_all(dict(enumerate(node)), name + "/")

    def add_optimizer(self, name: str, optimizer: Optimizer) -> None:
        self.add(name + names.KIND, "optimizer")
        options = {id(p.options): StoredValue(partial(plain, p.options)) for p in optimizer.parameters}
        for parameter in optimizer.parameters:
            owner = f"{name}/{parameter.name}"
            self._values[owner + names.OPTIONS] = options[id(parameter.options)]
            for key, state in parameter.states.items():
                if isinstance(state, StoredTensor) and state.role is Role.LOOSE:
                    state.role = Role.MOMENT if parameter.is_moment(key, state) else Role.STATE
            self.add_all(parameter.states, owner + "/")
        if optimizer.groups is not None:
            self._positions[name] = optimizer.groups
        if optimizer.by_position:
            self._by_position.add(name)

    def catalog(self, format: str, **facts: Any) -> Catalog:
        models = dict(self._models)
        while self._unresolved:
            name = next(iter(self._unresolved))
            self.add_optimizer(name, optimizers.resolve(name, self._unresolved.pop(name), models))
        return Catalog(
            format,
            self._store,
            self._tensors,
            self._values,
            positions=self._positions,
            by_position=frozenset(self._by_position),
            **facts,
        )


def _holds_entries(node: Any) -> bool:
    if isinstance(node, dict):
        return optimizers.is_state_dict(node) or any(map(_holds_entries, node.values()))
    if type(node) in (list, tuple):
        return any(map(_holds_entries, node))
    return isinstance(node, StoredTensor | StoredValue)


def _is_bare(tree: dict[Any, Any]) -> bool:
    """Whether this is a module's state dict, and not a training state that has some tensors of its own."""
    return any(isinstance(node, StoredTensor) for node in tree.values()) and all(
        type(key) is str
        and (
            isinstance(node, StoredTensor)
            or "." in key
            or key == "_extra_state"
            or (isinstance(node, Record) and node.name.startswith("torch._utils._rebuild"))
        )
        for key, node in tree.items()
    )


def catalog_of_tree(format: str, store: Store, tree: Any, may_be_bare: bool = True, **facts: Any) -> Catalog:
    """A training state keeps its nesting. What was saved with no key goes under `model`, `optimizer` or `value`."""
    bare = False
    if optimizers.is_state_dict(tree):
        tree = {OPTIMIZER: tree}
    elif not isinstance(tree, dict):
        tree = {"value": tree}
    elif bare := may_be_bare and _is_bare(tree):
        tree = {MODEL: tree}
    entries = Entries(store)
    entries.add_all(tree)
    return entries.catalog(format, weights_only=bare, **facts)
