"""What every view that makes new tensors from stored ones has to do."""

import dataclasses
from collections.abc import Iterable, Mapping

from dcheckpoint.errors import MismatchError, some
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.native import Drifted


def is_disputed(catalog: Catalog, name: str) -> bool:
    """Whether the saving ranks held versions of an entry of which none can stand for the others."""
    versions = catalog.versions.get(name)
    return versions is not None and versions.of is not None and not isinstance(versions, Drifted)


def require_agreed(catalog: Catalog, used: Iterable[str]) -> None:
    """A tensor made from one that differed between the saving ranks would hide that it did."""
    if differed := sorted(name for name in used if is_disputed(catalog, name)):
        raise MismatchError(
            f"{some(differed)} differed between the ranks that saved {catalog.url}, so no one tensor can be "
            "made from them. If they are shards, save them with a Layout that says so"
        )


def with_tensors(catalog: Catalog, tensors: dict[str, StoredTensor], optional: frozenset[str] | None = None) -> Catalog:
    changed = {name for name in catalog.versions if tensors.get(name) is not catalog.tensors.get(name)}
    require_agreed(catalog, changed)
    return dataclasses.replace(
        catalog,
        tensors=tensors,
        versions={name: held for name, held in catalog.versions.items() if name not in changed},
        optional=catalog.optional if optional is None else optional,
    )


def add_new(tensors: dict[str, StoredTensor], new: Mapping[str, StoredTensor]) -> None:
    if clashes := [name for name in new if name in tensors]:
        raise MismatchError(
            f"the checkpoint holds {some(clashes)} as well as the tensors to make that from. Leave out one or the "
            "other with .renamed()"
        )
    tensors.update(new)
