"""Naming the patterns that match nothing on any rank.

A pattern may be meant for another rank's pipeline stage, so only all ranks together can tell. Each adds its `Usage`
to a message that it sends anyway. A further round is held only if some pattern matched nowhere.
"""

import contextlib
import difflib
import fnmatch
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import msgspec

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.progress import log
from dcheckpoint.ranks.operation import Operation
from dcheckpoint.sharding.kin import digest_of
from dcheckpoint.sharding.layout import Pattern

_LEVELS = re.compile(r"[./]")
_ALIKE = 0.75


class Usage(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The digests of two lists of one rank's patterns."""

    matched: int
    unmatched: int


def usage_of(patterns: Mapping[Pattern, bool], lists: dict[int, list[str]]) -> Usage:
    """Sum up whether each of this rank's patterns matched. The two lists are added to `lists`."""
    matched = sorted(str(pattern) for pattern, hit in patterns.items() if hit)
    unmatched = sorted(str(pattern) for pattern, hit in patterns.items() if not hit)
    usage = Usage(digest_of(matched), digest_of(unmatched))
    lists[usage.matched], lists[usage.unmatched] = matched, unmatched
    return usage


def unmatched_everywhere(usages: Sequence[Usage], lists: Mapping[int, Sequence[str]]) -> list[str]:
    unmatched = {pattern for digest in {usage.unmatched for usage in usages} for pattern in lists[digest]}
    return sorted(unmatched.difference(*(lists[digest] for digest in {usage.matched for usage in usages})))


def words_for(unmatched: Sequence[str]) -> str:
    return f"{some(unmatched)} match{'es' * (len(unmatched) == 1)} nothing on any rank"


@contextlib.contextmanager
def naming(unmatched: Sequence[str]) -> Iterator[None]:
    """Add the `unmatched` patterns to the text of an error that they may have caused."""
    try:
        yield
    except CheckpointError as error:
        if unmatched:
            error.args = (f"{error}. Note that {words_for(unmatched)}",)
        raise


def name_unmatched(
    operation: Operation,
    unmatched: Sequence[str],
    own: Iterable[Pattern],
    at_stake: Callable[[Pattern], str | None],
    error: type[CheckpointError],
) -> None:
    """Raise `error` on all ranks if a slip in one of the `unmatched` patterns could do harm, and otherwise warn.

    `at_stake` gives, for one of this rank's `own` patterns, an entry whose value or shape the slip could change.
    """
    if not unmatched:
        return
    nowhere = set(unmatched)
    harms = ((str(pattern), name) for pattern in own if str(pattern) in nowhere and (name := at_stake(pattern)))

    def refuse(reports: list[tuple[str, str] | None]) -> None:
        for pattern, name in filter(None, reports):
            raise error(
                f"{words_for([pattern])}, so an entry such as {name} may get the wrong values or shape. "
                "Correct the pattern, or leave it out"
            )

    operation.agree(next(harms, None), refuse, (tuple[str, str] | None, None))
    if operation.leads:
        log.warning(words_for(unmatched))
    warnings.warn(words_for(unmatched), RuntimeWarning, stacklevel=2)


def resembled(glob: str, names: Collection[str]) -> str | None:
    """Find a name that has all the words of `glob`, or nearly: what a misspelling or a forgotten prefix aimed at."""
    words = {name: set(_LEVELS.split(name)) for name in names}
    known = set().union(*words.values())
    wanted = [
        {*fnmatch.filter(known, word), *difflib.get_close_matches(word.strip("*"), known, cutoff=_ALIKE)}
        for word in _LEVELS.split(glob)
        if word
    ]
    return next((name for name in names if all(words[name] & alike for alike in wanted)), None)


def aimed_at(glob: str, names: Collection[str]) -> str | None:
    """Find a name that `glob` may be meant for: one that it resembles, or else one under its top-level key."""
    key = glob.partition("/")[0]
    below = (name for name in names if key.startswith("*") or fnmatch.fnmatchcase(name.partition("/")[0], key))
    return resembled(glob, names) or next(below, None)
