"""Reading, writing and copying one S3 object."""

import contextlib
import os
import re
import threading
from dataclasses import dataclass
from typing import Any

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.sizes import MIB, round_up
from dcheckpoint.storage.base import Reader, Writer
from dcheckpoint.storage.faults import check_whole, cut_short, front, not_found
from dcheckpoint.storage.s3_client import Client, Refusal
from dcheckpoint.storage.s3_transport import Body, Download

MAX_PARTS = 10_000

LAST_TRY = 3.0
"""Seconds of patience for a request that follows a failure, and must not hold up its report."""

_MARK = "dcheckpoint-upload"


def part_size_for(size: int, least: int) -> int:
    return max(least, round_up(-(-size // MAX_PARTS), MIB))


@dataclass(frozen=True)
class Object:
    client: Client
    bucket: str
    key: str
    where: str

    def call(self, action: str, method: str, **params: Any) -> dict[str, Any]:
        return self.client.call(f"{action} {self.where}", method, Bucket=self.bucket, Key=self.key, **params)

    def send(self, method: str, data: memoryview, **params: Any) -> dict[str, Any]:
        with Body(data, self.client.count_sent) as body:
            return self.call("write", method, Body=body, **params)


class S3Reader(Reader):
    def __init__(self, source: Object) -> None:
        self._source = source
        self._first: dict[str, str | None] = {}

    def read_into(self, buffer: memoryview, offset: int, count: int) -> None:
        if count == 0:
            return
        where, end = self._source.where, offset + count

        def receive(download: Download) -> None:
            version = download.headers.get("ETag")
            if self._first.setdefault("ETag", version) != version:
                raise StorageError(f"{where} was replaced while it was being read")
            # A server may answer with the whole object, and then names no range.
            given = re.match(r"bytes (\d+)-(\d+)/", download.headers.get("Content-Range", ""))
            if (int(given[1]) if given else 0) != offset:
                raise StorageError(f"Cannot read {where}: the server ignores the range of a request")
            if (int(given[2]) + 1 if given else int(download.headers.get("Content-Length", end))) < end:
                raise cut_short(where, end)
            download.fill(front(buffer, count))

        try:
            self._source.call(
                "read",
                "get_object",
                Range=f"bytes={offset}-{end - 1}",
                receive=receive,
                expect=("NoSuchKey", "InvalidRange"),
            )
        except Refusal as refusal:
            raise (not_found(where) if refusal.code == "NoSuchKey" else cut_short(where, end)) from None

    def close(self) -> None:
        """Nothing is held between reads."""


class S3Writer(Writer):
    """One PUT for a file of one part, and otherwise a multipart upload that starts with the first part."""

    def __init__(self, target: Object, size: int, part_size: int) -> None:
        self._target, self._size, self._part_size = target, size, part_size
        self._mark = os.urandom(16).hex()
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._failure = "it was aborted"
        self._upload: str | None = None
        self._parts: dict[int, dict[str, Any]] = {}
        self._written: dict[int, int] = {}
        self._visible = self._finished = False

    def write(self, buffer: memoryview, offset: int, count: int) -> None:
        if self._size > self._part_size:
            number, upload = offset // self._part_size + 1, self._begin()
            data = front(buffer, count)
            reply = self._target.send("upload_part", data, UploadId=upload, PartNumber=number, stop=self._stop)
            self._note(number, reply)
        elif count:
            self._check()
            self._target.send("put_object", front(buffer, count), stop=self._stop)
            self._visible = True
        self._written[offset] = count

    def copy(self, offset: int, **source: Any) -> None:
        """Have the server fill the part at `offset` from the same range of another object."""
        number, end = offset // self._part_size + 1, min(offset + self._part_size, self._size)
        part = {
            "UploadId": self._begin(),
            "PartNumber": number,
            "CopySourceRange": f"bytes={offset}-{end - 1}",
        }
        self._note(number, self._target.call("copy to", "upload_part_copy", **part, **source)["CopyPartResult"])
        self._written[offset] = end - offset

    def _check(self) -> None:
        if self._stop.is_set():
            raise StorageError(f"Cannot write {self._target.where}: {self._failure}")

    def _begin(self) -> str:
        with self._lock:
            self._check()
            if self._upload is None:
                metadata = {**self._target.client.extras.get("Metadata", {}), _MARK: self._mark}
                try:
                    reply = self._target.call("write", "create_multipart_upload", Metadata=metadata, stop=self._stop)
                except StorageError as error:
                    # Or each waiting thread would spend the same patience in turn.
                    self._failure = str(error).removeprefix(f"Cannot write {self._target.where}: ")
                    self._stop.set()
                    raise
                self._upload = reply["UploadId"]
            return self._upload

    def _note(self, number: int, reply: dict[str, Any]) -> None:
        checksum = "Checksum" + self._target.client.extras.get("ChecksumAlgorithm", "").upper()
        self._parts[number] = {"PartNumber": number} | {k: reply[k] for k in ("ETag", checksum) if k in reply}

    def finish(self) -> None:
        self._check()
        check_whole(self._target.where, sum(self._written.values()), self._size)
        if self._size == 0:
            self._target.send("put_object", memoryview(b""))
        elif not self._visible:
            self._complete()
        self._finished = True

    def _complete(self) -> None:
        parts = {"Parts": [self._parts[number] for number in sorted(self._parts)]}
        try:
            self._target.call("write", "complete_multipart_upload", UploadId=self._upload, MultipartUpload=parts)
        except StorageError:
            # If only the reply was lost, the next try finds no such upload.
            if not self._arrived():
                raise

    def _arrived(self) -> bool:
        with contextlib.suppress(StorageError):
            metadata = self._target.call("look up", "head_object")["Metadata"]
            return any(name.lower() == _MARK and value == self._mark for name, value in metadata.items())
        return False

    def abort(self) -> None:
        self._stop.set()
        with self._lock, contextlib.suppress(CheckpointError):
            if self._finished:
                return
            upload, visible, self._upload, self._visible = self._upload, self._visible, None, False
            if upload:
                self._target.call("abort", "abort_multipart_upload", UploadId=upload, patience=LAST_TRY)
            elif visible:
                self._target.call("delete", "delete_object", patience=LAST_TRY)
