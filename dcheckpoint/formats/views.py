"""The tensors of a pickle that torch wrote, as views of ranges of a file."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.formats.catalog import Boxed, Computed, Extent, Index, StoredTensor
from dcheckpoint.formats.pickles import Calls, Record
from dcheckpoint.formats.zips import Region
from dcheckpoint.sharding.box import Box, Shape, is_dense
from dcheckpoint.sizes import GIB, format_size

EXPANSION_LIMIT = 1 * GIB
"""How much larger than its storage a tensor with repeated elements may be."""

DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

_STORAGES = {
    "UntypedStorage": torch.uint8,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "BoolStorage": torch.bool,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QUInt8Storage": torch.uint8,
    "QInt8Storage": torch.int8,
    "QInt32Storage": torch.int32,
    "QUInt4x2Storage": torch.uint8,
    "QUInt2x4Storage": torch.uint8,
}


def sizes(numbers: Any) -> Shape:
    """`numbers` as a shape, offset or strides that torch can hold."""
    found = tuple(numbers)
    if len(found) > 64:
        raise ValueError("a tensor has more than 64 dimensions")
    for number in found:
        if type(number) is not int or not 0 <= number < 2**62:
            raise ValueError("a tensor has an impossible size or position")
    if 0 in found and math.prod(filter(None, found)) >= 2**62:
        raise ValueError("a tensor has an impossible size")
    return found


def _size(numbers: Any) -> torch.Size:
    if any(type(number) is not int or number.bit_length() > 62 for number in numbers):
        raise ValueError("a torch.Size holds what is no size")
    return torch.Size(numbers)


SIZE_CALLS: Calls = {"torch.Size": _size}


class View(Boxed):
    """A tensor of a torch.save file. `offset` is in bytes, from the start of `region`."""

    def __init__(self, region: Region, offset: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> None:
        self.region, self.offset, self.shape, self.strides, self.dtype = region, offset, shape, strides, dtype
        self.dense = is_dense(shape, strides)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        if self.dense or 0 in self.shape:
            return self.nbytes
        return self.dtype.itemsize * (1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)))

    def indexes(self, box: Box) -> Sequence[Index]:
        return () if self.region.ready else (self.region,)

    def extents(self, box: Box) -> list[Extent]:
        region = self.region
        region.load()
        strides = None if self.dense else self.strides
        return [Extent(Box.whole(self.shape), region.file, region.start + self.offset, strides)]

    def read(self) -> torch.Tensor:
        """For a tensor that is part of a plain value."""
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        data = torch.frombuffer(self.region.read(self.offset, self.span), dtype=torch.uint8)
        return data.view(self.dtype).as_strided(self.shape, self.strides)


class _Signed(Computed):
    """A view that torch conjugates or negates as it is used."""

    def __init__(self, view: View, conjugate: bool, negate: bool) -> None:
        self._view, self._conjugate, self._negate = view, conjugate, negate
        self.shape, self.dtype = view.shape, view.dtype
        if not (view.dtype.is_complex or view.dtype in (torch.float16, torch.float32, torch.float64)):
            raise ValueError("a tensor of this dtype cannot be a conjugate or negative view")

    def inputs(self, box: Box) -> list[tuple[StoredTensor, Box]]:
        return [(self._view, box)]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        values = inputs[0].conj() if self._conjugate else inputs[0]
        return -values if self._negate else values


class _DTensorShard(Boxed):
    """A DTensor of which the file holds only one rank's part. It is listed, and reading it is an error."""

    def __init__(self, where: str, shape: Shape, local: StoredTensor) -> None:
        self._where, self._held, self.shape, self.dtype = where, local.shape, shape, local.dtype

    def extents(self, box: Box) -> NoReturn:
        raise CheckpointError(
            f"{self._where} holds only one rank's part of a DTensor: {list(self._held)} of {list(self.shape)}. Load "
            "each rank's file with torch.load, in a job of the layout that saved them, and save that with dc.save"
        )


class _Storage(Record):
    def __init__(self, region: Region, start: int, size: int, dtype: torch.dtype) -> None:
        super().__init__("torch.Storage", ())
        self.region, self.start, self.size, self.dtype = region, start, size, dtype


