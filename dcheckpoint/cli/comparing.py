"""`diff`: two checkpoints of any formats and layouts, compared in bounded memory."""

import argparse
import reprlib
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dcheckpoint import dtypes, names
from dcheckpoint.cli.output import counted, table
from dcheckpoint.errors import MismatchError
from dcheckpoint.exporting.selection import select, ties
from dcheckpoint.formats.catalog import Boxed, Catalog, StoredTensor, StoredValue
from dcheckpoint.memory import as_bytes
from dcheckpoint.progress import Progress, log
from dcheckpoint.reading import Request, read
from dcheckpoint.sharding.box import Box, slabs
from dcheckpoint.sizes import MIB

Report = dict[str, Any]

_SLAB_ELEMENTS = 1 * MIB
_BATCH_BYTES = 64 * MIB
_LINES = 40
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)  # an export makes dicts of these


@dataclass
class _Tally:
    """Over the elements of one tensor. NaN equals NaN."""

    differing: int = 0
    not_finite: int = 0
    """Those of `differing` where a side is NaN or infinite."""
    largest: float = 0.0


def comparison(a: Catalog, b: Catalog, key_a: str, key_b: str, atol: float | None) -> Report:
    """With `atol`, tensors may differ in dtype, and their elements by that much."""
    by_rank = a.world_size == b.world_size
    left, right = _entries(a, key_a, by_rank), _entries(b, key_b, by_rank)
    for full, published, catalog in ((left, right, b), (right, left, a)):
        if catalog.weights_only:
            _add_twins(full, published)
    shared = [name for name in left if name in right]
    pairs = {
        name: (left[name], right[name])
        for name in shared
        if isinstance(left[name], StoredTensor) and isinstance(right[name], StoredTensor)
        if left[name].shape == right[name].shape
    }
    tallies = _tallies(pairs, atol or 0.0)
    different = []
    for name in shared:
        one, other, tally = left[name], right[name], tallies.get(name)
        if tally is None:
            if not _equal(one, other):
                different.append(_finding(name, one, other))
        elif tally.differing or (one.dtype != other.dtype and atol is None):
            counts = {"elements": tally.differing, "not_finite": tally.not_finite, "largest_difference": tally.largest}
            different.append(_finding(name, one, other) | counts)
    different.sort(key=lambda row: (-row["not_finite"], -(row["largest_difference"] or 0)))
    worst = max(tallies, key=lambda name: tallies[name].largest, default=None)
    largest = 0.0 if worst is None else tallies[worst].largest
    only_a, only_b = [name for name in left if name not in right], [name for name in right if name not in left]
    return {
        "equal": not (different or only_a or only_b),
        "compared": len(shared),
        "largest_difference": largest,
        "largest_in": worst if largest else None,
        "different": different,
        "only_in_a": only_a,
        "only_in_b": only_b,
    }


def _entries(catalog: Catalog, key: str, by_rank: bool) -> dict[str, Any]:
    """Stored tensors and the leaves of values, by their names below `key`."""
    chosen = select(catalog, key) if key else catalog
    entries: dict[str, Any] = {}

    def add(name: str, entry: Any) -> None:
        if isinstance(entry, StoredValue):
            add(name, entry.read())
        elif isinstance(entry, _NAMESPACES):
            add(name, vars(entry))
        elif isinstance(entry, dict) and entry:  # formats cut a tree of values at different levels
            for level, item in entry.items():
                add(f"{name}/{names.escape(level)}", item)
        else:
            entries[name] = entry

    for name, entry in (*chosen.tensors.items(), *chosen.values.items()):
        if names.is_note(name) and not name.endswith(names.OPTIONS):
            continue
        below = name.removeprefix(key + "/") if key else name
        add(below, entry)
        versions = catalog.versions.get(name)
        if by_rank and versions and versions.of:
            for owner in sorted(set(versions.owners) - {-1})[1:]:
                if _is_whole(version := versions.of(owner)):
                    add(f"{below} (rank {owner})", version)
                else:
                    log.warning("rank %d's own part of %s is not compared", owner, name)
    return entries


def _is_whole(version: StoredTensor | StoredValue) -> bool:
    try:
        if isinstance(version, Boxed):
            version.extents(Box.whole(version.shape))
    except MismatchError:
        return False
    return True


def _add_twins(full: dict[str, Any], published: dict[str, Any]) -> None:
    """A published model leaves out all but one name of a tied tensor."""
    for group in ties({name: entry for name, entry in full.items() if isinstance(entry, StoredTensor)}):
        if kept := [name for name in group if name in published]:
            published.update({name: published[kept[0]] for name in group if name not in published})


