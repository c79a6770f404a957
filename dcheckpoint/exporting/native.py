"""Any checkpoint, written again in the native format as one rank would have saved it."""

import argparse
import contextlib
import os
import types
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from dcheckpoint import dtypes
from dcheckpoint.errors import CheckpointError
from dcheckpoint.exporting.filling import Filler, Held, Placed
from dcheckpoint.exporting.selection import ties
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.manifest import VALUES, Manifest, Tensors, Values
from dcheckpoint.formats.plain import Placeholder
from dcheckpoint.progress import Progress
from dcheckpoint.saving.files import KIND_OF, FilePlan, Item, lay_out
from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sharding.tiling import Tiling
from dcheckpoint.sizes import KIB
from dcheckpoint.state import values
from dcheckpoint.state.roles import Role
from dcheckpoint.storage import Store

_INLINE_BYTES = 1 * KIB


def write_native(
    catalog: Catalog, written_as: Mapping[str, torch.dtype], target: Store, cap: int, what: str
) -> Manifest:
    """Write the data files, and give the manifest that would commit them. An error leaves none of them."""
    save_id, filler = os.urandom(6).hex(), Filler()
    stored = {group[0]: group[1:] for group in ties(catalog.tensors)}
    items: dict[str, list[Item]] = {}
    alike: dict[tuple[Shape, torch.dtype, Role], list[str]] = {}
    for name in stored:
        tensor = catalog.tensors[name]
        items.setdefault(KIND_OF[tensor.role], []).append(_item(name, tensor, written_as[name]))
        alike.setdefault((tensor.shape, written_as[name], tensor.role), []).append(name)
    equal: dict[bytes, list[str]] = {}
    for name, value in catalog.values.items():
        equal.setdefault(values.encode(_storable(value.read()), name), []).append(name)
    items[VALUES] = [
        _item(held[0], Held.of(data), torch.uint8) for data, held in equal.items() if len(data) > _INLINE_BYTES
    ]
    plans = [plan for kind, held in items.items() for plan in lay_out(kind, 0, held, cap)]
    images = [
        Image(p.file.name(save_id), p.file.size, p.header, partial(filler.fill, _placed(p)), p.file.block)
        for p in plans
    ]
    try:
        with Progress(what, sum(image.size for image in images)) as progress:
            hashes = write_images(target, images, progress.add)
    except BaseException:
        with contextlib.suppress(CheckpointError):
            target.delete([image.name for image in images])
        raise
    numbers = {name: number for number, name in enumerate(sorted(stored))}
    shapes = {shape: index for index, shape in enumerate(dict.fromkeys(shape for shape, _, _ in alike))}

    def entry(plan: FilePlan, digest: str) -> manifests.File:
        span = {} if plan.file.kind == VALUES else {"first": numbers[plan.first], "last": numbers[plan.last]}
        return msgspec.structs.replace(plan.file, hash=digest, **span)

    return Manifest(
        id=save_id,
        world_size=1,
        tensors=[
            Tensors(held, dtypes.NAME_OF[dtype], role, shapes[shape], 0) for (shape, dtype, role), held in alike.items()
        ],
        values=[Values(held, data if len(data) <= _INLINE_BYTES else None) for data, held in equal.items()],
        aliases={alias: name for name, aliases in stored.items() for alias in aliases},
        tilings=[Tiling(shape, ((0,),) * len(shape)) for shape in shapes],
        rank_lists=[[0]],
        files=list(map(entry, plans, hashes)),
    )


def _item(name: str, tensor: StoredTensor, dtype: torch.dtype) -> Item:
    return Item(name, tensor.shape, dtype, Box.whole(tensor.shape), tensor)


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
