"""Saving a `Trainable`: the frozen parameters to keep after all, and the fingerprint of the others."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.saving.values import Encoded
from dcheckpoint.sharding.kin import digest_of
from dcheckpoint.state import samples, values
from dcheckpoint.state.frozen import BASE, History
from dcheckpoint.state.roles import Role
from dcheckpoint.state.walk import Live


class Adapter(NamedTuple):
    """A `Trainable` on one rank."""

    name: str
    has_parameters: bool
    base: list[tuple[str, samples.Sample]]


class Report(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An `Adapter` as the first rank hears of it. `base` is the digest of its lines of the fingerprint."""

    name: str
    has_parameters: bool
    base: int


def complete_adapters(live: Live) -> list[Adapter]:
    """Add to the entries each frozen parameter that its base would not give back, and sample the rest."""
    adapters = []
    for node in live.modules:
        if (frozen := node.frozen) is not None:
            kept, untrained, base = frozen.divide(live.entries.cuts)
            if merged := [key for key in (*kept, *untrained) if key in frozen.peft.merged and not key.endswith("bias")]:
                raise CheckpointError(
                    f"{node.name} has an adapter merged into {some(merged)}, which must be saved because the base "
                    "would not give it back. A load would apply the adapter twice, so call unmerge_adapter() first"
                )
            History(node.members[""]).trained.update(frozen.trainable, kept)
            for key in kept:
                frozen.tensors[key].role = Role.PARAMETER
            for key in (*kept, *untrained):
                live.entries.add(frozen.tensors[key])
            named = [(frozen.tensors[key].name, sample) for key, sample in base.items()]
            adapters.append(Adapter(node.name, bool(frozen.trainable or kept), named))
    return adapters


def reports_of(adapters: Sequence[Adapter]) -> tuple[list[Report], dict[int, list[str]]]:
    """This rank's reports, and the lines that they name."""
    reports, lists = [], {}
    for adapter in adapters:
        lines = samples.as_lines(adapter.base)
        lists[digest := digest_of(lines)] = lines
        reports.append(Report(adapter.name, adapter.has_parameters, digest))
    return reports, lists


def refuse_empty(reports: Sequence[Report]) -> None:
    """A pipeline stage may have nothing to train, so only all ranks together show that a `Trainable` saves nothing."""
    if empty := {report.name for report in reports} - {report.name for report in reports if report.has_parameters}:
        raise CheckpointError(
            f"{min(empty)} has no parameter that needs a gradient or is known to be trained, so Trainable would save "
            "none of it. Save while its adapter is unfrozen, or pass the module itself"
        )


def fingerprints(reports: Sequence[Report], lists: Mapping[int, Sequence[str]]) -> list[Encoded]:
    """Join the reports of all ranks into one note for each `Trainable`."""
    digests: dict[str, dict[int, None]] = {}
    for report in reports:
        digests.setdefault(report.name, {})[report.base] = None
    whole = {name: samples.joined(line for key in keys for line in lists[key]) for name, keys in digests.items()}
    return [Encoded([name + BASE], values.encode(base, name), False) for name, base in whole.items() if base]
