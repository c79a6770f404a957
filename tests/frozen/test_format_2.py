"""Every release must open this checkpoint, which was saved from `state(1)`. Mend the code and not the checkpoint."""

import collections
import dataclasses
import enum
import io
import json
import pathlib
import random

import numpy as np
import torch

import dcheckpoint as dc

FOLDER = pathlib.Path(__file__).with_name("format-2")
Point = collections.namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARM_UP = enum.auto()
    DECAY = enum.auto()


@dataclasses.dataclass
class Progress:
    phase: Phase
    best: Point
    average: torch.Tensor


def state(seed):
    progress = Progress(list(Phase)[seed], Point(seed, 0.5), torch.full((2,), float(seed)))
    generators = [torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)]
    return {"progress": progress, "buffer": io.BytesIO(b"a" * seed), "generators": generators}


def test_it_fills_the_objects_that_saved_it():
    assert json.loads((FOLDER / "manifest.json").read_text())["version"] == 2 and dc.verify(FOLDER).ok
    live, saved = state(0), state(1)
    dc.load(live, FOLDER)
    progress = live["progress"]
    assert (progress.phase, progress.best.x, progress.average.tolist()) == (Phase.DECAY, 1, [1, 1])
    assert live["buffer"].getvalue() == b"a"
    draws = [
        (torch.rand((), generator=a).item(), b.random(), c.random())
        for a, b, c in (live["generators"], saved["generators"])
    ]
    assert draws[0] == draws[1]
