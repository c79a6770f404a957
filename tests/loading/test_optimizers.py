"""Optimizer state and schedules follow their parameter by name."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.optim import lr_scheduler as lr

import dcheckpoint as dc
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def network(seed, width=5):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, width + 2, bias=False), nn.Tanh(), nn.Linear(width + 2, width, bias=False))


def train(state, steps=2):
    def closure():
        state["model"].zero_grad()
        weight = next(state["model"].parameters())
        loss = state["model"](torch.ones(2, weight.shape[1], dtype=weight.dtype)).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        for part in state.values():
            if isinstance(part, optim.Optimizer):
                part.step(closure)
            elif isinstance(part, lr.LRScheduler):
                part.step(*[1.0] * isinstance(part, lr.ReduceLROnPlateau))
    return state


def paired(model, kind=optim.Adam, **options):
    return {"model": model, "optimizer": kind(model.parameters(), **options)}


def assert_resumes(build, path, steps=2):
    saved, live = train(build(0), steps), build(1)
    dc.save(saved, path)
    dc.load(live, path)
    assert_same(live, saved)
    assert_same(train(live, 3), train(saved, 3))


STOCK = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "LBFGS", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"]
OPTIMIZERS = [(name, {}) for name in STOCK] + [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9}),
    ("AdamW", {"amsgrad": True, "fused": True}),
    ("Adam", {"lr": torch.tensor(0.1), "betas": (torch.tensor(0.8), torch.tensor(0.9))}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_each_optimizer_resumes(tmp_path, name, options):
    assert_resumes(lambda seed: paired(network(seed), getattr(optim, name), **copy.deepcopy(options)), tmp_path)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_quantized_moments_are_built(tmp_path, name):
    import torchao.optim

    def build(seed):
        torch.manual_seed(seed)
        return paired(nn.Linear(64, 64), getattr(torchao.optim, name))

    with torch.compiler.set_stance("force_eager"):
        saved, live = train(build(0)), build(1)
        dc.save(saved, tmp_path)
        for _ in range(2):  # with no states, and then with some
            dc.load(live, tmp_path)
            train(live)
        assert_same(live["model"], train(saved)["model"])
    with pytest.raises(dc.CheckpointError, match="exp_avg is a tensor subclass"):
        dc.load(paired(nn.Linear(64, 64)), tmp_path)


def test_a_save_before_the_first_step_clears_later_states(tmp_path):
    saved, live = paired(network(0), lr=0.5), train(paired(network(1)))
    dc.save(saved, tmp_path)
    assert not saved["optimizer"].state
    dc.load(live, tmp_path)
    assert_same(live, saved)


def test_frozen_and_unreached_parameters_get_no_states_and_nothing_steps(tmp_path):
    def build(seed):
        model = network(seed)
        model[0].requires_grad_(False)
        model[2].unreached = nn.Parameter(torch.rand(2))
        return paired(model)

    assert_resumes(build, tmp_path)
    live = build(2)
    live["optimizer"].register_step_pre_hook(lambda *_: pytest.fail("the load stepped"))
    dc.load(live, tmp_path)
    assert [p is live["model"][2].weight for p in live["optimizer"].state] == [True]
    states = {"step": False, "exp_avg": True, "exp_avg_sq": True}
    assert dc.open(tmp_path).optimizer_map == {"model/0.weight": {}, "model/2.weight": states, "model/2.unreached": {}}


class Precise(optim.Optimizer):
    """Keeps float32 and integer states for parameters of any dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["sum"] = state.get("sum", 0) + p.grad.float() / 3
            state["signs"], state["step"] = p.grad.sign().to(torch.int8), state.get("step", 0) + 1
            state["norms"] = [*state.get("norms", []), p.grad.float().norm() / 3]
            p.data -= state["sum"].to(p.dtype) / 100


class PreciseWithItsOwnLoad(Precise):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("kind", [Precise, PreciseWithItsOwnLoad])
def test_states_keep_their_saved_dtype(tmp_path, kind):
    assert_resumes(lambda seed: paired(network(seed).bfloat16(), kind), tmp_path)


def test_several_optimizers_of_one_model(tmp_path):
    def build(seed):
        model = network(seed)
        return {"first": optim.Muon(model[0].parameters()), "model": model, "last": optim.Adam(model[2].parameters())}

    assert_resumes(build, tmp_path)
    swapped = build(0)
    swapped["last"] = optim.Adam(swapped["model"].parameters())
    with pytest.raises(dc.CheckpointError, match=r"lacks last/model/0.weight"):
        dc.load(swapped, tmp_path)


