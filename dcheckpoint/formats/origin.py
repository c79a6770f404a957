"""What a checkpoint that was converted to the native format remembers of its source.

A load treats each format in its own way: it pairs a `torch.save` file's optimizer by position, and leaves out
Megatron's padding. The manifest's note `origin` holds those facts, so that the copy loads as its source did.
"""

import dataclasses
from typing import Any

import msgspec

from dcheckpoint import names
from dcheckpoint.errors import DamagedError
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog

NOTE = "origin"


class _Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields of the source's `Catalog` that entries cannot show, and the same of its tensors, by their names."""

    format: str = native.FORMAT
    positions: dict[str, list[list[str]]] = {}
    by_position: list[str] = []
    optional: list[str] = []
    padded: list[str] = []
    tp_ranks: dict[str, tuple[int, ...]] = {}


def notes_of(catalog: Catalog) -> dict[str, Any]:
    """Give the notes for the manifest of a native copy of `catalog`."""
    positions = {name: groups for name, groups in catalog.positions.items() if name + names.KIND in catalog.values}
    origin = _Origin(
        format=catalog.format,
        positions=positions,
        by_position=sorted(catalog.by_position & positions.keys()),
        optional=sorted(catalog.optional),
        padded=[name for name, tensor in catalog.tensors.items() if tensor.padded],
        tp_ranks={name: tensor.tp_ranks for name, tensor in catalog.tensors.items() if tensor.tp_ranks},
    )
    notes = {NOTE: msgspec.to_builtins(origin), manifests.WEIGHTS_ONLY: catalog.weights_only}
    return {name: note for name, note in notes.items() if note}


def with_origin(catalog: Catalog, manifest: manifests.Manifest) -> Catalog:
    """Give the catalog of a native checkpoint what its manifest records of its source, if it has one."""
    if NOTE not in manifest.notes:
        return catalog
    try:
        origin = msgspec.convert(manifest.notes[NOTE], _Origin)
    except msgspec.ValidationError as error:
        raise DamagedError(f"{catalog.store.where(manifests.NAME)} has a damaged note {NOTE!r}: {error}") from error
    for name in catalog.tensors.keys() & origin.padded:
        catalog.tensors[name].padded = True
    for name in catalog.tensors.keys() & origin.tp_ranks:
        catalog.tensors[name].tp_ranks = origin.tp_ranks[name]
    return dataclasses.replace(
        catalog,
        format=origin.format,
        positions=origin.positions,
        by_position=frozenset(origin.by_position),
        optional=frozenset(origin.optional),
    )
