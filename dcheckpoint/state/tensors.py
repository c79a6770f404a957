"""Live tensors of every kind, as plain local tensors and their place in a global one."""

import re
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash
from torch import nn

from dcheckpoint import dtypes, torch_private
from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.box import Box, Shape, replaced
from dcheckpoint.sharding.cut import Cut, Piece, seat_of, with_specs
from dcheckpoint.sharding.placements import Sharding, mesh_cut
from dcheckpoint.sharding.specs import Flat, Specs, Split
from dcheckpoint.state import values
from dcheckpoint.state.roles import Role

PLAIN_TYPES = (torch.Tensor, nn.Parameter)
_TENSOR_PARALLEL = ("tp", "tensor", "tensor_parallel")
_DATA_PARALLEL = ("dp", "fsdp", "data")


class OnMesh(msgspec.Struct, frozen=True, gc=False):
    """A DTensor, less its data."""

    shape: Shape
    mesh: Any
    placements: tuple[Any, ...]


class OneShard(NamedTuple):
    """A ShardedTensor, less its data. `offset` is None on a rank that holds none of it."""

    shape: Shape
    offset: Shape | None


Frame = OnMesh | OneShard | None


class Held(msgspec.Struct, eq=False):
    """A tensor of the live state under its global name.

    `local` is what this rank has of `tensor`, as `frame` says, and `specs` cut `tensor` from the global one.
    """

    name: str
    tensor: Any
    local: torch.Tensor
    role: Role
    specs: Specs = ()
    frame: Frame = None
    per_rank: bool = False
    anchor: "Held | None" = None
    """The sharded tensor that this plain one was computed from."""
    inner: "list[Held] | None" = None
    """For a wrapper subclass, the tensors that are stored in its place."""
    meaning: str | None = None
    """For a wrapper subclass, words for all that gives those their meaning."""

    @property
    def is_sharded(self) -> bool:
        return bool(self.specs or self.frame)

    @property
    def shape(self) -> Shape:
        return tuple(self.local.shape if self.frame is None else self.frame.shape)


def unwrap(name: str, tensor: torch.Tensor) -> tuple[torch.Tensor, Frame]:
    """The local tensor of a DTensor or ShardedTensor, and its frame. Needs gradients to be off."""
    live: Any = tensor
    frame: Frame = None
    if isinstance(live, torch_private.imported("torch.distributed.tensor", "DTensor")):
        live, frame = live.to_local(), OnMesh(live.shape, live.device_mesh, live.placements)
    elif isinstance(live, torch_private.sharded_tensor_type()):
        shards, shape = live.local_shards(), tuple(live.size())
        if len(shards) > 1:
            raise refusal(name, "it is a ShardedTensor with several shards on one rank")
        frame = OneShard(shape, tuple(shards[0].metadata.shard_offsets) if shards else None)
        live = shards[0].tensor if shards else torch.empty((0, *shape[1:]), dtype=live.dtype)
    if type(live) not in PLAIN_TYPES and isinstance(live, torch_private.pending_tensor_type()):
        live = live.wait()
    return live, frame


def flatten(outer: Held) -> tuple[list[Held], str | None]:
    """The tensors inside a wrapper subclass, and words for all else that gives them their meaning.

    The words are None for a wrapper of one tensor of its own shape and dtype, which is stored as that tensor.
    """
    wrapper: Any = outer.local
    if nn.parameter.is_lazy(wrapper):
        raise refusal(outer.name, "its lazy module has not made it yet. Run one batch through the model first")
    if not hasattr(wrapper, "__tensor_flatten__"):
        raise refusal(outer.name, f"it is a {type(wrapper).__name__}, a tensor subclass with no __tensor_flatten__")
    keys, context = wrapper.__tensor_flatten__()
    parts = [getattr(wrapper, key) for key in keys]
    if len(parts) == 1 and (parts[0].shape, parts[0].dtype) == (wrapper.shape, wrapper.dtype):
        return [msgspec.structs.replace(outer, local=parts[0])], None
    dims, inner = _cut_dims(outer), []
    for key, part in zip(keys, parts, strict=True):
        held = Held(f"{outer.name}/{key}", part, part, outer.role, per_rank=outer.per_rank)
        if part.shape == wrapper.shape:
            held.specs, held.frame = outer.specs, outer.frame
        elif dims and all(dim < part.ndim and part.shape[dim] == wrapper.shape[dim] for dim in dims):
            held.specs = tuple(_from_the_front(spec, wrapper.ndim) for spec in outer.specs)
            held.frame = _reframed(outer.frame, dims, tuple(part.shape))
        elif outer.is_sharded:
            held.anchor, held.role = outer, Role.STATE if outer.role is not Role.BUFFER else outer.role
        inner.append(held)
    # Addresses, devices and lists of sizes change with the process and the layout. Shapes are checked apart.
    words = re.sub(r" at 0x\w+|device\([^)]*\)|[\[(][\d, ]*[\])]", "", repr(context))
    return inner, f"{type(wrapper).__name__} {words}"


class Recipe(NamedTuple):
    """A local wrapper subclass, less its data. `cut` is the fingerprint of the part that it stands for."""

    module: str
    kind: str
    context: Any
    inner: dict[str, tuple[Shape, torch.dtype]]
    cut: str


def recipe_of(wrapper: Any, cut: Cut) -> Recipe | None:
    """None for a wrapper of wrappers, or one whose context is no plain value."""
    keys, context = wrapper.__tensor_flatten__()
    parts = {key: getattr(wrapper, key) for key in keys}
    try:
        values.encode(context, "")
    except CheckpointError:
        return None
    if any(type(part) not in PLAIN_TYPES for part in parts.values()):
        return None
    inner = {key: (tuple(part.shape), part.dtype) for key, part in parts.items()}
    return Recipe(type(wrapper).__module__, type(wrapper).__qualname__, context, inner, cut.fingerprint())


