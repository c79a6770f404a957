"""`export`: from any checkpoint or view to a model to publish, a `torch.save` file or a native copy."""

import dataclasses
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError, ExistsError, some
from dcheckpoint.exporting import hugging_face
from dcheckpoint.exporting.assets import ADAPTER_CONFIG, CONFIG, config_in, is_quantized
from dcheckpoint.exporting.copying import copy_checkpoint
from dcheckpoint.exporting.filling import Filler
from dcheckpoint.exporting.job import WEIGHTS, Job, assets_of, news, refuse_others, true_assets
from dcheckpoint.exporting.native import write_native
from dcheckpoint.exporting.pickling import Leaf, pickled
from dcheckpoint.exporting.publishing import publish, spare_source
from dcheckpoint.exporting.selection import (
    OPTIMIZER_STATE,
    agreed,
    dtype_of,
    parse_dtype,
    refuse_unreadable,
    select,
    wrong_key,
)
from dcheckpoint.exporting.torch_file import TorchFile
from dcheckpoint.exporting.tree import nested
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.trees import MODEL, in_model
from dcheckpoint.progress import Progress, log
from dcheckpoint.saving import commit, files
from dcheckpoint.saving.writing import Image, write_images
from dcheckpoint.sizes import parse_size
from dcheckpoint.storage import Store, open_store
from dcheckpoint.weights.checkpoint import Checkpoint, open
from dcheckpoint.weights.experts import unfused
from dcheckpoint.weights.lora import as_adapter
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

    One process does all the work, in bounded memory. A failure leaves nothing that looks complete, and what
    `overwrite` replaces stays until the new bytes are stored.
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
    if format != "torch" and not job.target.remote:
        job.target.tidy()  # the temporary files of an export that was killed
    if left_out:
        log.warning("%s leaves out %s", job.what, some(left_out))
    return Exported(job.target.url, format, sorted(sizes), sum(sizes.values()), time.perf_counter() - started, left_out)


def _chosen(job: Job, default: str) -> tuple[str, Catalog, list[str]]:
    key = default if job.key is None else job.key
    catalog = select(job.source, key)
    refuse_unreadable(catalog)
    return key, *agreed(catalog)


def _to_torch(job: Job) -> _Written:
    if job.assets is not None or job.cap is not None:
        raise CheckpointError("the torch format is one file: assets and max_shard_size do not apply to it")
    key, catalog, left_out = _chosen(job, MODEL)
    folder, name = job.target.parent()
    if job.target.list() or not name or (not folder.remote and os.path.isdir(job.target.url)):
        raise CheckpointError(
            f"{job.target.url} is a folder: give the path of a file, such as {job.target.where('model.pt')}"
        )
    if folder.stat(name):
        spare_source(job.source, folder, [name])
        if not job.overwrite:
            raise ExistsError(f"{job.target.url} already exists. Pass overwrite=True to replace it")
    tree = nested(catalog, key, lambda name, tensor: Leaf(name, tensor, dtype_of(name, tensor, job.dtype)))
    file = TorchFile(*pickled(tree), Filler())
    with Progress(job.what, file.size) as progress:
        write_images(folder, [Image(name, file.size, b"", file.fill)], progress.add)
    return {name: file.size}, left_out


def _to_hugging_face(job: Job) -> _Written:
    if job.target.url.endswith(_FILE_SUFFIXES) and not job.target.list():
        raise CheckpointError(
            f"{job.target.url} is the name of a file, and the hf format is a folder: give a folder, or choose the "
            "format 'torch' for one file"
        )
    key, catalog, left_out = _chosen(job, MODEL)
    if packed := [name.removesuffix(names.SUBCLASS) for name in catalog.values if name.endswith(names.SUBCLASS)]:
        raise CheckpointError(f"safetensors cannot hold tensor subclasses, such as {some(packed, 2)}")
    left_out += [name for name in catalog.values if not names.is_note(name)]
    if catalog.optional and catalog.weights_only and not is_quantized(catalog.tensors):
        # The plain model lacks what its quantizer added.
        left_out += sorted(catalog.optional & catalog.tensors.keys())
        kept = {name: tensor for name, tensor in catalog.tensors.items() if name not in catalog.optional}
        catalog = dataclasses.replace(catalog, tensors=kept)
    catalog = dataclasses.replace(catalog, tensors=_state_dict(job.source, catalog, key), values={})
    present = {entry.name for entry in job.target.list() if not entry.is_folder}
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
    images, index = hugging_face.weight_files(tensors, written_as, stem, None if adapter else cap)
    sizes = {name: len(text) for name, text in (texts | index).items()} | {image.name: image.size for image in images}

    refuse_others(job, present, stem)
    # What marks the old model as complete goes first. Shards with no index are a dead export's.
    old = sorted(filter(WEIGHTS[stem].fullmatch, present), key=lambda name: "-of-" in name)
    texts, changed = news(job, texts, present)
    spare_source(job.source, job.target, old + changed)
    if old and "-of-" not in old[0] and not job.overwrite:
        raise ExistsError(f"{job.target.url} already holds a model. Pass overwrite=True to replace it")
    with Progress(job.what, sum(image.size for image in images)) as progress:
        publish(job.target, images, texts | index, next(iter(index), images[0].name), old + changed, progress.add)
    return sizes, left_out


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
    present = {entry.name for entry in job.target.list() if not entry.is_folder}
    refuse_others(job, present, native.FORMAT)
    if job.target.child(manifests.JOURNAL).list():
        raise ExistsError(f"{job.target.url} is the root of a run, which only its manager adds to: choose another path")
    texts = assets_of(job, present)
    is_copy = not job.key and job.dtype is None and job.cap is None and _is_as_stored(job.source)
    catalog, left_out = (job.source, []) if is_copy else _chosen(job, "")[1:]
    if not is_copy or job.assets is not None:
        texts = true_assets(job, catalog, texts)
    sizes = {name: len(text) for name, text in texts.items()}
    texts, changed = news(job, texts, present)
    spare_source(job.source, job.target, [name for name in present if name == manifests.NAME] + changed)
    if is_copy:
        manifest = copy_checkpoint(catalog.store, job.target, overwrite=job.overwrite)
    else:
        if not job.overwrite:
            commit.check_vacant(job.target)
        written_as = {name: dtype_of(name, tensor, job.dtype) for name, tensor in catalog.tensors.items()}
        cap = job.cap or parse_size(files.DEFAULT_SHARD_SIZE)
        manifest = write_native(catalog, written_as, job.target, cap, job.what)
    job.target.delete([name for name in changed if name not in texts])
    for name, text in texts.items():
        job.target.put(name, text)
    if not is_copy:
        commit.commit(job.target, manifest, job.overwrite)
    sizes[manifests.NAME] = len(manifests.encode(manifest))
    return sizes | {f.name(manifest.id): f.size for f in manifest.files}, left_out


def _is_as_stored(catalog: Catalog) -> bool:
    """Whether this is a native checkpoint, and no view of one. A view keeps the order of the entries."""
    if catalog.format != native.FORMAT:
        return False
    stored = native.catalog_of(catalog.store, manifests.read(catalog.store))

    def outline(of: Catalog) -> tuple[object, ...]:
        return of.identity, [(name, type(tensor)) for name, tensor in of.tensors.items()], list(of.values)

    return outline(catalog) == outline(stored)
