"""A checkpoint that was converted to the native format, or renamed, loads as its source does."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import dcheckpoint as dc
from tests.formats import writers
from tests.formats.test_loading import AppState, assert_trains_alike, fresh, module_of
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def converted(source, **options):
    path = source.with_name(source.name + "-native")
    dc.export(source, path, format="native", **options)
    assert dc.open(path).format == "native" and dc.verify(path)
    return path


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_nameless_groups_and_their_scheduler(tmp_path):
    def training(seed):
        torch.manual_seed(seed)
        model = writers.Net()
        backwards = list(model.parameters())[::-1]
        optimizer = torch.optim.Adam([{"params": backwards[:3], "lr": 0.1 + seed}, {"params": backwards[3:]}])
        return {"model": model, "optimizer": optimizer, "lr": torch.optim.lr_scheduler.StepLR(optimizer, 1 + seed)}

    saved, resumed = training(0), training(1)
    writers.train(saved["model"], saved["optimizer"])
    saved["lr"].step()
    torch.save({key: value.state_dict() for key, value in saved.items()}, tmp_path / "f")
    twice = converted(converted(tmp_path / "f"), max_shard_size="1MB")
    dc.load(resumed, twice)
    assert resumed["lr"].state_dict() == saved["lr"].state_dict()
    assert_trains_alike(*((state["model"], state["optimizer"]) for state in (resumed, saved)))


@pytest.mark.parametrize("flatten", [False, True])
def test_a_dcp_jobs_own_wrapper_and_integer_keys(tmp_path, flatten):
    saved, resumed = writers.trained(), fresh()
    dcp.save({"app": AppState(*saved, flatten), "best": {3: 0.5}}, checkpoint_id=tmp_path / "f", no_dist=True)
    state = {"app": AppState(*resumed, flatten), "best": {0: 0.0}}
    dc.load(state, converted(tmp_path / "f"))
    assert state["best"] == {3: 0.5}
    assert_trains_alike(resumed, saved)


@pytest.mark.parametrize("write", ["deepspeed", "colossalai", "hf_sharded", "dcp_training", "torch_training"])
def test_entries_ties_and_optimizer(tmp_path, write):
    getattr(writers, write)(tmp_path / "f")
    source, copy = dc.open(tmp_path / "f"), dc.open(converted(tmp_path / "f"))
    assert copy.optimizer_map == source.optimizer_map
    found, expected = copy.read("model"), source.read("model")
    assert_equal(found, expected)
    assert len(set(map(id, found.values()))) == len(set(map(id, expected.values())))
    if source.optimizer_map:
        found, expected = copy.read("optimizer"), source.read("optimizer")
        assert found["param_groups"] == expected["param_groups"]
        assert_equal(found["state"], expected["state"])


@pytest.mark.parametrize("write", [writers.internlm, writers.megatron])
def test_tensor_parallel_pieces(tmp_path, write):
    write(tmp_path / "f")
    copy = converted(tmp_path / "f")
    for rank in (0, 2):
        found, expected = (dc.open(path, tp_rank=rank).read("model") for path in (copy, tmp_path / "f"))
        assert_equal(found, expected)


def test_a_grid_of_cuts_is_not_taken_for_one_rank(tmp_path):
    writers.colossalai(tmp_path / "f")
    with pytest.raises(dc.CheckpointError, match="more than one cut"):
        dc.open(converted(tmp_path / "f"), tp_rank=0)


def test_megatrons_padding_and_optional_entries(tmp_path):
    expected, words = writers.megatron(tmp_path / "f"), "model/language_model.embedding.word_embeddings.weight"
    expected[words] = expected[words][:10]
    model = module_of(expected)
    dc.load(model, converted(tmp_path / "f"), layout=dc.Layout(splits={words: dc.Split(0, 0, 1, size=10)}))
    assert_equal(writers.under_model(model.state_dict()), expected)


def test_a_published_models_names(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11, n_positions=4)
    base, model = transformers.GPT2Model(config), transformers.GPT2LMHeadModel(config)
    base.save_pretrained(tmp_path / "f")
    copy = converted(tmp_path / "f")
    dc.load(model, copy)
    assert_equal(model.transformer.state_dict(), base.state_dict())
    assert dc.export(copy, tmp_path / "back").files == ["config.json", "model.safetensors"]


def test_each_ranks_own_version(tmp_path):
    def job(rank):
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]

        def state(seed, own="own"):
            norm = nn.BatchNorm1d(2)
            norm.running_mean.fill_(seed % 3)
            shard = DTensor.from_local(torch.full((2,), float(seed)), mesh, [Shard(0)])
            inner = {"seen": [seed] * 2000, "ids": torch.full((rank + 1,), seed), "shard": shard}
            return {"model": norm, own: dc.PerRank(inner), **({"last": seed} if rank == 3 else {})}

        def loaded(source, own="own"):
            live = state(-1, own)
            dc.load(live, source)
            inner = live[own].obj
            tensors = (live["model"].running_mean, inner["ids"], inner["shard"].to_local())
            return [inner["seen"][0], live.get("last", rank), *(tensor[0].item() for tensor in tensors)]

        dc.save(state(rank), tmp_path / "f")
        view = dc.open(tmp_path / "f").renamed(lambda name: name.replace("own/", "mine/"))
        if rank == 0:
            dc.export(view, tmp_path / "copy", format="native")
        torch.distributed.barrier()
        return [loaded(view, "mine"), loaded(tmp_path / "copy", "mine")]

    assert run_ranks(4, job) == [[[rank, rank, rank % 3, rank, rank]] * 2 for rank in range(4)]
    source, copy = dc.open(tmp_path / "f"), dc.open(tmp_path / "copy")
    assert copy.versions("last") == [None, None, None, 3]
    assert_equal(copy.read("mine/shard"), source.read("own/shard"))


@pytest.mark.parametrize(
    "rename", [lambda name: {"seen": "count", "held/0": "kept/0"}[name], {"seen": "count", "held/0": "kept/0"}.get]
)
def test_notes_follow_a_renaming_by_exact_names(tmp_path, rename):
    def job(rank):
        dc.save({"seen": dc.PerRank(0), "held": (torch.ones(1),)}, tmp_path)

    run_ranks(2, job)
    view = dc.open(tmp_path).renamed(rename)
    assert type(view.read("kept")) is tuple
    with pytest.raises(dc.CheckpointError, match="belongs to each rank"):
        dc.load({"count": dc.PerRank(5)}, view)


def test_versions_under_a_layouts_renaming(tmp_path):
    def job(rank):
        def state(key, seed):
            norm = nn.BatchNorm1d(1)
            norm.running_mean.fill_(seed)
            return {"model": norm, key: dc.PerRank({"seen": seed})}

        dc.save(state("before", rank), tmp_path, layout=dc.Layout(rename={"before": "stored", "model": "net"}))
        live = state("after", -1)
        dc.load(live, tmp_path, layout=dc.Layout(rename={"after": "stored", "model": "net"}))
        return live["after"].obj["seen"], live["model"].running_mean.item()

    assert run_ranks(2, job) == [(0, 0), (1, 1)]
    assert dc.open(tmp_path).versions("stored/seen") == [0, 1]


def test_replicate_copies_that_drifted(tmp_path):
    def job(rank):
        from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

        def model(value, shape):
            mesh = init_device_mesh("cpu", shape)
            local = torch.full((2 // shape[1],), float(value))
            return nn.ParameterDict({"gain": nn.Parameter(DTensor.from_local(local, mesh, [Replicate(), Shard(0)]))})

        dc.save(model(rank, (2, 2)), tmp_path / "f")
        if rank == 0:
            converted(tmp_path / "f", dtype="float32")
        torch.distributed.barrier()
        loaded = [model(-1, (2, 2)), model(-1, (4, 1))]
        for live in loaded:
            dc.load(live, tmp_path / "f-native")
        return [live["gain"].to_local().tolist() for live in loaded]

    assert run_ranks(4, job) == [[[rank], [0, 1]] for rank in range(4)]
    dc.export(tmp_path / "f", tmp_path / "published")
    for name in ("f", "f-native", "published"):
        assert dc.open(tmp_path / name).read("model/gain").tolist() == [0, 1]
