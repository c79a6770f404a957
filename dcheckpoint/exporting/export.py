"""`export`: from any checkpoint or view to a model to publish, a `torch.save` file or a native copy."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError, ExistsError, some
from dcheckpoint.exporting import hugging_face, leftovers, publishing
from dcheckpoint.exporting.assets import ADAPTER_CONFIG, CONFIG, config_in, is_quantized
from dcheckpoint.exporting.copying import copy_checkpoint, copy_file
from dcheckpoint.exporting.filling import Filler
from dcheckpoint.exporting.job import (
    WEIGHTS,
    Job,
    asset_changes,
    assets_of,
    first_export,
    redirecting_config,
    refuse_others,
    true_assets,
)
from dcheckpoint.exporting.native import write_native
from dcheckpoint.exporting.pickling import Leaf, pickled
from dcheckpoint.exporting.selection import (
    OPTIMIZER_STATE,
    agreed,
    dtype_of,
    parse_dtype,
    refuse_unreadable,
    select,
    wrong_key,
)
from dcheckpoint.exporting.source_files import spare_source
from dcheckpoint.exporting.torch_file import TorchFile
from dcheckpoint.exporting.values import read_lazily
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.source import Folder
from dcheckpoint.formats.trees import MODEL, in_model
from dcheckpoint.progress import Progress, log
from dcheckpoint.saving import commit, files
from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.sizes import parse_size
from dcheckpoint.storage import Store, open_store, posix, removal
from dcheckpoint.storage.local import LocalStore
from dcheckpoint.weights.checkpoint import Checkpoint, open
from dcheckpoint.weights.experts import unfused
from dcheckpoint.weights.lora import as_adapter
from dcheckpoint.weights.tree import nested
from dcheckpoint.weights.wrappers import unwrapped

Path = str | os.PathLike[str] | Store

_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


@dataclass(frozen=True)
class Exported:
    path: str
    format: str
    files: list[str]
    bytes: int
    seconds: float
    left_out: list[str]
    """Entries under the key that the format cannot hold, or that belonged to single ranks."""


_Written = tuple[dict[str, int], list[str]]
"""The size of each file, and the names of what was left out."""


def export(
    source: Path | Checkpoint,
    path: Path,
    *,
    format: str = "hf",
    key: str | None = None,
    dtype: torch.dtype | str | None = None,
    assets: Path | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Exported:
    """Stream a copy of `source`, a path in any known format or an opened checkpoint, to `path`.

    `format` is "hf" (a folder for transformers or peft), "torch" (one file for `torch.load`) or "native".
    `key` picks the subtree: "model" unless given, or everything for "native"; the empty key is everything.
    `dtype` casts floating tensors other than optimizer state. `assets` is a folder whose config and tokenizer
    files go along; a Hugging Face source brings its own.

    One process does all the work, in bounded memory. A failure or a kill leaves nothing that looks complete and
    is not: with `overwrite`, `path` holds the old weights or the new ones at every moment.
    """
    started = time.perf_counter()
    writers = {"hf": _to_hugging_face, "torch": _to_torch, "native": _to_native}
    if not isinstance(format, str) or format not in writers:
        raise CheckpointError(f"cannot export to the format {format!r}: choose from {', '.join(writers)}")
    if not isinstance(key, str | None):
        raise CheckpointError(f"key must be a name such as 'model', not {key!r}")
    job = Job(
        (source if isinstance(source, Checkpoint) else open(source, storage_options=storage_options)).catalog,
        open_store(path, storage_options),
        None if key is None else key.strip("/"),
        None if dtype is None else parse_dtype(dtype),
        None if assets is None else open_store(assets, storage_options),
        None if max_shard_size is None else parse_size(max_shard_size),
        overwrite,
    )
    sizes, left_out = writers[format](job)
    if left_out:
        log.warning("%s leaves out %s", job.what, some(left_out))
    return Exported(job.target.url, format, sorted(sizes), sum(sizes.values()), time.perf_counter() - started, left_out)


def _chosen(job: Job, default: str) -> tuple[str, Catalog]:
    key = default if job.key is None else job.key
    catalog = select(job.source, key)
    refuse_unreadable(catalog)
    return key, catalog


def _to_torch(job: Job) -> _Written:
    if job.assets is not None or job.cap is not None:
        raise CheckpointError("the torch format is one file: assets and max_shard_size do not apply to it")
    key, catalog = _chosen(job, MODEL)
    catalog, left_out = agreed(catalog)
    folder, name = job.target.parent()
    if job.target.list() or not name or (not folder.remote and os.path.isdir(job.target.url)):
        raise CheckpointError(
            f"{job.target.url} is a folder: give the path of a file, such as {job.target.where('model.pt')}"
        )
    if folder.stat(name):
        spare_source(job.source, folder, [name])
        if not job.overwrite:
            raise ExistsError(f"{job.target.url} already exists. Pass overwrite=True to replace it")
    tree = nested(catalog, key, lambda name, tensor: Leaf(name, tensor, dtype_of(name, tensor, job.dtype)), read_lazily)
    file = TorchFile(*pickled(tree), Filler())
    with Progress(job.what, file.size) as progress:
        _write_file(folder, Image(name, file.size, b"", file.fill), progress)
    return {name: file.size}, left_out


def _write_file(folder: Store, image: Image, progress: Progress) -> None:
    """Write one file into a folder in which others may be writing too."""
    if not isinstance(folder, LocalStore):
        write_images(folder, [image], progress.add)
        return
    # In a folder of its own, the temporary file of a killed export can be told from those of other writers.
    stage = f".dcheckpoint-file-{xxhash.xxh64_hexdigest(os.fsencode(image.name))}"
    with leftovers.staging(folder, stage) as staged:
        write_images(staged, [image], progress.add)
        with posix.explained("write", folder.where(image.name)):
            os.replace(staged.where(image.name), folder.where(image.name))
        folder.sync()
    leftovers.clear_stage(folder, stage)


def _to_hugging_face(job: Job) -> _Written:
    if job.target.url.endswith(_FILE_SUFFIXES) and not job.target.list():
        raise CheckpointError(
            f"{job.target.url} is the name of a file, and the hf format is a folder: give a folder, or choose the "
            "format 'torch' for one file"
        )
    key, catalog = _chosen(job, MODEL)
    catalog, left_out = agreed(catalog)
    if packed := [name.removesuffix(names.SUBCLASS) for name in catalog.values if name.endswith(names.SUBCLASS)]:
        raise CheckpointError(f"safetensors cannot hold tensor subclasses, such as {some(packed, 2)}")
    left_out += [name for name in catalog.values if not names.is_note(name)]
    if catalog.optional and catalog.weights_only and not is_quantized(catalog.tensors):
        # The plain model lacks what its quantizer added.
        left_out += sorted(catalog.optional & catalog.tensors.keys())
        kept = {name: tensor for name, tensor in catalog.tensors.items() if name not in catalog.optional}
        catalog = dataclasses.replace(catalog, tensors=kept)
    catalog = dataclasses.replace(catalog, tensors=_state_dict(job.source, catalog, key), values={})
    folder = Folder(job.target)
    present = set(folder.files)
    texts = assets_of(job, present)
    config = config_in(texts)
    if texts.keys() & {CONFIG, ADAPTER_CONFIG}:
        catalog = unwrapped(catalog, f"{MODEL}/")
    if (adapter := as_adapter(catalog)) is not None:
        stem, catalog, config = hugging_face.ADAPTER, adapter, None
        texts.pop(CONFIG, None)
        if ADAPTER_CONFIG not in texts:
            raise CheckpointError(
                f"{job.source.url} holds a LoRA adapter, which peft cannot load without its "
                f"{ADAPTER_CONFIG}: give as assets the folder that `LoraConfig.save_pretrained` wrote"
            )
    else:
        stem, catalog = hugging_face.MODEL, unfused(catalog, config or {})
        texts = true_assets(job, catalog, texts)
        texts.pop(ADAPTER_CONFIG, None)
    tensors = {names.unescape(name.partition("/")[2]): tensor for name, tensor in catalog.tensors.items()}
    tensors = hugging_face.untied(tensors, config)
    written_as = {name: dtype_of(name, tensor, job.dtype) for name, tensor in tensors.items()}
    cap = job.cap or parse_size(hugging_face.DEFAULT_SHARD_SIZE)
    weights = hugging_face.weight_files(tensors, written_as, stem, None if adapter else cap)
    _put_model(job, folder, weights, texts)
    return {name: len(text) for name, text in texts.items()} | weights.sizes, left_out


def _put_model(job: Job, folder: Folder, weights: hugging_face.Weights, texts: dict[str, bytes]) -> None:
    present = set(folder.files)
    refuse_others(job, present, weights.stem)
    old = set(filter(WEIGHTS[weights.stem].fullmatch, present))
    redirecting = redirecting_config(job, present) if weights.stem == hugging_face.MODEL else {}
    holds_model = bool(redirecting) or any("-of-" not in name for name in old)
    changes = asset_changes(job, redirecting | texts, present)
    spare_source(job.source, job.target, [*old, *changes.replaced])
    if not job.overwrite and (holds_model or old - leftovers.marked(present)):
        what = "a model" if holds_model else f"shards of a model ({some(sorted(old), 2)})"
        raise ExistsError(f"{job.target.url} already holds {what}. Pass overwrite=True to replace it")
    with Progress(job.what, sum(image.size for image in weights.images)) as progress:
        (publishing.replace if holds_model else publishing.publish)(folder, weights, changes, old, progress.add)
    leftovers.tidy(folder)


def _state_dict(source: Catalog, chosen: Catalog, key: str) -> dict[str, StoredTensor]:
    """The tensors of `chosen` as one model's, with dots between the levels below `key`."""
    levels = {name: name[len(key) + 1 :].split("/") for name in chosen.tensors}
    if (
        not key
        or not levels
        or key in levels
        or any(tensor.role in OPTIMIZER_STATE for tensor in chosen.tensors.values())
        or (min(map(len, levels.values())) > 1 and len({below[0] for below in levels.values()}) == 1)
    ):
        raise wrong_key(source, key, "has no single model at")
    tensors = {in_model(".".join(map(names.unescape, levels[name]))): t for name, t in chosen.tensors.items()}
    if len(tensors) < len(levels):
        raise CheckpointError(f"two entries under {key!r} would get the same name once levels are joined by dots")
    return tensors


