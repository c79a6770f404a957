"""Long lists of names in short: numbered layers and experts as patterns."""

import itertools
import math
import re
from collections.abc import Iterable

Pattern = list[list[str]]
"""Stands for every name that joins one text from each of its lists."""

_NUMBER = re.compile(r"([0-9]+)")
_MOST_NUMBERS = 16


def factor(names: Iterable[str]) -> tuple[list[str], list[Pattern]]:
    """Distinct `names` as those that fit no pattern, and patterns for the others."""
    numbered: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for name in names:
        parts = _NUMBER.split(name, _MOST_NUMBERS)
        numbered.setdefault(tuple(parts[::2]), []).append(tuple(parts[1::2]))
    single, patterns = [], []
    for (first, *texts), numbers in numbered.items():
        for product in _products(numbers):
            pattern = [[first], *(part for pair in zip(product, texts, strict=True) for part in (pair[0], [pair[1]]))]
            if extent(pattern)[0] > 1:
                patterns.append(pattern)
            else:
                single += expand(pattern)
    return single, patterns


def _products(rows: list[tuple[str, ...]]) -> list[Pattern]:
    """Distinct rows of one length as products that do not overlap."""
    if not rows[0]:
        return [[]]
    tails: dict[str, list[tuple[str, ...]]] = {}
    for row in rows:
        tails.setdefault(row[0], []).append(row[1:])
    heads: dict[tuple[tuple[str, ...], ...], list[str]] = {}
    for head, rest in tails.items():
        heads.setdefault(tuple(rest), []).append(head)
    return [[alike, *product] for rest, alike in heads.items() for product in _products(list(rest))]


def expand(pattern: Pattern) -> list[str]:
    return list(map("".join, itertools.product(*pattern)))


def extent(pattern: Pattern) -> tuple[int, int]:
    """How many names the pattern stands for, and at most how many characters they have in all."""
    count = math.prod(map(len, pattern))
    return count, count * sum(max(map(len, part), default=0) for part in pattern)
