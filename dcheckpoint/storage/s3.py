"""A prefix in a bucket on S3, or on a server that speaks its protocol."""

import contextlib
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dcheckpoint.errors import CheckpointError, StorageError, some
from dcheckpoint.sizes import MIB
from dcheckpoint.storage.base import Entry, Reader, Store, Writer
from dcheckpoint.storage.faults import not_found, taken, too_large
from dcheckpoint.storage.location import Location
from dcheckpoint.storage.s3_client import Client, Refusal
from dcheckpoint.storage.s3_files import LAST_TRY, Object, S3Reader, S3Writer, part_size_for
from dcheckpoint.storage.s3_transport import Download
from dcheckpoint.threads import run_all

logger = logging.getLogger("dcheckpoint")

COPY_PART = 128 * MIB
"""Larger objects are copied in parts, side by side. One request could not copy more than 5 GB."""

_DELETE_BATCH = 1000
_UNAVAILABLE = ("AccessDenied", "NotImplemented", "MethodNotAllowed")
_NO_BATCHES = (*_UNAVAILABLE, "MissingContentMD5", "InvalidRequest", "InvalidArgument", "MalformedXML")
_NO_COPY = (*_UNAVAILABLE, "NoSuchKey", "InvalidRequest", "InvalidArgument")


def open_s3(location: Location, options: Mapping[str, Any], timeout: float | None) -> "S3Store":
    options = dict(options)
    if "endpoint_url" in location.options and isinstance(options.get("client_kwargs"), Mapping):
        options["client_kwargs"] = {k: v for k, v in options["client_kwargs"].items() if k != "endpoint_url"}
    bucket, _, key = location.path.partition("/")
    return S3Store(Client(options | location.options, timeout), location.url, bucket, key)


