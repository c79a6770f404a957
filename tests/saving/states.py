"""States whose every value a test can work out again, and what to check after a save."""

import os

import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc


def whole(seed=0, rows=12, columns=64):
    generator = torch.Generator().manual_seed(seed)
    return {
        "split": torch.randn(rows, columns, generator=generator),
        "same": torch.randn(7, 5, generator=generator),
        "other": torch.randint(100, (9,), generator=generator),
        "step": seed,
    }


def part(seed=0, dim=0, **sizes):
    """This rank's part of `whole`."""
    state = whole(seed, **sizes)
    return state | {"split": state["split"].tensor_split(dist.get_world_size(), dim)[dist.get_rank()].clone()}


def layout(dim=0):
    return dc.Layout(splits={"split": dc.Split(dim, dist.get_rank(), dist.get_world_size())})


def assert_same(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            tensor = found[name] if isinstance(found[name], torch.Tensor) else found[name].read()
            assert tensor.dtype == value.dtype and torch.equal(tensor, value), name
        else:
            assert found[name] == value, name


def assert_holds(path, expected, **options):
    assert dc.verify(path, **options).problems == []
    assert_same(dc.open(path, **options), expected)


def failure(call, *arguments, **options):
    """The class and the text of the error that the call must raise."""
    with pytest.raises(dc.CheckpointError) as caught:
        call(*arguments, **options)
    return f"{type(caught.value).__name__}: {caught.value}"


def files_in(folder):
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def store_keys():
    """How many keys the job's store has, once all ranks are here."""
    dist.barrier()
    count = dist.group.WORLD.get_group_store().num_keys()
    dist.barrier()
    return count
