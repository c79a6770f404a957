"""`inspect`: what a checkpoint holds. No tensor bytes are read."""

import contextlib
import math
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dcheckpoint import dtypes, names
from dcheckpoint.cli.output import table
from dcheckpoint.errors import CheckpointError
from dcheckpoint.exporting.selection import OPTIMIZER_STATE, holders, select
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.sizes import format_size
from dcheckpoint.state.roles import Role
from dcheckpoint.weights.checkpoint import Checkpoint

Report = dict[str, Any]

_LINES_PER_KEY = 60
_NUMBER = re.compile(r"(?<![^./])([0-9]{1,9})(?![^./])")


def inspection(
    checkpoint: Checkpoint, key: str | None, dtype: torch.dtype | None, tp: int, match: Iterable[str]
) -> Report:
    catalog, quantization = checkpoint.catalog, checkpoint.quantization
    if key is None:
        has_model = any(name.startswith("model/") for name in catalog.tensors)
        key = "model" if has_model else next(iter(holders(catalog)), "")
    plain = catalog
    if quantization is not None:
        # A scheme that cannot be dequantized is still worth looking at.
        with contextlib.suppress(*([] if dtype else [CheckpointError])):
            plain = checkpoint.dequantized(dtype).catalog
    sizes: dict[str, int] = {}
    first_names: dict[int, str] = {}
    tensors = []
    wanted = names.matcher(list(match) or "*")
    for name in sorted(catalog.tensors, key=_natural):
        tensor = catalog.tensors[name]
        first, top = first_names.setdefault(id(tensor), name), names.top_key(name)
        sizes[top] = sizes.get(top, 0) + tensor.nbytes * (first == name)
        if wanted(name):
            tensors.append(
                {"name": name, "shape": list(tensor.shape), "dtype": dtypes.label(tensor.dtype), "bytes": tensor.nbytes}
                | {"tied_to": None if first == name else first, "per_rank": _is_per_rank(catalog, name)}
            )
    values = [
        {"name": name, "value": _brief(catalog, name), "per_rank": _is_per_rank(catalog, name)}
        for name in sorted((name for name in catalog.values if not names.is_note(name) and wanted(name)), key=_natural)
    ]
    parameters = [t for t in _weights(plain, key) if t.role is not Role.BUFFER and t.dtype.is_floating_point]
    return {
        "path": catalog.url,
        "format": catalog.file_format,
        "layout": catalog.saved_layout or None,
        "world_size": catalog.world_size,
        "quantization": None if quantization is None else _settings(quantization),
        "key": key,
        "parameters": sum(math.prod(tensor.shape) for tensor in parameters),
        "bytes": sum(sizes.values()),
        "bytes_by_key": sizes,
        "memory": {
            "dtype": dtype and dtypes.label(dtype),
            "tp": tp,
            "bytes_per_rank": _memory(_weights(plain if dtype else catalog, key), dtype, tp),
        },
        "tensors": tensors,
        "values": values,
    }


def _settings(quantization: object) -> Report:
    return {name: getattr(quantization, name) for name in ("method", "bits", "group_size", "version")}


def _natural(name: str) -> str:
    """Sorts layer 2 before layer 10."""
    return _NUMBER.sub(lambda number: number[0].zfill(9), name)


def _is_per_rank(catalog: Catalog, name: str) -> bool:
    return name in catalog.versions and catalog.versions[name].of is not None


def _brief(catalog: Catalog, name: str) -> str:
    stored = catalog.values[name]
    return " ".join(reprlib.repr(stored.read()).splitlines())[:100] if stored.small else "(large)"


def _weights(catalog: Catalog, key: str) -> list[StoredTensor]:
    tensors = select(catalog, key).tensors.values() if key or catalog.tensors else ()
    return list({id(tensor): tensor for tensor in tensors if tensor.role not in OPTIMIZER_STATE}.values())


def _memory(weights: list[StoredTensor], dtype: torch.dtype | None, tp: int) -> int:
    """Matrices are split over the ranks. Each rank holds the norms, biases and buffers whole."""
    total = 0
    for tensor in weights:
        parts = tp if len(tensor.shape) > 1 and tensor.role is not Role.BUFFER else 1
        width = (dtype if dtype and tensor.dtype.is_floating_point else tensor.dtype).itemsize
        total += -(-math.prod(tensor.shape) // parts) * width
    return total


def inspection_lines(report: Report, everything: bool) -> Iterator[str]:
    by_key: dict[str, list[list[str]]] = {}
    for row in report["tensors"] + report["values"]:
        top, _, rest = row["name"].partition("/")
        note = ", ".join(
            filter(None, [row.get("tied_to") and f"tied to {row['tied_to']}", row["per_rank"] and "differs by rank"])
        )
        cells = [str(row["shape"]), row["dtype"], note] if "shape" in row else [f"= {row['value']}", "", note]
        by_key.setdefault(top, []).append([rest, *cells])
    tops = list(by_key) if everything else list(by_key)[:_LINES_PER_KEY]
    for top in tops:
        rows = by_key[top]
        if len(rows) == 1 and not rows[0][0]:
            yield "  ".join(filter(None, [top, *rows[0][1:]]))
            continue
        size = report["bytes_by_key"].get(top)
        yield f"{top}/" + (f"  {format_size(size)}" if size else "")
        if not everything and len(rows) > _LINES_PER_KEY:
            rows = _folded(rows)
        shown = rows if everything else rows[:_LINES_PER_KEY]
        yield from (f"  {line}" for line in table(shown))
        if len(shown) < len(rows):
            yield f"  ... and {len(rows) - len(shown):,} more lines (--all shows them, --match picks some)"
    if len(tops) < len(by_key):
        yield f"... and {len(by_key) - len(tops):,} more keys (--all shows them, --match picks some)"
    memory, quantization = report["memory"], report["quantization"] or {}
    split = f" on each of {memory['tp']} tensor-parallel ranks" if memory["tp"] > 1 else ""
    facts = {
        "path": report["path"],
        "format": report["format"],
        "saved by": report["layout"],
        "quantization": ", ".join(f"{name} {value}" for name, value in quantization.items() if value is not None),
        "size": f"{format_size(report['bytes'])} of tensors",
        "parameters": f"{report['parameters']:,}" + (f" under {report['key']}" if report["key"] else ""),
        "memory": f"{format_size(memory['bytes_per_rank'])} for the weights as {memory['dtype'] or 'stored'}{split}",
    }
    yield ""
    yield from table([[name, fact] for name, fact in facts.items() if fact])


def _folded(rows: list[list[str]]) -> list[list[str]]:
    """One row for those that are alike but for the numbers in their names."""
    groups: dict[tuple[tuple[str, ...], ...], list[list[str]]] = {}
    for name, *cells in rows:
        pieces = _NUMBER.split(name)
        groups.setdefault((tuple(pieces[::2]), tuple(cells)), []).append(pieces[1::2])
    folded = []
    for (words, (shape, dtype, note)), members in groups.items():
        spans = [_span(sorted(set(numbers), key=int)) for numbers in zip(*members, strict=True)]
        name = "".join(word + span for word, span in zip(words, [*spans, ""], strict=True))
        folded.append([name, shape, dtype, f"x{len(members):,} {note}" if len(members) > 1 else note])
    return folded


def _span(numbers: list[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    if int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return "{" + ",".join(numbers if len(numbers) < 5 else [*numbers[:2], "...", numbers[-1]]) + "}"
