"""What an export takes from a checkpoint, and in which dtypes."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from dcheckpoint import dtypes, names
from dcheckpoint.errors import CheckpointError, MismatchError, nearest, some
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.formats.plain import Placeholder
from dcheckpoint.state.roles import MOMENTS, PARAMETERS, Role
from dcheckpoint.weights.checkpoint import diverged
from dcheckpoint.weights.derived import is_disputed
from dcheckpoint.weights.tree import below

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
OPTIMIZER_STATE = MOMENTS | {Role.STATE}

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """One of `FLOATS`, from itself or from text such as "bfloat16" or "bf16"."""
    text = str(dtype).lower().removeprefix("torch.")
    for known in FLOATS:
        if dtypes.label(known) == _SHORT_NAMES.get(text, text):
            return known
    raise CheckpointError(f"{dtype!r} is not a dtype to cast to: choose from {some(list(map(dtypes.label, FLOATS)))}")


def dtype_of(name: str, tensor: StoredTensor, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype in which `tensor` is written. Integers and optimizer state keep their own."""
    if dtype is None or not tensor.dtype.is_floating_point or tensor.role in OPTIMIZER_STATE:
        return tensor.dtype
    if tensor.never_cast and dtype != tensor.dtype:
        raise MismatchError(f"{name} cannot be exported as {dtypes.label(dtype)}: {tensor.never_cast}")
    return dtype


def select(catalog: Catalog, key: str) -> Catalog:
    """The entries at and below `key`, under the names that they had. A key with none is an error."""
    chosen = below(catalog, key)
    if not chosen.tensors and not chosen.values:
        raise wrong_key(catalog, key, "has nothing under")
    return chosen


def holders(catalog: Catalog) -> list[str]:
    """The keys that have weights directly below them, the largest first."""
    sizes: Counter[str] = Counter()
    for name, tensor in catalog.tensors.items():
        if tensor.role not in OPTIMIZER_STATE and "/" in name:
            sizes[name.rpartition("/")[0]] += tensor.nbytes
    return [holder for holder, _ in sizes.most_common()]


def wrong_key(catalog: Catalog, key: str, fault: str) -> CheckpointError:
    """Says "CHECKPOINT `fault` the key KEY", and which keys hold weights."""
    right = holders(catalog)
    tops = sorted({names.top_key(name) for name in (*catalog.tensors, *catalog.values)} - {"%kind"})
    hints = [f"its weights are under the key {some([repr(holder) for holder in right])}"] if right else []
    if close := [top for top in nearest(key, tops) if top not in (key, *right)]:
        hints.append(f"the nearest key is {close[0]!r}")
    hints.append(f"its top-level keys are {some(tops, 10) or 'none'}")
    return CheckpointError(f"{catalog.url} {fault} the key {key!r}: {'; '.join(hints)}")


def agreed(catalog: Catalog) -> tuple[Catalog, list[str]]:
    """`catalog` without what belonged to single ranks, and the names of that.

    Buffers and `Replicate` copies that differed are the lowest rank's. Any other such tensor is refused.
    """
    marked = {name.removesuffix(names.PER_RANK) for name in catalog.values if name.endswith(names.PER_RANK)}
    own = set(marked)
    for name in catalog.versions:
        tensor = catalog.tensors.get(name)
        if not is_disputed(catalog, name):
            continue
        if tensor is not None and tensor.role in PARAMETERS:
            raise diverged(name)
        if name in catalog.values and not names.is_note(name):
            own.add(name)
        elif tensor is not None and tensor.role is not Role.BUFFER and not _holder(name, marked):
            raise MismatchError(
                f"{name} differed between the ranks that saved it, so there is no one tensor to export. If it "
                "was a shard, save it with a Layout; otherwise choose a key that leaves it out"
            )
    # What was saved through PerRank, yet was the same on all ranks, is as good as any other entry.
    own -= marked - {_holder(name, marked) for name, versions in catalog.versions.items() if versions.of}

    def stays(name: str) -> bool:
        return not name.endswith(names.PER_RANK) and not (own and _holder(name, own))

    return dataclasses.replace(
        catalog,
        tensors={name: tensor for name, tensor in catalog.tensors.items() if stays(name)},
        values={name: value for name, value in catalog.values.items() if stays(name)},
        versions={},
    ), sorted(name for name in own if not _holder(name.rpartition("/")[0], own))


def _holder(name: str, among: set[str]) -> str:
    """The one of `among` that `name` is at or below, or the empty text."""
    while name and name not in among:
        name = name.rpartition("/")[0]
    return name


def refuse_unreadable(catalog: Catalog) -> None:
    """A weight of a class that cannot be read would leave a hole in the model."""
    for name, stored in catalog.values.items():
        level = name.rpartition("/")[2]
        is_weight = level.rpartition(".")[2] in ("weight", "bias")
        if is_weight and stored.small and isinstance(value := stored.read(), Placeholder):
            raise CheckpointError(f"{name} is a {value.name}, which cannot be read without running its code")


def ties(tensors: Mapping[str, StoredTensor]) -> Sequence[list[str]]:
    """The names of each distinct tensor."""
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(id(tensor), []).append(name)
    return list(groups.values())
