"""Any checkpoint, written again in the native format as one rank would have saved it."""

import argparse
import types
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from dcheckpoint import dtypes
from dcheckpoint.exporting.filling import Filler, Placed
from dcheckpoint.exporting.selection import ties
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.formats.manifest import WEIGHTS_ONLY, Manifest, Tensors
from dcheckpoint.formats.plain import Placeholder
from dcheckpoint.progress import Progress
from dcheckpoint.saving import commit
from dcheckpoint.saving.files import KIND_OF, FilePlan, Item, lay_out
from dcheckpoint.saving.plan import Tables
from dcheckpoint.saving.values import Encoded, claims_of, fill_values, plan_values, value_files
from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sharding.tiling import Tiling
from dcheckpoint.state import values
from dcheckpoint.state.roles import Role
from dcheckpoint.storage import Store


def write_native(
    catalog: Catalog, written_as: Mapping[str, torch.dtype], target: Store, *, save_id: str, cap: int, what: str
) -> Manifest:
    """Write the data files, and give the manifest that would commit them. An error leaves none of them."""
    filler = Filler()
    stored = {group[0]: group[1:] for group in ties(catalog.tensors)}
    items: dict[str, list[Item]] = {}
    alike: dict[tuple[Shape, torch.dtype, Role], list[str]] = {}
    for name in stored:
        tensor = catalog.tensors[name]
        items.setdefault(KIND_OF[tensor.role], []).append(
            Item(name, tensor.shape, written_as[name], Box.whole(tensor.shape), tensor)
        )
        alike.setdefault((tensor.shape, written_as[name], tensor.role), []).append(name)
    equal: dict[bytes, list[str]] = {}
    for name, value in catalog.values.items():
        equal.setdefault(values.encode(_storable(value.read()), name), []).append(name)
    encoded, tables = [Encoded(listed, data, per_rank=False) for data, listed in equal.items()], Tables()
    claims, lists = claims_of(encoded)
    entries, (writes,) = plan_values([claims], lists, encoded, tables)
    plans = [plan for kind, held in items.items() for plan in lay_out(kind, 0, held, cap)]
    fills = [partial(filler.fill, _placed(plan)) for plan in plans]
    for plan in value_files(encoded, writes, 0, cap):
        plans.append(plan)
        fills.append(partial(fill_values, plan))
    images = [
        Image(plan.file.name(save_id), plan.file.size, plan.header, fill, plan.file.block)
        for plan, fill in zip(plans, fills, strict=True)
    ]
    try:
        with Progress(what, sum(image.size for image in images)) as progress:
            hashes = write_images(target, images, progress.add)
    except BaseException:
        commit.discard(target, [image.name for image in images])
        raise
    written = [
        (msgspec.structs.replace(plan.file, hash=digest), plan.first, plan.last)
        for plan, digest in zip(plans, hashes, strict=True)
    ]
    tensors = [
        Tensors(
            held, dtypes.NAME_OF[dtype], role, tables.tiling(Tiling(shape, ((0,),) * len(shape))), tables.ranks([0])
        )
        for (shape, dtype, role), held in alike.items()
    ]
    return Manifest(
        id=save_id,
        world_size=1,
        tensors=tensors,
        values=entries,
        aliases={alias: name for name, aliases in stored.items() for alias in aliases},
        tilings=list(tables.tilings),
        rank_lists=[list(ranks) for ranks in tables.rank_lists],
        files=commit.numbered(written, tensors),
        notes={WEIGHTS_ONLY: True} if catalog.weights_only else {},
    )


def _placed(plan: FilePlan) -> list[Placed]:
    return [
        Placed(item.name, item.source, item.box, item.dtype, at)
        for item, at in zip(plan.items, plan.starts, strict=False)
    ]


def _storable(value: Any) -> Any:
    """`value`, with the name of each object that could not be read in that object's place."""
    if isinstance(value, Placeholder):
        return repr(value)
    if isinstance(value, np.dtype):
        return str(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return type(value)(**_storable(vars(value)))
    if isinstance(value, dict):
        for key in list(value):  # in place, which keeps the kind of dict
            value[_storable(key)] = _storable(value.pop(key))
        return value
    return type(value)(map(_storable, value)) if type(value) in (list, tuple, set, frozenset) else value
