"""Large NumPy arrays inside plain values are streamed."""

import argparse
import collections
import tracemalloc

import numpy as np
import pytest
import torch

import dcheckpoint as dc


def arrays():
    random = np.random.default_rng(0)
    return {
        "frames": random.integers(256, size=(1100, 1000), dtype=np.uint8),
        "columns": np.asfortranarray(random.random((300, 7))),
        "done": random.random(5000) < 0.5,
    }


def nest(frames, columns, done):
    beside = [None, -1, 2**40, 0.5, "x" * 5000, b"\xc9" * 300, list(range(70000)), {n: n for n in range(20)}]
    return {"pair": (beside, collections.OrderedDict(frames=frames)), "queue": collections.deque([columns])} | {
        "args": argparse.Namespace(done=done)
    }


def taken_apart(replay):
    beside, inner = replay["pair"]
    done = replay["args"]["done"] if isinstance(replay["args"], dict) else replay["args"].done
    return beside, {"frames": inner["frames"], "columns": replay["queue"][0], "done": done}


@pytest.mark.parametrize("save", [dc.save, torch.save])
@pytest.mark.parametrize("format", ["torch", "native"])
def test_they_arrive_whole_at_any_depth(tmp_path, save, format):
    save({"replay": nest(**arrays())}, tmp_path / "in")
    cap = {"max_shard_size": "300KB"} if format == "native" else {}
    dc.export(tmp_path / "in", tmp_path / "out", format=format, key="replay", **cap)
    replay = torch.load(tmp_path / "out") if format == "torch" else dc.open(tmp_path / "out")["replay"]
    beside, found = taken_apart(replay)
    assert beside == nest(**arrays())["pair"][0]
    for name, expected in arrays().items():
        assert isinstance(found[name], torch.Tensor if format == "torch" else np.ndarray)
        np.testing.assert_array_equal(np.asarray(found[name]), expected, strict=True)


@pytest.mark.parametrize(("save", "copies"), [(dc.save, 0.5), (torch.save, 2.5)])
@pytest.mark.parametrize("format", ["torch", "native"])
def test_the_memory_that_they_take(tmp_path, save, copies, format):
    """A pickle is in memory while it is parsed, and so is the one copy of the array that comes of it."""
    size = 64_000_000
    save({"replay": {"frames": np.ones(size, np.uint8)}}, tmp_path / "in")
    tracemalloc.start()
    try:
        dc.export(tmp_path / "in", tmp_path / "out", format=format, key="replay")
        assert tracemalloc.get_traced_memory()[1] < copies * size
    finally:
        tracemalloc.stop()
