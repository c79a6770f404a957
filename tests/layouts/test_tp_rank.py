"""`open(path, tp_rank=t)` gives what that rank held, wherever the checkpoint shows the split."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import dcheckpoint as dc
from tests.layouts.trainers import Manual, Model, fsdp2, fsdp2_over_tp, megatron, pipeline_over_tp, zero_over_tp
from tests.layouts.trainers import tensor_parallel as parallelized
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def weights(checkpoint):
    return {name[6:]: checkpoint[name].read().float() for name in checkpoint if name.startswith("model/")}


def test_a_layouts_splits_with_stages_and_flat_ranges_merged(tmp_path):
    def job(rank):
        for make in (pipeline_over_tp, zero_over_tp):
            trainer = make(0)
            trainer.step(0)
            dc.save(trainer.state, tmp_path / make.__name__, layout=trainer.layout)
            whole = trainer.whole()
            for tp in (0, 1):
                expected, view = Manual(1, **megatron(tp, 2)), dc.open(tmp_path / make.__name__, tp_rank=tp)
                dc.load(expected.state, view, ignore="scheduler")
                for name, ids, tensor, _ in expected.updated:
                    moment = expected.optimizers[0].state[tensor]["exp_avg"]
                    for key, found in (("value", tensor), ("exp_avg", moment)):
                        assert_same(found, torch.where(ids < 0, 0, whole[name, key].flatten()[ids]), name)

    run_ranks(4, job)
    with pytest.raises(dc.CheckpointError, match="no tp_rank 2: it has 2"):
        dc.open(tmp_path / "zero_over_tp", tp_rank=2)


def test_dtensors_and_what_is_unknown(tmp_path):
    def job(rank):
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        models = {
            "unnamed": parallelized(Model(0)),
            "columns": parallelized(Model(0), grid["tp"], ["qkv"]),
            "over": fsdp2_over_tp(Model(0)),
            "fsdp": fsdp2(Model(0)),
        }
        for name, model in models.items():
            dc.save(model, tmp_path / name)
            if name != "columns":
                dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / f"{name} dcp")
        dc.save(Model(0), tmp_path / "replicas")
        dc.save(fsdp2(Model(0), grid["dp"]), tmp_path / "named")
        dc.save(nn.Linear(2, 2 + rank), tmp_path / "undeclared")
        row, column = divmod(rank, 2)
        layouts = {
            "twice": {"*": [dc.Split(0, row, 2), dc.Split(1, column, 2)]},
            "degrees": {"a": dc.Split(0, row, 2), "b": dc.Split(0, rank, 4)},
        }
        for name, splits in layouts.items():
            dc.save({"a": torch.ones(1, 1), "b": torch.ones(1, 1)}, tmp_path / name, layout=dc.Layout(splits))
        few = distribute_tensor(torch.ones(1), grid, [Replicate(), Shard(0)])
        dc.save({"few": few}, tmp_path / "few")
        own = models["unnamed"].state_dict()
        return {name: t.to_local() if isinstance(t, DTensor) else t for name, t in own.items()}

    for rank, held in enumerate(run_ranks(4, job)):
        for name in ("unnamed", "unnamed dcp"):
            assert_same(weights(dc.open(tmp_path / name, tp_rank=rank)), held)
    whole = dict(Model(0).state_dict())
    dims = {"qkv": 0, "gate_up": 0, "out": 1, "down": 1}
    for name, layers in (("over", dims), ("columns", ["qkv"])):
        expected = {
            key: tensor.chunk(2, dims[key.split(".")[2]])[1] if any(f".{n}." in key for n in layers) else tensor
            for key, tensor in whole.items()
        }
        assert_same(weights(dc.open(tmp_path / name, tp_rank=1)), expected)
    for name in ("replicas", "named"):
        assert_same(weights(dc.open(tmp_path / name, tp_rank=0)), whole)
    assert_same(dc.open(tmp_path / "few", tp_rank=1)["few"].read(), torch.empty(0))
    unknown = {"fsdp": "first dimensions", "fsdp dcp": "first dimensions", "over dcp": "more than one cut"}
    unknown |= {"twice": "more than one cut", "degrees": "a had 2 parts and b had 4", "undeclared": "differed"}
    for name, cause in unknown.items():
        with pytest.raises(dc.CheckpointError, match=f"split is unknown: .*{cause}"):
            dc.open(tmp_path / name, tp_rank=0)
