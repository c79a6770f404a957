"""Loading one state from the first of several checkpoints that is sound."""

from typing import Any

from dcheckpoint.loading.loader import LoadReport, load
from dcheckpoint.storage import Store


class Attempts:
    """Loads of one state, each tried after the one before it failed. `options` are those of `load`."""

    def __init__(self, state: Any, **options: Any) -> None:
        self._state = state
        self._options = options

    def load(self, store: Store, last: bool = False) -> LoadReport:
        """Load the checkpoint in `store`. Every rank makes the same calls.

        After a `DamagedError` or `NotFoundError`, call this again with another store. `last` says that no
        other attempt will follow.
        """
        return load(self._state, store, **self._options)
