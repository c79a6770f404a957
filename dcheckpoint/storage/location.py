"""The spellings of a path, and what each of them names."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from dcheckpoint.errors import CheckpointError

_URL = re.compile(r"(?:[a-z][\w+.-]*::)*[a-z][\w+.-]*://", re.IGNORECASE)
# A secret key may hold a "/", and a key may hold an "@". No bucket's name holds a ":".
_S3_LOGIN = re.compile(r"([^/:@]*):([^@]*)@(.*)", re.DOTALL)
_INTERNLM_HOST = re.compile(r"[^/:@]*\.[^/:@]*:\d+/")
_LOGIN = re.compile(r"(?<=://)([^/]*|[^/:@]*:(?!\d*/|:)[^@]*)@")
_QUERY = re.compile(r"(https?://[^?]*)\?(.*)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Location:
    protocol: str
    """`file`, `s3`, or `fsspec` for all others."""
    url: str
    """Absolute, and safe to print."""
    path: str = field(repr=False)
    """A local path, `bucket/key`, or the URL as it was given."""
    options: dict[str, str] = field(default_factory=dict, repr=False)
    """The storage options that the spelling holds."""
    secrets: tuple[str, ...] = field(default=(), repr=False)


def locate(path: str | os.PathLike[str]) -> Location:
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"A path must be text or a Path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if "\0" in text:
        raise CheckpointError("A path cannot hold a NUL character")
    if match := re.match(r"(?:boto3:)?s3a?:/(?!/)", text, re.IGNORECASE):
        raise CheckpointError(
            f"A path that starts with {match[0]!r} lacks a slash. pathlib.Path drops it: give a URL as text"
        )
    if match := re.match(r"(boto3:)?s3a?://", text, re.IGNORECASE):
        return _s3(text[match.end() :], with_endpoint=bool(match[1]))
    if match := re.match(r"file://localhost(?=/)|(?:file|local):(?://|(?=/))|local:", text, re.IGNORECASE):
        return _local(text[match.end() :])
    if _URL.match(text):
        return _other(text)
    if match := re.match(r"\w+:\w+://", text):
        raise CheckpointError(f"{match[0]} is no known storage: use s3:// with an endpoint_url, or boto3:s3://")
    return _local(text)


def _local(text: str) -> Location:
    if not text:
        raise CheckpointError("The path is empty: give a folder or a URL")
    text = os.path.expanduser(text)
    try:
        # ".." after a symbolic link leads to the parent of the link's target.
        before, up, after = f"{text}/".rpartition("/../")
        path = os.path.abspath(f"{os.path.realpath(before + up)}/{after}" if up else text)
    except OSError as error:
        raise CheckpointError(f"Cannot make {text} absolute: the working folder is gone") from error
    path = "/" + path.lstrip("/")
    return Location("file", path, path)


def _s3(text: str, with_endpoint: bool) -> Location:
    options = {}
    if (login := _S3_LOGIN.match(text)) and not (with_endpoint and _INTERNLM_HOST.match(text)):
        options = {"key": unquote(login[1]), "secret": unquote(login[2])}
        text = login[3]
    host, _, key = text.partition("/")
    bucket, scheme = host, "s3://"
    if with_endpoint:
        bucket, _, endpoint = host.partition(".")
        if not endpoint:
            raise CheckpointError("A boto3: path names no endpoint: write boto3:s3://BUCKET.HOST/key")
        options["endpoint_url"], scheme = f"http://{endpoint}", "boto3:s3://"
    if not bucket or "@" in host:
        raise CheckpointError("An S3 path names no bucket: write s3://BUCKET/key")
    key = "".join(f"/{level}" for level in key.split("/") if level)
    return Location("s3", scheme + host + key, bucket + key, options)


def _other(text: str) -> Location:
    secrets = [secret for login in _LOGIN.findall(text) for secret in (login, login.partition(":")[2])]
    # In Azure's container@account and Hugging Face's model@revision, the "@" is part of the address.
    named = re.match(r"(abfss?|wasbs?|az|hf|oci)://[^/:]*(/|$)", text)
    url, secrets = (text, []) if named else (_LOGIN.sub("", text), secrets)
    if query := _QUERY.search(url):
        url = url[: query.end(1)]
        secrets += [query[2], *(pair.partition("=")[2] for pair in query[2].split("&"))]
    scheme, _, rest = url.partition("://")
    rest = rest.strip("/") if scheme == "memory" else rest.rstrip("/") or rest
    return Location("fsspec", f"{scheme}://{rest}", text, secrets=tuple(filter(None, secrets)))
