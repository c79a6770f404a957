"""The catalog of stored boxes: what every format gives, and all that the engines know of formats."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec
import torch

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError, StorageError
from dcheckpoint.sharding.box import Box, Shape
from dcheckpoint.sharding.parting import Parting
from dcheckpoint.state.roles import Role
from dcheckpoint.storage import Reader, Store


class DataFile:
    """A file that holds tensor bytes. A format makes one object per file."""

    block = 0
    """Reads start and end on multiples of this, or at the file's end, so that `check` sees whole blocks."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self.store, self.name, self.size = store, name, size
        self.held: list[Reader] = []
        """Readers that loads keep open, through which the file can be read after its name is gone."""

    @property
    def url(self) -> str:
        """Names the bytes: ranks share reads between files of equal `url`."""
        return self.store.where(self.name)

    def open(self, shared: bool = False) -> Reader:
        try:
            return self.store.open(self.name, shared)
        except NotFoundError:
            if not self.held:
                raise
        return _Borrowed(self)

    def missing(self) -> CheckpointError:
        """Give the error to raise when the storage says that this file is not there."""
        return DamagedError(f"{self.url} is missing")

    def check(self, data: memoryview, offset: int) -> None:
        """Raise `DamagedError` unless these are the bytes that were written at `offset`."""


class _Borrowed(Reader):
    """Reads a deleted file through a reader that somebody else holds open."""

    def __init__(self, file: DataFile) -> None:
        self._file = file

    def read_into(self, buffer: memoryview, offset: int, count: int) -> None:
        for reader in self._file.held.copy():
            with contextlib.suppress(StorageError):  # NFS does not keep a file that another machine deleted
                return reader.read_into(buffer, offset, count)
        raise NotFoundError(f"{self._file.url} does not exist")

    def close(self) -> None:
        pass


class Extent(msgspec.Struct, frozen=True):  # a file holds its extents, so the cycle collector must see them
    """A box of a tensor, and where its elements lie in a file (little-endian)."""

    box: Box
    file: DataFile
    start: int
    """The byte position of the box's first element."""
    strides: Shape | None = None
    """In elements, and never negative. None means row-major with no gaps."""


class Index(Protocol):
    """Something that must be read before extents are known, such as a file's header."""

    def load(self) -> None:
        """Read it, unless that was done. Different indexes load side by side."""


class StoredTensor(ABC):
    """A global tensor of a checkpoint. Tied tensors are one object under several names."""

    shape: Shape
    dtype: torch.dtype
    role: Role = Role.LOOSE
    placements: tuple[int | None, ...] | None = None
    """If it was a DTensor, the dimension that each mesh dimension cut."""
    padded: bool = False
    """Whether its end may be padding, so that a load with `Split(size=...)` may leave that out."""
    tp_ranks: tuple[int, ...] | None = None
    """The tensor-parallel ranks that held it, if not all did: a row-parallel bias may be on the first alone."""
    never_cast: str | None = None
    """Why its values mean nothing in another dtype, if so. A load that would cast it fails with this."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def parting(self) -> Parting | None:
        """Tell how the saving ranks had cut it, if they had."""
        return None

    def boxes(self) -> Sequence[Box]:
        """List the boxes that can be read. Only one rank's version of a sharded tensor has less than the whole."""
        return [Box.whole(self.shape)]


class Boxed(StoredTensor):
    """A tensor whose elements lie in files as they are."""

    def indexes(self, box: Box) -> Iterable[Index]:
        """What `extents(box)` will have to read. Naming it here lets the engine read it in parallel."""
        return ()

    @abstractmethod
    def extents(self, box: Box) -> Iterable[Extent]:
        """Extents that do not overlap and together hold all of `box`. They may hold more."""


class Listed(Boxed):
    """A tensor whose extents are known from the start."""

    def __init__(self, shape: Shape, dtype: torch.dtype, extents: Sequence[Extent]) -> None:
        self.shape, self.dtype, self._extents = shape, dtype, extents

    def extents(self, box: Box) -> Sequence[Extent]:
        return self._extents


class Computed(StoredTensor):
    """A tensor made from boxes of others. The engine asks for a few megabytes of it at a time."""

    @abstractmethod
    def inputs(self, box: Box) -> Sequence[tuple[StoredTensor, Box]]:
        """The boxes of other tensors that `box` is made from."""

    @abstractmethod
    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """`box`, in `dtype`, from CPU tensors that hold what `inputs(box)` named and may be overwritten."""


@dataclass(frozen=True)
class StoredValue:
    """A plain value of a checkpoint."""

    read: Callable[[], Any]
    """Gives the value. The caller may change what it gets."""
    small: bool = True
    """Whether reading it costs next to nothing."""
    encoded: Callable[[], StoredTensor] | None = None
    """For a value in a native file: gives its encoding as a flat tensor of bytes, which can be read in parts."""
    lazy: Callable[[], Any] | None = None
    """For a value in a pickle: gives it with a `LazyArray` in the place of each large NumPy array."""


@dataclass(frozen=True)
class Versions:
    """An entry that the saving ranks did not all hold alike."""

    owners: Sequence[int]
    """For each saving rank, the lowest rank that held the same, or -1 if it held none."""
    of: Callable[[int], StoredTensor | StoredValue] | None = None
    """An owner's version. None when all that held the entry agreed."""


@dataclass(frozen=True)
class Catalog:
    """Everything in a checkpoint, by name. Making one reads no tensor bytes.

    A plain subtree may be one value, or one value per leaf. An optimizer at NAME has the value
    `NAME/%kind` = "optimizer", the value `NAME/PARAMETER/%options` (a dict, empty if the format has
    none) for each parameter, and its states at `NAME/PARAMETER/KEY`, where PARAMETER is the parameter's
    full name. States that are shaped like their parameter have `Role.MOMENT`, others `Role.STATE`.
    A list or tuple that holds tensors has `NAME/%kind` = "list" or "tuple" and its items at `NAME/0`...
    """

    format: str
    """The format whose conventions the entries follow. A checkpoint converted to native keeps its source's."""
    store: Store
    """The folder, where side files such as `config.json` lie."""
    tensors: dict[str, StoredTensor]
    values: dict[str, StoredValue] = field(default_factory=dict)
    file: str | None = None
    """The name of the weights file or index in `store`, for formats that have just one."""
    identity: str | None = None
    """Tells this checkpoint from any other, wherever it is copied, for formats that record that."""
    world_size: int = 1
    versions: dict[str, Versions] = field(default_factory=dict)
    """For these names, `tensors` and `values` give the lowest rank's version."""
    positions: dict[str, list[list[str]]] = field(default_factory=dict)
    """For an optimizer whose groups were stored in order, the PARAMETERs of each group."""
    by_position: frozenset[str] = frozenset()
    """Optimizers that were stored without names. Their PARAMETERs are inferred, or else are numbers."""
    optional: frozenset[str] = frozenset()
    """Entries that a strict load may leave, such as a quantizer's additions. They are reported."""
    weights_only: bool = False
    """Whether this is a published model under `model/`, which may lack tied twins or a prefix."""
    saved_layout: str = ""
    """The parallel layout that wrote it, in words."""
    files: Callable[[int], Sequence[DataFile]] = lambda most: ()
    """Gives all of its data files, or none if there are more than `most` or the format does not list them."""

    @property
    def file_format(self) -> str:
        """The format of the files themselves. Only native ones record an identity."""
        return "native" if self.identity else self.format

    @property
    def url(self) -> str:
        """What to call it in a message: its file if it is no more than that, or else its folder."""
        return self.store.where(self.file) if self.file and self.format != "hf" else self.store.url
