"""What a command prints. Text from a checkpoint stays text: it cannot steer the terminal or forge a line."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import click


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def show(report: dict[str, Any], lines: Iterable[str], as_json: bool) -> None:
    """Print `report` as JSON, or else `lines`."""
    if as_json:
        click.echo(json.dumps(_finite(report)))
    else:
        click.echo("\n".join(map(printable, lines)))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Aligned columns, those in `right` to the right. One very long cell does not widen its column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(80, max(map(len, column))) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
