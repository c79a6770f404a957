"""Files as people have them open, or get an error that names the cause."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, NotFoundError
from tests.formats import writers
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WHOLE = torch.arange(15.0).view(5, 3)


@pytest.mark.parametrize("name", ["MODEL.SAFETENSORS", "Last.CKPT"])
def test_a_name_in_upper_case(tmp_path, name):
    torch.save({"weight": WHOLE}, tmp_path / name)
    torch.save({}, tmp_path / "TRAINING_ARGS.BIN")
    assert torch.equal(dc.open(tmp_path).read("model/weight"), WHOLE)


def test_a_shard_whose_case_changed_is_named(tmp_path):
    writers.hf_sharded(tmp_path)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.rename(shard.with_name(shard.name.upper()))
    with pytest.raises(DamagedError, match="rename MODEL-00002"):
        dc.open(tmp_path)


@pytest.mark.parametrize("lost", ["*", "*-00002-of-*", "*.index.json"])
def test_links_without_their_blobs(tmp_path, lost):
    writers.hf_sharded(tmp_path)
    for link in list(tmp_path.glob(lost)):
        link.unlink()
        link.symlink_to("../blobs/abc")
    for path in (tmp_path, link):
        with pytest.raises(DamagedError, match=r"links that lead nowhere \(model.*blobs/abc"):
            dc.open(path)


def test_a_mistyped_split(tmp_path, caplog):
    writers.internlm(tmp_path / "internlm")
    writers.megatron(tmp_path / "megatron")
    writers.hf_sharded(tmp_path / "hf")
    for name in ("internlm", "megatron"):
        with pytest.raises(dc.CheckpointError, match=r"no tensor matches '\*.haed.weight'"):
            dc.open(tmp_path / name, splits={"*norm*": None, "*.haed.weight": 1})
    dc.open(tmp_path / "internlm", tp_rank=1, splits={"*.haed.weight": 1})
    dc.open(tmp_path / "hf", splits={"*.tial.weight": 1})
    assert "haed" in caplog.text and "tial" in caplog.text


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One state of three ranks, written in each way. Gives the folder, and what `dcp.load` gave each rank."""
    folder = tmp_path_factory.mktemp("saved")
    return folder, run_ranks(3, write_in_each_way, folder)


def state_of(rank, scale=1):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (3,))
    model = {
        "rows": distribute_tensor(WHOLE * scale, mesh, [Shard(0)]),
        "two_rows": distribute_tensor(WHOLE[:2] * scale, mesh, [Shard(0)]),
        "same": distribute_tensor(WHOLE.long() * scale, mesh, [Replicate()]),
    }
    return {"model": model, "noise": torch.full((2000,), rank % 2 * scale), "seen": rank * scale, "step": 7 * scale}


def as_lists(state):
    model = {key: tensor.full_tensor().tolist() for key, tensor in state["model"].items()}
    return state | {"model": model, "noise": state["noise"].tolist()}


def write_in_each_way(rank, folder):
    state = state_of(rank)
    dcp.save(state, checkpoint_id=folder / "alone", use_collectives=False)
    for name, collectives in (("safetensors", True), ("safetensors-alone", False)):
        writer = dcp.FileSystemWriter(folder / name, serialization_format=SerializationFormat.SAFETENSORS)
        dcp.save(state, storage_writer=writer, use_collectives=collectives)
    dcp.save(state["model"], storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "hf"), save_distributed=True))
    torch.save(state["model"], folder / f"rank_{rank}.pt")
    torch.distributed.barrier()
    loaded = {name: state_of(rank, 0) for name in ("dcp", "alone", "safetensors-alone")}
    dcp.load(loaded["dcp"], checkpoint_id=folder / "alone")
    dc.load(loaded["alone"], folder / "alone")
    dc.load(loaded["safetensors-alone"], folder / "safetensors-alone")
    return {name: as_lists(found) for name, found in loaded.items()}


def test_dcp_without_collectives_gives_each_rank_what_dcp_does(saved):
    for rank, loaded in enumerate(saved[1]):
        assert loaded["alone"] == loaded["safetensors-alone"] == loaded["dcp"]
        assert loaded["alone"]["seen"] == rank


@pytest.mark.parametrize("name", ["alone", "safetensors", "safetensors-alone", "hf"])
def test_one_process_joins_the_shards(saved, name):
    model = {"rows": torch.zeros(5, 3), "two_rows": torch.zeros(2, 3), "same": torch.zeros(5, 3, dtype=torch.long)}
    dc.load({"model": model}, saved[0] / name)
    torch.testing.assert_close(model, {"rows": WHOLE, "two_rows": WHOLE[:2], "same": WHOLE.long()}, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["alone", "safetensors-alone"])
def test_replicas_are_compared(saved, tmp_path, name):
    dc.export(saved[0] / name, tmp_path, format="native")
    for path in (saved[0] / name, tmp_path):
        state = {"step": 0}
        dc.load(state, path)
        assert state == {"step": 7} and dc.open(path).versions("seen") == [0, 1, 2]
        with pytest.raises(dc.CheckpointError, match="noise differed between the 3 ranks"):
            dc.load({"noise": torch.zeros(2000, dtype=torch.long)}, path)


def test_a_rank_that_did_not_finish(saved, tmp_path):
    for file in (saved[0] / "alone").iterdir():
        if file.name != "__2.metadata":
            (tmp_path / file.name).symlink_to(file)
    with pytest.raises(NotFoundError, match=r"unfinished DCP save.*__2\.metadata"):
        dc.open(tmp_path)


def test_a_ranks_file_of_dtensors(saved):
    checkpoint, model = dc.open(saved[0] / "rank_1.pt"), nn.ParameterDict({"rows": torch.zeros(5, 3)})
    assert torch.equal(checkpoint.read("model/same"), WHOLE.long())
    with pytest.raises(dc.CheckpointError, match=r"one rank's part of a DTensor: \[2, 3\] of \[5, 3\]"):
        dc.load(model, checkpoint, strict=False)
    with pytest.raises(dc.CheckpointError, match="files of DTensors or other shards are not joined"):
        dc.open(saved[0])
