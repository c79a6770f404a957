"""Giving a new step the unchanged files of an earlier one.

The first rank picks, for each file that is likely unchanged, the one earlier copy that may be used,
and leaves each rank its offers in the store. A rank takes an offer if the content's hash is the same.
"""

import msgspec

from dcheckpoint.errors import StorageError
from dcheckpoint.formats.manifest import File, Manifest
from dcheckpoint.manager import sharing
from dcheckpoint.manager.journal import Step
from dcheckpoint.progress import log
from dcheckpoint.ranks import Ranks
from dcheckpoint.storage import Store


class Offer(msgspec.Struct, frozen=True, array_like=True):
    file: File
    folder: str
    name: str


class Donors:
    """The files of the latest few steps, as the first rank knows them."""

    def __init__(self, root: Store) -> None:
        self._root = root
        self._files: dict[Step, sharing.Files] = {}

    def add(self, step: Step, manifest: Manifest) -> None:
        self._files[step] = sharing.index(manifest)

    def offers(self, candidates: list[Step], neighbour: Step | None) -> list[Offer]:
        """From `candidates`, newest first. No offer is a file that `neighbour` holds."""
        root = self._root
        known = {*candidates, *list(self._files)[-2:], *([neighbour] if neighbour else [])}
        self._files = files = {
            step: self._files[step] if step in self._files else sharing.files_of(root.child(step.folder))
            for step in sorted(known, key=lambda step: step.order)
        }

        def inode(step: Step | None, key: str) -> int | None:
            found = files[step].get(key) if step else None
            return sharing.inode(root.child(step.folder), found[1]) if step and found else None

        offers = []
        for key, (file, _) in (files[candidates[0]] if candidates else {}).items():
            # To look costs a pass over the file, so one that changed last time is not looked at.
            if file.kind == "frozen" or sum(key in held for held in files.values()) > 1:
                taken = inode(neighbour, key)
                usable = (s for s in candidates if key in files[s] and (taken is None or inode(s, key) != taken))
                if donor := next(usable, None):
                    offers.append(Offer(file, donor.folder, files[donor][key][1]))
        return offers


class Offers:
    """One rank's side of passing offers on. It holds at most one key of the store."""

    def __init__(self, ranks: Ranks, job: str, root: Store) -> None:
        self._ranks, self._job, self._root = ranks, job, root
        self._step: Step | None = None
        self._own: dict[tuple[str, int], Offer] = {}

    def post(self, step: Step, offers: list[Offer]) -> None:
        by_rank: dict[int, list[Offer]] = {}
        for offer in offers:
            by_rank.setdefault(offer.file.rank, []).append(offer)
        self._keep(step, by_rank.pop(0, []))
        for rank, own in by_rank.items():
            if rank < self._ranks.size:
                self._ranks.store.set(self._key(rank), msgspec.json.encode((step.folder, own)).decode())

    def find(self, step: Step, file: File) -> Offer | None:
        if step != self._step:
            key = self._key(self._ranks.rank)
            folder, offers = "", list[Offer]()
            if self._ranks.size > 1 and self._ranks.store.check([key]):
                folder, offers = msgspec.json.decode(self._ranks.store.get(key), type=tuple[str, list[Offer]])
            self._keep(step, offers if folder == step.folder else [])
        offer = self._own.get((file.kind, file.part))
        return offer if offer and offer.file.size == file.size else None

    def take(self, step: Step, store: Store, file: File, name: str) -> bool:
        offer = self.find(step, file)
        if offer is None or offer.file.hash != file.hash:
            return False
        donor = self._root.child(offer.folder)
        try:
            if not store.link(donor, offer.name, name):
                return False
            if sharing.is_sound(store, file, name):
                return True
            log.warning("%s is damaged, so step %d gets a new copy of it", donor.where(offer.name), step.step)
        except StorageError as error:
            log.warning("%s cannot be reused, so it is written again: %s", donor.where(offer.name), error)
        return False

    def forget(self) -> None:
        if self._ranks.size > 1:
            self._ranks.store.delete_key(self._key(self._ranks.rank))

    def _keep(self, step: Step, offers: list[Offer]) -> None:
        self._own = {(offer.file.kind, offer.file.part): offer for offer in offers}
        self._step = step

    def _key(self, rank: int) -> str:
        return f"offers/{self._job}/{rank}"
