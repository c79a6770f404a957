"""Folders that `torch.distributed.checkpoint` wrote."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dcheckpoint.errors import CheckpointError, DamagedError, MismatchError, NotFoundError, some
from dcheckpoint.formats import dcp_safetensors, pickles
from dcheckpoint.formats.catalog import Boxed, Catalog, DataFile, Extent, Index, StoredTensor, StoredValue, Versions
from dcheckpoint.formats.dcp_chunks import HEAD, Item, Parsed, put_in_batches
from dcheckpoint.formats.dcp_safetensors import Header, Shard
from dcheckpoint.formats.plain import value_of
from dcheckpoint.formats.source import Folder, Span, parsing, refuse_pointer
from dcheckpoint.formats.trees import catalog_of_tree
from dcheckpoint.formats.views import DTYPES, SIZE_CALLS, sizes
from dcheckpoint.sharding.box import Box, Shape, cover_fault
from dcheckpoint.sharding.parting import Parting, parting_of_chunks
from dcheckpoint.state.values import MAX_DEPTH

FORMAT = "dcp"
METADATA = ".metadata"

_HF_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_OF_A_RANK = re.compile(r"__(\d{1,6})(?:\.metadata|_\d+\.distcp)")
_MOST_CUT_DIMENSIONS = 8

_Node = StoredTensor | StoredValue
_Items = Mapping[Shape | None, Item | Shard]
"""The items of one entry, by the offset of the chunk that each holds."""


class _Tensor(Boxed):
    def __init__(self, name: str, said: Mapping[str, Any], items: _Items, sound: set[Any]) -> None:
        self.shape, self.dtype = sizes(said["size"]), _dtype(said)
        self._name, self._said, self._items, self._sound = name, said["chunks"], items, sound
        self._chunks: list[tuple[Box, Item | Shard]] | None = None
        if self.nbytes > sum(item.length for item in items.values()):
            raise DamagedError(f"{name} is damaged: its stored chunks are too small for its shape {list(self.shape)}")

    def _check(self) -> list[tuple[Box, Item | Shard]]:
        with parsing(self._name):
            boxes = tuple(box for box in self._boxes() if 0 not in box.shape)
            if (self.shape, boxes) not in self._sound:
                cut = {dim for box in boxes for dim, length in enumerate(box.shape) if length != self.shape[dim]}
                fault = "it is cut too often" if len(cut) > _MOST_CUT_DIMENSIONS else cover_fault(self.shape, boxes)
                if fault:
                    raise DamagedError(f"{self._name} is damaged: {fault}")
                self._sound.add((self.shape, boxes))
            only = self._items.get(None) if len(boxes) == 1 else None
            return [(box, only or self._items[box.offset]) for box in boxes]

    def parting(self) -> Parting | None:
        with parsing(self._name):
            return parting_of_chunks(self.shape, self._boxes())

    def _boxes(self) -> tuple[Box, ...]:
        return tuple(map(_box, self._said))

    def _reached(self, box: Box) -> Iterator[tuple[Box, Item | Shard]]:
        if self._chunks is None:
            self._chunks = self._check()
        return (chunk for chunk in self._chunks if chunk[0].intersect(box))

    def indexes(self, box: Box) -> list[Index]:
        return [item.batch for _, item in self._reached(box)]

    def extents(self, box: Box) -> list[Extent]:
        return [item.extent(held, self.dtype) for held, item in self._reached(box)]


@dataclass(frozen=True)
class _Entry:
    """What one metadata file says of one key."""

    path: Sequence[Any]
    said: Mapping[str, Any] | None
    """The size, dtype and chunks of a tensor. None for a plain value."""
    items: _Items

    @property
    def is_whole(self) -> bool:
        return self.said is None or [chunk.state["sizes"] for chunk in self.said["chunks"]] == [self.said["size"]]


def catalog_of(folder: Folder, indexes: list[str]) -> Catalog:
    if _HF_SHARD.fullmatch(indexes[0]):
        return dcp_safetensors.catalog_of(folder, indexes)
    read = folder.each(indexes, partial(_read_metadata, folder))
    saved = [entries for entries, _ in read]
    ranks = max(len(saved), len({name.removeprefix("__").partition("_")[0] for _, files in read for name in files}))
    tree: dict[Any, Any] = {}
    sound: set[Any] = set()
    keys = list(dict.fromkeys(key for entries in saved for key in entries))
    by_node: dict[int, Versions] = {}

    def merged(key: str) -> tuple[_Node, Versions | None]:
        return _merged(
            [entries.get(key) for entries in saved], partial(_node, folder, key, sound), f"{key} of {folder.url}"
        )

    for key, (node, held) in zip(keys, folder.each(keys, merged) if len(saved) > 1 else map(merged, keys), strict=True):
        _plant(tree, next(entries[key].path for entries in saved if key in entries), node)
        if held:
            by_node[id(node)] = held
    layout = f"{ranks} writing rank{'s' * (ranks != 1)}"
    # A job may well save a few loose tensors, and load them under the same keys.
    of_module = tree.keys() <= {"weight", "bias"} or any("." in str(key) for key in tree)
    catalog = catalog_of_tree(FORMAT, folder.store, _with_lists(tree), of_module, world_size=ranks, saved_layout=layout)
    if by_node:
        _name_versions(catalog, by_node)
    return catalog


def _name_versions(catalog: Catalog, by_node: Mapping[int, Versions]) -> None:
    """Enter the versions under the names that their lowest ones got, and give them those ones' roles."""
    entries: dict[str, _Node] = {**catalog.tensors, **catalog.values}
    for name, lowest in entries.items():
        if versions := by_node.get(id(lowest)):
            catalog.versions[name] = versions
            for other in map(versions.of, set(versions.owners) - {-1}) if versions.of else ():
                if isinstance(other, StoredTensor) and isinstance(lowest, StoredTensor):
                    other.role = lowest.role


