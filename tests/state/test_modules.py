"""Wrappers never show in names, and the objects around a model resume exactly."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dcheckpoint as dc
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def nested(seed, outer=(), inner=(), leaf=()):
    """Its own attribute `module` must keep its name."""

    def wrapped(module, wrappers):
        for wrap in wrappers:
            module = wrap(module)
        return module

    torch.manual_seed(seed)
    block = nn.ModuleDict({"module": wrapped(nn.Linear(2, 2), leaf), "norm": nn.BatchNorm1d(2)})
    model = wrapped(nn.Sequential(wrapped(block, inner), nn.Linear(2, 1)), outer)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def test_wrappers_at_any_depth(tmp_path):
    reference = nested(0)
    for parameter in reference["model"].parameters():
        parameter.grad = torch.rand_like(parameter)
    reference["optimizer"].step()
    dc.save(reference, tmp_path / "plain")
    expected = {name: tensor.read() for name, tensor in dc.open(tmp_path / "plain").items()}
    assert "optimizer/model/0.module.weight/exp_avg" in expected

    def job(rank):
        def compiled(module):
            return torch.compile(module, backend="eager")

        kinds = [nn.parallel.DistributedDataParallel, nn.DataParallel, compiled, checkpoint_wrapper, offload_wrapper]
        for number, pair in enumerate(itertools.permutations(kinds, 2)):
            state = nested(1, pair, pair[:1], pair[1:] * (kinds[0] not in pair))
            dc.load(state, tmp_path / "plain")
            dc.save(state, tmp_path / str(number))
            assert_same({name: t.read() for name, t in dc.open(tmp_path / str(number)).items()}, expected, str(pair))

    run_ranks(1, job)


def test_a_module_with_its_own_way_to_save_and_load(tmp_path):
    class Doubled(nn.Linear):
        def state_dict(self, *arguments, **options):
            return {key: 2 * tensor for key, tensor in super().state_dict(*arguments, **options).items()}

        def load_state_dict(self, state):
            super().load_state_dict({key: tensor / 2 for key, tensor in state.items()})

    def hooked():
        model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        model.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "seen", module.bias.sum()))
        return model

    saved, live = ({"doubled": Doubled(2, 2), "hooked": hooked()} for _ in range(2))
    dc.save(saved, tmp_path)
    dc.load(live, tmp_path)
    assert_same(live, saved)
    assert_same(live["hooked"].seen, saved["hooked"].bias.sum())


def test_trainable_leaves_frozen_parameters_out(tmp_path):
    saved, live = nested(0)["model"], nested(1)["model"]
    for model in (saved, live):
        model[0].requires_grad_(False)
    dc.save(dc.Trainable(saved), tmp_path)
    dc.load(dc.Trainable(live), tmp_path)
    assert_same([live[0], live[1]], [nested(1)["model"][0], saved[1]])
    assert "model/0.module.weight" not in dc.open(tmp_path)


@pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_whole_training_state_resumes_bit_for_bit(tmp_path, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = torch.arange(48.0).view(24, 2) / 48

    def build(seed):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        generator = torch.Generator().manual_seed(seed)
        return {
            "model": model,
            "ema": AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True),
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
            "loader": StatefulDataLoader(data, 4, shuffle=True, num_workers=workers, generator=generator),
            "rng": dc.RNG(),
        }

    def train(state, batches, steps):
        for batch in itertools.islice(batches, steps):
            loss = state["model"](batch).square().mean() * (random.gauss(1, 0.1) + np.random.normal(1, 0.1))
            state["scaler"].scale(loss).backward()
            state["scaler"].step(state["optimizer"])
            state["scaler"].update()
            state["optimizer"].zero_grad()
            state["scheduler"].step()
            state["ema"].update_parameters(state["model"])

    state = build(0)
    batches = iter(state["loader"])
    train(state, batches, 3)
    dc.save(state, tmp_path)
    train(state, batches, 3)
    resumed = build(1)
    dc.load(resumed, tmp_path)
    train(resumed, resumed["loader"], 3)
    for key in ("model", "ema", "optimizer", "scheduler", "scaler"):
        assert_same(resumed[key], state[key], key)


class Shuffler:
    """Draws in both methods, as a data loader does that starts its iterator."""

    def state_dict(self):
        torch.rand(1)
        return {"epoch": 1}

    def load_state_dict(self, state):
        torch.rand(2)


def test_the_streams_resume_although_later_entries_draw_from_them(tmp_path):
    state = {"rng": dc.RNG(), "data": Shuffler()}
    dc.save(state, tmp_path)
    expected = torch.rand(3)
    dc.load(state, tmp_path)
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_quantization_aware_training_resumes_in_a_model_that_has_seen_no_batch(tmp_path):
    from torch.ao import quantization

    models = [nn.Sequential(nn.Linear(3, 4)) for _ in range(2)]
    for model in models:
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(model, inplace=True)
    models[0](torch.randn(5, 3))
    dc.save(models[0], tmp_path)
    dc.load(models[1], tmp_path)
    assert_same(dict(models[1].state_dict()), dict(models[0].state_dict()))


def test_a_lazy_module_has_to_see_a_batch_first(tmp_path):
    dc.save(nn.Linear(2, 3), tmp_path)
    model = nn.LazyLinear(3)
    with pytest.raises(dc.CheckpointError, match=r"model/weight .* Run one batch"):
        dc.load(model, tmp_path)
    model(torch.ones(2))
    dc.load(model, tmp_path)
    assert torch.equal(model.weight, dc.open(tmp_path)["model/weight"].read())