def _tallies(pairs: dict[str, tuple[StoredTensor, StoredTensor]], atol: float) -> dict[str, _Tally]:
    tallies = {name: _Tally() for name in pairs}
    with Progress("diff", sum(a.nbytes + b.nbytes for a, b in pairs.values())) as progress:
        for batch in _batches(pairs):
            read([request for _, *both in batch for request in both])
            for name, a, b in batch:
                _count(tallies[name], a.into, b.into, atol)
                progress.add(a.into.nbytes + b.into.nbytes)
            batch.clear()
    return tallies


def _batches(pairs: dict[str, tuple[StoredTensor, StoredTensor]]) -> Iterator[list[tuple[str, Request, Request]]]:
    batch: list[tuple[str, Request, Request]] = []
    size = 0
    for name, pair in pairs.items():
        for box in slabs(Box.whole(pair[0].shape), _SLAB_ELEMENTS):
            a, b = (Request(tensor, box, torch.empty(box.shape, dtype=tensor.dtype)) for tensor in pair)
            batch.append((name, a, b))
            size += a.into.nbytes + b.into.nbytes
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    yield batch


def _count(tally: _Tally, a: torch.Tensor, b: torch.Tensor, atol: float) -> None:
    if not a.numel() or (a.dtype == b.dtype and np.array_equal(as_bytes(a).numpy(), as_bytes(b).numpy())):
        return
    x, y = _widened(a), _widened(b)
    gaps = (x - y).abs()
    if a.dtype == b.dtype and a.dtype in (torch.int64, torch.uint64):  # doubles may round two of these alike
        gaps = torch.maximum(gaps, (a.view(torch.int64) != b.view(torch.int64)).double())
    finite = x.isfinite() & y.isfinite()
    odd = int((~finite & (x != y) & ~(x.isnan() & y.isnan())).sum())
    gaps = gaps.where(finite, 0)
    tally.differing += int((gaps > atol).sum()) + odd
    tally.not_finite += odd
    tally.largest = max(tally.largest, float(gaps.max()))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float4_e2m1fn_x2:  # torch cannot convert these
        tensor = tensor.view(torch.uint8)
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(item, b[key]) for key, item in a.items())
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and _equal(_widened(a).numpy(), _widened(b).numpy())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan={a.dtype.kind, b.dtype.kind} <= {"f", "c"})
    if any(isinstance(side, StoredTensor | torch.Tensor | np.ndarray) for side in (a, b)):
        return False
    if isinstance(a, _NAMESPACES) or isinstance(b, _NAMESPACES):
        return _equal(*(vars(side) if isinstance(side, _NAMESPACES) else side for side in (a, b)))
    return bool(a == b or (a != a and b != b))


def _finding(name: str, a: Any, b: Any) -> Report:
    return {"name": name, "a": _brief(a), "b": _brief(b), "elements": None, "not_finite": 0, "largest_difference": None}


def _brief(entry: Any) -> str:
    if isinstance(entry, StoredTensor):
        return f"{dtypes.label(entry.dtype)} {list(entry.shape)}"
    return " ".join(reprlib.repr(entry).splitlines())[:60]


def comparison_lines(report: Report, everything: bool) -> Iterator[str]:
    sections = [
        [["differs", row["name"], _how(row)] for row in report["different"]],
        [["only in A", name, ""] for name in report["only_in_a"]],
        [["only in B", name, ""] for name in report["only_in_b"]],
    ]
    for rows in sections:
        shown: Sequence[list[str]] = rows if everything else rows[:_LINES]
        yield from table(shown)
        if len(shown) < len(rows):
            yield f"... and {len(rows) - len(shown):,} more (--all shows them)"
    counts = f"{report['compared']:,} compared"
    if not report["equal"]:
        counts += ", {:,} different, {:,} only in A, {:,} only in B".format(*map(len, sections))
    yield f"{'equal' if report['equal'] else 'not equal'}: {counts}"
    if report["largest_in"] is not None:
        yield f"largest difference: {report['largest_difference']:.6g} in {report['largest_in']}"


def _how(row: Report) -> str:
    parts = [f"{row['a']} in A, {row['b']} in B"] if row["a"] != row["b"] else []
    if row["largest_difference"]:
        parts.append(f"{counted(row['elements'], 'element')}, by up to {row['largest_difference']:.6g}")
    if row["not_finite"]:
        parts.append(f"{counted(row['not_finite'], 'element')} NaN or infinite")
    return "; ".join(parts)
