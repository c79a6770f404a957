"""How one rank's names and plain tensors map to the global ones."""

import copy
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.box import Shape
from dcheckpoint.sharding.specs import Flat, Rows, Specs, Split, whole_numbers

T = TypeVar("T")

_NUMBER = re.compile(r"(?<=[./])\d+(?=[./]|$)", re.ASCII)
_WILD = re.compile(r"[*?[]")
_LAST_LEVEL = re.compile(r"[./]([^./]*)$")


class Pattern(NamedTuple):
    """A glob or a prefix, and the argument that it was given in."""

    argument: str
    text: str

    def __str__(self) -> str:
        return f"the {self.argument} pattern {self.text!r}"


class _Patterns(Generic[T]):
    def __init__(self, by_pattern: dict[str, T]) -> None:
        self._exact = by_pattern
        # Flat ranges take a glob for each parameter, so a name is only tried on those that start as it does.
        self._globs: dict[str, list[tuple[str, Callable[[str], object]]]] = {}
        for pattern in by_pattern:
            if wild := _WILD.search(pattern):
                match = re.compile(fnmatch.translate(pattern)).match
                self._globs.setdefault(pattern[: wild.start()], []).append((pattern, match))
        self._lengths = sorted(set(map(len, self._globs)))

    def find(self, name: str, hits: set[str]) -> T | None:
        """Look up a name, and add the patterns that match it to `hits`."""
        found = [glob for n in self._lengths for glob, match in self._globs.get(name[:n], ()) if match(name)]
        found += [name] * (name in self._exact)
        hits.update(found)
        for other in found[1:]:
            if self._exact[other] != self._exact[found[0]]:
                raise CheckpointError(f"the layout's patterns {found[0]!r} and {other!r} disagree about {name}")
        return self._exact[found[0]] if found else None


class Layout:
    """How this rank's plain tensors sit in the global ones. DTensors need none.

    `splits` maps globs on this rank's own names to a `Split`, a `Flat`, or a list of splits that may end
    in a `Flat`. `indices` maps globs to the global number of each local item: of a numbered container
    (`{"model/blocks": range(4, 8)}`), or else of the rows of a tensor, or of a module's own tensors.
    `rename` is a function on names, or a dict of names or prefixes, and applies after `indices`.
    `masters` maps each master weight that an optimizer updates to its parameter.
    """

    def __init__(
        self,
        splits: Mapping[str, Split | Flat | Sequence[Split | Flat]] | None = None,
        indices: Mapping[str, Iterable[int]] | None = None,
        rename: Callable[[str], str] | Mapping[str, str] | None = None,
        masters: Mapping[Any, Any] | None = None,
    ) -> None:
        for argument, given in (("splits", splits), ("indices", indices), ("masters", masters)):
            if not isinstance(given, Mapping | None):
                raise CheckpointError(f"a Layout's {argument} must be a dict, not a {type(given).__name__}")
        self.splits = {pattern: _as_specs(pattern, spec) for pattern, spec in (splits or {}).items()}
        self.indices = {p: whole_numbers(numbers, f"the indices of {p!r}") for p, numbers in (indices or {}).items()}
        if not all(isinstance(pattern, str) for pattern in (*self.splits, *self.indices)):
            raise CheckpointError("the keys of a Layout's splits and indices must be glob patterns, as text")
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
            raise CheckpointError(f"a Layout's rename must be a function or a dict, not {rename!r}")
        self.rename = rename
        self.masters = dict(masters or {})
        self._splits, self._indices = _Patterns(self.splits), _Patterns(self.indices)
        flats = {pattern: specs for pattern, specs in self.splits.items() if specs and isinstance(specs[-1], Flat)}
        self.has_flats, self._flats = bool(flats), _Patterns(flats)
        self._hits: dict[str, set[str]] = {"splits": set(), "indices": set(), "rename": set()}

    def unused(self) -> "Layout":
        """Make a copy whose patterns have matched nothing yet."""
        fresh = copy.copy(self)
        fresh._hits = {argument: set() for argument in self._hits}
        return fresh

    def usage(self) -> dict[Pattern, bool]:
        """Tell for each pattern whether it has matched a name."""
        renames = self.rename if isinstance(self.rename, Mapping) else {}
        given: dict[str, Iterable[str]] = {"splits": self.splits, "indices": self.indices, "rename": renames}
        return {Pattern(arg, text): text in self._hits[arg] for arg, texts in given.items() for text in texts}

    def changes_nothing(self, pattern: Pattern) -> bool:
        """Whether a pattern would leave what it matches as it is, as a split into one part does."""
        if pattern.argument == "indices":
            return self.indices[pattern.text] == tuple(range(len(self.indices[pattern.text])))
        return pattern.argument == "splits" and all(
            isinstance(spec, Split) and spec.parts == 1 and spec.size is None for spec in self.splits[pattern.text]
        )

    def global_name(self, own: str) -> str:
        name = _NUMBER.sub(self._renumber, own) if self.indices else own
        if isinstance(self.rename, Mapping):
            ends = [len(name), *(at for at in reversed(range(len(name))) if name[at] in "./")]
            if prefixes := [name[:end] for end in ends if name[:end] in self.rename]:
                self._hits["rename"].update(prefixes)
                name = self.rename[prefixes[0]] + name.removeprefix(prefixes[0])
        elif self.rename is not None:
            name = self.rename(name)
        if not isinstance(name, str) or (own and not name):
            raise CheckpointError(f"the layout renames {own} to {name!r}, which is not a name")
        return name

    def specs(self, own: str) -> Specs:
        """How the tensor that this rank calls `own` is cut from the global one."""
        specs = (self._splits.find(own, self._hits["splits"]) if self.splits else None) or ()
        rows = self._rows(own) if self.indices else None
        return specs if rows is None else (Rows(rows), *specs)

    def flat_specs(self, own: str) -> Specs | None:
        """The same from the patterns that end in a `Flat` alone. Those that cut a weight often match its states too."""
        return self._flats.find(own, self._hits["splits"])

    def flat_owners(self, key: str) -> list[str]:
        """The optimizers under which patterns give flat ranges to the parameters below the top-level `key`."""
        return sorted({pattern.partition(f"/{key}/")[0] for pattern in self.splits if f"/{key}/" in pattern})

    def first_number(self, own: str) -> re.Match[str] | None:
        """The outermost number in a name that `indices` covers."""
        return next((number for number in _NUMBER.finditer(own) if self._indices_at(number) is not None), None)

    def _indices_at(self, number: re.Match[str]) -> Shape | None:
        return self._indices.find(number.string[: number.start() - 1], self._hits["indices"])

    def _renumber(self, number: re.Match[str]) -> str:
        indices = self._indices_at(number)
        if indices is None:
            return number[0]
        if int(number[0]) >= len(indices):
            raise CheckpointError(
                f"{number.string} is item {number[0]}, but the layout has {len(indices)} indices for it"
            )
        return str(indices[int(number[0])])

    def _rows(self, own: str) -> Shape | None:
        rows, last = self._indices.find(own, self._hits["indices"]), _LAST_LEVEL.search(own)
        if rows is None and last and not last[1].isdecimal():
            return self._indices.find(own[: last.start()], self._hits["indices"])
        return rows


def _as_specs(pattern: str, given: object) -> Specs:
    specs = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(spec, Split) for spec in specs[:-1]) or not all(isinstance(s, Split | Flat) for s in specs):
        raise CheckpointError(
            f"{pattern!r} needs a Split, a Flat, or a list of splits that may end in a Flat: {given!r}"
        )
    return specs
