"""A reader of the format that follows docs/format.md, and uses nothing of the package."""

import argparse
import base64
import collections
import datetime
import decimal
import fractions
import itertools
import json
import pathlib
import types

import numpy as np
import safetensors.torch
import torch
import xxhash
from msgspec import msgpack


def array(descr, shape, data):
    return np.frombuffer(data, np.lib.format.descr_to_dtype(descr)).reshape(shape)


EXTENSIONS = [
    tuple,
    lambda text: int(text, 16),
    set,
    frozenset,
    lambda parts: complex(*parts),
    bytearray,
    lambda parts: range(*parts),
    collections.OrderedDict,
    collections.Counter,
    lambda parts: collections.defaultdict({"list": list}[parts[0]], parts[1]),
    lambda parts: collections.deque(*parts),
    lambda parts: array(*parts),
    lambda parts: array(*parts)[()],
    lambda parts: torch.frombuffer(bytearray(parts[2]), dtype=parts[0]).view(parts[1]),
    torch.Size,
    lambda name: getattr(torch, name),
    torch.device,
    pathlib.Path,
    datetime.datetime.fromisoformat,
    datetime.date.fromisoformat,
    lambda parts: datetime.timedelta(*parts),
    decimal.Decimal,
    lambda parts: fractions.Fraction(*parts),
    lambda fields: argparse.Namespace(**fields),
    lambda fields: types.SimpleNamespace(**fields),
]


def decode(data):
    return msgpack.decode(data, ext_hook=lambda code, inner: EXTENSIONS[code](decode(inner)))


def names_of(group):
    patterns = group.get("patterns", [])
    return sorted(group["names"] + ["".join(texts) for lists in patterns for texts in itertools.product(*lists)])


def read_manifest(folder):
    envelope = json.loads((folder / "manifest.json").read_bytes())
    assert (envelope["format"], envelope["version"]) == ("dcheckpoint", 1)
    text = json.dumps(envelope["body"], separators=(",", ":"), ensure_ascii=False)
    assert xxhash.xxh3_128_hexdigest(text.encode()) == envelope["checksum"]
    return envelope["body"]


def read_boxes(folder, manifest):
    """By name, the writer, offset and content of each stored box. Every checksum is checked."""
    boxes = collections.defaultdict(list)
    order = sorted(name for group in manifest["tensors"] for name in names_of(group))
    for kind, rank, part, size, header, block, content, first, last in manifest["files"]:
        path = folder / f"{kind}-{rank:05}-{part}-{manifest['id']}.safetensors"
        data, tensors = path.read_bytes(), safetensors.torch.load_file(path)
        sums = tensors.pop("%checksums").numpy().tobytes()
        body = data[: -len(sums)]
        assert len(data) == size and xxhash.xxh3_128_hexdigest(data[:header] + sums) == content
        assert sums == b"".join(xxhash.xxh3_64_digest(body[at : at + block]) for at in range(0, len(body), block))
        for key, tensor in tensors.items():
            name, _, corner = key.partition("%[")
            assert kind == "values" or name in order[first : last + 1]
            boxes[name].append((rank, json.loads("[" + corner) if corner else [0] * tensor.dim(), tensor))
    return boxes


def joined(boxes, shape=None):
    ends = [[at + length for at, length in zip(offset, part.shape, strict=True)] for _, offset, part in boxes]
    whole = torch.empty(shape or [max(each) for each in zip(*ends, strict=True)], dtype=boxes[0][2].dtype)
    for (_, offset, part), end in zip(boxes, ends, strict=True):
        whole[tuple(map(slice, offset, end))] = part
    return whole


def read(folder, rank):
    """Every entry that this saving rank held, the library's notes included."""
    manifest = read_manifest(folder)
    boxes, entries = read_boxes(folder, manifest), {}

    def owner_in(group):
        return manifest["rank_lists"][group["owners"]][rank] if "owners" in group else 0

    for group in manifest["tensors"]:
        for name in names_of(group) if (owner := owner_in(group)) >= 0 else ():
            if group.get("differs"):
                entries[name] = joined([box for box in boxes[name] if box[0] == owner])
            else:
                entries[name] = joined(boxes[name], manifest["tilings"][group["tiling"]]["shape"])
    for group in manifest["values"]:
        if (owner := owner_in(group)) >= 0:
            names = names_of(group)
            if "data" in group:
                data = base64.b64decode(group["data"])
            else:
                data = joined([box for box in boxes[names[0]] if box[0] == owner]).numpy().tobytes()
            entries |= dict.fromkeys(names, decode(data))
    return entries | {alias: entries[name] for alias, name in manifest["aliases"].items()}
