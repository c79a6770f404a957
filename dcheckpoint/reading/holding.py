"""Keeping local files open during a load, so that their bytes stay readable if the checkpoint is deleted."""

import contextlib
import os
from collections.abc import Iterable

from dcheckpoint.errors import NotFoundError, StorageError
from dcheckpoint.formats.catalog import Catalog, DataFile
from dcheckpoint.storage import Reader

_MOST_HELD = 4096
_MOST_OPENED_AHEAD = 4096
"""By all ranks together. More would burden the metadata server of a shared file system."""


class OpenFiles:
    """Holds one descriptor for each file that it is given, using up to a quarter of those that are free."""

    def __init__(self) -> None:
        self._room = min(_free_descriptors() // 4, _MOST_HELD)
        self._held: dict[DataFile, Reader] = {}

    def hold_if_few(self, catalog: Catalog, ranks: int) -> None:
        """Hold every file of a checkpoint that has few, before it is known which of them this rank will read."""
        self.hold(catalog.files(min(self._room, _MOST_OPENED_AHEAD // ranks)))

    def hold(self, files: Iterable[DataFile]) -> None:
        for file in files:
            if file not in self._held and not file.store.remote and len(self._held) < self._room:
                with contextlib.suppress(NotFoundError, StorageError):  # the read that needs the file reports this
                    self._held[file] = file.store.open(file.name, shared=True)
                    file.held.append(self._held[file])

    def close(self) -> None:
        while self._held:
            file, reader = self._held.popitem()
            file.held.remove(reader)
            with contextlib.suppress(StorageError):  # nothing was written, so nothing is lost
                reader.close()


def _free_descriptors() -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    if limit < 0:  # there is none
        return 4 * _MOST_HELD
    try:
        return limit - len(os.listdir("/dev/fd"))
    except OSError:
        return limit
