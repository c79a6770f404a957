"""Byte counts as people write and read them."""

import re

from dcheckpoint.errors import CheckpointError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def parse_size(size: int | str) -> int:
    """Bytes from a number or from text such as "2GB" or "512 MiB"."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size), re.IGNORECASE)
    if match:
        number, unit, binary = match.groups()
        power = "kmgt".index(unit.lower()) + 1 if unit else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise CheckpointError(f"{size!r} is not a size: give a positive number of bytes, or text such as '2GB'")


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