class S3Store(Store):
    remote = True
    concurrency = 16
    read_size = 16 * MIB
    read_gap = MIB

    def __init__(self, client: Client, url: str, bucket: str, key: str) -> None:
        self._client, self.url, self._bucket = client, url, bucket
        self._prefix = f"{key}/" if key else ""

    def _object(self, name: str) -> Object:
        return Object(self._client, self._bucket, self._prefix + name, self.where(name))

    def _call(self, action: str, method: str, **params: Any) -> dict[str, Any]:
        return self._client.call(f"{action} {self.url}", method, Bucket=self._bucket, **params)

    def bytes_sent(self) -> int:
        return self._client.bytes_sent

    def part_size(self, size: int) -> int:
        return part_size_for(size, 16 * MIB)

    def child(self, name: str) -> "S3Store":
        key = (self._prefix + name).rstrip("/")
        return S3Store(self._client, self.where(name).rstrip("/"), self._bucket, key)

    def parent(self) -> tuple["S3Store", str]:
        if not self._prefix:
            return self, ""
        key, _, name = self._prefix[:-1].rpartition("/")
        return S3Store(self._client, self.url.rpartition("/")[0], self._bucket, key), name

    def stat(self, name: str) -> Entry | None:
        if not name:
            return None
        file = self._object(name)
        try:
            # The reply to a HEAD has no body to tell a missing key from a missing bucket.
            reply = file.call(
                "look up",
                "get_object",
                Range="bytes=0-0",
                receive=lambda download: download.read(1),
                expect=("NoSuchKey", "InvalidRange"),
            )
        except Refusal as refusal:
            if refusal.code == "NoSuchKey":
                return None
            reply = {}
        if "ContentRange" in reply:
            size = int(reply["ContentRange"].rpartition("/")[2])
        else:  # an empty object has no first byte
            reply = file.call("look up", "head_object")
            size = reply["ContentLength"]
        return Entry(name, size, _modified(reply))

    def list(self, recursive: bool = False) -> list[Entry]:
        entries, start = [], len(self._prefix)
        params = {"Prefix": self._prefix} | ({} if recursive else {"Delimiter": "/"})
        while True:
            page = self._call("list", "list_objects_v2", **params)
            if "IsTruncated" not in page or (page["IsTruncated"] and not page.get("NextContinuationToken")):
                raise StorageError(f"Cannot list {self.url}: the reply is no S3 listing. Check the endpoint")
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # consoles mark a folder with such a key
                    entries.append(Entry(item["Key"][start:], item["Size"], _modified(item)))
            for item in page.get("CommonPrefixes", ()):
                if name := item["Prefix"][start:-1]:
                    entries.append(Entry(name, 0, 0.0, is_folder=True))
            if not page["IsTruncated"]:
                return sorted(entries, key=lambda entry: entry.name)
            params["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, name: str, limit: int) -> bytes:
        return self._read(name, limit)

    def _read(self, name: str, limit: int, **params: Any) -> bytes:
        data = b""

        def receive(download: Download) -> None:
            nonlocal data
            declared = int(download.headers.get("Content-Length", 0))
            if declared > limit or len(data := download.read(limit + 1)) > limit:
                raise too_large(self.where(name), limit)

        try:
            self._object(name).call("read", "get_object", receive=receive, expect=("NoSuchKey",), **params)
        except Refusal:
            raise not_found(self.where(name)) from None
        return data

    def open(self, name: str, shared: bool = False) -> Reader:
        return S3Reader(self._object(name))

    def put(self, name: str, data: bytes, exclusive: bool = False) -> None:
        if not exclusive:
            self._put(name, data)
        # After a lost reply, the file in the way is our own.
        elif not (self._put_if_absent(name, data) or self.holds(name, data)):
            raise taken(self.where(name))

    def _put(self, name: str, data: bytes, **params: Any) -> str | None:
        """Write an object in one request, and give its ETag if the reply arrived."""
        try:
            return self._object(name).send("put_object", memoryview(data), **params).get("ETag")
        except StorageError:
            with contextlib.suppress(CheckpointError):  # it may be only the replies that were lost
                if self._read(name, len(data), patience=LAST_TRY) == data:
                    return None
            raise

    def _put_if_absent(self, name: str, data: bytes) -> bool:
        """Write an object unless it is there. False if the one that is there now may be another writer's.

        Some servers ignore `If-None-Match`, and nothing in a reply says so. Hence the looks before and after.
        """
        if self.stat(name):
            return False
        try:
            written = self._put(name, data, IfNoneMatch="*", expect=("PreconditionFailed", "NotImplemented"))
        except Refusal as refusal:
            if refusal.code == "PreconditionFailed":
                return False
            written = self._put(name, data)
        try:
            return self._object(name).call("look up", "head_object", patience=LAST_TRY).get("ETag") == written
        except StorageError:  # the write stands, and nothing shows a rival
            return True

    def create(self, name: str, size: int) -> Writer:
        return S3Writer(self._object(name), size, self.part_size(size))

    def sync(self) -> None:
        """An object's name is durable with its bytes."""

    def link(self, source: Store, source_name: str, name: str) -> bool:
        task, target = f"copy to {self.where(name)}", self._object(name)
        if not isinstance(source, S3Store) or source._client.endpoint(task) != self._client.endpoint(task):
            return False
        if not (entry := source.stat(source_name)):
            return False
        params = {f"CopySource{k}": v for k, v in source._client.extras.items() if k.startswith("SSECustomer")}
        params["CopySource"] = {"Bucket": source._bucket, "Key": source._prefix + source_name}
        part_size = part_size_for(entry.size, COPY_PART)
        writer = S3Writer(target, entry.size, part_size)
        try:
            if entry.size <= part_size:
                target.call("copy to", "copy_object", expect=_NO_COPY, **params)
            else:
                offsets = range(0, entry.size, part_size)
                run_all(
                    offsets,
                    lambda offset, _: writer.copy(offset, expect=_NO_COPY, **params),
                    self.concurrency,
                )
                writer.finish()
        except Refusal:
            return False
        finally:
            writer.abort()
        return True

    def delete(self, names: Collection[str]) -> None:
        names, left, failures = sorted(names), [], []
        for start in range(0, len(names), _DELETE_BATCH):
            batch = names[start : start + _DELETE_BATCH]
            request = {"Objects": [{"Key": self._prefix + name} for name in batch], "Quiet": True}
            try:
                reply = self._call("delete from", "delete_objects", Delete=request, expect=_NO_BATCHES)
                left += [error["Key"][len(self._prefix) :] for error in reply.get("Errors", ())]
            except Refusal:
                left += batch

        def delete_alone(name: str, _: int) -> None:
            try:
                self._object(name).call("delete", "delete_object", expect=("NoSuchKey", "AccessDenied"))
            except Refusal as refusal:
                if refusal.code != "NoSuchKey":
                    failures.append(f"{name} ({refusal.code})")

        run_all(left, delete_alone, self.concurrency)
        if failures:
            raise StorageError(f"Cannot delete from {self.url}: {some(sorted(failures))}")

    def tidy(self, before: float = math.inf) -> None:
        try:
            for upload in [*self._uploads(self._prefix)]:
                name = upload["Key"][len(self._prefix) :]
                here = upload["Key"].startswith(self._prefix) and "/" not in name
                if here and _modified(upload, "Initiated") < before:
                    self._abort(name, upload["UploadId"])
        except Refusal as refusal:
            # Many policies let a job write objects but not see uploads. Its retention must still work.
            logger.info("Cannot clear unfinished uploads in %s: %s", self.url, refusal.code)

    def _abort(self, name: str, upload: str) -> None:
        expect = ("NoSuchUpload", *_UNAVAILABLE)
        try:
            self._object(name).call("abort the upload of", "abort_multipart_upload", UploadId=upload, expect=expect)
        except Refusal as refusal:
            if refusal.code != "NoSuchUpload":
                raise

    def _uploads(self, prefix: str) -> Iterator[dict[str, Any]]:
        params = {"Prefix": prefix}
        while True:
            page = self._call("list uploads in", "list_multipart_uploads", expect=_UNAVAILABLE, **params)
            # MinIO takes a prefix for a whole key, but lists the bucket's uploads if there is none.
            if prefix and page["ResponseMetadata"]["HTTPHeaders"].get("server", "").startswith("MinIO"):
                yield from self._uploads("")
                return
            yield from page.get("Uploads", ())
            # A directory bucket gives only the first of these markers.
            markers = {key: value for key in ("KeyMarker", "UploadIdMarker") if (value := page.get(f"Next{key}"))}
            asked, params = params, {"Prefix": prefix} | markers
            if not page.get("IsTruncated") or not markers or params == asked:
                return


def _modified(item: dict[str, Any], field: str = "LastModified") -> float:
    return item[field].timestamp() if field in item else 0.0