def test_another_kind_of_optimizer_is_refused_before_anything_changes(tmp_path):
    saved = train(paired(network(0), optim.AdamW))
    dc.save(saved, tmp_path)
    live = paired(network(1), optim.SGD, momentum=0.9)
    with pytest.raises(dc.CheckpointError, match=r"optimizer is SGD here.*saved Adam"):
        dc.load(live, tmp_path)
    assert_same(live, paired(network(1), optim.SGD, momentum=0.9))
    live = paired(network(1), optim.Adam)
    dc.load(live, tmp_path)
    assert_same(train(live), train(saved))


def test_a_parameter_that_is_not_in_the_state_is_refused(tmp_path):
    with pytest.raises(dc.CheckpointError, match=r"optimizer: parameter 0 of group 0.*not in the state"):
        dc.save({"optimizer": optim.Adam(network(0).parameters())}, tmp_path)


def grouped(seed, groups, schedule=lambda optimizer: lr.CosineAnnealingLR(optimizer, 9)):
    """`groups` has the layers and the learning rate of each."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3)))
    optimizer = optim.Adam([{"params": [model[i].weight for i in layers], "lr": rate} for layers, rate in groups])
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


SCHEDULES = {
    "cosine": lambda o: lr.CosineAnnealingLR(o, 9),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3),
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 1 / (step + 1)),
    "milestones": lambda o: lr.MultiStepLR(o, [1, 4]),
    "one cycle": lambda o: lr.OneCycleLR(o, [group["lr"] for group in o.param_groups], total_steps=9),
    "cyclic": lambda o: lr.CyclicLR(o, 0.001, [group["lr"] for group in o.param_groups], 3),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, 9)], [3]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "averaging": lambda o: optim.swa_utils.SWALR(o, 0.005),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_regrouped_parameters_train_on_as_before(tmp_path, name):
    saved = train(grouped(0, [([0, 1], 0.1), ([2], 0.01)], SCHEDULES[name]))
    dc.save(saved, tmp_path)
    train(saved, 3)
    for groups in ([([2], 0.5), ([1], 0.5), ([0], 0.5)], [([2], 0.5), ([1, 0], 0.5)]):
        live = grouped(1, groups, SCHEDULES[name])
        live["optimizer"].param_groups[0]["only_here"] = 7
        dc.load(live, tmp_path)
        assert_same(train(live, 3)["model"], saved["model"])
        assert live["optimizer"].param_groups[0]["only_here"] == 7


def test_conflicting_options_and_schedules_are_refused(tmp_path):
    class Own(lr.ExponentialLR):
        def __init__(self, optimizer):
            self.floors = [group["lr"] / 9 for group in optimizer.param_groups]
            super().__init__(optimizer, 0.9)

    groups = [([0, 1], 0.1), ([2], 0.01)]
    assert_resumes(lambda seed: grouped(seed, groups, Own), tmp_path)
    live = grouped(1, [([0], 0.1), ([1, 2], 0.1)], Own)
    with pytest.raises(dc.CheckpointError, match=r"group 1 of optimizer .* conflicting options: lr"):
        dc.load(live, tmp_path)
    assert_same(live, grouped(1, [([0], 0.1), ([1, 2], 0.1)], Own))
    with pytest.raises(dc.CheckpointError, match="'floors', which may be per group"):
        dc.load(grouped(1, groups[::-1], Own), tmp_path)
    dc.save(grouped(0, groups), tmp_path, overwrite=True)
    with pytest.raises(dc.CheckpointError, match="group 1 has parameters that were saved with conflicting base_lrs"):
        dc.load(grouped(1, [([0], 0.1), ([1, 2], 0.1)]), tmp_path, ignore="optimizer")


def test_masters(tmp_path):
    def build(seed):
        masters, model = [p.detach().clone() for p in network(seed).parameters()], network(seed).bfloat16()
        layout = dc.Layout(masters=dict(zip(masters, model.parameters(), strict=True)))
        return {"model": model, "optimizer": optim.Adam(masters)}, layout, masters

    saved, layout, precise = build(0)
    dc.save(saved, tmp_path, layout=layout)
    live, layout, masters = build(1)
    dc.load(live, tmp_path, layout=layout)
    assert_same([live["model"], masters], [saved["model"], precise])
    live, layout, masters = build(1)
    dc.load(live["model"], tmp_path, layout=layout)
    assert_same(masters, [master.bfloat16().float() for master in precise])
    in_float32 = paired(network(1))
    dc.load(in_float32, tmp_path)
    assert_same(in_float32["model"], network(0))


class Factored(optim.Optimizer):
    """Adafactor's states. torch's own cannot step on sharded DTensors."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            for dim, key in enumerate(("col_var", "row_var")):
                total = p.grad.square().sum(dim, keepdim=True)
                if isinstance(total, DTensor):
                    total = total.redistribute(
                        placements=[Replicate() if c.is_partial() else c for c in total.placements]
                    )
                self.state[p][key] = self.state[p].get(key, 1) + total
            p.data -= p.grad / (self.state[p]["col_var"] + self.state[p]["row_var"])


