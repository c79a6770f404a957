"""Other tools' checkpoints, loaded into live state."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import dcheckpoint as dc
from tests.formats import writers
from tests.formats.writers import Net, train, trained
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def fresh():
    model = Net()
    return model, torch.optim.AdamW(model.parameters(), lr=1.0)


def assert_trains_alike(resumed, original):
    for model, optimizer in (resumed, original):
        train(model, optimizer)
    torch.testing.assert_close(resumed[0].state_dict(), original[0].state_dict(), rtol=0, atol=0)


def module_of(tensors, buffers=()):
    """Zeros under the dotted names of the tensors below `model/`."""
    root = nn.Module()
    for name, tensor in tensors.items():
        if name.startswith("model/"):
            *path, leaf = name.removeprefix("model/").split(".")
            owner = root
            for level in path:
                if not hasattr(owner, level):
                    owner.add_module(level, nn.Module())
                owner = getattr(owner, level)
            zeros = torch.zeros_like(tensor)
            owner.register_buffer(leaf, zeros) if leaf in buffers else owner.register_parameter(
                leaf, nn.Parameter(zeros)
            )
    return root


@pytest.mark.parametrize("write", [writers.torch_training, writers.dcp_training])
def test_training_resumes(tmp_path, write):
    write(tmp_path)
    model, optimizer = fresh()
    dc.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert_trains_alike((model, optimizer), trained())


def test_lightning_keys(tmp_path):
    saved = trained()
    torch.save({"state_dict": saved[0].state_dict(), "optimizer_states": [saved[1].state_dict()]}, tmp_path / "f")
    model, optimizer = fresh()
    with pytest.raises(dc.CheckpointError, match="state_dict"):
        dc.load(model, tmp_path / "f")
    dc.load({"state_dict": model, "optimizer_states": [optimizer]}, tmp_path / "f")
    assert_trains_alike((model, optimizer), saved)


def test_nameless_groups_load_by_position(tmp_path):
    def regrouped(seed):
        torch.manual_seed(seed)
        model = Net()
        backwards = list(model.parameters())[::-1]
        return model, torch.optim.Adam([{"params": backwards[:3], "lr": 0.1 + seed}, {"params": backwards[3:]}])

    saved, (model, optimizer) = regrouped(0), regrouped(1)
    train(*saved)
    torch.save({"model": saved[0].state_dict(), "optimizer": saved[1].state_dict()}, tmp_path / "f")
    dc.load({"model": model, "optimizer": optimizer}, tmp_path / "f")
    assert_trains_alike((model, optimizer), saved)


@pytest.mark.parametrize("save", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True)])
def test_scheduler_and_values(tmp_path, save):
    def schedule(milestone):
        model = nn.Linear(2, 2)
        return torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD(model.parameters(), lr=1.0), [milestone])

    saved = schedule(3)
    saved.optimizer.step()
    saved.step()
    save({"scheduler": saved.state_dict(), "progress": {"step": 4, "best": (1, 0.5)}}, tmp_path / "f")
    state = {"scheduler": schedule(5), "progress": {}}
    dc.load(state, tmp_path / "f")
    assert state["scheduler"].state_dict() == saved.state_dict()
    assert state["progress"] == {"step": 4, "best": (1, 0.5)}


class AppState:
    """A wrapper such as DCP's users write."""

    def __init__(self, model, optimizer, flatten=False):
        self.parts, self.options = (model, optimizer), StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*self.parts, options=self.options), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            *self.parts, model_state_dict=state["model"], optim_state_dict=state["optim"], options=self.options
        )


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_dcp_job_switches(tmp_path, wrapped, flatten):
    saved, (model, optimizer) = trained(), fresh()
    dcp.save({"app": AppState(*saved, flatten)}, checkpoint_id=tmp_path, no_dist=True)
    dc.load({"app": AppState(model, optimizer, flatten) if wrapped else {"model": model, "optim": optimizer}}, tmp_path)
    assert_trains_alike((model, optimizer), saved)


def test_into_a_state_dict_of_an_optimizer_that_never_stepped(tmp_path):
    writers.torch_training(tmp_path)
    model, optimizer = fresh()
    state = {"model": model, "optimizer": optimizer.state_dict()}
    dc.load(state, tmp_path)
    optimizer.load_state_dict(state["optimizer"])
    assert_trains_alike((model, optimizer), trained())


@pytest.mark.parametrize("wrapped", [False, True])
def test_dcp_from_three_ranks_onto_two(tmp_path, wrapped):
    def job(rank, saving):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(int(saving))
        model = fully_shard(nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 2)))
        optimizer = torch.optim.AdamW(model.parameters())
        if saving:
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            dcp.save({"app": AppState(model, optimizer)}, checkpoint_id=tmp_path)
        else:
            dc.load({"app": AppState(model, optimizer) if wrapped else {"model": model, "optim": optimizer}}, tmp_path)
        return [(p.full_tensor().detach(), optimizer.state[p]["exp_avg"].full_tensor()) for p in model.parameters()]

    torch.testing.assert_close(run_ranks(3, job, True)[0], run_ranks(2, job, False)[1], rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_into_adam(tmp_path, stage):
    expected = writers.deepspeed(tmp_path, stage)
    model = module_of(expected, buffers=["ids"])
    model.head.weight = model.embed.weight
    model.frozen.requires_grad_(False)
    groups = [[model.embed.weight, model.conv.weight, model.gain], [model.b.bias, model.a.bias]]
    optimizer = torch.optim.Adam([{"params": group} for group in groups])
    dc.load({"model": model, "optimizer": optimizer}, tmp_path)
    found = writers.under_model(model.state_dict()) | writers.moments_of(model, optimizer)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25]


def test_colossalai_into_adam(tmp_path):
    expected = writers.colossalai(tmp_path)
    model = module_of(expected)
    optimizer = torch.optim.Adam([{"params": [model.grid]}, {"params": [model.norm, model.rows]}])
    dc.load({"model": model, "optimizer": optimizer}, tmp_path)
    found = writers.under_model(model.state_dict()) | writers.moments_of(model, optimizer)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


def test_internlm_at_another_degree(tmp_path):
    expected = writers.internlm(tmp_path, tp=3)

    def pieces(rank):
        return {n: writers.fused_piece(t, 3, rank, 2) if "Wqkv" in n else t for n, t in expected.items()}

    def job(rank):
        model = module_of(pieces(rank))
        dc.load(model, tmp_path, layout=dc.Layout(splits={"*.Wqkv.*": dc.Split(0, rank, 2, sections=(12, 12, 12))}))
        return writers.under_model(model.state_dict())

    torch.testing.assert_close(run_ranks(2, job), [pieces(0), pieces(1)], rtol=0, atol=0)


def test_megatron_without_its_padding(tmp_path):
    expected, words = writers.megatron(tmp_path), "model/language_model.embedding.word_embeddings.weight"
    expected[words] = expected[words][:10]
    model = module_of(expected)
    dc.load(model, tmp_path, layout=dc.Layout(splits={words: dc.Split(0, 0, 1, size=10)}))
    torch.testing.assert_close(writers.under_model(model.state_dict()), expected, rtol=0, atol=0)
