"""Credentials that change under an open store. The proxy plays a server for which a key has expired."""

import json
import os
import threading
import time

import psutil
import pytest

from dcheckpoint.errors import StorageError
from dcheckpoint.sizes import MIB
from dcheckpoint.storage import open_store
from dcheckpoint.threads import run_all
from tests.storage.helpers import everything_in, names, noise, write_file
from tests.support.proxy import Proxy, error_reply
from tests.support.s3 import KEY, REGION, SECRET

OLD = "key-that-expires"
EXPIRED = error_reply(400, "ExpiredToken")


@pytest.fixture
def proxy(s3, tmp_path, monkeypatch):
    """The AWS settings name this proxy, and files in `tmp_path` that are not there yet."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with Proxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_DEFAULT_REGION", REGION)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        proxy.accepts_any_key = True
        yield proxy


@pytest.fixture
def bucket(s3):
    return s3.new_bucket().removeprefix("s3://")


@pytest.fixture
def give(tmp_path):
    def give(key):
        (tmp_path / "new").write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n")
        (tmp_path / "new").replace(tmp_path / "credentials")

    return give


def working_until_now(proxy, bucket, refusal=EXPIRED, timeout=None):
    """A store that has had one answer with the key `OLD`, which is refused from then on."""
    proxy.inject(refusal, OLD, times=-1, after=1)
    store = open_store(f"s3://{bucket}", timeout=timeout)
    assert store.list() == []
    return store


def stored(s3, bucket, key):
    return s3.client.get_object(Bucket=bucket, Key=key)["Body"].read()


@pytest.mark.parametrize(
    "refusal",
    [EXPIRED, error_reply(403, "InvalidAccessKeyId"), error_reply(403, "AccessDenied"), (400, ""), (403, "")],
)
def test_a_rewritten_file_is_read(s3, proxy, bucket, give, refusal):
    give(OLD)
    store = working_until_now(proxy, bucket, refusal)
    give(KEY)
    store.put("file", b"x")
    assert stored(s3, bucket, "file") == b"x"


def test_changed_variables_are_read(s3, proxy, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", OLD)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    store = working_until_now(proxy, bucket)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    store.put("file", b"x")
    assert stored(s3, bucket, "file") == b"x"


def test_a_key_that_expires_before_a_head_request(s3, proxy, bucket, give):
    give(OLD)
    store = open_store(f"s3://{bucket}")
    store.put("empty", b"")
    proxy.inject(EXPIRED, f"(?s)^HEAD.*{OLD}", times=-1)
    give(KEY)
    assert store.stat("empty").size == 0
    assert [(head.split()[0], OLD in head) for head in proxy.heads][-2:] == [("HEAD", True), ("HEAD", False)]


@pytest.mark.parametrize("refused", ["partNumber=2", r"^POST \S+uploadId"])
def test_an_upload_goes_on_under_the_new_key(s3, proxy, bucket, give, refused):
    data = noise(17 * MIB)
    give(OLD)
    proxy.inject(lambda: give(KEY) or EXPIRED, f"(?s){refused}.*{OLD}", times=-1)
    write_file(open_store(f"s3://{bucket}"), "file", data)
    assert stored(s3, bucket, "file") == data
    assert proxy.counts()["requests"] == 5  # the start, two parts, the end, and one of them again


def test_a_refusal_is_heard_though_the_server_hangs_up_on_a_body(s3, proxy, bucket, give):
    data = noise(17 * MIB)
    give(OLD)
    proxy.inject(EXPIRED, f"(?s)partNumber=1(?=.*{OLD}).*100-continue", times=-1)
    proxy.inject(lambda: give(KEY) or "reset", f"(?s)partNumber=1.*{OLD}", times=-1)
    write_file(open_store(f"s3://{bucket}", timeout=10), "file", data)
    assert stored(s3, bucket, "file") == data


def test_credentials_that_appear_late(proxy, bucket, give):
    store = open_store(f"s3://{bucket}")
    with pytest.raises(StorageError, match="found no credentials"):
        store.list()
    give(KEY)
    assert store.list() == []


@pytest.mark.parametrize("meanwhile", [None, "", "[default]\naws_access_key_id = half\n", "[defa"])
def test_a_request_waits_for_a_file_that_is_late_or_half_written(s3, proxy, bucket, give, tmp_path, meanwhile):
    give(OLD)
    store = working_until_now(proxy, bucket)
    if meanwhile is not None:
        (tmp_path / "credentials").write_text(meanwhile)
    threading.Timer(0.3, give, [KEY]).start()
    store.put("file", b"x")
    assert stored(s3, bucket, "file") == b"x"


def test_the_wait_ends_and_a_later_request_works(proxy, bucket, give):
    give(OLD)
    store = working_until_now(proxy, bucket, timeout=1)
    with pytest.raises(StorageError, match=r"ExpiredToken.*check the credentials") as caught:
        store.list()
    assert OLD not in everything_in(caught.value)
    give(KEY)
    assert store.list() == []


def test_a_denial_is_not_repeated_with_the_same_key(proxy, bucket, give):
    give(OLD)
    store = working_until_now(proxy, bucket, error_reply(403, "AccessDenied"))
    with pytest.raises(StorageError, match="AccessDenied"):
        store.list()
    assert proxy.counts()["requests"] == 2


def test_settings_for_another_server_do_not_move_the_store(s3, proxy, bucket, give, monkeypatch):
    give(OLD)
    store = working_until_now(proxy, bucket, error_reply(403, "AccessDenied"))
    give(KEY)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    with pytest.raises(StorageError, match="AccessDenied"):
        store.put("file", b"x")


def test_many_threads_share_one_lookup_and_the_old_sockets_close(s3, proxy, bucket, tmp_path):
    def give(key):
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET}))

    def sockets():
        port = int(proxy.endpoint.rpartition(":")[2])
        return {c.laddr for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port}

    def refuse_all_at_once():
        together.wait(60)
        return EXPIRED

    command = f"sh -c 'echo >> {tmp_path}/lookups; cat {tmp_path}/keys'"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    give(OLD)
    store = working_until_now(proxy, bucket)
    old, together = sockets(), threading.Barrier(16)
    proxy.heal()
    proxy.inject(refuse_all_at_once, OLD, times=-1)
    give(KEY)
    run_all(range(16), lambda number, _: store.put(f"{number:02}", b"x"), 16)
    assert names(store) == [f"{number:02}" for number in range(16)]
    assert (tmp_path / "lookups").read_text().count("\n") == 2
    deadline = time.monotonic() + 30
    while old & sockets() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert old and not old & sockets()
