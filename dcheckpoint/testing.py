"""A check that a training state resumes bit for bit, to run in a job of your own."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError, some
from dcheckpoint.loading import load
from dcheckpoint.memory import view_of
from dcheckpoint.ranks import Ranks
from dcheckpoint.saving import save
from dcheckpoint.sharding.layout import Layout
from dcheckpoint.state import values
from dcheckpoint.state.entries import Namer
from dcheckpoint.state.markers import Streams
from dcheckpoint.state.plain import is_stateful
from dcheckpoint.state.roles import Role
from dcheckpoint.state.walk import walk

__all__ = ["check_resume"]

_SAVED_STEP = 7  # a prime, so that the save falls inside a short cycle, such as that of gradient accumulation
_LAST_STEP = 20
_LOAD_OPTIONS = ("layout", "group", "timeout", "storage_options")

Digests = dict[str, bytes]
"""A digest of each entry that this rank holds, by its name."""


def check_resume(
    make_state: Callable[[], Any],
    train_step: Callable[[Any, int], object],
    *,
    folder: str | os.PathLike[str] | None = None,
    **save_options: Any,
) -> None:
    """Check that training goes on from a checkpoint exactly as it would have without one. Every rank calls this.

        check_resume(make_state, lambda state, step: train(state["model"], state["optimizer"], batches[step]))

    A state from `make_state()` trains with `train_step(state, step)` for steps 1 to 20, and is saved after step 7.
    A second one loads that checkpoint and repeats steps 8 to 20. The two are compared after the load and after each
    step, and a `CheckpointError` on all ranks names the first entry to differ. Training must be deterministic, and
    if it draws from the global random streams, the state needs a `dcheckpoint.RNG()` as a real job's does.

    `save_options` are those of `save`. The checkpoint is written below `folder`, which all ranks must see, and is
    removed again. By default that is the temporary folder, or the working directory for a job on several machines.
    The global random streams are left as they were.
    """
    ranks, layout = Ranks(save_options.get("group"), save_options.get("timeout")), save_options.get("layout")
    later_steps = range(_SAVED_STEP + 1, _LAST_STEP + 1)
    with _streams_kept(), _scratch_folder(ranks, folder) as path:
        original = make_state()
        for step in range(1, _SAVED_STEP + 1):
            train_step(original, step)
        save(original, path, **save_options)
        expected = {_SAVED_STEP: _digests(original, layout)}
        streams_at_save = _streams_digest()
        for step in later_steps:
            train_step(original, step)
            expected[step] = _digests(original, layout)
        draws = _streams_digest() != streams_at_save

        resumed = make_state()
        _fail_together(ranks, _shared_object(original, resumed, layout))
        load(resumed, path, **{name: save_options[name] for name in _LOAD_OPTIONS if name in save_options})
        lost_streams = draws and _streams_digest() != streams_at_save
        for step in expected:
            if step in later_steps:
                train_step(resumed, step)
            _fail_together(ranks, _difference(expected[step], _digests(resumed, layout), step, lost_streams))


@contextlib.contextmanager
def _streams_kept() -> Iterator[None]:
    before = Streams().state_dict()
    try:
        yield
    finally:
        Streams().load_state_dict(before)


def _streams_digest() -> bytes:
    return xxhash.xxh3_128_digest(values.encode(Streams().state_dict(), "the random streams"))


@contextlib.contextmanager
def _scratch_folder(ranks: Ranks, parent: str | os.PathLike[str] | None) -> Iterator[str]:
    """Make a new folder on the first rank, give its path on all, and remove it afterwards."""
    with contextlib.ExitStack() as cleanup:

        def make(hosts: list[str]) -> str:
            default = tempfile.gettempdir() if len(set(hosts)) == 1 else os.getcwd()
            within = os.path.abspath(parent or default)
            scratch = tempfile.TemporaryDirectory(prefix="check-resume-", dir=within, ignore_cleanup_errors=True)
            return cleanup.enter_context(scratch)

        with ranks.begin("check_resume") as operation:
            path = operation.agree(socket.gethostname(), make, (str, str), last=True)
        yield path


def _fail_together(ranks: Ranks, problem: str | None) -> None:
    """Raise the lowest rank's problem on every rank, if any has one."""

    def first(problems: list[str | None]) -> str | None:
        where = "On {}, " if ranks.size > 1 else ""
        return next((where.format(ranks.name([rank])) + text for rank, text in enumerate(problems) if text), None)

    with ranks.begin("check_resume") as operation:
        agreed = operation.agree(problem, first, (str | None, str | None), last=True)
    if agreed:
        raise CheckpointError(agreed)


def _shared_object(original: Any, resumed: Any, layout: Layout | None) -> str | None:
    """Describe an object that both states hold, which would bring its hidden state along. Frozen weights may be."""

    def trained_objects(state: Any) -> dict[int, tuple[str, Any]]:
        with _streams_kept():
            tensors = walk(state, Namer(layout)).entries.tensors
        found = {id(held.tensor): (held.name, held.tensor) for held in tensors if held.role is Role.PARAMETER}
        for key, item in state.items() if isinstance(state, Mapping) else ():
            if is_stateful(item) and not isinstance(item, torch.nn.Module):
                found[id(item)] = (str(key), item)
        return found | {id(state): ("state", state)}

    first, second = trained_objects(original), trained_objects(resumed)
    shared = [name for identity, (name, _) in second.items() if identity in first]
    return f"make_state gave the same {shared[0]} twice. It must build new objects at each call" if shared else None


def _digests(state: Any, layout: Layout | None) -> Digests:
    with _streams_kept():  # a `state_dict` may draw from them
        entries = walk(state, Namer(layout)).entries
    digests: Digests = {}

    def add(name: str, value: Any) -> None:
        if isinstance(value, dict) and value:  # so that the error names the key, and their order does not count
            for key, item in value.items():
                add(f"{name}/{names.escape(key)}", item)
        else:
            digests[name] = xxhash.xxh3_128_digest(digests.get(name, b"") + values.encode(value, name))

    for held in entries.tensors:
        dense = held.local.detach().cpu().resolve_conj().resolve_neg().contiguous()
        add(held.name, [dense.dtype, dense.shape, xxhash.xxh3_128_digest(view_of(dense))])
    for plain in entries.values:
        for name in plain.names:
            add(name, plain.value)
    return digests


def _difference(expected: Digests, found: Digests, step: int, lost_streams: bool) -> str | None:
    """Describe how the resumed state differs from the original after `step`, if it does."""
    differing = [name for name in expected | found if expected.get(name) != found.get(name)]
    if not differing:
        return None
    first, *others = differing
    also = f" (as do {some(others, 3)})" if others else ""
    if step == _SAVED_STEP:
        return f"{first} differs right after the load{also}. Its owner's load_state_dict must restore all that it saved"
    cause = (
        "Training draws from the global random streams, which the load did not restore: add dcheckpoint.RNG()"
        if lost_streams
        else "Some object keeps state outside its state_dict, or is not in the state, or training is not deterministic"
    )
    return f"{first} differs after step {step} of a run resumed from step {_SAVED_STEP}{also}. {cause}"
