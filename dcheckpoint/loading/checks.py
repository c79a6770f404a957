"""The rounds in which ranks fit their parts together and check names and shapes, before anything changes."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse

import msgspec
import torch

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError, MismatchError, nearest, some
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.loading.overlaps import check_states, overlap, resizable_names
from dcheckpoint.loading.published import stale
from dcheckpoint.loading.slips import at_stake, patterns_of
from dcheckpoint.loading.wanted import Target, Twin, Wanted
from dcheckpoint.memory import as_bytes
from dcheckpoint.ranks import Operation
from dcheckpoint.ranks.unmatched import Usage, name_unmatched, naming, unmatched_everywhere, usage_of
from dcheckpoint.reading import read_box
from dcheckpoint.sharding.box import Shape, slabs
from dcheckpoint.sharding.cut import Cut, Placed, place
from dcheckpoint.sharding.kin import Selection, Selector, digest_of, kin_of
from dcheckpoint.sharding.specs import Split
from dcheckpoint.sizes import MIB
from dcheckpoint.state.walk import Live

_COMPARED_AT_ONCE = 8 * MIB


class Splitting(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Tensors that one rank cuts alike from stored ones of one shape. `names` is the digest of their list."""

    names: int
    cut: Cut
    stored: Shape


class Claims(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One rank's message. The numbers are digests of lists of names."""

    source: str
    stored: int
    """What is stored under the keys that this rank asks for, or nothing if this rank takes all of that."""
    taken: int
    missing: int
    splittings: list[Splitting]
    hint: str = ""
    insists: bool = False
    """Whether what is missing is an error even if the load is not strict."""


class Fit(msgspec.Struct, frozen=True, array_like=True):
    missing: list[str]
    unexpected: list[str]
    placed: list[tuple[int, Selection, Placed]]


@dataclass(frozen=True)
class Fitted:
    missing: list[str]
    unexpected: list[str]
    placed: list[Placed]
    """For each target."""


def fit(operation: Operation, wanted: Wanted, live: Live, source: str, strict: bool, empty: Collection[str]) -> Fitted:
    """Where each target lies in its stored tensor. Anything that does not fit is an error on every rank.

    `empty` names the live tensors that had no values before the load.
    """
    cuts = [wanted.cuts.of(target.held) for target in wanted.targets]
    claims, lists, members = claims_of(wanted, live, cuts, source)
    patterns = patterns_of(wanted, live)

    def decide(messages: list[tuple[Claims, Usage]], pooled: dict[int, list[str]]) -> list[tuple[Fit, list[str]]]:
        unmatched = unmatched_everywhere([usage for _, usage in messages], pooled)
        with naming(unmatched):
            return [(own, unmatched) for own in judge([claims for claims, _ in messages], pooled, strict)]

    types = (tuple[Claims, Usage], list[str], tuple[Fit, list[str]])
    reply, unmatched = operation.ask_pooled((claims, usage_of(patterns, lists)), lists, decide, types)
    name_unmatched(operation, unmatched, patterns, partial(at_stake, wanted, live), MismatchError)
    known: dict[int, Placed] = {}
    placed = [known.get(id(cut)) or known.setdefault(id(cut), Placed(cut.shape, cut.pieces)) for cut in cuts]
    for splitting, selection, where in reply.placed:
        for position in selection.of(list(range(len(members[splitting])))):
            for index in members[splitting][position]:
                placed[index] = where
    resizable, resized = resizable_names(wanted, live), []
    for index, (target, cut, where) in enumerate(zip(wanted.targets, cuts, placed, strict=True)):
        if where.shape != target.stored.shape and not _is_padding(target.stored, cut, where.shape):
            if resizable.isdisjoint((target.held.name, target.placed_as)):
                with naming(unmatched):
                    raise _other_shape(target, where.shape, wanted.stored.catalog)
            placed[index] = overlap(target, cut, where, empty)
            resized.append(target)
            wanted.notes.append(f"resized {target.name} from {list(target.stored.shape)} to {list(where.shape)}")
    if resized:
        check_states(wanted.targets, resized, live)
    by_target = (
        {id(target): where for target, where in zip(wanted.targets, placed, strict=True)} if wanted.twins else {}
    )
    for twin in wanted.twins:
        _check_twin(twin, by_target[id(twin.target)])
    return Fitted(reply.missing, reply.unexpected, placed)


def claims_of(
    wanted: Wanted, live: Live, cuts: Sequence[Cut], source: str
) -> tuple[Claims, dict[int, list[str]], list[list[list[int]]]]:
    """The message, its lists, and for each name of each splitting the positions of its targets."""
    lists: dict[int, list[str]] = {}

    def listed(entries: Collection[str]) -> int:
        ordered = sorted(entries)
        lists[digest := digest_of(ordered)] = ordered
        return digest

    alike: dict[tuple[int, Shape], tuple[Cut, dict[str, list[int]]]] = {}
    for index, (target, cut) in enumerate(zip(wanted.targets, cuts, strict=True)):
        if cut.splits:
            alike.setdefault((id(cut), target.stored.shape), (cut, {}))[1].setdefault(target.placed_as, []).append(
                index
            )
    splittings = [Splitting(listed(by_name), cut, shape) for (_, shape), (cut, by_name) in alike.items()]
    members = [[by_name[name] for name in sorted(by_name)] for _, by_name in alike.values()]
    stored, taken = _stored_and_taken(wanted, live)
    hint = _hint(wanted.missing[0], wanted.stored.catalog) if wanted.missing else ""
    if wanted.required:
        hint += f". {some(wanted.required)} would stay empty on the meta device: give it values, or pass ignore=..."
    missing = listed(set(wanted.missing))
    claims = Claims(source, listed(stored), listed(taken), missing, splittings, hint, bool(wanted.required))
    return claims, lists, members


def _stored_and_taken(wanted: Wanted, live: Live) -> tuple[list[str], set[str]]:
    """The first is alike on all ranks that leave something, and so travels once, which what each leaves would not."""
    stored, catalog = wanted.stored, wanted.stored.catalog
    keys = {names.top_key(node.name) for node in live.root.children.values()}
    if not live.entries.namer.is_identity:
        keys |= {names.top_key(held.name) for held in live.entries.tensors}

    def asked_for(entries: Iterable[str]) -> Iterator[str]:
        return (name for name in entries if name.partition("/")[0] in keys and not names.is_note(name))

    taken = wanted.taken | set(wanted.skipped)
    everything = [*catalog.tensors, *catalog.values]
    if not any(asked_for(filterfalse(wanted.taken.__contains__, everything))):
        return [], taken
    asked = list(asked_for(everything))
    twins = {twin for name in wanted.taken & catalog.tensors.keys() for twin in stored.names_of(catalog.tensors[name])}
    left = list(filterfalse((wanted.taken | twins).__contains__, asked))
    skipped = set(catalog.optional.intersection(left)).union(filter(wanted.ignored, left) if wanted.ignores else ())
    if left and catalog.format != native.FORMAT:
        skipped |= stale(left, live.modules)
    wanted.skipped += sorted(skipped)
    return asked, taken | twins | skipped


def judge(claims: Sequence[Claims], lists: dict[int, list[str]], strict: bool) -> list[Fit]:
    """The first rank's verdict. Pure."""
    sources = {c.source: None for c in claims if c.source}
    if len(sources) > 1:
        raise CheckpointError(f"the ranks were given different paths, or checkpoints: {some(sources, 2)}")

    def union(digests: set[int]) -> set[str]:
        return {name for digest in digests for name in lists[digest]}

    missing = sorted(union({c.missing for c in claims}))
    unexpected = sorted(union({c.stored for c in claims}) - union({c.taken for c in claims}))
    if (strict and (missing or unexpected)) or any(c.insists for c in claims):
        hint = next((c.hint for c in sorted(claims, key=lambda c: not c.insists) if c.hint), "")
        problems = [f"it lacks {some(missing)}{hint}"] if missing else []
        problems += [f"no rank takes its {some(unexpected)}"] if unexpected and strict else []
        remedy = " Pass ignore=[patterns] or strict=False to load the rest" if strict else ""
        raise MismatchError(f"the checkpoint does not fit the state: {'; and '.join(problems)}.{remedy}")
    fits = [Fit(missing, unexpected, []) for _ in claims]
    selector = Selector(lists)
    for kin in kin_of([[s.names for s in c.splittings] for c in claims], lists):
        by_shape: dict[Shape, list[tuple[int, int, Splitting]]] = {}
        for rank, index in kin.holders:
            splitting = claims[rank].splittings[index]
            by_shape.setdefault(splitting.stored, []).append((rank, index, splitting))
        chosen = {d: selector.select(d, kin.names) for d in {claims[r].splittings[i].names for r, i in kin.holders}}
        for shape, holders in by_shape.items():
            try:
                placed = place([splitting.cut for _, _, splitting in holders], shape)
            except CheckpointError as error:
                raise MismatchError(f"{kin.names[0]}, stored as {list(shape)}, cannot be loaded: {error}") from None
            for (rank, index, splitting), where in zip(holders, placed, strict=True):
                fits[rank].placed.append((index, chosen[splitting.names], where))
    return fits


def _hint(missing: str, catalog: Catalog) -> str:
    stored = [name for name in (*catalog.tensors, *catalog.values) if not names.is_note(name)]
    key, _, rest = missing.partition("/")
    keys = sorted({names.top_key(name) for name in stored})
    if key not in keys:
        moved = next((name for name in stored if rest and name.endswith("/" + rest)), None)
        if moved is not None:
            return f" (it has {moved}: pass that part of the state under {moved.removesuffix('/' + rest)!r})"
    close = nearest(missing, stored)
    parts = [f"its top-level keys are {some(keys, 10)}"] * (key not in keys)
    parts += [f"the nearest names are {', '.join(close)}"] * bool(close)
    return f" ({'; '.join(parts)})" if parts else ""


def _is_padding(stored: StoredTensor, cut: Cut, shape: Shape) -> bool:
    """Whether all that the stored tensor has beyond `shape` is the padding that the layout says there is."""
    sized = {split.dim for split in cut.splits if isinstance(split, Split) and split.size is not None}
    return (
        stored.padded
        and len(shape) == len(stored.shape)
        and all(a == b or (a < b and dim in sized) for dim, (a, b) in enumerate(zip(shape, stored.shape, strict=True)))
    )


def _other_shape(target: Target, shape: Shape, catalog: Catalog) -> MismatchError:
    close = nearest(target.name, [name for name, tensor in catalog.tensors.items() if tensor.shape == shape])
    close = close or nearest(target.name, [name for name in catalog.tensors if name != target.name])
    hint = ", ".join(f"{name} {list(catalog.tensors[name].shape)}" for name in close)
    remedy = "" if target.held.is_sharded else " If it is a shard, describe it with a Layout."
    remedy += " If it has grown or shrunk, pass resize=[patterns]."
    return MismatchError(
        f"{target.name} has the shape {list(target.stored.shape)} in the checkpoint, but {list(shape)} here.{remedy}"
        + (f" The nearest names are {hint}" if hint else "")
    )


def _check_twin(twin: Twin, placed: Placed) -> None:
    first, other = twin.stored
    boxes = (box for piece in placed.pieces for box in slabs(piece.box, _COMPARED_AT_ONCE))
    if other.shape != first.shape or not all(
        torch.equal(as_bytes(read_box(first, box)), as_bytes(read_box(other, box).to(first.dtype))) for box in boxes
    ):
        raise MismatchError(
            f"{' and '.join(twin.names)} are one tensor here, but differ in the checkpoint. Untie them, or leave one "
            "out with ignore=..."
        )