def _to_native(job: Job) -> _Written:
    folder = Folder(job.target)
    present = set(folder.files)
    refuse_others(job, present, native.FORMAT)
    if job.target.child(manifests.JOURNAL).list():
        raise ExistsError(f"{job.target.url} is the root of a run, which only its manager adds to: choose another path")
    texts = assets_of(job, present)
    is_copy = not job.key and job.dtype is None and job.cap is None and _is_as_stored(job.source)
    catalog = job.source if is_copy else _chosen(job, "")[1]
    if not is_copy or job.assets is not None:
        texts = true_assets(job, catalog, texts)
    manifest = _put_native(job, folder, catalog, texts, is_copy)
    sizes = {name: len(text) for name, text in texts.items()} | {manifests.NAME: len(manifests.encode(manifest))}
    return sizes | {f.name(manifest.id): f.size for f in manifest.files}, []


def _put_native(
    job: Job, folder: Folder, catalog: Catalog, texts: dict[str, bytes], is_copy: bool
) -> manifests.Manifest:
    target, present = job.target, set(folder.files)
    original = manifests.read(catalog.store) if is_copy else None
    save_id = original.id if original else os.urandom(6).hex()
    old = {name for name in present if (file := manifests.DATA_FILE.fullmatch(name)) and file["id"] != save_id}
    changes = asset_changes(job, texts, present)
    spare_source(job.source, target, [*(present & {manifests.NAME}), *old, *changes.replaced])
    occupied = manifests.NAME in present
    replacing = occupied and not (original and target.holds(manifests.NAME, manifests.encode(original)))
    if replacing and not job.overwrite:
        commit.check_vacant(target)
    replaced = commit.replaced_id(target) if replacing else None

    def write_data() -> manifests.Manifest:
        if original:
            with Progress(job.what, original.size) as progress:
                for file in original.files:
                    copy_file(catalog.store, target, file, save_id, progress.add)
            return original
        cap = job.cap or parse_size(files.DEFAULT_SHARD_SIZE)
        return write_native(catalog, job.dtype, target, save_id=save_id, cap=cap, what=job.what)

    with leftovers.marking(target, present, filter(None, [save_id, replaced])):
        with contextlib.nullcontext() if replacing else first_export(target, changes):
            if original and not (replacing and changes.outdated):
                manifest = copy_checkpoint(catalog.store, target, overwrite=job.overwrite)
            else:
                manifest = write_data()
                removal.remove(target, changes.outdated if replacing else ())
                commit.commit(target, manifest, job.overwrite)
        if replacing:
            changes.write(target)
        removal.remove(target, old & leftovers.marked(present))
    leftovers.tidy(folder)
    return manifest


def _is_as_stored(catalog: Catalog) -> bool:
    """Whether this is a native checkpoint, and no view of one. A view keeps the order of the entries."""
    if catalog.file_format != native.FORMAT:
        return False
    stored = native.catalog_of(catalog.store, manifests.read(catalog.store))

    def outline(of: Catalog) -> tuple[object, ...]:
        return of.identity, [(name, type(tensor)) for name, tensor in of.tensors.items()], list(of.values)

    return outline(catalog) == outline(stored)
