"""Entry names: tree levels joined with `/`.

A `%` inside a key is always escaped, so a level that starts with a bare `%` can never be a user's.
Such levels hold the library's own notes, and stay out of listings and reports.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable

OPTIONS = "/%options"
"""`OPTIMIZER/PARAMETER/%options`: the options of the parameter's group, for every parameter."""

SCHEDULE = "/%schedule"
"""`SCHEDULER/PARAMETER/%schedule`: the parameter's items of the scheduler's per-group lists."""

KIND = "/%kind"
"""`NAME/%kind`: what holds the entries below NAME, unless that is a dict with text keys or a module."""

BOXES = "/%boxes"
"""`NAME/%boxes`: the boxes of the sharded tensor that the plain tensor NAME was computed from."""

PER_RANK = "/%per_rank"
"""`NAME/%per_rank`: what is at and below NAME was saved through `PerRank`."""

SUBCLASS = "/%subclass"
"""`NAME/%subclass`: words for the tensor subclass whose inner tensors lie below NAME."""

FAMILY = "/%family"
"""`OPTIMIZER/%family/CLASS`: one of the optimizers there derives from this class of torch's, or from none."""

RECIPE = "/%recipe"
"""`NAME/%recipe`: what a load needs to make the subclass NAME anew, if that is an optimizer's state."""

MASTER = "master"
"""The optimizer state that holds a parameter's master weights."""

_NOTE = re.compile(r"/%(?!25|2F)")


def escape(key: object) -> str:
    return str(key).replace("%", "%25").replace("/", "%2F")


def unescape(level: str) -> str:
    return level.replace("%2F", "/").replace("%25", "%")


def is_note(name: str) -> bool:
    return "/%" in name and _NOTE.search(name) is not None


def top_key(name: str) -> str:
    return name.partition("/")[0]


def matcher(patterns: str | Iterable[str]) -> Callable[[str], bool]:
    """A test for names that match any of the globs, or lie below a name that does."""
    globs = [patterns] if isinstance(patterns, str) else list(patterns)
    if not globs:
        return lambda name: False
    match = re.compile("|".join(fnmatch.translate(g + below) for g in globs for below in ("", "/*"))).match
    return lambda name: match(name) is not None


class Globs:
    """Tests names as `matcher` does, and remembers which of the globs have matched none so far."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = list(patterns)
        self._matches = matcher(self.patterns)
        self.unmatched = {pattern: matcher(pattern) for pattern in self.patterns}

    def __call__(self, name: str) -> bool:
        if not self._matches(name):
            return False
        self.unmatched = {pattern: matches for pattern, matches in self.unmatched.items() if not matches(name)}
        return True
