"""Digests of live tensors, by which ranks find out whether their replicas are equal."""

from collections.abc import Iterator, Sequence

import torch
import xxhash

from dcheckpoint.memory import as_bytes, is_raw, view_of
from dcheckpoint.saving.describe import Source
from dcheckpoint.sharding.box import Box, slabs
from dcheckpoint.sizes import MIB, round_up
from dcheckpoint.state.tensors import view_piece
from dcheckpoint.threads import cores, run_all

_JOB_BYTES = 16 * MIB
_ROW_WORDS = 4096


def digests(locals_: Sequence[torch.Tensor], groups: Sequence[Sequence[Source]], on_host: bool = False) -> list[int]:
    """One digest of all the bytes, and the shape and dtype, of each group of like pieces.

    CUDA tensors are hashed where they are, by another function, unless `on_host`. So unequal digests only
    prove unequal bytes with `on_host`.
    """
    with torch.inference_mode():
        jobs = [(number, job) for number, group in enumerate(groups) for job in _jobs(locals_, group)]
        results: list[bytes] = [b""] * len(jobs)
        on_cpu = [all(tensor.is_cpu for tensor in job) for _, job in jobs]

        def hash_job(index: int, worker: int) -> None:
            digest = xxhash.xxh3_128()
            for tensor in jobs[index][1]:
                dense = tensor if tensor.is_cpu and is_raw(tensor) else _dense(tensor).cpu()
                digest.update(view_of(dense))
            results[index] = digest.digest()

        # Work on a device stays on this thread, whose stream the caller has set up.
        elsewhere = [index for index, local in enumerate(on_cpu) if not local]
        keys: dict[torch.device, torch.Tensor] = {}
        sums = {}
        for index in elsewhere:
            job = jobs[index][1]
            if on_host or not all(tensor.is_cuda and tensor.device == job[0].device for tensor in job):
                hash_job(index, 0)
            else:
                sums[index] = _row_sums(job, keys)
        large = sum(job[0].nbytes * len(job) for _, job in jobs) > _JOB_BYTES
        run_all([index for index, local in enumerate(on_cpu) if local], hash_job, cores() if large else 1)
        for index, rows in sums.items():
            on_the_host = rows.cpu()
            results[index] = xxhash.xxh3_128_digest(view_of(on_the_host))
    totals = [xxhash.xxh3_64(repr((g[0].piece.box.shape, locals_[g[0].index].dtype)).encode()) for g in groups]
    for (number, _), result in zip(jobs, results, strict=True):
        totals[number].update(result)
    return [total.intdigest() for total in totals]


def _jobs(locals_: Sequence[torch.Tensor], group: Sequence[Source]) -> Iterator[list[torch.Tensor]]:
    """The group's pieces in lots of bounded size, which depend on nothing but their shape and dtype."""
    piece, first = group[0].piece, locals_[group[0].index]
    size = piece.box.numel * first.dtype.itemsize
    if piece.flat is None and piece.box.shape == first.shape:
        views = [locals_[source.index] for source in group]
    else:
        views = [view_piece(locals_[source.index], piece) for source in group]
    if size > _JOB_BYTES:
        for view in views:
            yield from ([view[box.slices]] for box in slabs(Box.whole(view.shape), _JOB_BYTES // first.dtype.itemsize))
    elif size:
        count = _JOB_BYTES // size
        yield from (views[start : start + count] for start in range(0, len(views), count))


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype.itemsize == 1:  # some 8-bit types have no strided copy
        tensor = tensor.view(torch.uint8)
    return tensor.resolve_conj().resolve_neg().contiguous()


def _row_sums(job: list[torch.Tensor], keys: dict[torch.device, torch.Tensor]) -> torch.Tensor:
    """A multilinear hash of each 16 KiB: 32-bit words times random 64-bit keys, summed.

    Two different rows collide with a chance of at most 2**-32, and a difference in one word never does.
    """
    device = job[0].device
    if device not in keys:
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randint(-(2**63), 2**63 - 1, (_ROW_WORDS,), generator=generator, device="cpu")
        keys[device] = (drawn | 1).to(device)
    parts = [as_bytes(tensor if is_raw(tensor) else _dense(tensor)) for tensor in job]
    size = sum(part.numel() for part in parts)
    if padding := round_up(size, 4 * _ROW_WORDS) - size:
        parts.append(torch.zeros(padding, dtype=torch.uint8, device=device))
    data = parts[0] if len(parts) == 1 and not parts[0].storage_offset() % 4 else torch.cat(parts)
    return (data.view(torch.int32).view(-1, _ROW_WORDS) * keys[device]).sum(1)
