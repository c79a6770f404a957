"""`Trainable` keeps what the base cannot give back, leaves the base alone, and notices another one."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import init_device_mesh

import dcheckpoint as dc
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks

HEAD = {"model/2.weight", "model/2.bias"}


def network(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(200, 6), nn.Linear(6, 6), nn.Linear(6, 2))
    model[:2].requires_grad_(False)
    return model


def training(model, **options):
    return {"model": dc.Trainable(model, **options), "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}


def train_for_a_while(model, layer, optimizer=None):
    layer.requires_grad_(True)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.tensor([5])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    layer.requires_grad_(False)


def weights_in(path):
    return {name for name in dc.open(path) if name.startswith("model/")}


def add_rows(model):
    model[0].weight.data = torch.cat([model[0].weight, torch.randn(2, 6)])


@pytest.mark.parametrize(
    "change",
    [lambda model: train_for_a_while(model, model[0]), lambda model: model[0].weight.data.mul_(1.001), add_rows],
    ids=["one row trained", "written through data", "grown"],
)
def test_a_frozen_layer_that_changed_is_kept_across_resumes(tmp_path, change):
    model = network()
    dc.Trainable(model)
    change(model)
    dc.save(dc.Trainable(model), tmp_path / "0")
    for step in (1, 2):
        resumed = network()
        if change is add_rows:
            add_rows(resumed)
        dc.load(dc.Trainable(resumed), tmp_path / str(step - 1))
        assert_same(resumed, model)
        dc.save(dc.Trainable(resumed), tmp_path / str(step))
    assert weights_in(tmp_path / "2") == HEAD | {"model/0.weight"}


def test_the_optimizer_shows_what_was_trained_before_any_marker(tmp_path):
    model, resumed = network(), network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    train_for_a_while(model, model[1], optimizer)
    dc.save({"optimizer": optimizer, "model": dc.Trainable(model)}, tmp_path)
    dc.load(training(resumed), tmp_path)
    assert_same(resumed, model)
    assert "model/0.weight" not in weights_in(tmp_path)


def test_loading_casting_and_freezing_the_base_are_no_training(tmp_path):
    dc.save(network(1), tmp_path / "base")
    model = network().requires_grad_(True)
    marker = dc.Trainable(model)
    dc.load(model, tmp_path / "base")
    model[:2].requires_grad_(False)
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype)
        dc.save(marker, tmp_path / "step", overwrite=True)
        assert weights_in(tmp_path / "step") == HEAD


def test_a_module_that_was_never_trained_is_refused(tmp_path):
    with pytest.raises(dc.CheckpointError, match="would save none of it"):
        dc.save(dc.Trainable(network().requires_grad_(False)), tmp_path)


def test_another_base_is_noticed_and_another_dtype_is_not(tmp_path, caplog):
    model, other = network(), network(1)
    dc.save(training(model), tmp_path)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        dc.load(training(network().to(dtype)), tmp_path, cast=True)
    with pytest.raises(dc.MismatchError, match=r"another base.*0\.weight.*check_base=False"):
        dc.load(training(other), tmp_path)
    assert_same(other, network(1))
    dc.load(training(other, check_base=False), tmp_path)
    assert_same(other[2], model[2])
    assert not caplog.text
    assert "another base" in dc.load(dc.Trainable(other), tmp_path).notes[0]
    assert "another base" in caplog.text


class Proxy(nn.Module):
    def __init__(self, module):
        super().__init__()
        self._inner = module

    @property
    def module(self):
        return self._inner

    def state_dict(self, *args, **kwargs):
        return self._inner.state_dict(*args, **kwargs)

    def load_state_dict(self, state, strict=True):
        return self._inner.load_state_dict(state, strict)


@pytest.mark.filterwarnings("ignore")
def test_any_wrapper_and_layout_saves_the_same_and_knows_its_base(tmp_path):
    def fsdp1(model, **options):
        model[2] = FullyShardedDataParallel(model[2], device_id=torch.device("cpu"), **options)
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

    def job(rank):
        def split(model):
            model[1].weight = nn.Parameter(model[1].weight.chunk(2, 1)[rank].clone(), requires_grad=False)
            return model

        mesh, halves = init_device_mesh("cpu", (2,)), dc.Layout(splits={"*1.weight": dc.Split(1, rank, 2)})
        ways = [
            (nn.parallel.DistributedDataParallel, None),
            (lambda model: torch.compile(checkpoint_wrapper(model), backend="eager"), None),
            (lambda model: Proxy(nn.parallel.DistributedDataParallel(Proxy(model))), None),
            (lambda model: fully_shard(model, mesh=mesh), None),
            (fsdp1, None),
            (lambda model: fsdp1(model, use_orig_params=True), None),
            (split, halves),
        ]
        for number, (wrap, layout) in enumerate(ways):
            dc.save(dc.Trainable(wrap(network())), tmp_path / str(number), layout=layout)
            assert weights_in(tmp_path / str(number)) == HEAD, number
        for number, (wrap, layout) in enumerate(ways):
            source, same, other = tmp_path / str((number + 3) % len(ways)), network(), network()
            nn.init.zeros_(same[2].weight)
            other[1].weight.data += 0.01
            marker = dc.Trainable(wrap(same))
            assert not dc.load(marker, source, layout=layout).notes, number
            dc.save(marker, tmp_path / "again", layout=layout, overwrite=True)
            assert weights_in(tmp_path / "again") == HEAD, number
            assert_same(dc.open(tmp_path / "again")["model/2.weight"].read(), network()[2].weight.data)
            notes = dc.load(dc.Trainable(wrap(other)), source, layout=layout).notes
            assert rank or "1.weight" in notes[0], number

    run_ranks(2, job)


def quantized(model, library):
    if library == "torchao":
        ao = pytest.importorskip("torchao.quantization")
        ao.quantize_(model[1], ao.Int8WeightOnlyConfig())
        return model
    bnb = pytest.importorskip("bitsandbytes")
    for index, layer in enumerate([bnb.nn.Embedding4bit(200, 6), bnb.nn.Linear4bit(6, 6)]):
        layer.load_state_dict(model[index].state_dict())
        model[index] = layer.requires_grad_(False).to("cpu")
        assert layer.weight.dtype == torch.uint8
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_a_quantized_base_is_neither_saved_nor_needed(tmp_path, library):
    model = quantized(network(), library)
    nn.init.normal_(model[2].weight)
    dc.save(training(model), tmp_path)
    assert weights_in(tmp_path) == HEAD
    for resumed in (quantized(network(), library), network()):
        resumed.register_load_state_dict_post_hook(lambda module, keys: None)
        dc.load(training(resumed), tmp_path)
        assert_same(resumed[2], model[2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_added_tokens_and_frozen_factors_resume_and_export(tmp_path, kind):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    auto = transformers.AutoModelForCausalLM
    auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path / "base")

    def grown():
        base = auto.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(18, mean_resizing=False)
        return base

    def adapted():
        model = peft.get_peft_model(grown(), peft.LoraConfig(r=2, init_lora_weights=False))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_B" in name)
        return model.eval()

    model, resumed, tokens = adapted(), adapted(), torch.tensor([[1, 17]])
    dc.save(training(model), tmp_path / "run/step")
    assert not [name for name in weights_in(tmp_path / "run/step") if "mlp" in name]
    dc.load(training(resumed), tmp_path / "run/step")
    copy.deepcopy(model.peft_config["default"]).save_pretrained(tmp_path / "run")
    dc.export(tmp_path / "run/step", tmp_path / "adapter", assets=tmp_path / "run")
    for other in (resumed, peft.PeftModel.from_pretrained(grown(), tmp_path / "adapter")):
        assert torch.equal(other(tokens).logits, model(tokens).logits)
