"""Telling which format a path holds."""

import importlib
import re
from collections.abc import Mapping

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, some
from dcheckpoint.formats import manifest, native
from dcheckpoint.formats.catalog import Catalog, DataFile
from dcheckpoint.formats.origin import with_origin
from dcheckpoint.formats.source import Folder, inside, parsing, refuse_broken_links
from dcheckpoint.storage import Store

Splits = Mapping[str, int | None]

# The module that reads a folder, and a name that only such a folder holds.
_MARKS = {
    "dcp": re.compile(r"(__\d+)?\.metadata|.*\.distcp|shard-\d+-model-\d+-of-\d+\.safetensors"),
    "colossalai": re.compile(r"global_meta\.bin|meta(-rank\d+)?\.bin"),
    "internlm": re.compile(r"model_(tp|wp)\d+(_wp\d+)?_pp\d+(_dp\d+)?\.pt"),
    "deepspeed": re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt"),
    "megatron": re.compile(r"mp_rank_\d+(_\d+)*"),
}
BY_TP_RANK = frozenset(_MARKS) - {"dcp"}
"""The formats that have files for each tensor-parallel rank. The others give whole tensors whatever `tp_rank` is."""

TAKE_SPLITS = BY_TP_RANK - {"colossalai"}
"""Those of them that do not record how the ranks' pieces join."""

_DEEPSPEED_TRACKER, _MEGATRON_TRACKER = "latest", "latest_checkpointed_iteration.txt"
_STAND_FOR_FOLDER = (manifest.NAME, ".metadata", "global_meta.bin", _MEGATRON_TRACKER)


def open_catalog(store: Store, tp_rank: int | None = None, splits: Splits | None = None) -> Catalog:
    """The catalog of the checkpoint at `store`, which is a folder or a single file.

    Raises `NotFoundError` if nothing is there, or only an unfinished save.
    """
    _check_arguments(tp_rank, splits)
    fault: DamagedError | None = None
    try:
        found = manifest.read(store)
        return with_origin(native.catalog_of(store, found), found)
    except NotFoundError:
        pass
    except DamagedError as error:  # other tools have a manifest.json too
        fault = error
    folder = Folder(store)
    if any(map(manifest.DATA_FILE.fullmatch, folder.files)):
        raise fault or NotFoundError(f"{store.url} holds an unfinished save: it has data files, but no {manifest.NAME}")
    if not folder.files and not folder.folders:
        refuse_broken_links(store, bool)
        return _from_file(store, tp_rank, splits)
    folder = _follow_tracker(folder)
    if (catalog := _from_folder(folder, tp_rank, splits or {})) is None:
        if manifest.JOURNAL in folder.folders:
            raise NotFoundError(f"{folder.url} is the root of a run: give a step's folder, from manager.path(step)")
        raise fault or NotFoundError(
            f"{folder.url} has an unknown format: no checkpoint is among {some([*folder.files, *folder.folders])}"
        )
    return catalog


def _check_arguments(tp_rank: object, splits: object) -> None:
    if tp_rank is not None and (type(tp_rank) is not int or tp_rank < 0):
        raise CheckpointError(f"tp_rank must be a rank's number, not {tp_rank!r}")
    if splits is not None and not (
        isinstance(splits, Mapping)
        and all(isinstance(pattern, str) and (dim is None or type(dim) is int) for pattern, dim in splits.items())
    ):
        raise CheckpointError(f"splits must map patterns to a dimension, or to None for a replica, not {splits!r}")


def _from_file(path: Store, tp_rank: int | None, splits: Splits | None) -> Catalog:
    from dcheckpoint.formats import hf

    store, name = path.parent()
    entry = store.stat(name) if name else None
    if entry is None:
        refuse_broken_links(store, name.__eq__)
        if not store.remote and any(other.name == name and other.is_folder for other in store.list()):
            raise NotFoundError(f"{path.url} is an empty folder")
        raise NotFoundError(f"{path.url} does not exist")
    if name in _STAND_FOR_FOLDER:
        return open_catalog(store, tp_rank, splits)
    return hf.catalog_of_file(DataFile(store, name, entry.size))


def _follow_tracker(folder: Folder) -> Folder:
    """The step that a DeepSpeed or Megatron run names as its newest, or else `folder` itself."""
    from dcheckpoint.formats import hf

    tracker = next((name for name in (_MEGATRON_TRACKER, _DEEPSPEED_TRACKER) if name in folder.files), None)
    if tracker is None or hf.standard_file(folder):
        return folder
    where, name = folder.store.where(tracker), folder.text(tracker).strip()
    if tracker == _MEGATRON_TRACKER and name.isdecimal():
        name = f"iter_{name:0>7}"
    if not name:
        raise DamagedError(f"{where} is empty: pass the folder of a step instead")
    step = Folder(folder.store.child(inside(name, where)))
    if not step.files and not step.folders:
        raise DamagedError(f"{where} names the folder {name}, which is missing or empty")
    return step


def _from_folder(folder: Folder, tp_rank: int | None, splits: Splits) -> Catalog | None:
    from dcheckpoint.formats import hf

    name = hf.standard_file(folder)
    if name is None:
        marks = (*_MARKS.values(), manifest.DATA_FILE)
        refuse_broken_links(folder.store, lambda link: hf.is_weights(link) or any(m.fullmatch(link) for m in marks))
        for module, mark in _MARKS.items():
            if any(map(mark.fullmatch, (*folder.files, *folder.folders))):
                return _from_ranks(module, folder, tp_rank, splits)
        name = hf.other_file(folder)
    return hf.catalog_of(folder, name) if name else None


def _from_ranks(module: str, folder: Folder, tp_rank: int | None, splits: Splits) -> Catalog:
    reader = importlib.import_module(f"dcheckpoint.formats.{module}")
    arguments = (reader.indexes_of(folder),) if module == "dcp" else (tp_rank, splits)
    with parsing(folder.url):
        catalog: Catalog = reader.catalog_of(folder, *arguments)
    return catalog
