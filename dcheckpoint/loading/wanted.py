"""What one rank's load will do. Building this up changes nothing of the live state."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch

from dcheckpoint import dtypes, names, torch_private
from dcheckpoint.errors import MismatchError
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.loading.stored import Stored
from dcheckpoint.sharding.box import Shape, strides_of
from dcheckpoint.sharding.cut import Piece
from dcheckpoint.sharding.placements import mesh_cut
from dcheckpoint.state.roles import Role
from dcheckpoint.state.tensors import Cuts, Held, OnMesh, check_usable, refusal, sharding_of


class Target(msgspec.Struct):
    """`held.local` gets its part of the entry `name`."""

    name: str
    stored: StoredTensor
    held: Held
    placed_as: str
    """The name under which other ranks hold the other parts of its splits."""
    padding: tuple[Piece, ...] | None = None
    """For a resized tensor whose new elements keep their values, what is zeroed. Otherwise all is that is not read."""


class Twin(msgspec.Struct):
    """Two entries for the tensor of one target, which have to be equal."""

    target: Target
    names: tuple[str, str]
    stored: tuple[StoredTensor, StoredTensor]


class Wanted:
    def __init__(self, stored: Stored, ignore: Sequence[str], cast: bool, mesh: Any) -> None:
        self.stored, self._cast, self._mesh = stored, cast, mesh
        self.ignores, self.ignored = bool(ignore), names.Globs(ignore)
        self.resized = names.Globs(stored.resize)
        """Tests for the names of tensors that may differ in shape from the stored ones."""
        self.cuts = Cuts()
        self.targets: list[Target] = []
        self.of_objects: list[Target] = []
        """Those of `targets` that lie in an object's state dict."""
        self.copied: list[torch.Tensor] = []
        """Live tensors that are no targets, and are overwritten once those are read."""
        self.replaced: set[str] = set()
        """Names of live entries whose values go without their being targets, except for what is `missing` of them."""
        self.twins: list[Twin] = []
        self.taken: set[str] = set()
        self.missing: list[str] = []
        self.required: list[str] = []
        """Those of `missing` that would be left with no values at all."""
        self.skipped: list[str] = []
        self.notes: list[str] = []
        self.finishers: list[Callable[[], object]] = []
        """What changes the live state, in order, once the tensors are read."""
        self.collective: set[int] = set()
        """The positions of those that use FSDP1's collectives."""
        self.refills: dict[int, Any] = {}
        """What each of the user's containers will hold, by its `id`."""
        self._by_memory: dict[tuple[Any, ...], Target] = {}

    def finish_with(self, finisher: Callable[[], object], collective: bool) -> None:
        if collective:
            self.collective.add(len(self.finishers))
        self.finishers.append(finisher)

    def copy_later(self, into: torch.Tensor, source: torch.Tensor) -> None:
        """Overwrite a live tensor once the targets are read."""
        self.copied.append(into)
        self.finishers.append(lambda: into.copy_(source))

    def lack(self, name: str) -> None:
        if not self.ignored(name):
            self.missing.append(name)

    def target_of(self, held: Held) -> Target | None:
        return self._by_memory.get(_memory_of(held))

    def want(self, name: str, stored: StoredTensor, held: Held, placed_as: str = "", cast: bool = False) -> None:
        """Load an entry into a live tensor."""
        check_usable(held)
        local = held.local
        if local.is_meta:
            raise refusal(name, "it is on the meta device, and only a module's tensors are given memory")
        if local.numel() and local.data_ptr() <= 1 << 32 and not local.untyped_storage().nbytes():
            raise refusal(name, "its storage has been freed")
        if local.dtype != stored.dtype:
            self._check_cast(name, stored, local.dtype, cast)
        self.taken.add(name)
        target = Target(name, stored, held, placed_as or name)
        first = self._by_memory.setdefault(_memory_of(held), target)
        if first is target:
            self.targets.append(target)
        else:
            self.twin(first, name, stored)

    def twin(self, target: Target, name: str, stored: StoredTensor) -> None:
        """Take a further entry for a target's tensor."""
        self.taken.add(name)
        if target.stored is not stored:
            self.twins.append(Twin(target, (target.name, name), (target.stored, stored)))

    def want_new(self, name: str, stored: StoredTensor, held: Held, placed_as: str = "") -> None:
        """Load an entry into a tensor that was just made for it."""
        self.taken.add(name)
        self.targets.append(Target(name, stored, held, placed_as or name))

    def _check_cast(self, name: str, stored: StoredTensor, dtype: torch.dtype, cast: bool) -> None:
        both = f"{name} is {dtypes.label(stored.dtype)} in the checkpoint and {dtypes.label(dtype)} here"
        if stored.never_cast:
            raise MismatchError(f"{both}: {stored.never_cast}")
        if torch.float4_e2m1fn_x2 in (dtype, stored.dtype):
            raise MismatchError(f"{both}, and packed 4-bit floats cannot be cast")
        if not (self._cast or cast or dtypes.holds(dtype, stored.dtype)):
            raise MismatchError(f"{both}, which would lose precision. Pass cast=True to allow that")

    def create(
        self, name: str, stored: StoredTensor, device: torch.device | str = "cpu", like: Held | None = None
    ) -> Any:
        """A new tensor for an entry. One that was a DTensor is one again, on the mesh of `like` or of the state."""
        frame = like.frame if like is not None and isinstance(like.frame, OnMesh) else None
        mesh = self._mesh if like is None else None if frame is None else frame.mesh
        if mesh is None or (like is None and len(stored.placements or ()) != mesh.ndim):
            local = torch.empty(stored.shape, dtype=stored.dtype, device=device)
            self.want_new(name, stored, Held(name, local, local, Role.LOOSE))
            return local
        held = self._on_mesh(name, stored, mesh, like)
        self.want_new(name, stored, held)
        return held.tensor

    def _on_mesh(self, name: str, stored: StoredTensor, mesh: Any, like: Held | None) -> Held:
        from torch.distributed.tensor import Replicate, Shard

        dims = stored.placements if stored.placements and len(stored.placements) == mesh.ndim else (None,) * mesh.ndim
        placements = tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
        if like is not None and isinstance(like.frame, OnMesh):
            # A checkpoint records the dimension alone, and FSDP2 over tensor parallelism cuts that in strides.
            placements = tuple(
                own if dim is not None and _cuts_alike(like, dim, dims, stored.shape) else placement
                for dim, own, placement in zip(dims, like.frame.placements, placements, strict=True)
            )
        shardings = [sharding_of(placement, len(stored.shape)) for placement in placements]
        shape = mesh_cut(stored.shape, shardings, tuple(mesh.shape), mesh.get_coordinate(), 1).local
        local = torch.empty(shape, dtype=stored.dtype, device=like.local.device if like else mesh.device_type)
        frame = OnMesh(stored.shape, mesh, placements)
        return Held(name, as_dtensor(local, frame), local, Role.LOOSE, (), frame)

    def own_note(self, name: str) -> Any:
        """This rank's version of a note if it saved one, or else the lowest rank's. None if there is none."""
        stored = self.stored
        note: Any = stored.catalog.values.get(name)
        versions = stored.catalog.versions.get(name)
        if versions is not None and versions.of and not stored.resized and versions.owners[stored.rank] >= 0:
            note = versions.of(versions.owners[stored.rank])
        return note and note.read()

    def same_anchor(self, name: str, anchor: Held) -> bool:
        """Whether the plain entry `name` was computed from the very part of `anchor` that this rank holds."""
        saved, cut = self.own_note(name + names.BOXES), self.cuts.of(anchor)
        return cut.is_whole if saved is None else saved == cut.fingerprint()


def _cuts_alike(like: Held, dim: int, dims: Sequence[int | None], shape: Shape) -> bool:
    """Whether the mesh cuts `dim` of a tensor of `shape`, by `dims`, as it cuts that of the DTensor `like`."""
    assert isinstance(like.frame, OnMesh)
    own = [getattr(placement, "dim", None) == dim for placement in like.frame.placements]
    return own == [each == dim for each in dims] and like.shape[dim] == shape[dim]


def as_dtensor(local: torch.Tensor, frame: OnMesh) -> Any:
    return torch_private.dtensor_of(local, frame.mesh, frame.placements, frame.shape, strides_of(frame.shape))


def _memory_of(held: Held) -> tuple[Any, ...]:
    local = held.local
    return (local.data_ptr() or id(held.tensor), local.shape, local.stride(), local.dtype, held.specs)
