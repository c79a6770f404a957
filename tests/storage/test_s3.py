import gc
import json
import logging
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time

import psutil
import pytest

from dcheckpoint.errors import ExistsError, StorageError
from dcheckpoint.sizes import GIB, MIB
from dcheckpoint.storage import open_store
from dcheckpoint.storage import s3 as s3_module
from dcheckpoint.threads import run_all
from tests.storage.helpers import aligned, everything_in, names, noise, read_file, write_file
from tests.support.proxy import Proxy, error_reply, proxy_process
from tests.support.s3 import KEY, free_port, options_for, s3_server

DATA = noise(17 * MIB)
ALWAYS = 10**9
NOT_THERE_YET = error_reply(404, "NoSuchKey")


@pytest.fixture
def proxy(s3):
    with Proxy(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def bucket(s3):
    return s3.new_bucket().removeprefix("s3://")


@pytest.fixture
def store(proxy, bucket):
    return open_store(f"s3://{bucket}/step", proxy.options)


@pytest.fixture
def hasty(proxy, bucket):
    return open_store(f"s3://{bucket}/step", proxy.options, timeout=1)


def stored(s3, bucket, key):
    return s3.client.get_object(Bucket=bucket, Key=key)["Body"].read()


def uploads(s3, bucket):
    def listed(**only):
        found = s3.client.list_multipart_uploads(Bucket=bucket, **only).get("Uploads", ())
        return [item["Key"] for item in found]

    # With no prefix, MinIO lists the uploads of other buckets too.
    return sorted(key for prefix in set(listed()) for key in listed(Prefix=prefix) if key == prefix)


def operations(store):
    return [
        lambda: store.stat("file"),
        lambda: store.list(),
        lambda: store.read("file", 9),
        lambda: store.open("file").read(0, 1),
        lambda: store.put("file", b"x", exclusive=True),
        lambda: write_file(store, "file", DATA),
        lambda: store.delete(["file"]),
    ]


def test_a_file_costs_few_requests_and_each_byte_moves_once(store, proxy):
    write_file(store, "small", DATA[:MIB])
    assert proxy.counts(reset=True) == {"requests": 1, "PUT": 1, "uploaded": MIB}
    write_file(store, "large", DATA)
    assert proxy.counts(reset=True)["requests"] == 4
    assert all("UNSIGNED-PAYLOAD" in head and "crc32" not in head.lower() for head in proxy.heads)
    assert read_file(store, "large", len(DATA)) == DATA
    assert proxy.counts() == {"requests": 2, "GET": 2, "downloaded": len(DATA)}


def test_the_largest_object_fits_the_limits_on_parts(store):
    assert 5000 * GIB / 10_000 <= store.part_size(5000 * GIB) <= 5 * GIB


@pytest.mark.parametrize("fault", ["500", "503", "reset", "short", "drop"])
def test_each_kind_of_request_rides_out_a_fault(s3, bucket, store, proxy, fault):
    kinds = [r"^POST \S+uploads", "partNumber=2", r"^POST \S+uploadId", r"^PUT \S+/small", r"^PUT \S+/copy"]
    kinds += ["bytes=0-0", "bytes=0-1", "list-type", r"^GET \S+/copy", r"^POST \S+delete", r"^GET \S+uploads"]
    for kind in kinds:
        proxy.inject(fault, kind)
    write_file(store, "large", DATA)
    store.put("small", b"manifest", exclusive=True)
    assert store.link(store, "small", "copy")
    assert store.read("copy", 99) == b"manifest"
    assert read_file(store, "large", store.stat("large").size) == stored(s3, bucket, "step/large") == DATA
    store.delete(["copy"])
    store.tidy()
    assert (names(store), uploads(s3, bucket)) == (["large", "small"], [])
    assert proxy.counts()[fault] == len(kinds)


def test_an_error_whose_body_is_cut_short_is_asked_for_again(store, proxy):
    proxy.inject("short")
    assert store.stat("absent") is None
    assert proxy.counts()["short"] == 1


def test_seeded_faults_from_another_process(s3, bucket):
    faults = dict.fromkeys(["500", "503", "reset", "short", "drop"], 0.06)
    with proxy_process(s3.endpoint, faults, seed=1, latency=0.001, bandwidth=100e6) as proxy:
        store, state = open_store(f"s3://{bucket}", proxy.options), random.getstate()
        run_all(range(24), lambda n, _: store.put(str(n), DATA[n:70_000], exclusive=True), 8)
        assert all(store.read(str(n), MIB) == DATA[n:70_000] for n in range(24))
        assert sum(proxy.counts()[fault] for fault in faults) > 5
        assert random.getstate() == state


def test_a_put_whose_every_reply_is_lost_succeeds(s3, bucket, hasty, proxy):
    proxy.inject("drop", "^PUT", ALWAYS)
    hasty.put("file", b"x")
    assert stored(s3, bucket, "step/file") == b"x"


def test_a_lost_race_is_not_taken_for_a_lost_reply(store, proxy):
    store.put("file", b"theirs")
    proxy.inject(NOT_THERE_YET, "^GET")
    proxy.inject("drop", "^PUT")
    proxy.inject(error_reply(409, "ConditionalRequestConflict"), "^PUT")
    with pytest.raises(ExistsError):
        store.put("file", b"mine!!", exclusive=True)


def test_a_server_that_ignores_conditions_keeps_the_earlier_file(s3, bucket, store, proxy):
    proxy.ignores_conditions = True
    store.put("file", b"first", exclusive=True)
    with pytest.raises(ExistsError):
        store.put("file", b"other", exclusive=True)
    assert stored(s3, bucket, "step/file") == b"first"
    proxy.inject(NOT_THERE_YET, "^GET")
    store.put("file", b"blind", exclusive=True)
    assert stored(s3, bucket, "step/file") == b"blind", "this server does ignore the condition"


def test_a_rival_that_overwrites_an_exclusive_put_is_seen(s3, bucket, store, proxy):
    proxy.ignores_conditions = True
    proxy.inject(lambda: open_store(store.url, s3.options).put("file", b"rival"), "^HEAD")
    with pytest.raises(ExistsError):
        store.put("file", b"mine!", exclusive=True)


def test_an_exclusive_put_stands_if_it_cannot_be_checked(s3, bucket, hasty, proxy):
    proxy.inject("500", "^HEAD", ALWAYS)
    hasty.put("file", b"mine", exclusive=True)
    assert stored(s3, bucket, "step/file") == b"mine"


def test_a_vanished_upload_is_not_taken_for_a_lost_reply(store, proxy):
    write_file(store, "file", DATA)
    proxy.inject(error_reply(404, "NoSuchUpload"), r"^POST \S+uploadId")
    with pytest.raises(StorageError, match="NoSuchUpload"):
        write_file(store, "file", DATA)


def test_a_server_without_conditional_puts_or_batch_deletes(store, proxy):
    proxy.inject(error_reply(501, "NotImplemented"), r"(?i)if-none-match|^POST \S+delete", ALWAYS)
    store.put("file", b"first", exclusive=True)
    with pytest.raises(ExistsError):
        store.put("file", b"other", exclusive=True)
    store.delete(["file"])
    assert names(store) == []


def test_a_restart_in_the_middle_of_an_upload():
    with s3_server() as server:
        store = open_store(server.new_bucket(), server.options)
        part = store.part_size(len(DATA))
        writer = store.create("file", len(DATA))
        writer.write(memoryview(DATA), 0, part)
        restart = threading.Thread(target=server.restart, args=(0.3,))
        restart.start()
        time.sleep(0.1)
        writer.write(memoryview(DATA)[part:], part, len(DATA) - part)
        writer.finish()
        restart.join()
        assert read_file(store, "file", len(DATA)) == DATA


@pytest.mark.parametrize(("fault", "words"), [("503", "SlowDown"), ("stall", "stalled")])
def test_a_lasting_fault_ends_an_upload(s3, bucket, proxy, fault, words):
    store = open_store(f"s3://{bucket}/step", proxy.options, timeout=2)
    proxy.inject(fault, "partNumber=1", ALWAYS)
    with pytest.raises(StorageError, match=f"step/file: gave up.*{words}"):
        write_file(store, "file", DATA)
    assert (uploads(s3, bucket), names(store)) == ([], [])
    proxy.heal()
    store.put("file", b"x")


@pytest.mark.parametrize("fault", ["500", (200, "<html><p>Log in</p></html>"), error_reply(403, "AccessDenied")])
def test_a_failed_listing_is_not_empty(hasty, proxy, fault):
    proxy.inject(fault, times=ALWAYS)
    with pytest.raises(StorageError, match="Cannot list"):
        hasty.list()


def test_a_missing_bucket_is_no_missing_file(proxy):
    store = open_store("s3://no-such-bucket/step", proxy.options)
    for operation in operations(store):
        with pytest.raises(StorageError, match="bucket does not exist"):
            operation()
    assert proxy.counts()["requests"] <= len(operations(store)) + 1


@pytest.mark.parametrize("login", [f"{KEY}:wrong/hush-hush", "hush-hush-key:hush-hush", f"{KEY}%0A:hush-hush"])
def test_wrong_credentials_are_named_but_not_shown(s3, bucket, caplog, login):
    if not s3.is_minio:
        pytest.skip("moto takes any credentials")
    caplog.set_level(logging.DEBUG, "dcheckpoint")
    store = open_store(f"s3://{login}@{bucket}/step", {"endpoint_url": s3.endpoint})
    for operation in operations(store):
        with pytest.raises(StorageError, match="check the credentials") as caught:
            operation()
        assert not re.search(f"hush-hush|{KEY}", everything_in(caught.value) + caplog.text + store.url)


def test_absent_credentials(s3, bucket, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(StorageError, match="found no credentials"):
        open_store(f"s3://{bucket}", {"endpoint_url": s3.endpoint}).list()


def test_an_unreachable_endpoint_and_unknown_options(s3):
    endpoint = f"127.0.0.1:{free_port()}"
    with pytest.raises(StorageError, match=f"gave up on http://{endpoint}") as caught:
        open_store("s3://bucket", options_for(f"http://me:hush-hush@{endpoint}"), timeout=0.3).list()
    assert "hush-hush" not in everything_in(caught.value)
    with pytest.raises(StorageError, match=r"storage_options.*colour"):
        open_store("s3://bucket", {**s3.options, "colour": "red"}).list()


def test_aws_settings_and_internlm_paths(s3, bucket, proxy, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    open_store(f"s3a://{bucket}/step").put("file", b"x")
    store = open_store(f"boto3:s3://{bucket}.{proxy.endpoint.removeprefix('http://')}/step/file")
    folder, name = store.parent()
    assert (folder.read(name, 1), proxy.counts()["requests"]) == (b"x", 1)


@pytest.mark.parametrize("checksum", [{}, {"ChecksumAlgorithm": "CRC32"}])
def test_the_users_options_reach_the_requests(s3, bucket, proxy, checksum):
    options = {
        **proxy.options,
        "requester_pays": True,
        "s3_additional_kwargs": {"StorageClass": "REDUCED_REDUNDANCY", "Metadata": {"team": "a"}, **checksum},
        "config_kwargs": {"user_agent_extra": "my-job", "s3": {"payload_signing_enabled": True}},
    }
    store = open_store(f"s3://{bucket}", options)
    for name, data in {"small": b"x", "large": DATA}.items():
        write_file(store, name, data)
        assert read_file(store, name, len(data)) == data
        head = s3.client.head_object(Bucket=bucket, Key=name)
        assert (head["StorageClass"], head["Metadata"]["team"]) == ("REDUCED_REDUNDANCY", "a")
    assert all("my-job" in head and "requester" in head and "UNSIGNED" not in head for head in proxy.heads)
    assert options["config_kwargs"].keys() == {"user_agent_extra", "s3"}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_with_a_customer_key_or_trailing_checksums(monkeypatch):
    monkeypatch.setattr(s3_module, "COPY_PART", 6 * MIB)
    with s3_server(tls=True) as server:
        url = server.new_bucket()
        with pytest.raises(StorageError, match=r"step: SSLError.*CERTIFICATE_VERIFY_FAILED"):
            open_store(f"{url}/step", options_for(server.endpoint)).list()
        encrypted = {"s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}}
        summed = {"config_kwargs": {"request_checksum_calculation": "when_supported"}}
        for folder, options in {"encrypted": encrypted, "summed": summed}.items():
            store = open_store(f"{url}/{folder}", server.options | options)
            for data in (b"x", DATA):
                write_file(store, "file", data)
                assert store.link(store, "file", "copy")
                assert read_file(store, "copy", store.stat("copy").size) == data
        if server.is_minio:
            with pytest.raises(StorageError, match="Encryption"):
                open_store(url, server.options).read("encrypted/copy", GIB)


def test_a_request_is_signed_again_for_the_buckets_region(s3, bucket, store, proxy):
    moved = "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"
    proxy.inject((400, moved))
    store.put("file", DATA[: 2 * MIB])
    assert "/eu-west-1/" in proxy.heads[-1]
    assert stored(s3, bucket, "step/file") == DATA[: 2 * MIB]


def test_more_than_a_thousand_keys(s3, bucket):
    store, keys = open_store(f"s3://{bucket}/step", s3.options), [f"{n:04}" for n in range(1003)]
    run_all(keys, lambda key, _: store.put(key, b""), 4)
    assert names(store) == keys
    store.delete(keys[1:])
    assert names(store, recursive=True) == keys[:1]


def test_a_key_that_fails_in_a_batch_is_tried_alone(store, proxy):
    errors = "".join(f"<Error><Key>step/{name}</Key><Code>InternalError</Code></Error>" for name in "ab")
    store.put("a", b"")
    store.put("b", b"")
    proxy.inject((200, f"<DeleteResult>{errors}</DeleteResult>"), "^POST")
    proxy.inject(error_reply(403, "AccessDenied"), r"^DELETE \S+/b ")
    with pytest.raises(StorageError, match=r"step: b \(AccessDenied\)$"):
        store.delete(["a", "b"])
    assert names(store) == ["b"]


def test_a_large_copy_goes_in_parts_on_the_server(s3, bucket, store, proxy, monkeypatch):
    monkeypatch.setattr(s3_module, "COPY_PART", 6 * MIB)
    write_file(store, "file", DATA)
    other = s3.new_bucket()
    target = open_store(other, proxy.options)
    proxy.counts(reset=True)
    assert target.link(store, "file", "copy")
    counts = proxy.counts()
    assert counts["PUT"] == 3 and counts["uploaded"] + counts["downloaded"] < 10_000
    assert stored(s3, other.removeprefix("s3://"), "copy") == DATA
    proxy.inject(error_reply(403, "AccessDenied"), "partNumber=2")
    assert not store.link(store, "file", "refused")
    assert not open_store(other, s3.options).link(store, "file", "elsewhere")
    assert (names(store), names(target), uploads(s3, bucket)) == (["file"], ["copy"], [])


def test_tidy_aborts_only_its_own_uploads(s3, bucket, store, proxy):
    others = ["other", "step-2/file", "step/nested/file"]
    for key in ["step/a", "step/b", *others]:
        s3.client.create_multipart_upload(Bucket=bucket, Key=key)
    proxy.inject(error_reply(403, "AccessDenied"))
    store.tidy()
    assert len(uploads(s3, bucket)) == 5
    store.tidy()
    assert uploads(s3, bucket) == others


def test_tidy_pages_through_the_uploads_of_a_directory_bucket(store, proxy):
    def page(name, more):
        upload = f"<Upload><Key>step/{name}</Key><UploadId>id-{name}</UploadId></Upload>"
        return 200, f"<ListMultipartUploadsResult>{more}{upload}</ListMultipartUploadsResult>"

    proxy.inject(page("b", "<IsTruncated>false</IsTruncated>"), "key-marker=next")
    proxy.inject(page("a", "<IsTruncated>true</IsTruncated><NextKeyMarker>next</NextKeyMarker>"), "^GET")
    proxy.inject((204, ""), "^DELETE", ALWAYS)
    store.tidy()
    assert re.findall(r"DELETE \S+uploadId=(\S+)", "".join(proxy.heads)) == ["id-a", "id-b"]


def test_descriptions_on_the_aws_data_path_are_used(s3, bucket, proxy, tmp_path, monkeypatch):
    (tmp_path / "s3/2006-03-01").mkdir(parents=True)
    extras = {"merge": {"operations": {"ListObjectsV2": {"http": {"requestUri": "/{Bucket}?list-type=2&mine=1"}}}}}
    (tmp_path / "s3/2006-03-01/service-2.sdk-extras.json").write_text(json.dumps(extras))
    monkeypatch.setenv("AWS_DATA_PATH", str(tmp_path))
    open_store(f"s3://{bucket}", proxy.options).list()
    assert "mine=1" in proxy.heads[-1]


def test_a_file_that_is_replaced_is_not_mixed(store):
    store.put("file", b"old")
    with store.open("file") as reader, pytest.raises(StorageError, match="replaced"):
        reader.read(0, 1)
        store.put("file", b"new")
        reader.read(1, 1)


def test_a_server_that_ignores_ranges(store, proxy):
    proxy.inject((200, "whole"))
    with pytest.raises(StorageError, match="ignores the range"):
        store.open("file").read(1, 2)


def test_buffers_and_sockets_are_let_go_without_the_collector(s3, bucket):
    def connections():
        return {c.laddr for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == s3.port}

    before = connections()
    gc.disable()
    try:
        for _ in range(4):
            with aligned(10) as buffer:
                memory, store = buffer.obj, open_store(f"s3://{bucket}", s3.options)
                store.create("file", 10).write(buffer, 0, 10)
                store.open("file").read_into(buffer, 0, 10)
            memory.close()
        store = open_store(f"s3://{bucket}", s3.options)
        store.list()
        assert len(connections() - before) == (1 if s3.is_minio else 0)  # moto keeps none alive
    finally:
        gc.enable()


def test_after_a_fork_and_while_the_interpreter_exits(s3, bucket):
    script = """
import os, sys, threading
from dcheckpoint.storage import open_store

def save():
    exiting.wait()
    from tests.storage.helpers import noise, write_file
    write_file(open_store(sys.argv[1]), "late", noise(17 << 20))

if sys.argv[2] == "fork":
    store = open_store(sys.argv[1])
    store.list()
    if not os.fork():
        store.put("child", b"x")
        os._exit(0)
    os.wait()
    store.put("parent", b"x")
else:
    exiting, thread = threading.Event(), threading.Thread(target=save, daemon=True)
    thread.start()
    threading._register_atexit(lambda: (exiting.set(), thread.join()))
"""
    for mode in ("fork", "exit"):
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, f"s3://{bucket}", mode]
        result = subprocess.run(command, env=os.environ | s3.env, capture_output=True, text=True, check=True)
        assert result.stderr == ""
    assert names(open_store(f"s3://{bucket}", s3.options)) == ["child", "late", "parent"]
    assert stored(s3, bucket, "late") == DATA
