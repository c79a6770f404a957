"""Exact comparison of states."""

import collections
from collections.abc import Mapping

import numpy as np
import torch
from torch.distributed.tensor import DTensor


def bits(tensor):
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    dense = whole.detach().resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    return whole.dtype, whole.shape, dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def assert_same(found, expected, at="the state"):
    """Equal in types, structure and bits. Objects count as their state dicts, and DTensors as the whole tensor."""
    if torch.is_tensor(expected):
        assert torch.is_tensor(found) and bits(found) == bits(expected), f"{at}: {found!r} is not {expected!r}"
    elif hasattr(expected, "state_dict"):
        assert_same(found.state_dict(), expected.state_dict(), at)
    else:
        assert type(found) is type(expected), f"{at}: {found!r} is not {expected!r}"
        if isinstance(expected, Mapping):
            assert {(type(key), key) for key in found} == {(type(key), key) for key in expected}, at
            for key in expected:
                assert_same(found[key], expected[key], f"{at}/{key}")
        elif isinstance(expected, list | tuple | collections.deque):
            assert len(found) == len(expected), f"{at}: {found!r} is not {expected!r}"
            for index, pair in enumerate(zip(found, expected, strict=True)):
                assert_same(*pair, f"{at}/{index}")
        elif isinstance(expected, np.ndarray):
            assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
        else:
            assert found == expected or repr(found) == repr(expected), f"{at}: {found!r} is not {expected!r}"
