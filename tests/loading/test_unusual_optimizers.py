"""Wrapped optimizers, and those with unusual states, resume exactly or are refused."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import dcheckpoint as dc
from dcheckpoint.testing import check_resume
from tests.support.compare import assert_same


def job(kind=optim.Adam, steps=0, **options):
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    state = {"model": model, "optimizer": kind(model.parameters(), **options)}
    for _ in range(steps):
        train(state)
    return state


def train(state, step=0):
    state["model"].zero_grad()
    state["model"](torch.ones(3)).square().sum().backward()
    state["optimizer"].step()
    if "scheduler" in state:
        state["scheduler"].step()


class HiddenMasters:
    """Shaped like Megatron's: no torch optimizer, and no tensor in its state dict."""

    def __init__(self, parameters):
        self.chained_optimizers = [optim.Adam([p.detach().clone() for p in parameters])]

    def step(self): ...

    def zero_grad(self): ...

    def state_dict(self):
        return {"optimizer": {"param_groups": [{"lr": 0.1}]}}

    def load_state_dict(self, state): ...


def test_hidden_masters_are_refused(tmp_path):
    with pytest.raises(dc.CheckpointError, match=r"HiddenMasters has 0 tensor elements.*updates 12"):
        dc.save(job(HiddenMasters), tmp_path)


class Forgetful(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.steps, self.sums = 0, {}

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for p in self.param_groups[0]["params"]:
            self.sums[id(p)] = self.sums.get(id(p), 0) + p.grad
            p -= self.sums[id(p)] / self.steps / 100


def test_attributes_that_the_state_dict_omits():
    check_resume(lambda: job(Forgetful), train)


def test_sparse_momentum():
    def make():
        model = nn.Embedding(5, 2, sparse=True)
        return {"model": model, "optimizer": optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}

    def step(state, number):
        state["model"].zero_grad()
        state["model"](torch.tensor([number % 5, 1, 1])).square().sum().backward()
        state["optimizer"].step()

    check_resume(make, step)


def test_strides_and_a_bfloat16_rate_under_inference_mode(tmp_path):
    saved, live = (job(optim.SGD, lr=torch.tensor(rate).bfloat16(), momentum=0.5) for rate in (0.25, 0.5))
    saved["optimizer"].state[saved["model"].weight]["momentum_buffer"] = torch.rand(3, 3).T
    dc.save(saved, tmp_path)
    with torch.inference_mode():
        dc.load(live, tmp_path)
    assert live["optimizer"].state[live["model"].weight]["momentum_buffer"].stride() == (1, 3)
    train(saved), train(live)
    assert_same(live, saved)


class Delayed(lr.LRScheduler):
    def __init__(self, optimizer):
        self.later = lr.StepLR(optimizer, 3, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 1:
            self.later.step()
        return self.later.get_last_lr()


def scheduled(schedule, **options):
    state = job(**options)
    return state | {"scheduler": schedule(state["optimizer"])}


def test_a_scheduler_inside_another():
    check_resume(lambda: scheduled(Delayed), train)


def test_an_ignored_rate_rebases_the_schedule(tmp_path):
    saved, reference, live = (scheduled(lr.LinearLR, lr=rate) for rate in (0.1, 0.001, 0.001))
    for _ in range(3):
        train(saved), train(reference)
    dc.save(saved, tmp_path)
    dc.load(live, tmp_path, ignore="*/lr")
    for _ in range(4):
        assert live["optimizer"].param_groups[0]["lr"] == pytest.approx(reference["optimizer"].param_groups[0]["lr"])
        train(live), train(reference)


def test_a_state_dict_with_other_groups_is_refused(tmp_path):
    dc.save({"optimizer": job(steps=1)["optimizer"].state_dict()}, tmp_path)
    live = job(lambda parameters: optim.Adam([{"params": [p]} for p in parameters]))
    with pytest.raises(dc.CheckpointError, match=r"saved by position, in groups of \[2\]"):
        dc.load(live, tmp_path, ignore="model", strict=False)


class Caching(Forgetful):
    """Finds its parameters through what it noted at the first step, and counts steps beside that."""

    def __init__(self, parameters, note):
        super().__init__(parameters)
        self.note, self.noted = note, None

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        if self.noted is None:
            self.noted = [self.note(p) for p in parameters]
        self.steps += 1
        for p, noted in zip(parameters, self.noted, strict=True):
            target = noted if isinstance(noted, torch.Tensor) else p if noted == self.note(p) else p.clone()
            target.view_as(p).sub_(p.grad / self.steps / 100)


def assert_resumes(make, folder):
    saved, live = make(), make()
    train(saved), train(saved)
    dc.save(saved, folder)
    dc.load(live, folder)
    train(saved), train(live)
    assert_same(live["model"].state_dict(), saved["model"].state_dict())


@pytest.mark.parametrize("note", [torch.detach, lambda p: p.data.view(-1), id, lambda p: {p.data_ptr(): 0}])
def test_views_and_addresses_of_parameters_stay_live(tmp_path, note):
    assert_resumes(lambda: job(Caching, note=note), tmp_path)


class SetUpLate(optim.Optimizer):
    def __init__(self, parameters, unset):
        super().__init__(parameters, {})
        self.ready, self.done = unset, type(unset)(1)

    def gather(self):
        self.members = list(self.param_groups[0]["params"])

    @torch.no_grad()
    def step(self):
        if not self.ready:
            self.gather()
            self.ready = self.done
        for p in self.members:
            p -= p.grad / 100


@pytest.mark.parametrize("unset", [False, 0])
def test_a_flag_stays_live_with_what_it_guards(tmp_path, unset):
    assert_resumes(lambda: job(SetUpLate, unset=unset), tmp_path)


class Warming:
    """Its state dict has the optimizer itself, or nothing of it."""

    def __init__(self, parameters, keys):
        self.inner, self.count, self.keys = optim.Adam(parameters), 0, keys

    def step(self):
        self.count += 1
        self.inner.param_groups[0]["lr"] = self.count / 100
        self.inner.step()

    def zero_grad(self): ...

    def state_dict(self):
        return {key: vars(self)[key] for key in self.keys}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_state_dict_that_holds_the_inner_optimizer(tmp_path):
    assert_resumes(lambda: job(Warming, keys=["count", "inner"]), tmp_path)


def test_an_inner_optimizer_beside_its_wrapper(tmp_path):
    def make():
        state = job(Warming, keys=["count"])
        return state | {"inner": state["optimizer"].inner}

    assert_resumes(make, tmp_path)


def test_an_inner_optimizer_that_nothing_saves_is_refused(tmp_path):
    with pytest.raises(dc.CheckpointError, match="keeps 24 in its states"):
        dc.save(job(Warming, steps=1, keys=["count"]), tmp_path)


@pytest.mark.parametrize(("ignore", "decay"), [("*weight*", 0.5), ("*/weight_decay", 0.25)])
def test_only_its_own_name_keeps_an_option_live(tmp_path, ignore, decay):
    dc.save(job(steps=1, weight_decay=0.5), tmp_path)
    live = job(weight_decay=0.25)
    dc.load(live, tmp_path, ignore=ignore)
    assert live["optimizer"].param_groups[0]["weight_decay"] == decay