def indexes_of(folder: Folder) -> list[str]:
    """List the files that say what a save holds, and refuse a save that did not finish.

    That is `.metadata`, or one such file for each rank after `use_collectives=False`. The shards of the Hugging Face
    writer describe themselves.
    """
    if METADATA in folder.files:
        return [METADATA]
    if shards := sorted(filter(_HF_SHARD.fullmatch, folder.files)):
        return shards
    ranks = {int(match[1]) for match in map(_OF_A_RANK.fullmatch, folder.files) if match}
    needed = [f"__{rank}{METADATA}" for rank in range(max(ranks, default=0) + 1)]
    if missing := [name for name in needed if name not in folder.files]:
        lacked = METADATA if len(missing) == len(needed) else some(missing)
        raise NotFoundError(f"{folder.url} holds an unfinished DCP save: it has data files, but no {lacked}")
    return needed


def _read_metadata(folder: Folder, name: str) -> tuple[dict[str, _Entry], list[str]]:
    """Read a metadata file. Gives its entries in the order of the saved state, and the names of its data files."""
    span = Span(folder.file(name))
    where = span.file.url
    refuse_pointer(span.head, where)
    with parsing(where):
        metadata = pickles.parse(span.at(0, span.size), where, calls=SIZE_CALLS)[0].state
        described = metadata["state_dict_metadata"]
        said = {key: record.state if _is_tensor(record) else None for key, record in described.items()}
        items, files = _items(folder, name, metadata["storage_data"], said)
        paths = metadata.get("planner_data")
        paths = paths if isinstance(paths, dict) else {}
        keys = [key for key in {**paths, **said} if key in said]  # only the paths are in the order of the state
        return {key: _Entry(paths.get(key, (key,)), said[key], items.get(key, {})) for key in keys}, files


def _node(folder: Folder, key: str, sound: set[Any], entry: _Entry) -> _Node:
    if entry.said is not None:
        return _Tensor(f"{key} of {folder.url}", entry.said, entry.items, sound)
    (item,) = entry.items.values()
    assert isinstance(item, Item)
    return value_of(item.tree, small=item.length <= HEAD and not folder.store.remote)


def _merged(
    held: Sequence[_Entry | None], node_of: Callable[[_Entry], _Node], name: str
) -> tuple[_Node, Versions | None]:
    """Make one entry from what each rank saved under its key. Shards are joined, and replicas are compared."""
    entries = [entry for entry in held if entry]
    if len(held) == 1:
        return node_of(entries[0]), None
    if not all(entry.is_whole for entry in entries):
        return node_of(_joined(entries, name)), None
    first_with: dict[tuple[bytes, ...], int] = {}
    owners = [
        first_with.setdefault(tuple(item.digest() for item in entry.items.values()), rank) if entry else -1
        for rank, entry in enumerate(held)
    ]
    nodes = {rank: node_of(entry) for rank, entry in enumerate(held) if entry and owners[rank] == rank}
    versions = Versions(owners, nodes.__getitem__ if len(nodes) > 1 else None)
    return nodes[min(nodes)], versions if any(owners) else None


