"""Agreement between ranks, through the c10d store.

An operation is a fixed series of rounds. In each, every rank sends one message to the group's first
rank, which decides and sends each a reply. No collective runs on the process group, so an operation
may go on in a background thread while the group trains, and needs no particular backend.
"""

from dcheckpoint.ranks.group import Ranks
from dcheckpoint.ranks.operation import Operation

__all__ = ["Operation", "Ranks"]
