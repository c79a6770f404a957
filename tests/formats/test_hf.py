import json

import pytest
import torch
from safetensors.torch import save_file

import dcheckpoint as dc
from dcheckpoint.errors import CheckpointError, DamagedError
from tests.formats.writers import assert_holds, hf_sharded, under_model

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"


def test_single_file_by_content(tmp_path):
    state = {"a/b": torch.randn(3, 4).half(), "scalar": torch.tensor(2), "empty": torch.empty(0, 2)}
    save_file(state, tmp_path / "weights.pt")
    checkpoint = dc.open(tmp_path / "weights.pt")
    assert_holds(checkpoint, {name.replace("a/b", "a%2Fb"): t for name, t in under_model(state).items()})
    assert (checkpoint.format, checkpoint.catalog.file) == ("safetensors", "weights.pt")


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_sharded(tmp_path, suffix):
    expected = hf_sharded(tmp_path, suffix)
    for path in (tmp_path, next(tmp_path.glob("*.json"))):
        checkpoint = dc.open(path)
        assert (checkpoint.format, checkpoint.catalog.weights_only) == ("hf", True)
        assert list(checkpoint) == list(expected)
        assert_holds(checkpoint, expected)


def test_precedence(tmp_path):
    hf_sharded(tmp_path, "bin")
    torch.save({"lr": 1}, tmp_path / "training_args.bin")
    (tmp_path / "latest").write_text("global_step3")
    expected = hf_sharded(tmp_path)
    assert_holds(dc.open(tmp_path), expected)
    save_file({"only": torch.ones(1)}, tmp_path / "model.safetensors")
    assert list(dc.open(tmp_path)) == ["model/only"]


@pytest.mark.parametrize(
    ("settings", "taken"),
    [
        ({}, "named"),
        ({"transformers_weights": "./named.safetensors"}, "named"),
        ({"time_step_limit": [0.0, float("inf")]}, "named"),
        ({"id2label": dict.fromkeys(range(22_000), "a class of ImageNet-21k" * 3)}, "named"),
        ({"transformers_weights": "absent.safetensors"}, "model"),
        ({"transformers_weights": None}, "model"),
    ],
    ids=["plain", "dotted", "infinity", "large", "absent", "null"],
)
def test_a_config_may_name_the_weights(tmp_path, settings, taken):
    for stem in ("model", "named"):
        save_file({stem: torch.ones(1)}, tmp_path / f"{stem}.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": "named.safetensors"} | settings))
    checkpoint = dc.open(tmp_path)
    assert (list(checkpoint), checkpoint.catalog.file) == ([f"model/{taken}"], f"{taken}.safetensors")


def test_hub_cache_of_links(tmp_path):
    expected = hf_sharded(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list((tmp_path / "blobs").iterdir())):
        file.rename(file.with_name(str(number)))
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{number}")
    assert_holds(dc.open(tmp_path / "snapshot"), expected)


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("gptq-4bit-128g.safetensors", ["training_args.bin"]),
        ("model.ckpt", ["llama-4bit.pt"]),
        ("llama-4bit.safetensors", ["llama-4bit.pt", "notes.pt"]),
        ("adapter_model.bin", ["optimizer.pt"]),
    ],
)
def test_weights_under_other_names(tmp_path, chosen, others):
    (tmp_path / "config.json").write_text("{}")
    for name in (chosen, *others):
        (save_file if name.endswith("safetensors") else torch.save)({name: torch.ones(1)}, tmp_path / name)
    checkpoint = dc.open(tmp_path)
    assert (checkpoint.format, checkpoint.catalog.file, list(checkpoint)) == ("hf", chosen, [f"model/{chosen}"])


def test_several_candidates_are_not_guessed_between(tmp_path):
    for name in ("a.pt", "b.pt"):
        torch.save({"w": torch.ones(1)}, tmp_path / name)
    with pytest.raises(CheckpointError, match=r"several files of weights \(a.pt, b.pt\)"):
        dc.open(tmp_path)


def test_index_as_an_editor_saves_it(tmp_path):
    expected = hf_sharded(tmp_path)
    (tmp_path / INDEX).write_bytes(b"\xef\xbb\xbf" + (tmp_path / INDEX).read_bytes().replace(b"\n", b"\r\n"))
    assert_holds(dc.open(tmp_path), expected)


@pytest.mark.parametrize("name", ["../other.safetensors", "{tmp}/other.safetensors", "a/../../other.safetensors"])
def test_index_cannot_leave_its_folder(tmp_path, name):
    save_file({"w": torch.ones(1)}, tmp_path / "other.safetensors")
    (tmp_path / "model" / "a").mkdir(parents=True)
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"w": name.format(tmp=tmp_path)}}))
    with pytest.raises(DamagedError, match="outside its folder"):
        dc.open(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (SHARD, None, f"{SHARD}, which is missing"),
        (INDEX, None, "index is missing"),
        (SHARD, lambda data: POINTER.encode(), "Git LFS pointer"),
        (INDEX, lambda data: POINTER.encode(), "Git LFS pointer"),
        (SHARD, lambda data: data[:-1], "cut short"),
        (SHARD, lambda data: data[:30], "cut short"),
        (SHARD, lambda data: b"", "empty"),
        (INDEX, lambda data: data[:30], "cut short"),
        (SHARD, lambda data: data + b"more", "unused"),
        (SHARD, lambda data: b"<!DOCTYPE html><html>Sign in</html>", "web page"),
        (INDEX, lambda data: data.replace(b"ids", b"idx"), "does not hold it"),
    ],
)
def test_bad_files_say_which(tmp_path, name, change, words):
    hf_sharded(tmp_path)
    path = tmp_path / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(DamagedError, match=words):
        dc.open(tmp_path)
