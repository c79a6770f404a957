"""Where the manager takes part in a save."""

from typing import Any

from dcheckpoint.formats.manifest import File, Manifest
from dcheckpoint.storage import Store


class SaveHooks:
    """All of these run after the snapshot, in the saving thread. An error in one fails the save on all ranks."""

    looks_for_nan = False
    """Whether to check the weights as they are written, and name those with NaN in the manifest's notes."""

    def notes(self) -> dict[str, Any]:
        """On the first rank: JSON for the manifest's `notes`."""
        return {}

    def before_write(self, store: Store) -> None:
        """On the first rank, before any rank writes and before the check for an existing checkpoint."""

    def may_reuse(self, file: File) -> bool:
        """Whether `reuse` should be offered this file, whose `hash` is still empty. That costs a pass over it."""
        return False

    def reuse(self, store: Store, file: File, name: str) -> bool:
        """Give `name` the content that `file.hash` names and return True, or leave it to be written."""
        return False

    def make_room(self) -> bool:
        """On the first rank, when the disk is full: free some of it and return True, to have the save written again."""
        return False

    def before_commit(self, manifest: Manifest) -> None:
        """On the first rank, when all data is durable. An error here means that nothing is committed."""

    def after_commit(self, manifest: Manifest) -> None:
        """On the first rank, before the others hear of the commit. After an error here the files stay."""
