"""An opened checkpoint: a read-only mapping from names to plain values and lazy tensors."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NoReturn

import torch

from dcheckpoint import names, reading
from dcheckpoint.errors import CheckpointError, MismatchError, nearest, some
from dcheckpoint.formats.catalog import Boxed, Catalog, StoredTensor, StoredValue
from dcheckpoint.formats.detect import BY_TP_RANK, TAKE_SPLITS, open_catalog
from dcheckpoint.progress import log
from dcheckpoint.sharding.box import Box
from dcheckpoint.sharding.specs import Split
from dcheckpoint.state.roles import MOMENTS, PARAMETERS
from dcheckpoint.storage import Store, open_store
from dcheckpoint.weights import lora, quantized
from dcheckpoint.weights.derived import is_disputed
from dcheckpoint.weights.lazy import LazyTensor
from dcheckpoint.weights.quantized import Packing, Quantization
from dcheckpoint.weights.renamed import renamed
from dcheckpoint.weights.tensor_parallel import of_tp_rank
from dcheckpoint.weights.tree import below, nested


class NoSuchEntryError(CheckpointError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Checkpoint(Mapping[str, Any]):
    """An entry that differed between the saving ranks gives the lowest rank's; `versions` gives them all."""

    def __init__(self, catalog: Catalog, packing: Packing | None = None, *, is_cut: bool = False) -> None:
        self.catalog, self._packing, self._is_cut = catalog, packing, is_cut

    @property
    def format(self) -> str:
        return self.catalog.file_format

    @property
    def quantization(self) -> Quantization | None:
        """How the weights are quantized, if they are. Settings that do not fit the tensors are an error."""
        return self._packing.quantization if self._packing else None

    @property
    def optimizer_map(self) -> dict[str, dict[str, bool]]:
        """For each parameter, its optimizer states, and whether each is shaped like it."""
        catalog = self.catalog
        states: dict[str, dict[str, bool]] = {}
        owners = {}
        for name in catalog.values:
            if name.endswith(names.KIND) and catalog.values[name].read() == "optimizer":
                prefix = name.removesuffix(names.KIND) + "/"
                for other in catalog.values:
                    if other.startswith(prefix) and other.endswith(names.OPTIONS):
                        owner = other.removesuffix(names.OPTIONS)
                        owners[owner] = states.setdefault(owner.removeprefix(prefix), {})
        for name in (*catalog.tensors, *catalog.values):
            owner, _, key = name.rpartition("/")
            if owner in owners and not names.is_note(name):
                tensor = catalog.tensors.get(name)
                owners[owner][names.unescape(key)] = tensor is not None and tensor.role in MOMENTS
        return states

    def renamed(self, rename: Callable[[str], str | None]) -> "Checkpoint":
        """This checkpoint under other names. An entry for which `rename` gives None is left out.

        Optimizer states follow their parameter, unless `rename` itself changes their names.
        """
        return Checkpoint(renamed(self.catalog, rename), self._packing, is_cut=self._is_cut)

    def dequantized(self, dtype: torch.dtype | None = None) -> "Checkpoint":
        """The plain model, all in `dtype`. A checkpoint that is not quantized is given as it is.

        With no `dtype`, the unquantized tensors keep theirs, and the others take the largest one's.
        This reads the quantized layers' biases, since a strict load may leave those that are all zero.
        """
        self._require_whole("dequantized")
        return Checkpoint(quantized.dequantized(self.catalog, self._packing, dtype)) if self._packing else self

    def packed(self, splits: Mapping[str, Split]) -> "Checkpoint":
        """One tensor-parallel rank's pieces, still packed. They load with no `Layout`.

        `splits` gives, by a pattern for the module, the split of its plain weight [outputs, inputs].
        """
        self._require_whole("packed")
        packing = self._packing or Packing(self.catalog)
        return Checkpoint(quantized.cut(self.catalog, packing, splits), self._packing, is_cut=True)

    def merged(
        self,
        adapter: "str | os.PathLike[str] | Checkpoint",
        *,
        config: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Checkpoint":
        """This checkpoint with a LoRA adapter merged in: a PEFT folder, or a checkpoint of a peft model.

        `config` is the `adapter_config.json` or its folder, if that is not with the adapter.
        """
        self._require_whole("merged")
        if not isinstance(adapter, Checkpoint):
            adapter = open(adapter, storage_options=storage_options)
        settings = lora.find_settings(adapter.catalog, None if config is None else open_store(config, storage_options))
        return Checkpoint(lora.merged(self.catalog, adapter.catalog, settings))

    def _require_whole(self, view: str) -> None:
        if self._is_cut:
            raise CheckpointError(
                f".{view}() needs whole tensors, and .packed() has cut these. To give each rank its part of plain "
                "weights, leave out .packed() and load with a Layout"
            )

    def read(self, key: str = "") -> Any:
        """Read what lies at `key` into nested dicts of CPU tensors and plain values. No live state is needed.

        The empty key reads everything. Lists, tuples and keys that are not text come back as they were saved, tied
        tensors are one object, and an optimizer is a state dict. An entry that differed between the saving ranks
        is the lowest rank's, except that such a parameter is an error.

            model.load_state_dict(dc.open("step-100").read("model"))
        """
        if not isinstance(key, str):
            raise CheckpointError(f"key must be a name such as 'model', not {key!r}")
        key = key.strip("/")
        catalog = below(self.catalog, key)
        if key and not catalog.tensors and not catalog.values:
            return self[key]  # a level inside a plain value, or else the error that names the nearest entries
        requests: dict[int, reading.Request] = {}

        def leaf(name: str, tensor: StoredTensor) -> torch.Tensor:
            if self._has_diverged(name):
                raise diverged(name)
            if id(tensor) not in requests:
                into = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                requests[id(tensor)] = reading.Request(tensor, Box.whole(tensor.shape), into)
            return requests[id(tensor)].into

        tree = nested(catalog, key, leaf)
        reading.read(list(requests.values()))
        return tree

    def versions(self, name: str) -> list[Any]:
        """What each saving rank held under `name`, or None where it held nothing."""
        holder, _, level = name.rpartition("/")
        if name not in self.catalog.values and name not in self.catalog.tensors and name in self._inner_values:
            return [
                held.get(names.unescape(level)) if isinstance(held, dict) else None for held in self.versions(holder)
            ]
        versions, lowest = self.catalog.versions.get(name), self._entry(name)
        if versions is None:
            return [self[name]] * self.catalog.world_size
        held = {o: _given(versions.of(o) if versions.of else lowest) for o in set(versions.owners) - {-1}}
        return [held.get(owner) for owner in versions.owners]

    def __getitem__(self, name: str) -> Any:
        if self._has_diverged(name):
            return LazyTensor(_Diverged(name, self.catalog.tensors[name]))
        return _given(self._entry(name))

    def _has_diverged(self, name: str) -> bool:
        tensor = self.catalog.tensors.get(name)
        return tensor is not None and tensor.role in PARAMETERS and is_disputed(self.catalog, name)

    def _entry(self, name: str) -> StoredTensor | StoredValue:
        catalog = self.catalog
        found = catalog.tensors.get(name) or catalog.values.get(name) or self._inner_values.get(name)
        if found is None:
            close = nearest(name, self) if isinstance(name, str) else []
            hint = f"; the nearest names are {', '.join(close)}" if close else ""
            raise NoSuchEntryError(f"{catalog.url} has no entry {name!r}{hint}")
        return found

    @cached_property
    def _inner_values(self) -> dict[str, StoredValue]:
        """Each level of the small dicts, by name: `scheduler/last_epoch` as well as `scheduler`."""
        inner: dict[str, StoredValue] = {}

        def descend(name: str, value: Any, read: Callable[[], Any]) -> None:
            if isinstance(value, dict) and all(isinstance(key, str) for key in value):
                for key, item in value.items():
                    level = inner[f"{name}/{names.escape(key)}"] = StoredValue(lambda key=key: read()[key])  # type: ignore[misc]
                    descend(f"{name}/{names.escape(key)}", item, level.read)

        for name, stored in self.catalog.values.items():
            if stored.small and not names.is_note(name):
                descend(name, stored.read(), stored.read)
        return inner

    @cached_property
    def _names(self) -> list[str]:
        return [name for name in (*self.catalog.tensors, *self.catalog.values) if not names.is_note(name)]

    def __contains__(self, name: object) -> bool:
        return name in self.catalog.tensors or name in self.catalog.values or name in self._inner_values

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint at {self.catalog.url}, {len(self)} entries>"


def _given(entry: StoredTensor | StoredValue) -> Any:
    return LazyTensor(entry) if isinstance(entry, StoredTensor) else entry.read()


def diverged(name: str) -> MismatchError:
    """The error for a parameter that the saving ranks held differently."""
    return MismatchError(
        f"the parameter {name} differed between the ranks that saved it: they had diverged, or it was a shard "
        "that no Layout described. Pass the module as PerRank(module) for each rank's own, or "
        "replicas='lowest' for the lowest rank's"
    )


class _Diverged(Boxed):
    def __init__(self, name: str, like: StoredTensor) -> None:
        self._name, self.shape, self.dtype = name, like.shape, like.dtype

    def extents(self, box: Box) -> NoReturn:
        raise diverged(self._name)


def open(
    path: str | os.PathLike[str] | Store,
    *,
    storage_options: Mapping[str, Any] | None = None,
    tp_rank: int | None = None,
    splits: Mapping[str, int] | None = None,
) -> Checkpoint:
    """Open a checkpoint of any known format. No tensor bytes are read until they are asked for.

    `tp_rank` gives one tensor-parallel rank's pieces, with the pipeline stages merged. `splits` gives, by
    pattern, the dimension along which such pieces join, where the format does not record it.
    """
    catalog = open_catalog(open_store(path, storage_options), tp_rank, splits)
    if splits and catalog.file_format not in TAKE_SPLITS:
        log.warning("%s records its tensors' shapes, so the splits %s have no effect", catalog.url, some(list(splits)))
    if tp_rank is not None and catalog.file_format not in BY_TP_RANK:
        catalog = of_tp_rank(catalog, tp_rank)
    return Checkpoint(catalog, Packing(catalog))
