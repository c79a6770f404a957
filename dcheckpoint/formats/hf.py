"""Hugging Face folders, and files of weights on their own."""

import dataclasses
import json
import re

import msgspec

from dcheckpoint.errors import CheckpointError, DamagedError, some
from dcheckpoint.formats import safetensors_file, torch_file
from dcheckpoint.formats.catalog import Catalog, DataFile
from dcheckpoint.formats.source import MALFORMED, METADATA_LIMIT, Folder, Span, inside, parsing, refuse_pointer, text_of
from dcheckpoint.formats.trees import in_model

FORMAT = "hf"

WEIGHTS_FILE_KEY = "transformers_weights"
"""The setting by which a config names its weights."""

_STANDARD = [
    name + index
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
        "adapter_model.safetensors",
        "adapter_model.bin",
    )
    for index in ("", ".index.json")
]
_CONFIGS = {"config.json", "quantize_config.json", "adapter_config.json"}
_INDEX = re.compile(r".*\.index(\.\w+)?\.json", re.IGNORECASE)
_WEIGHTS = re.compile(r"(?!\.).*\.(safetensors|bin|pt|pth|ckpt)", re.IGNORECASE)
_TRAINER_FILE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.\w+", re.IGNORECASE)
_OF_A_RANK = re.compile(r"rank[_-]?\d", re.IGNORECASE)
_SHARD = re.compile(r".*-\d+-of-(?!0*1\.)\d+\..*", re.IGNORECASE)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def standard_file(folder: Folder) -> str | None:
    """The weights or index that transformers, diffusers or peft would take."""
    return _named_by_config(folder) or next(filter(None, map(folder.any_case, _STANDARD)), None)


def is_weights(name: str) -> bool:
    """Whether a file of this name would hold weights, or list the files that do."""
    return bool(_INDEX.fullmatch(name) or _WEIGHTS.fullmatch(name)) and not _TRAINER_FILE.fullmatch(name)


def _named_by_config(folder: Folder) -> str | None:
    """The file to which the folder's config sends transformers, if it names one that is there."""
    if not 0 < folder.files.get("config.json", 0) <= METADATA_LIMIT:
        return None
    config = folder.store.read("config.json", METADATA_LIMIT)
    if WEIGHTS_FILE_KEY.encode() not in config:
        return None
    try:
        named = json.loads(config)[WEIGHTS_FILE_KEY]  # unlike msgspec, this takes the Infinity in some models' configs
    except (*MALFORMED, RecursionError):  # weights open whatever lies beside them
        return None
    name = named and inside(named, folder.store.where("config.json"))
    return name if name and folder.store.stat(name) else None


def other_file(folder: Folder) -> str | None:
    """The folder's only weights or index, under any name, as quantizers leave them."""
    found = [name for name in folder.files if _INDEX.fullmatch(name)]
    if not found:
        found = [name for name in folder.files if is_weights(name)]
        if shards := [name for name in found if _SHARD.fullmatch(name)]:
            raise DamagedError(f"{folder.url} holds shards ({some(shards, 2)}), but their index is missing")
    if len(found) > 1 and _CONFIGS & folder.files.keys():  # KoboldAI's order
        found = [n for n in found if n == "model.ckpt"] or [n for n in found if "4bit" in n] or found
        if len({name.rpartition(".")[0] for name in found}) == 1:
            found = [name for name in found if name.endswith(".safetensors")] or found
    if len(found) > 1:
        message = f"{folder.url} holds several files of weights ({some(found)}): pass the path of one"
        if any(map(_OF_A_RANK.search, found)):
            message += ". Ranks' own torch.save files of DTensors or other shards are not joined"
        raise CheckpointError(message)
    return found[0] if found else None


def catalog_of(folder: Folder, name: str) -> Catalog:
    if _INDEX.fullmatch(name):
        return _from_index(folder, Span(folder.file(name)))
    catalog = _weights(folder.file(name))
    published = name.lower() in _STANDARD or _CONFIGS & folder.files.keys()
    return dataclasses.replace(catalog, format=FORMAT) if published else catalog


def catalog_of_file(file: DataFile) -> Catalog:
    """A file that was named by itself: torch.save, safetensors or an index, whatever its name says."""
    span = Span(file)
    if (catalog := _by_content(span)) is not None:
        return catalog
    if b'"weight_map"' in span.head or _INDEX.fullmatch(file.name):
        return _from_index(Folder(file.store), span)
    raise _unknown(span)


def _weights(file: DataFile) -> Catalog:
    span = Span(file)
    if (catalog := _by_content(span)) is None:
        raise _unknown(span, DamagedError)
    return catalog


def _by_content(span: Span) -> Catalog | None:
    with parsing(span.file.url):
        for reader in (safetensors_file, torch_file):
            if reader.recognises(span.head):
                catalog: Catalog = reader.catalog_of(span)
                return catalog
    return None


def _unknown(span: Span, kind: type[CheckpointError] = CheckpointError) -> CheckpointError:
    where, head = span.file.url, span.head
    refuse_pointer(head, where)
    if not head:
        return DamagedError(f"{where} is empty: its download or its save was cut short")
    if len(head) < 16 and not (head.isascii() and head.decode().strip().isprintable()):
        return DamagedError(f"{where} is cut short: it has only {len(head)} bytes")
    if head.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        return DamagedError(f"{where} is a web page, and not a checkpoint: its download failed")
    return kind(f"{where} has an unknown format: it is neither torch.save nor safetensors, and starts {head[:16]!r}")


def _from_index(folder: Folder, span: Span) -> Catalog:
    index = span.file
    try:
        weight_map = msgspec.json.decode(text_of(span), type=_Index).weight_map
    except (msgspec.DecodeError, RecursionError) as error:
        raise DamagedError(f"{index.url} is cut short or damaged: {error}") from error
    if not weight_map:
        raise DamagedError(f"{index.url} is damaged: it lists no tensors")
    files = list(dict.fromkeys(weight_map.values()))
    shards = dict(zip(files, folder.each([folder.file(name, index.name) for name in files], _weights), strict=True))
    catalog = Catalog(FORMAT, folder.store, {}, file=index.name, weights_only=True)
    for key, file in weight_map.items():
        name, shard = in_model(key), shards[file]
        if name in shard.tensors:
            catalog.tensors[name] = shard.tensors[name]
            continue
        # A module's extra state can be a value, or a tree.
        tensors = {n: t for n, t in shard.tensors.items() if n.startswith(name + "/")}
        values = {n: v for n, v in shard.values.items() if n == name or n.startswith(name + "/")}
        if not tensors and not values:
            raise DamagedError(f"{index.url} says that {key!r} is in {file}, which does not hold it")
        catalog.tensors.update(tensors)
        catalog.values.update(values)
    return catalog
