import argparse
import collections
import datetime
import os
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.errors import CheckpointError, DamagedError
from dcheckpoint.formats.plain import Placeholder
from tests.formats.writers import Net, assert_holds, save, under_model

both_containers = pytest.mark.parametrize("zipped", [True, False])


def rezip(path, compression=zipfile.ZIP_STORED, **replaced):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in reversed(members.items()):
            archive.writestr(name, replaced.get(name.rpartition("/")[2].replace(".", "_"), data))


def views():
    base = torch.randn(6, 10)
    tagged = torch.randn(3)
    tagged.note = "kept by the pickle"
    return {
        "base": base,
        "tied": base.detach(),
        "slice": base[1:5, 2:9:2],
        "transposed": base.T,
        "expanded": base[2].expand(4, 10),
        "windows": base.flatten().unfold(0, 8, 3),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
        "parameter": torch.nn.Parameter(torch.randn(2, 2).bfloat16()),
        "tagged": tagged,
        "mask": base > 0,
        "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
        "negative": torch.randn(4, dtype=torch.complex64).conj().imag,
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
@both_containers
def test_views_and_shared_storage(tmp_path, zipped, protocol):
    state = views()
    torch.save(state, tmp_path / "any.name", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    checkpoint = dc.open(tmp_path / "any.name")
    assert_holds(checkpoint, under_model(state))
    tensors = checkpoint.catalog.tensors
    assert tensors["model/tied"] is tensors["model/base"] is not tensors["model/transposed"]
    assert (checkpoint.format, checkpoint.catalog.weights_only) == ("torch", True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.complex128, torch.int8])
def test_dtypes(tmp_path, dtype):
    tensor = torch.arange(12).to(dtype)[2:]
    torch.save({"w": tensor}, tmp_path / "f")
    found = dc.open(tmp_path / "f")["model/w"].read()
    assert found.dtype == dtype
    assert torch.equal(found.view(torch.uint8), tensor.view(torch.uint8))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zipped_again(tmp_path, compression):
    state = {"odd": torch.arange(3, dtype=torch.uint8), "large": torch.arange(2_500_000).view(500, -1)}
    torch.save(state, tmp_path / "f")
    rezip(tmp_path / "f", compression)
    assert_holds(dc.open(tmp_path / "f"), under_model(state))


def test_written_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(3)}, tmp_path / "f")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds(dc.open(tmp_path / "f"), {"model/w": torch.ones(3)})


def test_beyond_four_gigabytes(tmp_path, reads):
    with torch.serialization.skip_data():  # leaves holes where the data would be
        torch.save({"a": torch.empty(5 << 30, dtype=torch.uint8), "b": torch.empty(7)}, tmp_path / "f")
    with zipfile.ZipFile(tmp_path / "f") as archive, (tmp_path / "f").open("r+b") as file:
        header = archive.getinfo("f/data/1").header_offset
        file.seek(header + 26)
        lengths = np.frombuffer(file.read(4), "<u2")
        file.seek(header + 30 + int(lengths.sum()))
        file.write(np.arange(7, dtype="<f4").tobytes())
    assert_holds(dc.open(tmp_path / "f"), {"model/b": torch.arange(7.0)})
    assert sum(reads) < 100_000


@both_containers
def test_only_what_is_asked_for_is_read(tmp_path, reads, zipped):
    state = {f"w{n}": torch.full((256, 64), float(n)) for n in range(200)}
    save(state, tmp_path / "f", zipped)
    checkpoint = dc.open(tmp_path / "f")
    assert len(reads) < 6
    assert sum(reads) < 400_000
    reads.clear()
    assert torch.equal(checkpoint["model/w7"][3], state["w7"][3])
    assert len(reads) == 1
    assert sum(reads) <= 8192


def test_legacy_pickle_longer_than_the_first_read(tmp_path):
    state = {"log": [f"line {n}" for n in range(60_000)], "w": torch.ones(2)}
    save(state, tmp_path / "f", zipped=False)
    assert dc.open(tmp_path / "f")["log"] == state["log"]


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_plain_values_keep_their_types(tmp_path, protocol):
    values = {
        "numbers": [1, 300, 70_000, -5, 2**80, 0.5, 1 + 2j, True, None],
        "tuple": ("text é", b"\xff\x00", b"", (), {1, 2}, frozenset([3]), range(2, 9)),
        "keys": {1: "a", (2, 3): "b"},
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("a/b"), dtype=torch.bfloat16, size=torch.Size([2])),
        "counter": collections.Counter({30: 1}),
        "time": datetime.datetime(2020, 1, 2, 3, 4),
        "device": torch.device("cuda", 1),
        "best": np.float64(0.25),
    }
    if protocol > 1:
        values["more"] = [collections.deque([1], 4), collections.defaultdict(list, a=[1]), bytearray(b"ab")]
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    torch.save({**values, "array": array}, tmp_path / "f", pickle_protocol=protocol)
    checkpoint = dc.open(tmp_path / "f")
    for name, value in values.items():
        assert checkpoint[name] == value
        assert type(checkpoint[name]) is type(value)
    assert np.array_equal(checkpoint["array"], array)
    checkpoint["numbers"].clear()
    assert checkpoint["numbers"] == values["numbers"]


