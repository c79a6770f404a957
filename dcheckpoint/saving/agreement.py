"""The rounds in which ranks settle who writes which tensors. A repeated save needs only the first."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Literal

import msgspec
import torch

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.progress import log
from dcheckpoint.ranks import Operation
from dcheckpoint.ranks.unmatched import Usage, name_unmatched, naming, unmatched_everywhere, usage_of
from dcheckpoint.saving import plan as planning
from dcheckpoint.saving.describe import Described, Signature, Source, describe, plan_files, sources_of
from dcheckpoint.saving.digests import digests
from dcheckpoint.saving.files import FilePlan
from dcheckpoint.saving.plan import Description, Differences, Plan, Share, Survey
from dcheckpoint.saving.slips import at_stake, warn_of_dropped
from dcheckpoint.state.tensors import Held


class _Verdict(msgspec.Struct, array_like=True):
    """What a rank does next: describe itself, hash `shares` tensor by tensor, write `shares`, or write as before."""

    then: Literal["describe", "look", "write", "keep"]
    shares: list[Share] = []
    diverged: str = ""


class _Duties(msgspec.Struct, array_like=True):
    """What a rank hashes at each save, where it has padding, and the patterns that matched on no rank."""

    checks: list[Share]
    padding: list[Share]
    unmatched: list[str]


class Agreement:
    """Remembers the last plan for as long as every rank's signature stays the same."""

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._signature: Signature | None = None
        self._described: Described
        self._checks: list[list[Source]] = []
        self._padding: list[Source] = []
        self._files: list[FilePlan] = []
        self._diverged = ""
        # On the first rank only:
        self._survey: Survey
        self._suspects: list[int] = []
        self._differing: Differences | None = None
        self.plan: Plan

    def settle(
        self, operation: Operation, tensors: Sequence[Held], locals_: Sequence[torch.Tensor], signature: Signature
    ) -> list[FilePlan]:
        """This rank's files. `locals_` stand in for the tensors' own."""
        unchanged, self._signature = signature == self._signature, None
        verdict = self._report(operation, locals_ if unchanged else None)
        if verdict.then == "describe":
            self._describe(operation, tensors, signature)
            verdict = self._report(operation, locals_)
        if verdict.then == "look":
            groups = [sources_of(self._described, share) for share in verdict.shares]
            found = iter(digests(locals_, [[source] for group in groups for source in group], on_host=True))
            each = [[next(found) for _ in group] for group in groups]
            verdict = operation.ask(each, self._tell_apart, (list[list[int]], _Verdict))
        if verdict.then == "write":
            self._files = plan_files(self._described, verdict.shares, tensors, operation.ranks.rank, self._cap)
            self._diverged = verdict.diverged
        self._signature = signature
        self._padding = warn_of_dropped(self._padding, tensors, locals_)
        if self._diverged:
            text = (
                f"parameters differ between ranks: {self._diverged}. Every version is saved, but a plain load will "
                "refuse them. Describe sharded tensors with a Layout, or pass the module as PerRank(module)"
            )
            if operation.leads:
                log.warning(text)
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return self._files

    def _describe(self, operation: Operation, tensors: Sequence[Held], signature: Signature) -> None:
        self._described = described = describe(tensors, signature.ties)
        patterns, lists = signature.layout.usage(), dict(described.lists)
        message = (described.description, usage_of(patterns, lists))
        types = (tuple[Description, Usage], list[str], _Duties)
        duties = operation.ask_pooled(message, lists, self._make_survey, types)
        name_unmatched(
            operation, duties.unmatched, patterns, partial(at_stake, signature.layout, tensors), CheckpointError
        )
        self._checks = [sources_of(described, share) for share in duties.checks]
        self._padding = [source for share in duties.padding for source in sources_of(described, share)]

    def _report(self, operation: Operation, locals_: Sequence[torch.Tensor] | None) -> _Verdict:
        found = None if locals_ is None else digests(locals_, self._checks)
        return operation.ask(found, self._compare, (list[int] | None, _Verdict))

    def _make_survey(self, messages: list[tuple[Description, Usage]], lists: dict[int, list[str]]) -> list[_Duties]:
        unmatched = unmatched_everywhere([usage for _, usage in messages], lists)
        with naming(unmatched):
            self._survey = survey = planning.survey([description for description, _ in messages], lists)
        self._differing = None
        return [_Duties(*own, unmatched) for own in zip(survey.checks, survey.padding, strict=True)]

    def _compare(self, reports: list[list[int] | None]) -> list[_Verdict]:
        found = [report for report in reports if report is not None]
        if len(found) < len(reports):
            return [_Verdict("describe")] * len(reports)
        self._suspects = planning.suspects(self._survey, found)
        if self._suspects:
            return [_Verdict("look", shares) for shares in planning.second_look(self._survey, self._suspects)]
        return self._assign({})

    def _tell_apart(self, reports: list[list[list[int]]]) -> list[_Verdict]:
        return self._assign(planning.differences(self._survey, self._suspects, reports))

    def _assign(self, differing: Differences) -> list[_Verdict]:
        if differing == self._differing:
            return [_Verdict("keep")] * len(self.plan.shares)
        self.plan, self._differing = planning.assign(self._survey, differing), differing
        diverged = some(self.plan.diverged, 3)
        return [_Verdict("write", shares, diverged) for shares in self.plan.shares]
