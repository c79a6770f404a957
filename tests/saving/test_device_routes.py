"""The routes that a GPU's tensors take (joined transfers, hashing in place), run on tensors that pose as such.

This checks their arithmetic anywhere. Streams and pinned memory are for test_cuda.py.
"""

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint import dtypes
from dcheckpoint.saving import digests, snapshot
from tests.support.ranks import run_ranks


def pose_as_gpu():
    """In a rank of its own. Gives the list of the device routes that have been taken."""
    torch.Tensor.is_cpu, torch.Tensor.is_cuda = False, True
    taken, add, row_sums = [], snapshot._Batch.add, digests._row_sums
    snapshot._Batch.add = lambda *arguments: (taken.append("join"), add(*arguments))[1]
    digests._row_sums = lambda *arguments: (taken.append("hash"), row_sums(*arguments))[1]
    return taken


def random_bits(dtype, rows, columns):
    top = 2 if dtype == torch.bool else 256
    return torch.randint(0, top, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("blocking", [True, False])
def test_every_dtype_and_view_comes_back(tmp_path, blocking):
    def job(rank):
        taken = pose_as_gpu()
        saved = {"scalar": torch.tensor(3.0), "empty": torch.empty(0, 3), "large": torch.randn(3000, 4001)}
        saved["large, transposed"] = saved["large"].T[1:]
        for name, dtype in dtypes.BY_NAME.items():
            saved[name], saved[name + " offset"] = random_bits(dtype, 7, 6), random_bits(dtype, 1, 9)[0, 1:]
            saved[name + " strided"] = random_bits(dtype, 7, 6)[1::2, 1:4]
        dc.save(saved, tmp_path) if blocking else dc.async_save(saved, tmp_path).result()
        loaded = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in saved.items()}
        dc.load(loaded, tmp_path)
        for name, tensor in saved.items():
            bits = dtypes.BITS_AS[tensor.dtype.itemsize]
            assert torch.equal(loaded[name].view(bits), tensor.view(bits)), name
        return set(taken)

    assert run_ranks(1, job) == [{"join"}]


def test_replicas_that_differ_in_any_way_are_told_apart(tmp_path):
    def job(rank):
        taken = pose_as_gpu()
        torch.manual_seed(0)
        shapes = {"same": (3000, 3001), "one bit": (3001, 3000), "two signs": (64, 64), "swapped": (8192,)}
        state = {name: torch.randn(shape) for name, shape in shapes.items()}
        state |= {"strided": torch.randn(40, 50), "odd bytes": torch.ones(7, dtype=torch.uint8), "step": torch.ones(())}
        if rank:
            state["one bit"].view(torch.int32)[-1, -1] ^= 1
            state["two signs"][3, [1, 3]] *= -1
            state["swapped"] = state["swapped"].view(2, -1).flip(0).flatten()
            state["strided"] = state["strided"].T.contiguous().T
            state["odd bytes"][-1] = 0
        dc.save(state, tmp_path)
        loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        dc.load(loaded, tmp_path)
        assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())
        return "hash" in taken

    assert run_ranks(2, job) == [True, True]
    assert set(dc.open(tmp_path).catalog.versions) == {"one bit", "two signs", "swapped", "odd bytes"}
