"""Telling which format a path holds."""

from collections.abc import Mapping

from dcheckpoint.formats import manifest, native
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.storage import Store


def open_catalog(
    store: Store, tp_rank: int | None = None, splits: Mapping[str, int] | None = None
) -> Catalog:
    """The catalog of the checkpoint at `store`, which is a folder or a single file."""
    return native.catalog_of(store, manifest.read(store))