def test_nesting_becomes_names(tmp_path):
    one = torch.ones(1)
    state = {"a/b": {"x": [one, 5], "y": (one,), "z": {3: one}}, "args": argparse.Namespace(mean=one)}
    torch.save(state, tmp_path / "f")
    checkpoint = dc.open(tmp_path / "f")
    assert set(checkpoint) == {"a%2Fb/x/0", "a%2Fb/x/1", "a%2Fb/y/0", "a%2Fb/z/3", "args"}
    assert [checkpoint[f"a%2Fb/{key}/%kind"] for key in "xyz"] == ["list", "tuple", "int dict"]
    assert torch.equal(checkpoint["args"].mean, one)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Config(dict):
    pass


class Scaled(torch.Tensor):
    pass


@both_containers
def test_unknown_classes_are_inert_and_named(tmp_path, zipped):
    config = Config(a=1)
    config["itself"] = config
    state = {"model": Config(w=torch.ones(2)), "hook": MakesFolder(tmp_path / "ran"), "config": config}
    state |= {"scaled": torch.ones(2).as_subclass(Scaled), "sparse": torch.eye(2).to_sparse()}
    state["objects"] = np.array([None])
    save(state, tmp_path / "f", zipped)
    checkpoint = dc.open(tmp_path / "f")
    assert_holds(checkpoint, {"model/w": torch.ones(2)})
    named = {"hook": "mkdir", "config": "Config", "scaled": "Scaled", "sparse": "sparse", "objects": "ndarray"}
    for name, word in named.items():
        assert isinstance(checkpoint[name], Placeholder)
        assert word in repr(checkpoint[name])
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@both_containers
def test_module_pickled_whole(tmp_path, zipped):
    model = Net()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    save(model, tmp_path / "f", zipped)
    checkpoint = dc.open(tmp_path / "f")
    assert list(checkpoint) == list(under_model(model.state_dict()))
    assert_holds(checkpoint, under_model(model.state_dict()))


@both_containers
def test_every_cut_is_damage(tmp_path, zipped):
    save({"w": torch.ones(20), "step": 1}, tmp_path / "whole", zipped)
    data = (tmp_path / "whole").read_bytes()
    for length in range(0, len(data), 7):
        (tmp_path / "f").write_bytes(data[:length])
        with pytest.raises(DamagedError, match="cut short"):
            dc.open(tmp_path / "f")


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"byteorder": b"big"}, "big-endian"),
        ({"0": b"1234"}, "storage has 4 bytes"),
        ({"compression": zipfile.ZIP_BZIP2}, "bzip2"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, change, word):
    torch.save({"w": torch.ones(3)}, tmp_path / "f")
    rezip(tmp_path / "f", **change)
    with pytest.raises(CheckpointError, match=word):
        dc.open(tmp_path / "f")


def doubled(levels):
    value = [1]
    for _ in range(levels):
        value = [value, value]
    return pickle.dumps({"x": value}, 2)


def cycle():
    value = []
    value.append(value)
    return pickle.dumps({"x": value}, 2)


@pytest.mark.parametrize(
    ("data", "word"),
    [
        pytest.param(doubled(60), "expands", id="shared references"),
        pytest.param(cycle(), "holds itself", id="cycle"),
        pytest.param(b"\x80\x02)" + b"\x85" * 100_000 + b".", "100 levels", id="deep value"),
        pytest.param(b"\x80\x02})" + b"\x85" * 300_000 + b"Ns.", "key is too large", id="deep key"),
        pytest.param(b"\x80\x02})" + b"q\x00h\x00\x86" * 80 + b"Ns.", "key is too large", id="doubling key"),
        pytest.param(b"\x80\x04\x8e" + (2**60).to_bytes(8, "little") + b".", "cut short", id="false length"),
        pytest.param(b"\x80\x02" + b"N0" * 5_000_000 + b"N.", "expands", id="deflated padding"),
    ],
)
def test_bombs_are_refused(tmp_path, data, word):
    torch.save({}, tmp_path / "f")
    rezip(tmp_path / "f", zipfile.ZIP_DEFLATED if len(data) > 10**6 else zipfile.ZIP_STORED, data_pkl=data)
    with pytest.raises(CheckpointError, match=word):
        dc.open(tmp_path / "f")


def test_a_huge_memo_number_costs_nothing(tmp_path):
    torch.save({}, tmp_path / "f")
    rezip(tmp_path / "f", data_pkl=b"\x80\x02K\x07r\xff\xff\xff\xff.")
    assert dc.open(tmp_path / "f")["value"] == 7


def test_endless_expansion_is_refused(tmp_path):
    torch.save({"w": torch.ones(1).expand(2**20, 2**20)}, tmp_path / "f")
    with pytest.raises(CheckpointError, match="repeats its elements"):
        dc.open(tmp_path / "f")
