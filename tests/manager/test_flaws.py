"""Steps with NaN, diverged parameters or nothing in them take no good step's place."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, MismatchError
from dcheckpoint.manager.retention import Policy, prune
from dcheckpoint.storage import open_store
from tests.manager.runs import damage, eventually, folders, model_at, numbers, resumed
from tests.support.ranks import run_ranks

NAN = math.nan


def save_values(root, values, first=1, **options):
    with dc.CheckpointManager(root, **options) as manager:
        manager.restore(model_at(0))
        for step, value in enumerate(values, first):
            manager.save(step, model_at(value), metrics={"loss": -step})


def holds_nan(root, state):
    """Whether a restore passes over `state`, saved after a step of the same names that is all zeros."""
    with dc.CheckpointManager(root) as manager:
        manager.save(1, {"model": {"w": torch.zeros(1)}})
        manager.save(2, state)
        return manager.restore({}) == 1


def test_a_divergence_pushes_out_nothing_and_is_passed_over(tmp_path, caplog):
    save_values(tmp_path, [1, 2, 3, NAN, NAN, NAN], keep_last=2)
    assert numbers(tmp_path) == [2, 3, 5, 6]
    assert caplog.text.count("has NaN in model/weight. It is saved") == 1
    state = model_at(0)
    with dc.CheckpointManager(tmp_path, keep_last=2) as manager:
        assert manager.restore(state, step=6) == 6 and state["model"].weight.isnan().all()
        assert manager.restore(state) == 3 and state["model"].weight[0] == 3
        assert manager.report.skipped == dict.fromkeys([6, 5], "has NaN in model/weight")
        manager.save(4, model_at(4))
    assert manager.steps() == [3, 4]


def test_where_every_step_has_nan_it_counts_for_nothing(tmp_path):
    save_values(tmp_path, [NAN] * 4, keep_last=2)
    assert numbers(tmp_path) == [3, 4]
    assert resumed(tmp_path)[0] == 4
    damage(folders(tmp_path, 4)[0], "manifest.json")
    assert resumed(tmp_path)[0] == 3


def test_nan_is_not_resumed_because_the_good_steps_are_damaged(tmp_path):
    save_values(tmp_path, [1, NAN])
    damage(folders(tmp_path, 1)[0])
    with pytest.raises(DamagedError, match=r"step 2 has NaN.*step 1 is damaged"):
        resumed(tmp_path)


def test_a_step_saved_again_with_nan_leaves_the_first_save(tmp_path):
    with dc.CheckpointManager(tmp_path, keep_last=1) as manager:
        manager.save(5, model_at(5))
        manager.save(5, model_at(NAN), force=True)
    assert resumed(tmp_path) == (5, 5)


def test_the_archive_and_the_best_step_stay_good_too(tmp_path):
    rules = {"keep_last": 1, "keep_best": ("loss", "min"), "archive": tmp_path / "far", "archive_keep_last": 1}
    save_values(tmp_path / "run", [1, 2, NAN, NAN], **rules)
    assert resumed(tmp_path / "far") == (2, 2)
    prune(open_store(tmp_path / "run"), Policy(1))
    assert numbers(tmp_path / "run") == [2, 4]


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float8_e4m3fn],
    ids=str,
)
def test_each_bit_pattern_counts_as_torch_counts_it(tmp_path, dtype):
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    largest = torch.tensor([torch.finfo(dtype).max], dtype=torch.float64).to(dtype).view(bits).item()
    top, sign = torch.iinfo(bits).max, torch.iinfo(bits).min
    for pattern in {min(largest + more, top) + negative for more in (0, 1, 2, top) for negative in (0, sign)}:
        weight = torch.tensor([0, pattern, 0], dtype=bits).view(dtype)
        assert holds_nan(tmp_path / str(pattern), {"model": {"w": weight}}) == weight.double().isnan().any(), pattern


@pytest.mark.parametrize("at", [0, 2_097_130, 2_097_152, -1])
def test_one_nan_is_found_anywhere_in_a_large_weight(tmp_path, at):
    model = nn.ParameterDict({name: torch.ones(size) for name, size in {"a": 7, "b": 5_000_000, "c": 9}.items()})
    model.b.data[at] = NAN
    with dc.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"net": nn.Linear(1, 1)})
        if at:  # the last save of a job is streamed
            manager.request_stop()
        manager.save(2, {"net": model})
        manager.restore({})
    assert manager.report.skipped == {2: "has NaN in net/b"}


def test_nan_outside_the_trained_weights_is_no_flaw(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mean", torch.full((2,), NAN))
    model.frozen = nn.Parameter(torch.full((2,), NAN), requires_grad=False)
    model.weight.data[0] = torch.tensor([math.inf, -math.inf])
    assert not holds_nan(tmp_path / "module", {"model": model, "best": torch.tensor(NAN), "loss": NAN})
    model.bias.data[1] = NAN
    for key in ("model", "model_state_dict", "net"):
        assert holds_nan(tmp_path / key, {key: model.state_dict()})


def test_nan_in_one_ranks_shard_counts(tmp_path):
    def job(rank):
        def sharded(values):
            weight = distribute_tensor(torch.tensor(values), init_device_mesh("cpu", (2,)), [Shard(0)])
            return {"model": nn.ParameterDict({"weight": weight})}

        with dc.CheckpointManager(tmp_path, keep_last=1) as manager:
            manager.save(1, sharded([1.0, 1.0]))
            manager.save(2, sharded([2.0, NAN]))
            return manager.restore(sharded([0.0, 0.0]))

    assert run_ranks(2, job) == [1, 1]


def test_replicate_copies_that_drift_are_no_flaw(tmp_path):
    def job(rank):
        def replicated(value):
            weight = DTensor.from_local(torch.full((2,), value), init_device_mesh("cpu", (2,)), [Replicate()])
            return {"model": nn.ParameterDict({"weight": weight})}

        with dc.CheckpointManager(tmp_path, keep_last=1) as manager:
            manager.save(1, replicated(1.0))
            manager.save(2, replicated(2.0 + rank))
            manager.restore(state := replicated(0.0))
        return manager.steps(), state["model"].weight.to_local()[0].item()

    assert run_ranks(2, job) == [([2], 2), ([2], 3)]


def test_diverged_parameters_are_refused_with_the_step_to_go_back_to(tmp_path):
    def job(rank):
        with dc.CheckpointManager(tmp_path / "run", keep_last=1) as manager, pytest.warns(RuntimeWarning):
            for step in range(1, 6):
                manager.save(step, model_at(step + rank * (step > 2)))
            with pytest.raises(MismatchError, match=r"differed between the ranks.*restore\(step=2\)"):
                manager.restore(model_at(0))
            assert manager.restore(model_at(0), replicas="lowest") == 5
        with dc.CheckpointManager(tmp_path / "own", keep_last=1) as manager:
            for step in range(1, 6):
                manager.save(step, {"model": dc.PerRank(model_at(step + rank * (step > 2))["model"])})

    run_ranks(2, job)
    assert (numbers(tmp_path / "run"), numbers(tmp_path / "own")) == ([2, 5], [5])


@pytest.mark.parametrize("nothing", [{}, {"model": {}}, {"model": nn.Module(), "step": 3}], ids=str)
def test_a_step_with_nothing_in_it_is_passed_over(tmp_path, nothing):
    with dc.CheckpointManager(tmp_path, keep_last=1) as manager:
        for step, state in enumerate([model_at(1), nothing, nothing], 1):
            manager.save(step, state)
    assert numbers(tmp_path) == [1, 3]
    assert resumed(tmp_path) == (1, 1)


def test_a_run_of_plain_values_is_a_run_like_any_other(tmp_path, caplog):
    state = {"count": 0}
    with dc.CheckpointManager(tmp_path, keep_last=1) as manager:
        for step in (1, 2):
            manager.save(step, {"count": step})
        assert (manager.restore(state), state, manager.steps()) == (2, {"count": 2}, [2])
    assert not caplog.text


def test_an_adapter_that_is_frozen_for_the_moment_is_saved(tmp_path):
    def job(rank):
        stage = nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2).requires_grad_(rank == 1)})
        stage.register_buffer("count", torch.zeros(1))
        with dc.CheckpointManager(tmp_path, keep_last=1) as manager:
            manager.save(1, {"nets": [dc.Trainable(stage)]})
            stage.requires_grad_(False)
            manager.save(2, {"nets": [dc.Trainable(stage)]})
            manager.wait()
            assert "nets/0/layer1.weight" in dc.open(manager.path(2))

    run_ranks(2, job)
    assert numbers(tmp_path) == [2]


@pytest.mark.parametrize(("first", "resumes_at"), [(NAN, 3), (1, 1)])
def test_a_step_that_was_never_checked_is_read_before_it_is_preferred(tmp_path, first, resumes_at):
    dc.save(model_at(first), tmp_path / "step-00000001-1.1-abcdef")
    save_values(tmp_path, [NAN, NAN], first=2, keep_last=1)
    assert resumed(tmp_path)[0] == resumes_at


def test_a_rollback_gets_its_step_into_the_archive_again(tmp_path):
    root, far = tmp_path / "run", tmp_path / "far"
    with dc.CheckpointManager(root, archive=far, archive_keep_last=1) as manager:
        for step in (20, 30):
            manager.save(step, model_at(step))
            eventually(lambda step=step: numbers(far) == [step] and list(far.glob(f"journal/*{step}-*.done")))
        manager.restore(model_at(0), step=20)
        manager.save(21, model_at(NAN))
    assert resumed(far) == (20, 20)


def test_prune_does_not_trust_a_damaged_newest_step_for_having_a_flaw(tmp_path):
    save_values(tmp_path, [1, 2, NAN, NAN])
    damage(folders(tmp_path, 4)[0])
    with pytest.raises(DamagedError, match="step 4 is damaged"):
        prune(open_store(tmp_path), Policy(1))
