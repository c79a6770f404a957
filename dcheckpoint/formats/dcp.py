"""Folders that `torch.distributed.checkpoint` wrote."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.formats import pickles
from dcheckpoint.formats.catalog import Boxed, Catalog, Extent, StoredValue
from dcheckpoint.formats.dcp_chunks import HEAD, Batch, Item, Parsed, put_in_batches
from dcheckpoint.formats.source import Folder, Span, parsing, refuse_pointer
from dcheckpoint.formats.trees import catalog_of_tree
from dcheckpoint.formats.views import DTYPES, SIZE_CALLS, sizes
from dcheckpoint.sharding.box import Box, Shape, cover_fault
from dcheckpoint.sharding.parting import Parting, parting_of_chunks
from dcheckpoint.state.values import MAX_DEPTH

FORMAT = "dcp"
METADATA = ".metadata"

_MOST_CUT_DIMENSIONS = 8

_Items = Mapping[Shape | None, Item]
"""The items of one entry, by the offset of the chunk that each holds."""


class _Tensor(Boxed):
    def __init__(self, name: str, said: Mapping[str, Any], items: _Items, sound: set[Any]) -> None:
        properties = said["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        self.shape, self.dtype = sizes(said["size"]), DTYPES[dtype.name]
        self._name, self._said, self._items, self._sound = name, said["chunks"], items, sound
        self._chunks: list[tuple[Box, Item]] | None = None
        if self.nbytes > sum(item.length for item in items.values()):
            raise DamagedError(f"{name} is damaged: its stored chunks are too small for its shape {list(self.shape)}")

    def _check(self) -> list[tuple[Box, Item]]:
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
        return tuple(Box(sizes(c.state["offsets"]), sizes(c.state["sizes"])) for c in self._said)

    def _reached(self, box: Box) -> Iterator[tuple[Box, Item]]:
        if self._chunks is None:
            self._chunks = self._check()
        return (chunk for chunk in self._chunks if chunk[0].intersect(box))

    def indexes(self, box: Box) -> list[Batch]:
        return [item.batch for _, item in self._reached(box)]

    def extents(self, box: Box) -> list[Extent]:
        return [item.extent(held, self.dtype) for held, item in self._reached(box)]


def catalog_of(folder: Folder) -> Catalog:
    span = Span(folder.file(METADATA))
    where = span.file.url
    refuse_pointer(span.head, where)
    with parsing(where):
        metadata = pickles.parse(span.at(0, span.size), where, calls=SIZE_CALLS)[0].state
        described = metadata["state_dict_metadata"]
        items, files = _items(folder, metadata["storage_data"], described)
        paths = metadata.get("planner_data")
        paths = paths if isinstance(paths, dict) else {}
        tree: dict[Any, Any] = {}
        sound: set[Any] = set()
        for key in {**paths, **described}:  # only the paths are in the order of the saved state
            if key not in described:
                continue
            if _is_tensor(described[key]):
                node: Any = _Tensor(f"{key} of {folder.url}", described[key].state, items.get(key, {}), sound)
            else:
                (item,) = items[key].values()
                node = StoredValue(item.value, small=item.length <= HEAD and not folder.store.remote)
            _plant(tree, paths.get(key, (key,)), node)
        ranks = len({name.removeprefix("__").partition("_")[0] for name in files})
        layout = f"{ranks} writing rank{'s' * (ranks != 1)}"
        # A job may well save a few loose tensors, and load them under the same keys.
        of_module = tree.keys() <= {"weight", "bias"} or any("." in str(key) for key in tree)
        return catalog_of_tree(
            FORMAT, folder.store, _with_lists(tree), of_module, world_size=max(ranks, 1), saved_layout=layout
        )


def _is_tensor(described: pickles.Record) -> bool:
    return not described.name.endswith(".BytesStorageMetadata")


def _items(
    folder: Folder, storage: Mapping[Any, Any], described: Mapping[str, Any]
) -> tuple[dict[str, dict[Shape | None, Item]], list[str]]:
    """The items of each entry, and the names of the files."""
    items: dict[str, dict[Shape | None, Item]] = {}
    by_file: dict[str, list[Item]] = {}
    for index, info in storage.items():
        key, offset, place = index.state["fqn"], index.state.get("offset"), info.state
        name = place["relative_path"]
        if type(key) is not str or type(name) is not str:
            raise TypeError("an entry or a file has no proper name")
        if encodings := place.get("transform_descriptors"):
            how = encodings[0] if type(encodings[0]) is str else "an extension"
            raise CheckpointError(f"{folder.url}: {key} is encoded with {how!r}, which is not read")
        neighbours = by_file.setdefault(name, [])
        file = neighbours[0].file if neighbours else folder.file(name, METADATA)
        start, length = sizes((place["offset"], place["length"]))
        item = Item(file, start, length, _is_tensor(described[key]))
        neighbours.append(item)
        items.setdefault(key, {})[None if offset is None else sizes(offset)] = item
    parsed = Parsed()
    for neighbours in by_file.values():
        put_in_batches(neighbours, parsed)
    return items, list(by_file)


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
