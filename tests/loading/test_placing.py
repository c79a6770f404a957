"""Models on the meta device get their memory as they load."""

import pytest
import torch
from torch import nn

import dcheckpoint as dc
from tests.layouts.trainers import Model, Trainer, batch, fsdp2, tensor_parallel
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def empty():
    with torch.device("meta"):
        return Model(1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path, trainer = tmp_path_factory.mktemp("trained"), Trainer(0)
    trainer.step(0)
    dc.save(trainer.state, path)
    trainer.step(1)
    return path, trainer.whole()


@pytest.mark.parametrize("device_map", [None, "cpu", {"": "cpu", "blocks.1": torch.device("cpu")}])
def test_an_empty_model_and_its_optimizer_train_on(trained, device_map):
    with torch.device("meta"):
        trainer = Trainer(1)
    trainer.model.gain.note = "kept"
    streams = torch.get_rng_state()
    dc.load(trainer.state, trained[0], device_map=device_map)
    assert_same(torch.get_rng_state(), streams)
    assert trainer.model.head.weight is trainer.model.embed.weight and trainer.model.gain.note == "kept"
    trainer.step(1)
    assert_same(trainer.whole(), trained[1])


def test_sharded_empty_models_train_on(trained):
    def job(rank):
        for wrap in (tensor_parallel, fsdp2):
            trainer = Trainer(1, lambda model, wrap=wrap: wrap(emptied(model)))
            dc.load(trainer.state, trained[0])
            assert trainer.model.head.weight is trainer.model.embed.weight
            trainer.step(1)
            torch.testing.assert_close(trainer.whole(), trained[1], rtol=1e-3, atol=1e-4)

    def emptied(model):
        model.to("meta")
        model.head.weight = model.embed.weight
        return model

    run_ranks(2, job)


def test_an_empty_recurrent_layer(tmp_path):
    saved, live = nn.LSTM(3, 3), nn.LSTM(3, 3, device="meta")
    dc.save(saved, tmp_path)
    dc.load(live, tmp_path)
    assert_same(live(torch.ones(2, 3)), saved(torch.ones(2, 3)))


def test_a_split_empty_tensor_is_padded_with_zeros(tmp_path):
    saved = nn.Embedding(5, 2)
    dc.save(saved, tmp_path)
    live = nn.Embedding(4, 2, device="meta")
    dc.load(live, tmp_path, layout=dc.Layout({"*": dc.Split(0, 1, 2, size=5)}))
    assert_same(live.weight, nn.functional.pad(saved.weight[4:], (0, 0, 0, 3)))


@pytest.mark.parametrize("kind", ["transient", "attribute", "missing"])
def test_nothing_stays_empty_unnoticed(trained, kind):
    model, table = empty(), torch.empty(2, device="meta")
    if kind == "attribute":
        model.blocks[0].table = table
    else:
        model.blocks[0].register_buffer("table", table, persistent=kind == "missing")
    with pytest.raises(dc.CheckpointError, match=r"blocks.0.table would stay empty"):
        dc.load(model, trained[0], strict=False)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.blocks[0].table = torch.ones(2)
    dc.load(model, trained[0], strict=False)
    assert model(batch(0)).isfinite() and model.blocks[0].table.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("device_map", "message"),
    [({"blocks": "cpu"}, "gives fused no device"), ({"": "disk"}, "names 'disk'"), ("meta", "holds no values")],
)
def test_bad_device_maps(trained, device_map, message):
    with pytest.raises(dc.CheckpointError, match=message):
        dc.load(empty(), trained[0], device_map=device_map)
