"""Serving requests for boxes of stored and computed tensors, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence

import torch

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.catalog import Computed, StoredTensor
from dcheckpoint.memory import finish_copies, one_thread_on, wait_for
from dcheckpoint.reading.fetch import fetch
from dcheckpoint.reading.runs import Request, Run, plan_runs
from dcheckpoint.sharding.box import Box, slabs
from dcheckpoint.sizes import MIB
from dcheckpoint.threads import cores, run_all

Fetch = Callable[[Sequence[Run]], None]

_SLAB_ELEMENTS = 2 * MIB
_BATCH_BYTES = 64 * MIB
_MOST_COMPUTING = 4

_Slab = tuple[Computed, Box, torch.Tensor, list[Request]]


def _fetch_alone(runs: Sequence[Run]) -> None:
    fetch(runs, lambda count: None)


def read(requests: Sequence[Request], fetch: Fetch = _fetch_alone) -> None:
    """Fill every request's tensor."""
    fetch(plan_runs(requests))
    compute(requests, fetch, lambda count: None)


def compute(requests: Sequence[Request], fetch: Fetch, progress: Callable[[int], object]) -> None:
    """Serve the requests for `Computed` tensors, which `plan_runs` leaves."""
    for batch in _batches(requests):
        read([request for *_, inputs in batch for request in inputs], fetch)
        wait_for({into.device for _, _, into, _ in batch})  # the workers do not write on the caller's stream
        run_all(batch, _compute, min(cores(), _MOST_COMPUTING))
        progress(sum(box.numel * tensor.dtype.itemsize for tensor, box, *_ in batch))
        batch.clear()


def read_box(tensor: StoredTensor, box: Box | None = None) -> torch.Tensor:
    """A box of a stored tensor, or all of it, as a new tensor on the CPU."""
    request = _request(tensor, Box.whole(tensor.shape) if box is None else box)
    read([request])
    return request.into


def _request(tensor: StoredTensor, box: Box) -> Request:
    try:
        return Request(tensor, box, torch.empty(box.shape, dtype=tensor.dtype, device="cpu"))
    except (RuntimeError, TypeError) as error:
        raise CheckpointError(f"no memory for a tensor of shape {list(box.shape)}") from error


def _batches(requests: Sequence[Request]) -> Iterator[list[_Slab]]:
    batch: list[_Slab] = []
    size = 0
    for request in requests:
        tensor = request.tensor
        if isinstance(tensor, Computed) and 0 not in request.box.shape:
            for box in slabs(request.box, _SLAB_ELEMENTS):
                inputs = [_request(source, part) for source, part in tensor.inputs(box)]
                with torch.inference_mode():
                    batch.append((tensor, box, request.into[box.within(request.box).slices], inputs))
                size += sum(needed.into.nbytes for needed in inputs)
                if size >= _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
    if batch:
        yield batch


def _compute(slab: _Slab, worker: int) -> None:
    tensor, box, into, inputs = slab
    with torch.inference_mode():
        computed = tensor.compute(box, [request.into for request in inputs])
        with one_thread_on({into.device}):
            into.copy_(computed)
    finish_copies({into.device})  # a copy into a strided tensor ends with a kernel on this thread's stream