def _joined(entries: Sequence[_Entry], name: str) -> _Entry:
    chunks: dict[Box, pickles.Record] = {}
    items: dict[Shape | None, Item | Shard] = {}
    for entry in entries:
        if entry.said is None or entries[0].said is None or entry.said["size"] != entries[0].said["size"]:
            raise DamagedError(f"the ranks' metadata files disagree on the shape of {name}")
        for chunk in entry.said["chunks"]:
            box = _box(chunk)
            chunks[box] = chunk
            if 0 not in box.shape:
                item = entry.items[box.offset]
                first = items.setdefault(box.offset, item)
                if first is not item and first.digest() != item.digest():
                    raise MismatchError(
                        f"the ranks that held the same shard of {name} saved different values of it. Load it with "
                        "torch.distributed.checkpoint under the layout that saved it, and save it again"
                    )
    return _Entry(entries[0].path, {**(entries[0].said or {}), "chunks": list(chunks.values())}, items)


def _is_tensor(described: pickles.Record) -> bool:
    return not described.name.endswith(".BytesStorageMetadata")


def _box(chunk: pickles.Record) -> Box:
    return Box(sizes(chunk.state["offsets"]), sizes(chunk.state["sizes"]))


def _dtype(said: Mapping[str, Any]) -> torch.dtype:
    properties = said["properties"].state
    return DTYPES[(properties["dtype"] if isinstance(properties, dict) else properties[0]).name]


def _is_bare_data(said: Mapping[str, Any], offset: Shape | None, length: int) -> bool:
    """Whether an item is no longer than its chunk's elements. It is then safetensors data, and no torch.save zip."""
    boxes = (box for box in map(_box, said["chunks"]) if offset in (None, box.offset))
    return any(box.numel * _dtype(said).itemsize == length for box in boxes)


def _items(
    folder: Folder, metadata: str, storage: Mapping[Any, Any], said: Mapping[str, Mapping[str, Any] | None]
) -> tuple[dict[str, dict[Shape | None, Item | Shard]], list[str]]:
    """The items of each entry, and the names of the files."""
    items: dict[str, dict[Shape | None, Item | Shard]] = {}
    files: dict[str, DataFile] = {}
    zipped: dict[str, list[Item]] = {}
    headers: dict[str, Header | None] = {}
    for index, info in storage.items():
        key, offset, place = index.state["fqn"], index.state.get("offset"), info.state
        name = place["relative_path"]
        if type(key) is not str or type(name) is not str:
            raise TypeError("an entry or a file has no proper name")
        if encodings := place.get("transform_descriptors"):
            how = encodings[0] if type(encodings[0]) is str else "an extension"
            raise CheckpointError(f"{folder.url}: {key} is encoded with {how!r}, which is not read")
        file = files[name] = files.get(name) or folder.file(name, metadata)
        start, length = sizes((place["offset"], place["length"]))
        offset, tensor = None if offset is None else sizes(offset), said[key]
        if tensor is not None and name not in headers:  # a file has all of its tensors in one form
            headers[name] = Header(file, start) if _is_bare_data(tensor, offset, length) else None
        item: Item | Shard
        if tensor is not None and (header := headers[name]):
            item = Shard(header, key, length)
        else:
            item = Item(file, start, length, tensor is not None)
            zipped.setdefault(name, []).append(item)
        items.setdefault(key, {})[offset] = item
    parsed = Parsed()
    for neighbours in zipped.values():
        put_in_batches(neighbours, parsed)
    return items, list(files)


def _plant(tree: dict[Any, Any], path: Sequence[Any], node: Any) -> None:
    if len(path) > MAX_DEPTH or not all(type(level) is str or sizes([level]) for level in path):
        raise ValueError("an entry has no proper path")
    for level in path[:-1]:
        tree = tree.setdefault(level, {})
    if tree.setdefault(path[-1], node) is not node:
        raise ValueError("two entries have the same path")


def _with_lists(node: Any) -> Any:
    """DCP makes text of a dict's keys, so numbers are positions in a list. It drops empty dicts."""
    if not isinstance(node, dict):
        return node
    if node and all(type(level) is int for level in node) and max(node) < 2 * len(node) + 16:
        return [_with_lists(node.get(position, {})) for position in range(max(node) + 1)]
    return {level: _with_lists(item) for level, item in node.items()}
