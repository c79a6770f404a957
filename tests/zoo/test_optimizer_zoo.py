"""Each optimizer and scheduler of torch and five libraries resumes bit for bit, or is refused at the save.

The classes are found by listing each library, so one that a new version adds is tested too.
"""

import inspect

import accelerate
import bitsandbytes
import pytest
import pytorch_optimizer
import schedulefree
import torch
import torchao.optim
import transformers.optimization
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.optim import lr_scheduler

import dcheckpoint as dc
from dcheckpoint.testing import check_resume

pytestmark = pytest.mark.filterwarnings("ignore")

LIBRARIES = {
    "torch": [torch.optim, lr_scheduler, torch.optim.swa_utils],
    "transformers": [transformers.optimization],
    "torchao": [torchao.optim],
    "bitsandbytes": [bitsandbytes.optim],
    "schedulefree": [schedulefree],
    "pytorch_optimizer": [pytorch_optimizer],
}

LEFT_OUT = {
    "torch.Optimizer": "is abstract",
    "torch.LRScheduler": "is abstract",
    "torchao.CPUOffloadOptimizer": "needs a GPU",
    "pytorch_optimizer.CPUOffloadOptimizer": "needs a GPU",
    "bitsandbytes.PytorchLARS": "raises an UnboundLocalError in its own step with its default options",
    "transformers.LayerWiseDummyScheduler": "is a placeholder that needs the Trainer's arguments",
    "pytorch_optimizer.DeMo": "needs einops and a process group",
    "pytorch_optimizer.DistributedMuon": "needs a process group",
}

REFUSED = {
    "transformers.LayerWiseDummyOptimizer": "not in the state",
    "pytorch_optimizer.SCION": "LMONorm",
    "pytorch_optimizer.SCIONLight": "LMONorm",
    "pytorch_optimizer.Conda": "GaLoreProjector",
    "pytorch_optimizer.ScalableShampoo": "PreConditioner",
    **{f"pytorch_optimizer.{kind}Scheduler": f"{kind}Scheduler" for kind in ("Cosine", "Linear", "Poly", "Proportion")},
}
"""What the error has to name."""


def listed(wanted):
    return {
        f"{library}.{name}": member
        for library, modules in LIBRARIES.items()
        for module in modules
        for name, member in vars(module).items()
        if not name.startswith("_") and str(getattr(member, "__module__", "")).startswith(library) and wanted(member)
    }


def is_optimizer(member):
    return inspect.isclass(member) and hasattr(member, "step") and hasattr(member, "zero_grad")


def is_scheduler(member):
    if inspect.isfunction(member):
        takes_optimizer = "optimizer" in inspect.signature(member).parameters
        return takes_optimizer and "schedule" in member.__name__ and member.__name__ != "get_scheduler"
    return inspect.isclass(member) and hasattr(member, "step") and not is_optimizer(member)


OPTIMIZERS, SCHEDULERS = listed(is_optimizer), listed(is_scheduler)


def decay(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.9)


def called(factory, optional=(), **makers):
    """Call with what `makers` make for each argument that has no default, or that is in `optional`."""
    arguments = inspect.signature(factory).parameters.values()
    needed = [a.name for a in arguments if a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD]
    chosen = needed + [a.name for a in arguments if a.name in optional]
    return factory(**{name: makers[name]() if callable(makers[name]) else makers[name] for name in chosen})


def network(name):
    if name == "torch.SparseAdam":
        return nn.Embedding(8, 8, sparse=True)
    width = 64 if name.startswith(("torchao", "bitsandbytes")) else 8  # they quantize from 4096 elements on
    return nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh(), nn.Linear(width, 4, bias=False))


def optimizer_for(name, model):
    kind, parameters = OPTIMIZERS[name], list(model.parameters())
    if name.startswith("pytorch_optimizer") and ("Muon" in name or "AdaGO" in name):
        parameters = [{"params": parameters[:1], "use_muon": True}, {"params": parameters[1:], "use_muon": False}]
    if name.endswith("GSAM"):
        base = torch.optim.SGD(parameters, lr=0.01, momentum=0.9)
        rates = pytorch_optimizer.CosineScheduler(base, t_max=30, max_lr=0.01, init_lr=0.01)
        return kind(parameters, base, model, pytorch_optimizer.ProportionScheduler(rates, max_lr=0.01))
    if name.startswith("bitsandbytes") and kind.__name__.startswith(("SGD", "LARS")):
        return kind(parameters, lr=0.01, momentum=0.9)
    return called(
        kind,
        params=parameters,
        model=lambda: model,
        optimizer=lambda: torch.optim.AdamW(parameters),
        base=lambda: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
        base_optimizer=lambda: torch.optim.AdamW,
        num_data=100,
        num_iterations=30,
        lr=0.01,
    )


