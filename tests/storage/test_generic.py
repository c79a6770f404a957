import http.server
import threading
import uuid
import zipfile

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from dcheckpoint.errors import ExistsError, StorageError
from dcheckpoint.storage import open_store
from tests.storage.helpers import everything_in, names, noise, read_file
from tests.support.s3 import free_port


def start_write(writer, data, offset, errors):
    def write():
        try:
            writer.write(memoryview(data), offset, len(data))
        except StorageError as error:
            errors.append(error)

    thread = threading.Thread(target=write, daemon=True)
    thread.start()
    thread.join(0.05)
    return thread


@pytest.mark.parametrize("abort", [False, True])
def test_a_part_waits_for_the_one_before(abort):
    store, errors = open_store(f"memory://{uuid.uuid4().hex}"), []
    writer = store.create("file", 4)
    late = start_write(writer, b"cd", 2, errors)
    assert late.is_alive()
    if abort:
        writer.abort()
        late.join()
        assert (len(errors), fsspec.filesystem("memory").find(store.url)) == (1, [])
    else:
        writer.write(memoryview(b"ab"), 0, 2)
        late.join()
        writer.finish()
        assert (errors, store.read("file", 4)) == ([], b"abcd")


def test_a_read_only_archive(tmp_path):
    data = noise(50_000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("step/sub/file", data)
    store = open_store(f"zip://step::{tmp_path}/a.zip")
    assert names(store, recursive=True) == ["sub/file"]
    assert read_file(store, "sub/file", len(data)) == store.read("sub/file", len(data)) == data
    folder, name = open_store(f"zip://step/sub/file::{tmp_path}/a.zip").parent()
    assert folder.stat(name).size == len(data)
    with pytest.raises(StorageError, match="Cannot write"):
        store.put("new", b"x")


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        statuses = {"/step/file?token=hush-hush": 200, "/step/broken?token=hush-hush": 500}
        first, last = map(int, self.headers.get("Range", "bytes=0-9").removeprefix("bytes=").split("-"))
        body = b"0123456789"[first : last + 1]
        self.send_response(statuses.get(self.path, 404))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def test_a_web_address_keeps_its_token_to_itself():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        store, name = open_store(f"http://127.0.0.1:{server.server_port}/step/file?token=hush-hush").parent()
        assert (store.stat(name).size, store.open(name).read(2, 3)) == (10, b"234")
        assert store.stat("missing") is None
        with pytest.raises(StorageError, match="500") as caught:
            store.stat("broken")
        assert "hush-hush" not in everything_in(caught.value)
        server.shutdown()
    with pytest.raises(StorageError):
        open_store(f"http://127.0.0.1:{free_port()}/step").stat("file")


def test_credentials_stay_out_of_errors(monkeypatch):
    def refuse(self, path, **kwargs):
        raise PermissionError(f"{path} is closed to {self.storage_options}")

    monkeypatch.setattr(MemoryFileSystem, "ls", refuse)
    with pytest.raises(StorageError, match="closed to") as caught:
        open_store("memory://me:in-the-url@host/a", {"login": {"token": "in-the-options"}}).list()
    assert "in-the" not in everything_in(caught.value)


def test_a_rival_that_overwrites_an_exclusive_put_is_seen():
    class Contested(MemoryFileSystem):
        def mv(self, source, target):
            super().mv(source, target)
            self.pipe_file(target, b"rival")

    fsspec.register_implementation("contested", Contested, clobber=True)
    with pytest.raises(ExistsError):
        open_store(f"contested://{uuid.uuid4().hex}").put("file", b"mine!", exclusive=True)


def test_a_cloud_looks_for_credentials_again_after_a_failure(tmp_path):
    class Cloud(AsyncFileSystem):
        def __init__(self, **options):
            super().__init__(**options)
            self.has_token = (tmp_path / "token").exists()

        async def _ls(self, path, detail):
            if not self.has_token:
                raise PermissionError("anonymous caller")
            return [{"name": f"{path}/file", "type": "file", "size": 1}]

    fsspec.register_implementation("cloud", Cloud, clobber=True)
    store = open_store("cloud://bucket")
    with pytest.raises(StorageError, match="anonymous"):
        store.list()
    (tmp_path / "token").touch()
    assert names(store) == ["file"]


def test_an_unknown_protocol():
    with pytest.raises(StorageError, match="nosuch"):
        open_store("nosuch://a/b").list()
