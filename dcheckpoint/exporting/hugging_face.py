"""A model as the safetensors files and index that transformers and peft read. Pure."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from dcheckpoint.errors import CheckpointError
from dcheckpoint.exporting.filling import Filler, Placed
from dcheckpoint.exporting.selection import ties
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.formats.headers import HEADER_LIMIT, Slot, encode_header
from dcheckpoint.saving.writing import Image
from dcheckpoint.sharding.box import Box

DEFAULT_SHARD_SIZE = "5GB"

MODEL, ADAPTER = "model", "adapter_model"

_EMBEDDINGS = [re.compile(words) for words in (r"(^|\.)shared\.weight$", r"(?i)emb|(^|\.)wte\.")]
_HEAD = re.compile(r"(?i)head|output|_out\b|proj")
_METADATA = {"format": "pt"}
_HEADER_FRAME = 128


@dataclass(frozen=True)
class Weights:
    """The safetensors files of a model or an adapter, ready to be written."""

    stem: str
    images: list[Image]
    file_of: dict[str, str]
    """The file that holds each tensor."""
    tensor_bytes: int

    @property
    def sharded(self) -> bool:
        return len(self.images) > 1

    @property
    def single_name(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def index_name(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each file, with the index if there are several."""
        index = {self.index_name: len(self.index())} if self.sharded else {}
        return {image.name: image.size for image in self.images} | index

    def index(self, prefix: str = "") -> bytes:
        """The text of an index that looks for each file under `prefix` plus its name."""
        weight_map = {name: prefix + file for name, file in self.file_of.items()}
        index = {"metadata": {"total_size": self.tensor_bytes}, "weight_map": weight_map}
        return f"{json.dumps(index, indent=2, sort_keys=True)}\n".encode()


def untied(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any] | None) -> dict[str, StoredTensor]:
    """Each tied tensor under one name, unless the model that `config` describes would not tie it again."""
    spare: set[str] = set()
    for group in ties(tensors):
        if len(group) > 1:
            kept = min(group, key=_preference)
            is_embedding = any(pattern.search(kept) for pattern in _EMBEDDINGS)
            if config is None or (is_embedding and _ties_embeddings(config)):
                spare |= set(group) - {kept}
    return {name: tensor for name, tensor in tensors.items() if name not in spare}


def _preference(name: str) -> tuple[object, ...]:
    """The input embedding comes first, and the encoder's before the decoder's."""
    return *(not pattern.search(name) for pattern in _EMBEDDINGS), bool(_HEAD.search(name)), "decoder" in name, name


def _ties_embeddings(config: Mapping[str, Any]) -> bool:
    text = config.get("text_config")
    inner = text.get("tie_word_embeddings", True) if isinstance(text, dict) else True
    return bool(config.get("tie_word_embeddings", inner))


def weight_files(
    tensors: Mapping[str, StoredTensor], dtypes: Mapping[str, torch.dtype], stem: str, cap: int | None
) -> Weights:
    """Lay the tensors out in files, of at most `cap` bytes unless one tensor is larger."""
    if "__metadata__" in tensors:
        raise CheckpointError("safetensors cannot hold a tensor named __metadata__: rename it")
    sizes = {name: Box.whole(tensor.shape).numel * dtypes[name].itemsize for name, tensor in tensors.items()}
    shards: list[list[str]] = [[]]
    used = described = 0
    for name, tensor in tensors.items():
        entry = len(json.dumps(name)) + 80 + 20 * len(tensor.shape)
        if (
            cap
            and shards[-1]
            and (_HEADER_FRAME + used + entry + sizes[name] > cap or described + entry > HEADER_LIMIT // 2)
        ):
            shards.append([])
            used = described = 0
        shards[-1].append(name)
        used, described = used + entry + sizes[name], described + entry
    filler = Filler()

    def image(file: str, held: Sequence[str]) -> Image:
        slots, size = [], 0
        for name in sorted(held, key=lambda name: -dtypes[name].itemsize):  # which keeps each aligned
            slots.append((name, Slot(dtypes[name], tensors[name].shape, size)))
            size += sizes[name]
        header = encode_header(slots, _METADATA)
        placed = [Placed(name, tensors[name], Box.whole(s.shape), s.dtype, len(header) + s.start) for name, s in slots]
        return Image(file, len(header) + size, header, partial(filler.fill, placed))

    numbers = [f"-{n:05}-of-{len(shards):05}" for n in range(1, len(shards) + 1)] if len(shards) > 1 else [""]
    files = {f"{stem}{number}.safetensors": held for number, held in zip(numbers, shards, strict=True)}
    file_of = {name: file for file, held in files.items() for name in held}
    return Weights(stem, [image(file, held) for file, held in files.items()], file_of, sum(sizes.values()))
