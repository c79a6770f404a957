import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import dcheckpoint as dc
from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError
from dcheckpoint.storage.local import LocalStore
from tests.formats.writers import assert_holds, dcp_training, moments_of, trained, under_model
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("form", ["named", "flattened", "numbered"])
def test_nested_training_state(tmp_path, form):
    model, optimizer = trained()
    weights, states = get_state_dict(
        model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    )
    if form == "numbered":
        states = optimizer.state_dict()
        del weights["head.weight"]  # DCP does not record ties, so the twin would be ambiguous
    extras = {"step": 2, "log": [{"loss": 0.5}, {"loss": 0.25}], "rng": (1, torch.arange(3)), "text": "x" * 5000}
    dcp.save({"app": {"model": weights, "optim": states}, **extras}, checkpoint_id=tmp_path, no_dist=True)
    checkpoint = dc.open(tmp_path)
    assert_holds(checkpoint, {f"app/{name}": tensor for name, tensor in under_model(weights).items()})
    assert_holds(checkpoint, moments_of(model, optimizer, "app/optim/app/model/"))
    options = checkpoint["app/optim/app/model/layers.0.bias/%options"]
    assert options == {key: value for key, value in optimizer.param_groups[0].items() if key != "params"}
    assert (checkpoint["step"], checkpoint["log/1/loss"], checkpoint["log/%kind"]) == (2, 0.25, "list")
    assert (checkpoint["rng"][1].tolist(), checkpoint["text"]) == ([0, 1, 2], extras["text"])


def test_chunks_of_one_size_but_other_strides(tmp_path):
    state = {f"{n}.w": torch.randn(4, 4).T if n % 2 else torch.randn(4, 4) for n in range(6)}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    assert_holds(dc.open(tmp_path), under_model(state))


def test_uneven_chunks_from_real_ranks(tmp_path):
    state = {"rows": torch.randn(5, 3), "grid": torch.randn(5, 7), "few": torch.randn(1, 2)}

    def work(rank):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2))
        cuts = {"rows": [Replicate(), Shard(0)], "grid": [Shard(1), Shard(0)], "few": [Shard(0), Shard(0)]}
        sharded = {key: distribute_tensor(tensor, mesh, cuts[key]) for key, tensor in state.items()}
        dcp.save({"model": sharded}, checkpoint_id=tmp_path)

    run_ranks(4, work)
    assert_holds(dc.open(tmp_path), under_model(state))
    with pytest.raises(CheckpointError, match="Layout"):
        dc.open(tmp_path, tp_rank=0)


def test_remote_chunks_share_requests(tmp_path, reads, monkeypatch):
    dcp.save({f"w{n}": torch.full((8,), n) for n in range(200)}, checkpoint_id=tmp_path, no_dist=True)
    monkeypatch.setattr(LocalStore, "remote", True)
    assert dc.verify(tmp_path).ok
    assert len(reads) < 10
    assert_holds(dc.open(tmp_path), {f"w{n}": torch.full((8,), n) for n in (0, 77, 199)})


def test_unfinished_and_incomplete(tmp_path):
    dcp_training(tmp_path)
    (tmp_path / "__0_0.distcp").rename(tmp_path / "__9_0.distcp")
    with pytest.raises(DamagedError, match=r"__0_0\.distcp, which is missing"):
        dc.open(tmp_path)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(NotFoundError, match="unfinished"):
        dc.open(tmp_path)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("relative_path", "../__0_0.distcp", "outside its folder"), ("transform_descriptors", ["stream.zstd/1"], "zstd")],
)
def test_bad_storage_data(tmp_path, field, value, words):
    dcp_training(tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    setattr(next(iter(metadata.storage_data.values())), field, value)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match=words):
        dc.open(tmp_path)
