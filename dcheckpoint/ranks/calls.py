"""Keeping ranks in step after some gave up on an operation that another had not come to.

That rank is either late, and has to drop out of the call that the others have left, or it skipped the
call and has to join their next. Ranks number their calls, so the first rank sees when one is behind. It
is late if it makes another call than they do. If the calls look alike, as two saves to one path do, it is
late if its call is on record as abandoned and it has run no collective that they had not run by then.
"""

import secrets

import msgspec
import torch.distributed as dist

from dcheckpoint import torch_private
from dcheckpoint.ranks.connection import TimedStore


class Call(msgspec.Struct, frozen=True, array_like=True):
    """One rank's call of an operation."""

    label: str = ""
    number: int = 0
    job: str = ""
    """Tells this job's records from those of earlier attempts. Empty until the ranks have met once."""
    collectives: int = 0
    """How many the group had run before the call."""
    caught_up: bool = False
    """Whether the rank has just dropped out of the last call on record, and so is not late for this one."""
    meetings: int = 0
    """How many operations had got past their first round before the call."""


class _Record(msgspec.Struct, array_like=True):
    call: Call
    reason: str


class Calls:
    """Numbers the calls that this process makes on one channel."""

    def __init__(self) -> None:
        self.number, self._job, self._caught_up = 0, "", False
        self.meetings = 0

    def begin(self, label: str, group: dist.ProcessGroup | None) -> Call:
        self.number += 1
        caught_up, self._caught_up = self._caught_up, False
        return Call(label, self.number, self._job, torch_private.collectives_run(group), caught_up, self.meetings)

    def common(self, calls: list[Call]) -> Call:
        """On the first rank, when all have come: where they go on counting from."""
        number, job = max(call.number for call in calls), self._job or secrets.token_hex(6)
        return Call(number=number, job=job, meetings=self.meetings)

    def go_on_from(self, common: Call) -> None:
        self.number, self._job, self.meetings = common.number, common.job, common.meetings

    def drop_out(self, store: TimedStore, call: Call) -> None:
        """Note that `call` came too late. A rank that in truth skipped a call must not be late for ever."""
        self._caught_up = not store.check([_key(call.job, call.number + 1)])


def abandon(store: TimedStore, call: Call, reason: str) -> None:
    """Put on record that this rank has left `call` before all had come."""
    store.set(_key(call.job, call.number), msgspec.msgpack.encode(_Record(call, reason)))


def why_abandoned(store: TimedStore, call: Call) -> str:
    """The reason that a rank gave for leaving this same call, or ""."""
    if call.caught_up or not (found := store.peek(_key(call.job, call.number))):
        return ""
    record = msgspec.msgpack.decode(found, type=_Record)
    return record.reason if (record.call.label, record.call.collectives) == (call.label, call.collectives) else ""


def is_late(store: TimedStore, call: Call, other: Call) -> bool:
    """Whether `call` is one that the rank which makes `other` has left behind."""
    return call.number < other.number and (call.label != other.label or bool(why_abandoned(store, call)))


def _key(job: str, number: int) -> str:
    return f"abandoned/{job}/{number}"
