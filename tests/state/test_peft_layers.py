"""`Trainable` on peft models that are merged, have several adapters, or have a base that peft computed."""

import pytest
import torch
from torch import nn

import dcheckpoint as dc

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")

INPUT = torch.linspace(-1, 1, 64).view(4, 16)


def base(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh(), nn.Linear(16, 4))


def config(**options):
    return peft.LoraConfig(**{"target_modules": ["0"], "r": 2, "init_lora_weights": False, **options})


def adapted(seed, network=None, **options):
    network = network or base()
    torch.manual_seed(seed)
    return peft.get_peft_model(network, config(**options))


def training(model):
    return {"model": dc.Trainable(model), "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}


def holds_base(path):
    return any("base_layer" in name for name in dc.open(path) if name.startswith("model/"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("marked_first", [True, False])
def test_saves_during_and_after_a_merge_resume_on_the_original_base(tmp_path, dtype, marked_first):
    model = adapted(1, lora_alpha=1).to(dtype)
    expected = model(INPUT.to(dtype))
    if marked_first:
        dc.Trainable(model)
    for step, change in enumerate([model.merge_adapter, model.unmerge_adapter] * 2):
        change()
        dc.save(training(model), tmp_path / str(step))
        assert not holds_base(tmp_path / str(step))
        resumed = adapted(2, lora_alpha=1).to(dtype)
        assert not dc.load(training(resumed), tmp_path / str(step)).notes
        assert torch.equal(resumed(INPUT.to(dtype)), expected)
    assert not torch.equal(model.base_model.model[0].weight, base().to(dtype)[0].weight)
    with pytest.raises(dc.MismatchError, match=r"another base.*base_layer"):
        dc.load(training(adapted(2, base(1), lora_alpha=1).to(dtype)), tmp_path / "3")


def test_a_changed_base_layer_is_kept_and_refused_while_merged(tmp_path):
    model, resumed = adapted(1), adapted(2)
    state = training(model)
    model.base_model.model[0].weight.data.mul_(1.001)
    dc.save(state, tmp_path / "0")
    dc.load(training(resumed), tmp_path / "0")
    assert torch.equal(resumed(INPUT), model(INPUT))
    model.merge_adapter()
    with pytest.raises(dc.CheckpointError, match="unmerge_adapter"):
        dc.save(state, tmp_path / "1")


def test_an_inactive_adapter_resumes_and_stays_out_of_the_export(tmp_path):
    model, resumed = adapted(1, modules_to_save=["2"]), adapted(2, modules_to_save=["2"])
    for each in (model, resumed):
        each.add_adapter("reference", config(modules_to_save=["2"]))
        each.set_adapter("default")
    nn.init.normal_(model.base_model.model[2].modules_to_save["default"].weight)
    dc.save(training(model), tmp_path / "0")
    dc.load(training(resumed), tmp_path / "0")
    dc.save(training(resumed), tmp_path / "1")
    config(modules_to_save=["2"]).save_pretrained(tmp_path / "assets")
    dc.export(tmp_path / "1", tmp_path / "adapter", assets=tmp_path / "assets")
    assert torch.equal(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")(INPUT), model(INPUT))
    for each in (model, resumed):
        each.set_adapter("reference")
    assert torch.equal(resumed(INPUT), model(INPUT))


def test_a_new_head_that_peft_replaced_is_no_part_of_the_base(tmp_path):
    other = base()
    other[2].reset_parameters()
    model, resumed = adapted(1, modules_to_save=["2"]), adapted(2, other, modules_to_save=["2"])
    dc.save(training(model), tmp_path)
    dc.load(training(resumed), tmp_path)
    assert torch.equal(resumed(INPUT), model(INPUT))


@pytest.mark.parametrize("rank", [2, 16])
def test_a_pissa_base_from_another_seed_is_restored(tmp_path, rank):
    model, resumed = (adapted(seed, r=rank, init_lora_weights="pissa_niter_2") for seed in (1, 2))
    dc.save(training(model), tmp_path / "step")
    dc.load(training(resumed), tmp_path / "step")
    assert torch.equal(resumed(INPUT), model(INPUT))
    config(r=rank).save_pretrained(tmp_path / "assets")
    dc.export(tmp_path / "step", tmp_path / "adapter", assets=tmp_path / "assets")
    assert ["lora_" in name for name in dc.open(tmp_path / "adapter")] == [True, True]
