import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import dcheckpoint as dc
from dcheckpoint.cli import main
from dcheckpoint.errors import NotFoundError

PROGRAM = [sys.executable, "-m", "dcheckpoint"]


def test_help_ls_and_prune_import_no_torch(run):
    commands = [["--help"], *([name, "--help"] for name in main.commands), ["ls", str(run)], ["prune", str(run)]]
    script = f"""
import sys
from dcheckpoint.cli import main
assert not any(main(arguments, standalone_mode=False) for arguments in {commands})
assert not {{"torch", "numpy", "s3fs"}} & sys.modules.keys()
"""
    assert (
        "loss=0.25"
        in subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def test_a_closed_pipe_is_silent(run):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*PROGRAM, "ls", run], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_for_the_output_is_one_line(run):
    with open("/dev/full", "w") as full:
        result = subprocess.run([*PROGRAM, "ls", run, "--json"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (3, 1)


def test_an_interrupt_is_one_line(cli, run, monkeypatch):
    monkeypatch.setattr(os, "listdir", lambda path: signal.default_int_handler(signal.SIGINT, None))
    assert cli("ls", run, code=130) == "error: interrupted\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["list"],
        ["--nothing"],
        ["ls"],
        ["export", "a", "b", "--format", "onnx"],
        ["prune", "a", "--keep-last", 0],
        ["prune", "a", "--keep-best", "loss"],
        ["inspect", "a", "--split", "w"],
        ["diff", "a", "b", "--atol", "nan"],
        ["ls", "a", "-S", "hunter2"],
    ],
)
def test_wrong_usage(arguments, cli):
    message = cli(*arguments, code=2)
    assert "--help" in message and "hunter2" not in message


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (None, None, "empty folder"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", b'\x50\0\0\0\0\0\0\0{"w":{"dtype":"F32",', "cut short"),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "gone.safetensors"}}', "missing"),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "../w.safetensors"}}', "outside its folder"),
        ("notes.txt", b"hello", "unknown format"),
    ],
)
def test_bad_input_says_which(name, data, message, cli, tmp_path):
    (folder := tmp_path / "in").mkdir()
    if name:
        (folder / name).write_bytes(data)
    assert message in cli("inspect", folder, code=3)
    assert message in cli("export", folder, tmp_path / "out", "--json", code=3)["error"]
    assert message in cli("verify", folder, code=1)
    assert not (tmp_path / "out").exists()


def test_names_stay_text(cli, saved, tmp_path):
    name = "red\x1b[31m\nline\u202e\x9b"
    a, b = saved({name: {name: torch.ones(1)}, "note": name}), saved({"w": torch.ones(1)}, "b.pt")
    for text in (cli("inspect", a), cli("diff", a, b, code=1), cli("export", a, tmp_path / "out", code=3)):
        assert r"red\x1b[31m\nline\u202e\x9b" in text
        assert text.replace("\n", "").isprintable()
    assert cli("inspect", a, "--json")["tensors"][0]["name"] == f"{name}/{name}"


def test_verify_names_the_damaged_file(cli, run):
    assert cli("verify", run, "--json")["ok"]
    file = next(run.glob("step-*40-*/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-9] + b"?" * 9)
    assert file.name in cli("verify", run, code=1)
    cli("verify", run, "--step", 30)


def test_copy_to_s3_and_back(cli, run, s3, saved, tmp_path):
    bucket = s3.new_bucket()
    settings = ["--endpoint-url", s3.endpoint, "-S", f"key={s3.options['key']}", "-S", f"secret={s3.options['secret']}"]
    settings += ["-S", "client_kwargs=" + json.dumps(s3.options["client_kwargs"]), "-S", "anon=false"]
    for _ in range(2):
        cli("copy", run, f"{bucket}/last", *settings)
    assert "--overwrite" in cli("copy", run, f"{bucket}/last", "--step", 10, *settings, code=3)
    assert len(cli("ls", bucket, "--json", *settings)["steps"]) == 1
    report = cli("copy", f"{bucket}/last", tmp_path / "back", "--json", *settings)
    for file in next(run.glob("step-*40-*")).iterdir():
        assert file.name in report["files"] and file.read_bytes() == (tmp_path / "back" / file.name).read_bytes()
    assert "export --format native" in cli("copy", saved({"w": torch.ones(1)}), tmp_path / "other", code=3)


def test_export_merges_an_adapter(cli, saved, tmp_path):
    weight, a, b = torch.randn(4, 3), torch.randn(2, 3), torch.randn(4, 2)
    (adapter := tmp_path / "adapter").mkdir()
    factors = {"base_model.model.fc.lora_A.weight": a, "base_model.model.fc.lora_B.weight": b}
    save_file(factors, adapter / "adapter_model.safetensors")
    (tmp_path / "lora.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
    cli(
        "export",
        saved({"fc.weight": weight}),
        tmp_path / "out",
        "--lora",
        adapter,
        "--lora-config",
        tmp_path / "lora.json",
    )
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), {"fc.weight": weight + 3 * b @ a})


def test_a_stray_argument_is_not_repeated(cli, run):
    error = cli("ls", run, "-S", "key=name", "secret=hunter2", code=2)
    assert "1 unexpected extra argument" in error and "hunter2" not in error


def test_a_lone_file_is_called_by_its_own_name(cli, saved, tmp_path):
    file = saved({"net": {"w": torch.ones(1)}, "epoch": 1})
    assert f"{file} has nothing under" in cli("export", file, tmp_path / "out", code=3)
    assert cli("export", file, tmp_path / "out", "--key", "net", "--json")["source"] == str(file)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_no_folder_is_made_under_the_name_of_a_file(cli, run, tmp_path, name):
    assert "is the name of a file" in cli("export", run, tmp_path / name, code=3)
    assert not (tmp_path / name).exists()


def test_nothing_in_a_runs_root_hides_its_newest_step(cli, run):
    assert "is the root of a run" in cli("copy", run, run, "--step", 10, code=3)
    with pytest.raises(NotFoundError, match="is the root of a run"):
        dc.open(run)
    dc.save({"model": {"w": torch.zeros(4)}}, run)
    assert "step-00000040" in cli("verify", run, "--json")["path"]
