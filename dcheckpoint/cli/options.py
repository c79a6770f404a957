"""The options whose text has a syntax of its own."""

import json
from typing import Any

import click

from dcheckpoint.manager.policy import Best


def parse_storage_option(given: str) -> tuple[str, Any]:
    # The text may hold a secret, so no message repeats it.
    name, equals, value = given.partition("=")
    if not name or not equals:
        raise click.BadParameter("write KEY=VALUE")
    if value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    try:
        return name, json.loads(value) if value.startswith("{") else value
    except (ValueError, RecursionError):
        raise click.BadParameter(f"the value of {name} starts like JSON, and is not") from None


def parse_splits(given: tuple[str, ...]) -> dict[str, int | None] | None:
    pairs = [text.rpartition("=")[::2] for text in given]
    if not all(pattern and (dim.isdecimal() or dim == "none") for pattern, dim in pairs):
        raise click.BadParameter("write PATTERN=DIM, such as '*.qkv.weight=0'")
    return {pattern: None if dim == "none" else int(dim) for pattern, dim in pairs} or None


def parse_best(given: str | None) -> Best | None:
    if given is None:
        return None
    front, _, last = given.rpartition(":")
    rule, count = (front, int(last)) if last.isdecimal() else (given, 1)
    metric, _, mode = rule.rpartition(":")
    if not metric or mode not in ("min", "max") or not count:
        raise click.BadParameter("write METRIC:min or METRIC:max, and perhaps a count, such as loss:min:3")
    return Best(metric, mode, count)