class Rebuilder:
    """Stands in for torch's functions while one pickle is read. `locate(key, size)` finds a storage."""

    def __init__(self, where: str, locate: Callable[[str, int], Region]) -> None:
        self._where, self._locate = where, locate
        self.regions: dict[str, Region] = {}
        self._views: dict[tuple[Any, ...], View] = {}

    def calls(self) -> Calls:
        rebuilders: dict[str, Callable[..., Any]] = {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_v3,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
            "torch._tensor._rebuild_from_type": self._subclass,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
        }
        return {**SIZE_CALLS, **rebuilders}

    def storage(self, identity: Any) -> Record:
        if identity[0] == "module":  # the non-zip format keeps the source of a module's class
            return Record(identity[1].name)
        _, kind, key, _, count, *rest = identity
        dtype = _STORAGES[kind.name.rpartition(".")[2]]
        if type(key) is not str or type(count) is not int or count < 0:
            raise ValueError("a storage has no proper key and size")
        size = count * dtype.itemsize
        region = self.regions.get(key)
        if region is None:
            region = self.regions[key] = self._locate(key, size)
        if size > region.size:
            raise DamagedError(f"{self._where} is damaged: a storage has {region.size} bytes, and needs {size}")
        if rest and rest[0] is not None:  # before torch 0.4, a storage could be a part of another
            start, length = sizes(rest[0][1:])
            return _Storage(region, start * dtype.itemsize, min(length, count - start) * dtype.itemsize, dtype)
        return _Storage(region, 0, size, dtype)

    def _tensor_v3(self, *args: Any) -> StoredTensor:
        return self._tensor(*args[:6], *args[7:], dtype=DTYPES[args[6].name])

    def _tensor(
        self, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any, dtype: torch.dtype | None = None
    ) -> StoredTensor:
        dtype, shape, strides = dtype or storage.dtype, sizes(shape), sizes(strides)
        if type(storage) is not _Storage or type(offset) is not int or offset < 0 or str(dtype).startswith("torch.q"):
            raise ValueError("a tensor has no proper storage")
        start = offset * dtype.itemsize
        view = View(storage.region, storage.start + start, shape, strides, dtype)
        if len(shape) != len(strides) or (0 not in shape and start + view.span > storage.size):
            raise DamagedError(f"{self._where} is damaged: a tensor of shape {list(shape)} lies outside its storage")
        if not view.dense and view.nbytes > storage.size + EXPANSION_LIMIT:
            raise CheckpointError(
                f"{self._where} is refused: a tensor of shape {list(shape)} repeats its elements beyond the "
                f"limit of {format_size(EXPANSION_LIMIT)}"
            )
        view = self._views.setdefault((storage.region, view.offset, shape, strides, dtype), view)
        flags = rest[2] if len(rest) > 2 and rest[2] else {}
        if flags.get("conj") or flags.get("neg"):
            return _Signed(view, bool(flags.get("conj")), bool(flags.get("neg")))
        return view

    def _subclass(self, rebuild: Record, kind: Record, args: tuple[Any, ...], state: Any) -> Any:
        """A subclass may give its elements any meaning, so only torch's own classes are read."""
        if kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer"):
            if rebuild.name == "torch._utils._rebuild_tensor_v2":
                return self._tensor(*args)
            if rebuild.name == "torch._utils._rebuild_tensor_v3":
                return self._tensor_v3(*args)
            return Record(rebuild.name, ())
        if kind.name.startswith("torch.distributed.") and kind.name.endswith(".DTensor"):
            return self._dtensor(sizes(args[2]), _fields(state))
        return Record(kind.name, ())

    def _dtensor(self, shape: Shape, fields: dict[str, Any]) -> Any:
        """A DTensor is a plain tensor if this rank held all of it, and none of it was a partial sum."""
        local = fields["_local_tensor"]
        if not isinstance(local, StoredTensor):
            return local
        placements = _fields(fields["_spec"].state)["placements"]
        if local.shape == shape and not any("Partial" in placement.name for placement in placements):
            return local
        return _DTensorShard(self._where, shape, local)


def _fields(state: Any) -> dict[str, Any]:
    """The attributes in an object's pickled state, which has those in slots apart."""
    parts = state if isinstance(state, tuple) else (state,)
    return {key: value for part in parts for key, value in (part or {}).items()}
