"""Every release must resume this run. If a test here fails, mend the code and not the run."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import dcheckpoint as dc
from dcheckpoint.manager.steps import details, list_steps
from dcheckpoint.storage import open_store
from tests.frozen.run_contents import FOLDER, LOSS, WORLD, live, tensors_of, train_step
from tests.support.ranks import run_ranks


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "run-1")


def assert_at(state, step, rank):
    prefix = f"{step}/{rank}/"
    stored = load_file(FOLDER / "expected.safetensors")
    expected = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    torch.testing.assert_close(tensors_of(state), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("place", "steps"), [("root", [20, 30, 25, 35, 45]), ("archive", [20, 30, 25, 35])])
def test_its_steps_are_listed_with_their_metrics(place, steps):
    store = open_store(FOLDER / place)
    found = list_steps(store)
    assert [(step.step, step.abandoned) for step in found] == [(step, step == 30) for step in steps]
    for step in found:
        assert details(store, step).metrics == {"loss": LOSS[step.step]}
        assert dc.verify(FOLDER / place / step.folder).problems == []


def test_each_step_restores_from_either_place(copy):
    def job(rank):
        for place, asked, step in [("root", None, 45), ("root", 30, 30), ("root", 20, 20), ("archive", None, 35)]:
            state, layout = live(rank, seed=9)
            with dc.CheckpointManager(copy / place, layout=layout) as manager:
                assert manager.restore(state, asked) == step
            assert_at(state, step, rank)

    run_ranks(WORLD, job)


def test_a_new_job_goes_on_with_its_best_step_and_its_debt_to_the_archive(copy):
    def job(rank):
        state, layout = live(rank, seed=9)
        rules = {"keep_last": 1, "keep_best": ("loss", "min"), "archive_keep_last": 2}
        with dc.CheckpointManager(copy / "root", archive=copy / "archive", layout=layout, **rules) as manager:
            assert manager.restore(state) == 45
            train_step(state)
            manager.save(55, state, metrics={"loss": 1})
        return manager.steps()

    assert run_ranks(WORLD, job) == [[20, 55]] * WORLD
    assert [step.step for step in list_steps(open_store(copy / "archive")) if not step.abandoned] == [20, 45, 55]
