"""The config and tokenizer files that go with a model, and keeping them true to the weights."""

import codecs
import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from dcheckpoint import dtypes
from dcheckpoint.errors import CheckpointError, NotFoundError
from dcheckpoint.exporting.selection import FLOATS
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.hf import WEIGHTS_FILE_KEY
from dcheckpoint.sharding.box import Box
from dcheckpoint.sizes import MIB, format_size
from dcheckpoint.storage import Store

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
QUANTIZER_FILES = ("quantize_config.json", "quant_config.json", "smoothquant.ini", "pertensorquant.ini")

SIZE_LIMIT = 200 * MIB

_WANTED = re.compile(
    r"[^.].*\.(json|txt|md|py|jinja|ini|model(\.v\d+)?|tiktoken|spm|vocab|codes|bpe|tokenizer)|LICEN[CS]E|NOTICE",
    re.IGNORECASE,
)
_OF_THE_CHECKPOINT = re.compile(
    r".*\.index(\.\w+)?\.json|manifest\.json|trainer_state\.json|topo_.*|latest_.*|zero_to_fp32\.py"
)
_TEMPLATES = "additional_chat_templates"
_UNORDERED_KEYS = ("target_modules", "exclude_modules")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_QUANTIZER_KEYS = ("quantization_config", "quantization", "gptq_bits", "gptq_groupsize", "gptq_version")


def are_beside(catalog: Catalog) -> bool:
    """Whether the checkpoint's folder is a model's. A lone file may lie in a folder of unrelated things."""
    if catalog.format == "hf":
        return True
    found = catalog.store.stat(CONFIG)
    return found is not None and found.size < MIB and b'"model_type"' in catalog.store.read(CONFIG, MIB)


def gather(folder: Store) -> dict[str, bytes]:
    """The config, tokenizer, code and licence files of `folder`. Weights, indexes and hidden files stay."""
    entries = folder.list()
    if not entries:
        raise NotFoundError(f"{folder.url} holds no assets: give the folder that has the model's {CONFIG}")
    sizes = {entry.name: entry.size for entry in entries if not entry.is_folder}
    sizes = {
        name: size for name, size in sizes.items() if _WANTED.fullmatch(name) and not _OF_THE_CHECKPOINT.fullmatch(name)
    }
    if any(entry.name == _TEMPLATES for entry in entries):
        templates = folder.child(_TEMPLATES).list()
        sizes |= {f"{_TEMPLATES}/{e.name}": e.size for e in templates if not e.is_folder and _WANTED.fullmatch(e.name)}
    if sum(sizes.values()) > SIZE_LIMIT:
        raise CheckpointError(
            f"the assets in {folder.url} come to more than {format_size(SIZE_LIMIT)} (the largest is "
            f"{max(sizes, key=sizes.__getitem__)}): give a folder with just the config and tokenizer files"
        )
    files = {name: folder.read(name, SIZE_LIMIT) for name in sizes}
    # transformers cannot read JSON that starts with a byte-order mark.
    return {
        name: data.removeprefix(codecs.BOM_UTF8) if name.endswith(".json") else data for name, data in files.items()
    }


def config_in(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    if CONFIG not in files:
        return None
    try:
        config = json.loads(files[CONFIG])
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the {CONFIG} among the assets is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise CheckpointError(f"the {CONFIG} among the assets is not a JSON object")
    return config


def name_quantizer(files: Mapping[str, bytes]) -> bool:
    return made_true(files, None, quantized=False) != files


def with_quantizer(files: Mapping[str, bytes], method: str, options: Mapping[str, Any]) -> dict[str, bytes]:
    section = {"quant_method": method} | {key: value for key, value in options.items() if value is not None}
    return {**files, CONFIG: _encoded((config_in(files) or {}) | {"quantization_config": section})}


def with_weights_file(config: bytes, name: str | None) -> bytes:
    """`config`, telling transformers to load the file `name`, or with None the usual files."""
    if name is not None:
        return _encoded((config_in({CONFIG: config}) or {}) | {WEIGHTS_FILE_KEY: name})
    if WEIGHTS_FILE_KEY.encode() not in config:
        return config
    settings = config_in({CONFIG: config}) or {}
    return _encoded(settings) if settings.pop(WEIGHTS_FILE_KEY, None) else config


def mean_the_same(first: bytes, second: bytes) -> bool:
    """Whether two files are JSON with the same settings. peft writes its sets of modules in any order."""

    def settings(pairs: dict[str, Any]) -> dict[str, Any]:
        sets = {key: set(pairs[key]) for key in _UNORDERED_KEYS if isinstance(pairs.get(key), list)}
        return pairs | sets

    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return bool(json.loads(first, object_hook=settings) == json.loads(second, object_hook=settings))
    return False


def _encoded(config: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(config, indent=2)}\n".encode()


def is_quantized(tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether any weight is packed or 8-bit. Older models keep their attention mask as bytes, named `bias`."""
    plain = (*FLOATS, torch.complex64, torch.int64, torch.bool)
    return any(t.dtype not in plain and len(t.shape) > 1 and not name.endswith(".bias") for name, t in tensors.items())


def main_dtype(tensors: Iterable[StoredTensor]) -> torch.dtype | None:
    """The floating dtype in which most elements are."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype in FLOATS and not tensor.never_cast:
            counts[tensor.dtype] += Box.whole(tensor.shape).numel
    return max(counts, key=counts.__getitem__, default=None)


def made_true(files: Mapping[str, bytes], dtype: torch.dtype | None, quantized: bool) -> dict[str, bytes]:
    """`files`, saying `dtype` unless that is None, and naming no quantizer unless the weights are `quantized`."""
    true = {name: data for name, data in files.items() if quantized or name not in QUANTIZER_FILES}

    def corrected(config: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if quantized or key not in _QUANTIZER_KEYS}
        for key, value in kept.items():
            if key in _DTYPE_KEYS and dtype is not None:
                kept[key] = dtypes.label(dtype)
            elif isinstance(value, dict) and key not in _QUANTIZER_KEYS and key.endswith(("config", "coder")):
                kept[key] = corrected(value)
        return kept

    if (config := config_in(files)) is not None and (new := corrected(config)) != config:
        true[CONFIG] = _encoded(new)
    return true
