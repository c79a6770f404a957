"""Every layout loads what every layout saved, bit for bit."""

import traceback

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dcheckpoint as dc
from tests.layouts.trainers import LAYOUTS, Trainer
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.xdist_group("grid")


def snapshot(trainer):
    rates = {group["lr"] for scheduler in trainer.schedulers for group in scheduler.optimizer.param_groups}
    epochs = {scheduler.last_epoch for scheduler in trainer.schedulers}
    tensors = {key: tensor.numpy() for key, tensor in trainer.whole().items()}
    return tensors | {("rates", ""): sorted(rates), ("epochs", ""): sorted(epochs)}


def differences(found, expected):
    return sorted(
        key
        for key in found.keys() | expected.keys()
        if key not in found or key not in expected or not np.array_equal(found[key], expected[key])
    )


def build(layout, seed):
    world, make = LAYOUTS[layout]
    if world == 1 and dist.is_initialized():
        dist.destroy_process_group()
    return make(seed)


def options(trainer):
    return {"layout": trainer.layout, "group": trainer.group}


def train_and_save(rank, layout, seed, path):
    """Gives what was saved, and how a run that resumes from it differs from one that goes on."""
    trainer, resumed = build(layout, seed), build(layout, 99)
    if trainer is None:
        return path, None, []
    for step in range(2):
        trainer.step(step)
    dc.save(trainer.state, path, **options(trainer))
    saved = snapshot(trainer)
    dc.load(resumed.state, path, **options(resumed))
    for run in (trainer, resumed):
        run.step(2)
    return path, saved, differences(snapshot(resumed), snapshot(trainer))


def load_all(rank, layout, sources):
    """Loads each over the one before, every other time into an optimizer with no states."""
    trainer, faults = build(layout, 99), {}
    for source, (path, saved, _) in sources.items() if trainer else ():
        for optimizer in (scheduler.optimizer for scheduler in trainer.schedulers if len(faults) % 2):
            getattr(optimizer, "optim", optimizer).state.clear()
        try:
            dc.load(trainer.state, path, cast=trainer.cast, **options(trainer))
            faults[source] = differences(snapshot(trainer), saved)
        except (dc.CheckpointError, AssertionError):
            faults[source] = [traceback.format_exc()]
    return faults


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each from its own seed, so that no load can pass on what the one before left."""
    return {
        layout: run_ranks(world, train_and_save, layout, seed, tmp_path_factory.mktemp("grid"))[-1]
        for seed, (layout, (world, _)) in enumerate(LAYOUTS.items())
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_trains_and_stores_the_unsharded_model(sources, layout):
    path, saved, _ = sources[layout]
    reference = Trainer(list(LAYOUTS).index(layout))
    for step in range(2):
        reference.step(step)
    expected, checkpoint = reference.whole(), dc.open(path)
    for (name, key), tensor in expected.items():
        torch.testing.assert_close(torch.tensor(saved[name, key]), tensor, rtol=1e-3, atol=1e-4)
        stored = checkpoint[f"model/{name}" if key == "value" else f"optimizer/model/{name}/{key}"].read()
        assert torch.equal(stored, torch.tensor(saved[name, key]).to(stored.dtype)), (name, key)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_resumed_run_is_bit_identical(sources, layout):
    assert sources[layout][2] == []


@pytest.mark.parametrize("destination", LAYOUTS)
def test_every_source_loads_exactly(sources, destination):
    each = run_ranks(LAYOUTS[destination][0], load_all, destination, sources)
    assert list(each[-1]) == list(LAYOUTS)
    assert not {source: found[:3] for faults in each for source, found in faults.items() if found}
