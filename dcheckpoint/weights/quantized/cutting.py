"""One tensor-parallel rank's pieces of a checkpoint whose weights stay packed."""

import itertools
import math
from collections.abc import Mapping

from dcheckpoint import names
from dcheckpoint.errors import CheckpointError, MismatchError, some
from dcheckpoint.formats.catalog import Catalog, StoredTensor
from dcheckpoint.sharding.specs import Split
from dcheckpoint.threads import run_all
from dcheckpoint.weights.derived import with_tensors
from dcheckpoint.weights.quantized.packing import Packing
from dcheckpoint.weights.quantized.scheme import Cut

_READERS = 16


def cut(catalog: Catalog, packing: Packing, splits: Mapping[str, Split]) -> Catalog:
    """`catalog` with the tensors of each module that a pattern names cut as its plain weight would be."""
    if not isinstance(splits, Mapping) or not all(isinstance(split, Split) for split in splits.values()):
        raise CheckpointError(f"packed() takes a dict from patterns for modules to a Split each, not {splits!r:.200}")
    unpacked, tensors = packing.unpacked(), catalog.tensors
    matchers = {pattern: names.matcher(pattern) for pattern in splits}
    jobs, unused = [], set(splits)
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" or id(tensor) in unpacked:
            found = [p for p, matches in matchers.items() if matches(module) or matches(f"{module}.weight")]
            if any(splits[pattern] != splits[found[0]] for pattern in found):
                raise CheckpointError(f"the patterns {some(found)} disagree about how {module} is split")
            unused.difference_update(found)
            if found and (share := _share(module, unpacked.get(id(tensor), tensor), splits[found[0]])):
                jobs.append((name, share))
    if unused:
        raise CheckpointError(f"no module of {catalog.url} matches {some(sorted(unused))}")
    by_id: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        by_id.setdefault(id(tensor), []).append(name)
    pieces = dict(tensors)

    def cut_module(job: tuple[str, Cut], worker: int) -> None:
        name, share = job
        if weight := unpacked.get(id(tensors[name])):
            for whole, piece in zip(weight.stored, weight.cut(share), strict=True):
                # Layers may share one stored tensor, such as g_idx, and cut it differently.
                held = by_id.get(id(whole), [])
                pieces.update(dict.fromkeys([n for n in held if n.startswith(share.name + ".")] or held, piece))
        else:
            pieces[name] = share.of(tensors[name], share.dim)
        if share.dim == 0 and (bias := tensors.get(f"{share.name}.bias")):
            pieces[f"{share.name}.bias"] = share.of(bias, 0)

    run_all(jobs, cut_module, _READERS)
    return with_tensors(catalog, pieces, packing.optional(catalog))


def _share(module: str, weight: StoredTensor, split: Split) -> Cut | None:
    if len(weight.shape) != 2 or split.dim not in (-2, -1, 0, 1):
        raise MismatchError(
            f"{module} has a weight of shape {list(weight.shape)}, and only dimension 0 or 1 of a matrix can be cut"
        )
    length = weight.shape[split.dim]
    sections = split.sections or (length,)
    if sum(sections) != length or split.size not in (None, length) or any(n % split.parts for n in sections):
        raise MismatchError(
            f"{module} has {length} {('outputs', 'inputs')[split.dim]}, which {split} does not cut into equal pieces"
        )
    if split.parts == 1:
        return None
    lengths = [section // split.parts for section in sections]
    starts = itertools.accumulate(sections, initial=0)
    runs = [range(at + split.rank * n, at + (split.rank + 1) * n) for at, n in zip(starts, lengths, strict=False)]
    return Cut(module, split.dim % 2, runs, math.gcd(*lengths))
