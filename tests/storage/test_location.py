import subprocess
import sys
from pathlib import Path

import pytest

from dcheckpoint.errors import CheckpointError
from dcheckpoint.storage import address, open_store


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("/a/b/", "/a/b"),
        (Path("/a//b/."), "/a/b"),
        ("file:///a/b?c#d %20*", "/a/b?c#d %20*"),
        ("file://localhost/a", "/a"),
        ("local:/a/b", "/a/b"),
        ("local:///a/b", "/a/b"),
        ("s3://bucket", "s3://bucket"),
        ("s3a://bucket//run/", "s3://bucket/run"),
        ("s3://dotted.bucket/a:b@c?d#e", "s3://dotted.bucket/a:b@c?d#e"),
        ("s3://KEY:SEC/RET@bucket/run", "s3://bucket/run"),
        ("boto3:s3://bucket.127.0.0.1/run/", "boto3:s3://bucket.127.0.0.1/run"),
        ("boto3:s3://bucket.127.0.0.1:9000/a@b", "boto3:s3://bucket.127.0.0.1:9000/a@b"),
        ("boto3:s3://KEY:SECRET@bucket.127.0.0.1:9000/a", "boto3:s3://bucket.127.0.0.1:9000/a"),
        ("memory:///a/b/", "memory://a/b"),
        ("hf://model@main/a", "hf://model@main/a"),
        ("hf://owner/model@main", "hf://owner/model@main"),
        ("sftp://me:p@ss@127.0.0.1:22/a@b", "sftp://127.0.0.1:22/a@b"),
        ("sftp://me:pa/ss@127.0.0.1/a", "sftp://127.0.0.1/a"),
        ("https://127.0.0.1/a?signature=SECRET", "https://127.0.0.1/a"),
        ("zip://a::ftp://me:pass@127.0.0.1/b.zip", "zip://a::ftp://127.0.0.1/b.zip"),
    ],
)
def test_address(spelling, expected):
    assert address(spelling) == open_store(spelling).url == expected


def test_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert {address(path) for path in ("a", "./a", "~/a", "local:a", "b/../a")} == {f"{tmp_path}/a"}
    (tmp_path / "x/y").mkdir(parents=True)
    (tmp_path / "link").symlink_to("x/y")
    assert address("link/../a") == f"{tmp_path}/x/a"


@pytest.mark.parametrize(
    "path", ["", None, 3, "a\0b", "s3://", Path("s3://bucket/run"), "boto3:s3://bucket/run", "volc:vc://b/run"]
)
def test_bad_paths_are_refused(path):
    with pytest.raises(CheckpointError):
        open_store(path)


def test_local_paths_need_no_other_package(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["s3fs", "fsspec", "botocore", "torch"]))
from dcheckpoint.errors import StorageError
from dcheckpoint.storage import address, open_store
open_store(sys.argv[1]).put("file", address("s3://bucket/run/").encode())
try:
    open_store("s3://bucket/run")
except StorageError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert "Install s3fs" in output
    assert (tmp_path / "file").read_text() == "s3://bucket/run"
