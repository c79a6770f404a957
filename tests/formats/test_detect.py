import json
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load_file

import dcheckpoint as dc
from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError
from tests.formats import writers
from tests.formats.writers import assert_holds, hf_sharded

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
SAMPLES = [
    about.parent
    for about in sorted(FIXTURES.glob("*/about.json"))
    if not {"quantization", "adapter"} & json.loads(about.read_text()).keys()
]

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_samples_from_the_real_tools(sample):
    checkpoint = dc.open(sample / json.loads((sample / "about.json").read_text())["open"])
    expected = load_file(sample / "expected.safetensors")
    if "lightning" in sample.name:
        renamed = (
            name.replace("optimizer/", "optimizer_states/0/").replace("model/", "state_dict/") for name in expected
        )
        expected = dict(zip(renamed, expected.values(), strict=True))
    assert_holds(checkpoint, expected)
    assert {name for name in checkpoint.catalog.tensors if not name.endswith("/step")} == set(expected)


@pytest.mark.parametrize("write", writers.ALL)
def test_from_s3(tmp_path, s3, write):
    expected, url = write(tmp_path), s3.new_bucket()
    for name, data in files_in(tmp_path).items():
        s3.client.put_object(Bucket=url.removeprefix("s3://"), Key=f"run/{name}", Body=data)
    path = f"{url}/run/last.pt" if write is writers.torch_training else f"{url}/run"
    assert_holds(dc.open(path, storage_options=s3.options), dict(list(expected.items())[::7]))
    with pytest.raises(NotFoundError, match="does not exist"):
        dc.open(f"{url}/ru", storage_options=s3.options)


def test_from_any_fsspec_file_system(tmp_path):
    expected, memory = hf_sharded(tmp_path), fsspec.filesystem("memory")
    memory.pipe({f"/{tmp_path.name}/{name}": data for name, data in files_in(tmp_path).items()})
    try:
        assert_holds(dc.open(f"memory://{tmp_path.name}"), expected)
        assert dc.open(f"memory://{tmp_path.name}/model-00001-of-00002.safetensors").format == "safetensors"
    finally:
        memory.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("write", writers.ALL)
def test_verify_reads_each_format(tmp_path, write):
    write(tmp_path)
    assert dc.verify(tmp_path).ok
    largest = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-9])
    (problem,) = dc.verify(tmp_path).problems
    assert largest.name in problem
    assert "cut short" in problem


def test_another_tools_manifest_hides_nothing(tmp_path):
    expected = hf_sharded(tmp_path)
    (tmp_path / "manifest.json").write_text('{"name": "my model", "version": 3}')
    assert_holds(dc.open(tmp_path), expected)


def test_native_data_without_a_sound_manifest(tmp_path):
    hf_sharded(tmp_path)
    (tmp_path / "model-00000-0-0123456789ab.safetensors").touch()
    with pytest.raises(NotFoundError, match="unfinished save"):
        dc.open(tmp_path)
    (tmp_path / "manifest.json").write_text('{"format": "dcheck')
    with pytest.raises(DamagedError, match=r"manifest\.json is damaged"):
        dc.open(tmp_path)


def test_nothing_there(tmp_path):
    with pytest.raises(NotFoundError, match="empty folder"):
        dc.open(tmp_path)
    with pytest.raises(NotFoundError, match="does not exist"):
        dc.open(tmp_path / "no" / "such")


def test_unknown_formats(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing of interest is in this file")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a.jpg", "")
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "photos.zip"):
        with pytest.raises(CheckpointError, match="unknown format"):
            dc.open(path)


@pytest.mark.parametrize(("text", "words"), [("../x", "outside its folder"), ("step9", "missing"), ("\n", "empty")])
def test_bad_tracker(tmp_path, text, words):
    (tmp_path / "latest").write_text(text)
    with pytest.raises(DamagedError, match=words):
        dc.open(tmp_path)


@pytest.mark.parametrize("options", [{"tp_rank": 1}, {"tp_rank": -1}, {"tp_rank": "0"}, {"splits": {"*": "rows"}}])
def test_bad_arguments(tmp_path, options):
    torch.save({"w": torch.ones(2)}, tmp_path / "f")
    with pytest.raises(CheckpointError, match=next(iter(options))):
        dc.open(tmp_path / "f", **options)