def _from_the_front(spec: Any, ndim: int) -> Any:
    return msgspec.structs.replace(spec, dim=spec.dim % ndim) if isinstance(spec, Split) else spec


def _cut_dims(held: Held) -> set[int]:
    if any(isinstance(spec, Flat) for spec in held.specs):
        return set()
    dims = {spec.dim % held.local.ndim if isinstance(spec, Split) else 0 for spec in held.specs}
    if isinstance(held.frame, OnMesh):
        return dims | {placement.dim for placement in held.frame.placements if hasattr(placement, "dim")}
    return dims | {0} if held.frame else dims


def _reframed(frame: Frame, dims: set[int], shape: Shape) -> Frame:
    """The frame of a tensor of local `shape` that is cut along `dims` as `frame` is."""
    if frame is None:
        return None
    for dim in dims:
        shape = replaced(shape, dim, frame.shape[dim])
    if isinstance(frame, OnMesh):
        return msgspec.structs.replace(frame, shape=shape)
    return OneShard(shape, frame.offset and (frame.offset[0],) + (0,) * (len(shape) - 1))


def refusal(name: str, reason: str) -> CheckpointError:
    return CheckpointError(f"{name} cannot be saved or loaded exactly: {reason}")


def check_usable(held: Held) -> None:
    """Refuse a tensor whose memory does not hold its values."""
    local = held.local
    if local.layout is not torch.strided or local.is_nested or local.is_quantized:
        raise refusal(held.name, "it is sparse, nested or quantized by torch.ao. Make it a dense tensor")
    if hasattr(held.tensor, "ds_id") and not local.numel() and getattr(held.tensor, "ds_numel", True):
        raise refusal(held.name, "it is a ZeRO-3 stand-in of size zero. Gather the parameter first")


class Cuts:
    """Works out each distinct cut once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Cut] = {}
        self._meshes: dict[int, tuple[Any, int]] = {}

    def of(self, held: Held) -> Cut:
        key = (held.local.shape, held.specs, held.frame)
        cut = self._known.get(key)
        if cut is None:
            try:
                cut = self._known[key] = with_specs(self._framed(tuple(held.local.shape), held.frame), held.specs)
            except CheckpointError as error:
                raise refusal(held.name, str(error)) from None
        return cut

    def _framed(self, local: Shape, frame: Frame) -> Cut:
        if frame is None:
            return Cut.whole(local)
        shape = tuple(frame.shape)
        if isinstance(frame, OneShard):
            if frame.offset is None or 0 in local:
                return Cut(local, shape, ())
            return Cut(local, shape, (Piece(Box(frame.offset, local), (0,) * len(local)),))
        shardings = [sharding_of(placement, len(shape)) for placement in frame.placements]
        coordinate = frame.mesh.get_coordinate()
        if coordinate is None:
            return Cut(local, shape, ())
        cut = mesh_cut(shape, shardings, tuple(frame.mesh.shape), coordinate, self._mesh_id(frame.mesh))
        if cut.local != local and (0 not in local or 0 not in cut.local):
            raise CheckpointError(
                f"its placements {list(frame.placements)} give this rank {list(cut.local)} of {list(shape)}, "
                f"but the local tensor has the shape {list(local)}"
            )
        labels = frame.mesh.mesh_dim_names or range(frame.mesh.ndim)
        places = zip(frame.mesh.shape, labels, coordinate, shardings, strict=True)
        seat = seat_of([place for place in places if place[0] > 1])
        return msgspec.structs.replace(cut, inner=_inner_cut(frame.mesh, shardings), seat=seat)

    def _mesh_id(self, mesh: Any) -> int:
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = (mesh, xxhash.xxh3_64_intdigest(str(mesh.mesh.tolist()).encode()) | 1)
        return self._meshes[id(mesh)][1]


def _inner_cut(mesh: Any, shardings: list[Sharding]) -> tuple[int, int, int] | None:
    """What the mesh dimension that is named for tensor parallelism does, or else the last one."""
    labels = [str(name).lower() for name in mesh.mesh_dim_names or ()]
    named = [at for at, label in enumerate(labels) if label in _TENSOR_PARALLEL]
    at = named[0] if named else mesh.ndim - 1
    sharding, parts = shardings[at], mesh.size(at)
    if sharding is None or parts == 1 or (labels and labels[at].startswith(_DATA_PARALLEL)):
        return None
    return sharding[0], parts, 0 if named else mesh.ndim


def sharding_of(placement: Any, ndim: int) -> Sharding:
    from torch.distributed.tensor import Replicate, Shard

    if factor := torch_private.strided_shard_factor(placement):
        return placement.dim % ndim, factor
    if type(placement) is Shard:
        return placement.dim % ndim, 1
    if type(placement) is Replicate:
        return None
    raise CheckpointError(f"it has the placement {placement!r}. Redistribute it to Shard or Replicate first")


def view_piece(local: torch.Tensor, piece: Piece) -> torch.Tensor:
    """The part of a local tensor that `piece` is, in the shape of its box."""
    if piece.flat is not None:
        start, shape = piece.flat
        local = local.narrow(0, start, Box.whole(shape).numel).view(shape)
    return local if piece.box.shape == local.shape else local[Box(piece.at, piece.box.shape).slices]


def dtype_name(held: Held) -> str:
    try:
        return dtypes.NAME_OF[held.local.dtype]
    except KeyError:
        raise refusal(held.name, f"safetensors has no {dtypes.label(held.local.dtype)}") from None