def test_states_of_another_shape_under_sharding(tmp_path):
    single = train(paired(network(0), Factored))
    dc.save(single, tmp_path / "single")
    train(single)

    def job(rank):
        for kind in (optim.NAdam, optim.Muon, Factored):
            assert_resumes(lambda seed, k=kind: paired(fully_shard(network(seed)), k), tmp_path / kind.__name__)
        live = paired(fully_shard(network(1)), Factored)
        dc.load(live, tmp_path / "single")
        for found, expected in zip(train(live)["model"].parameters(), single["model"].parameters(), strict=True):
            torch.testing.assert_close(found.full_tensor(), expected)

        def by_hand(seed, part, dim=0):
            torch.manual_seed(seed + part)
            layout = dc.Layout({"model/weight": dc.Split(dim, part, 2)})
            return paired(nn.Linear(*[(4, 2), (2, 4)][dim], bias=False), optim.Adafactor), layout

        saved, layout = by_hand(0, rank)
        dc.save(train(saved), tmp_path / "split", layout=layout)
        live, layout = by_hand(5, rank)
        dc.load(live, tmp_path / "split", layout=layout)
        assert_same(live, saved)
        for live, layout in (by_hand(5, 1 - rank), by_hand(5, rank, dim=1)):
            with pytest.raises(dc.CheckpointError, match=r"weight/(row|col)_var is not shaped like model/weight"):
                dc.load(live, tmp_path / "split", layout=layout)

    run_ranks(2, job)
    live = paired(network(1), Factored)
    dc.load(live, tmp_path / "Factored")
    torch.testing.assert_close(train(live)["model"].state_dict(), single["model"].state_dict())
    with pytest.raises(dc.CheckpointError, match=r"weight/(row|col)_var"):
        dc.load(paired(nn.Linear(4, 4, bias=False), optim.Adafactor), tmp_path / "split")


def test_a_state_of_another_shape_keeps_its_strided_placement(tmp_path):
    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

        def build():
            layer = parallelize_module(nn.Linear(3, 8, bias=False), mesh["tp"], ColwiseParallel())
            return paired(fully_shard(layer, mesh=mesh["dp"]), Factored)

        saved, live = build(), build()
        weight = saved["model"].weight.detach()
        rows = DTensor.from_local(weight.to_local().sum(1), mesh, weight.placements, shape=(8,), stride=(1,))
        saved["optimizer"].state[saved["model"].weight]["rows"] = rows
        dc.save(saved, tmp_path)
        dc.load(live, tmp_path)
        found = live["optimizer"].state[live["model"].weight]["rows"]
        assert found.placements == rows.placements and torch.equal(found.to_local(), rows.to_local())

    run_ranks(4, job)


@pytest.mark.parametrize("steps", [0, 2])
def test_an_optimizer_and_its_state_dict_are_not_mistaken_for_each_other(tmp_path, steps):
    def raw(state):
        return state | {"optimizer": state["optimizer"].state_dict()}

    saved, live = train(paired(network(0)), steps), paired(network(1))
    dc.save(saved, tmp_path / "object")
    dc.save(raw(saved), tmp_path / "dict")
    with pytest.raises(dc.CheckpointError, match="Put the optimizer and its model in the state"):
        dc.load(raw(live), tmp_path / "object", strict=False)
    dc.load(filled := train(paired(network(2))), tmp_path / "dict")
    assert_same(filled, saved)
    dc.load(raw(live), tmp_path / "object", ignore="optimizer")
    dc.load(live, tmp_path / "dict", ignore="optimizer")
    dc.load(loaded := raw(live), tmp_path / "dict")
    live["optimizer"].load_state_dict(loaded["optimizer"])
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_setstate_gets_what_load_state_dict_would_give_it(tmp_path):
    class Migrating(optim.Adam):
        def __setstate__(self, state):
            self.seen = len(state["state"]), len(state["param_groups"])
            super().__setstate__(state)

    dc.save(train(paired(network(0))), tmp_path)
    dc.load(live := paired(network(1), Migrating), tmp_path)
    assert live["optimizer"].seen == (2, 1)