def scheduler_for(name, optimizer):
    if name.endswith("PolyScheduler"):
        return SCHEDULERS[name](optimizer, t_max=30, max_lr=0.01)
    lengths = dict.fromkeys(["T_max", "t_max", "total_steps", "num_training_steps", "num_decay_steps"], 24)
    periods = ["step_size", "T_0", "first_cycle_steps", "num_warmup_steps", "num_stable_steps", "num_epochs"]
    if "chebyshev" in name:
        periods, lengths = [], {"num_epochs": 24}
    return called(
        SCHEDULERS[name],
        optional=("total_steps", "min_lr_rate", "num_stable_steps", "patience"),
        **lengths | dict.fromkeys(periods, 3),
        optimizer=optimizer,
        lr_scheduler=lambda: decay(optimizer),
        schedulers=lambda: [lr_scheduler.LinearLR(optimizer), decay(optimizer)],
        lr_lambda=lambda: lambda step: 1 - 1 / (step + 2),
        milestones=[9],
        patience=1,
        gamma=0.9,
        min_lr_rate=0.1,
        base_lr=0.001,
        swa_lr=0.001,
        max_lr=0.01,
    )


def train(model, optimizer):
    is_sparse = isinstance(model, nn.Embedding)
    batch = torch.randint(8, (6,)) if is_sparse else torch.randn(6, model[0].in_features)
    kinds = {type(each).__name__ for each in (optimizer, getattr(optimizer, "optimizer", None))}

    def loss_of():
        return (model(batch) - 1).square().mean()

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = loss_of()
        loss.backward(create_graph=bool(kinds & {"AdaHessian", "SophiaH"}))
        return loss

    if hasattr(optimizer, "train"):
        optimizer.train()
    if kinds & {"LOMO", "AdaLOMO"}:
        optimizer.fused_backward(loss_of(), 0.01)
    elif "SafeFP16Optimizer" in kinds:
        optimizer.zero_grad()
        optimizer.backward(loss_of(), update_main_grads=True)
        optimizer.step()
    elif "GSAM" in kinds:
        optimizer.step(lambda: (None, closure()))
    else:
        closure()
        optimizer.step(closure)
    model.zero_grad()


def run(name, make_state, train_step, tmp_path):
    if name in LEFT_OUT:
        pytest.skip(LEFT_OUT[name])
    with torch.compiler.set_stance("force_eager"):
        if name not in REFUSED:
            check_resume(make_state, train_step, folder=tmp_path)
            return
        train_step(state := make_state(), 1)
        with pytest.raises(dc.CheckpointError, match=REFUSED[name]):
            dc.save(state, tmp_path)


@pytest.fixture(autouse=True)
def one_thread():
    """Threads only wait for each other on tensors this small."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_bare_optimizer(tmp_path, name):
    def make_state():
        model = network(name)
        return {"model": model, "optimizer": optimizer_for(name, model), "rng": dc.RNG()}

    run(name, make_state, lambda state, _: train(state["model"], state["optimizer"]), tmp_path)


class Trainer:
    """Holds its parts inside its own state dict."""

    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {"parts": [self.parts]}

    def load_state_dict(self, state):
        (self.parts,) = state["parts"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_wrapped_and_nested_optimizer(tmp_path, accelerator, name):
    if name.endswith(("LOMO", "SafeFP16Optimizer")):
        pytest.skip("has its own backward, which the wrapper does not pass on")

    def make_state():
        model = network(name)
        wrapped = AcceleratedOptimizer(optimizer_for(name, model), device_placement=False)
        return {"trainer": Trainer(model=model, optimizer=wrapped), "rng": dc.RNG()}

    run(name, make_state, lambda state, _: train(**state["trainer"].parts), tmp_path)


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "wrapped and nested"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler(tmp_path, accelerator, name, is_wrapped):
    if is_wrapped and not hasattr(SCHEDULERS[name], "state_dict") and inspect.isclass(SCHEDULERS[name]):
        pytest.skip("has no state_dict for the wrapper to pass on")

    def make_state():
        model = network(name)
        kind = transformers.optimization.Adafactor if "adafactor" in name.lower() else torch.optim.AdamW
        optimizer = kind([{"params": [parameter]} for parameter in model.parameters()])
        scheduler = scheduler_for(name, optimizer)
        if not is_wrapped:
            return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": dc.RNG()}
        optimizer = AcceleratedOptimizer(optimizer)
        scheduler = AcceleratedScheduler(scheduler, optimizer, step_with_optimizer=False)
        return {"trainer": Trainer(model=model, optimizer=optimizer, scheduler=scheduler), "rng": dc.RNG()}

    def train_step(state, step):
        parts = state["trainer"].parts if is_wrapped else state
        train(parts["model"], parts["optimizer"])
        wants_metric = any(word in name.lower() for word in ("plateau", "greedy"))
        parts["scheduler"].step(*[float(step % 5)] * wants_metric)

    run(name, make_state, train_step, tmp_path)
