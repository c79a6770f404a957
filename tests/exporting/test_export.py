import itertools
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import dcheckpoint as dc
from dcheckpoint.errors import DamagedError, ExistsError
from tests.support.ranks import run_ranks

FORMATS = ["hf", "torch", "native"]


def contents(path):
    return {file: file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


def read(path, **options):
    checkpoint = dc.open(path, **options)
    return {name.removeprefix("model/"): checkpoint[name].read() for name in checkpoint}


def sharded(format):
    return {} if format == "torch" else {"max_shard_size": 2000}


def random_state():
    return {f"w{n}": torch.randn(300) for n in range(3)}


@pytest.mark.parametrize("key", [None, "modle", "app", "app/optim", "", "app/model/w"])
def test_a_wrong_key_shows_the_right_one(key, source, tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight])
    weight.grad = torch.ones(2)
    optimizer.step()
    path = source({"app": {"model": {"w": weight}, "optim": optimizer.state_dict()}})
    with pytest.raises(dc.CheckpointError, match="weights are under the key 'app/model'"):
        dc.export(path, tmp_path / "out", key=key)
    dc.export(path, tmp_path / "out", key="app/model")
    assert read(tmp_path / "out").keys() == {"w"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "onnx"}, "hf, torch, native"),
        ({"dtype": torch.int8}, "bfloat16"),
        ({"dtype": "float8_e4m3fn"}, "bfloat16"),
        ({"max_shard_size": "big"}, "not a size"),
        ({"key": 3}, "key must be"),
        ({"assets": "no-such-folder"}, "no assets"),
        ({"format": "torch", "max_shard_size": 5}, "one file"),
    ],
)
def test_bad_arguments(arguments, message, source, tmp_path):
    with pytest.raises(dc.CheckpointError, match=message):
        dc.export(source(random_state()), tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


class Packed(torch.Tensor):
    pass


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_that_cannot_be_read_is_refused(format, source, tmp_path):
    path = source({"model": {"fc.weight": torch.ones(2).as_subclass(Packed), "fc.bias": torch.ones(2)}})
    with pytest.raises(dc.CheckpointError, match=r"fc\.weight is a .*Packed"):
        dc.export(path, tmp_path / "out", format=format)


@pytest.mark.parametrize("format", FORMATS)
def test_only_overwrite_replaces_and_it_leaves_nothing_stale(format, source, tmp_path):
    first, second = random_state(), random_state()
    dc.export(source(first), tmp_path / "out", format=format, **sharded(format))
    with pytest.raises(ExistsError):
        dc.export(source(second), tmp_path / "out", format=format)
    torch.testing.assert_close(read(tmp_path / "out"), first)
    done = dc.export(source(second), tmp_path / "out", format=format, overwrite=True)
    torch.testing.assert_close(read(tmp_path / "out"), second)
    assert format == "torch" or sorted(os.listdir(tmp_path / "out")) == done.files


@pytest.mark.parametrize(("there", "format"), list(itertools.permutations(FORMATS, 2)))
def test_another_kind_of_checkpoint_is_never_replaced(there, format, source, tmp_path):
    dc.export(source(random_state()), tmp_path / "out", format=there)
    before = contents(tmp_path / "out")
    with pytest.raises(dc.CheckpointError, match=r"another kind|is a folder|is a file"):
        dc.export(tmp_path / "source.pt", tmp_path / "out", format=format, overwrite=True)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("format", FORMATS)
def test_the_source_is_never_replaced(format, source, tmp_path):
    dc.export(source(random_state()), tmp_path / "out", format=format)
    (tmp_path / "alias").symlink_to(tmp_path)
    before = contents(tmp_path / "out")
    with pytest.raises(dc.CheckpointError, match="own source"):
        dc.export(tmp_path / "out", tmp_path / "alias/out", format=format, dtype="bf16", overwrite=True)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_failure_leaves_the_target_as_it_was(format, replacing, source, tmp_path):
    state = random_state() | {"x": torch.randn(5_000_000)}
    dc.export(source(state), tmp_path / "native", format="native")
    with next((tmp_path / "native").glob("*.safetensors")).open("r+b") as file:
        file.seek(10_000_000)
        file.write(b"damage")
    if replacing:
        dc.export(source(random_state()), tmp_path / "out", format=format, **sharded(format))
    before = contents(tmp_path)
    with pytest.raises(DamagedError, match="checksum"):
        dc.export(
            tmp_path / "native",
            tmp_path / "out",
            format=format,
            key="model",
            overwrite=True,
            max_shard_size=None if format == "torch" else 2000 if format == "hf" else "4MB",
        )
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", FORMATS)
def test_s3_both_ways(format, source, s3, tmp_path):
    state, bucket, options = {"w": torch.randn(4_500_000)}, s3.new_bucket(), {"storage_options": s3.options}
    dc.export(source(random_state()), f"{bucket}/a/out", format=format, **options)
    done = dc.export(source(state), f"{bucket}/a/out", format=format, overwrite=True, **options)
    assert s3.client.list_objects_v2(Bucket=bucket[5:])["KeyCount"] == len(done.files)
    dc.export(f"{bucket}/a/out", tmp_path / "back.pt", format="torch", **options)
    torch.testing.assert_close(torch.load(tmp_path / "back.pt"), state, rtol=0, atol=0)


def test_native_keeps_ties_roles_and_values_and_cuts_large_tensors(source, tmp_path):
    shared, values = torch.randn(40, 50), {"step": 7, "history": list(range(2000)), "copy": list(range(2000))}
    path = source({"model": {"a": shared, "b": shared, "none": torch.zeros(0, 2)}, **values})
    dc.export(path, tmp_path / "out", format="native", max_shard_size=3000, dtype="float16")
    assert dc.verify(tmp_path / "out").ok
    assert max(file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors")) <= 3000
    copy = dc.open(tmp_path / "out")
    assert copy.catalog.tensors["model/a"] is copy.catalog.tensors["model/b"]
    assert torch.equal(copy["model/b"].read(), shared.half())
    assert {name: copy[name] for name in values} == values


def test_a_view_of_a_native_checkpoint_is_not_taken_for_the_checkpoint(source, tmp_path):
    state = random_state()
    dc.export(source(state), tmp_path / "a", format="native")
    swap = {"model/w0": "model/w1", "model/w1": "model/w0"}
    dc.export(dc.open(tmp_path / "a").renamed(lambda name: swap.get(name, name)), tmp_path / "b", format="native")
    assert torch.equal(read(tmp_path / "b")["w0"], state["w1"])


def save_on_ranks(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3))
    model[0].weight = torch.nn.Parameter(
        distribute_tensor(torch.arange(15.0).view(3, 5), init_device_mesh("cpu", (2,)), [Shard(1)])
    )
    model[1].running_mean.fill_(rank + 1)
    torch.manual_seed(rank)
    dc.save({"model": model, "rng": dc.RNG(), "seen": rank, "step": 4, "same": dc.PerRank(5)}, folder / "sound")
    dc.save({"model": {"shard": torch.randn(2)}}, folder / "loose")
    dc.save(torch.nn.Linear(2, 2), folder / "diverged")


@pytest.mark.filterwarnings("ignore")
def test_what_differed_between_ranks(tmp_path):
    run_ranks(2, save_on_ranks, tmp_path)
    done = dc.export(tmp_path / "sound", tmp_path / "out.pt", format="torch", key="")
    loaded = torch.load(tmp_path / "out.pt")
    assert done.left_out == ["rng", "seen"]
    assert (loaded.keys(), loaded["step"], loaded["same"]) == ({"model", "step", "same"}, 4, 5)
    assert torch.equal(loaded["model"]["0.weight"], torch.arange(15.0).view(3, 5))
    assert loaded["model"]["1.running_mean"].tolist() == [1, 1, 1]
    dc.export(dc.open(tmp_path / "sound"), tmp_path / "copy", format="native")
    assert dc.open(tmp_path / "copy").versions("seen") == [0, 1]
    for folder, format in itertools.product(["loose", "diverged"], ["hf", "torch"]):
        with pytest.raises(dc.CheckpointError, match="differed between the ranks"):
            dc.export(tmp_path / folder, tmp_path / "refused", format=format, key="model")


MEASURE = """
import re, sys, dcheckpoint as dc
from dcheckpoint.cli import main

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

export, (source, target) = dc.export, sys.argv[1:]
before = peak()
export(source, target, format="torch", dtype="bf16")
main(["diff", source, target, "--atol", "0"], standalone_mode=False)
print((peak() - before) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_export_and_diff_need_less_memory_than_one_tensor(tmp_path):
    save_file({"w": torch.zeros(150, 2**20)}, tmp_path / "in.safetensors")
    command = [sys.executable, "-c", MEASURE, tmp_path / "in.safetensors", tmp_path / "out.pt"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for file in tmp_path.iterdir():
        file.unlink()
    assert output.startswith("equal")
    assert int(output.split()[-1]) < 400
