"""Requests to S3: the s3fs client, its settings, retries, and errors that name their cause."""

import asyncio
import http.client
import itertools
import logging
import os
import random
import threading
import time
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import s3fs
import urllib3
from aiobotocore.session import AioSession
from botocore import exceptions as boto
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.storage.faults import describe, redact, secrets_in
from dcheckpoint.storage.s3_transport import Receive, Session, perform

logger = logging.getLogger("dcheckpoint")

PATIENCE = 120.0
"""Seconds for which a failing request is retried."""

FIRST_PATIENCE = 15.0
"""The same while the endpoint has never answered, when a wrong address is the likely cause."""

STALL = 30.0
"""Seconds without a byte after which a request counts as failed."""

_DESCRIPTIONS = create_loader()
"""botocore's packaged descriptions of the S3 protocol: constants, which each new session would parse for 0.1 s."""

_BROKEN = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.CredentialRetrievalError,
    ResponseParserError,
    http.client.HTTPException,
    urllib3.exceptions.HTTPError,
    OSError,
)
_PASSING_STATUS = {200, 408, 429, 499, 500, 502, 503, 504}  # Complete and Copy can fail inside a 200
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"}
_CREDENTIALS = "check the credentials in storage_options or the AWS settings"
_ADVICE = {
    "NoSuchBucket": "the bucket does not exist: create it, or check its name and the endpoint",
    "AccessDenied": f"{_CREDENTIALS}, and what they are allowed to do",
    "InvalidAccessKeyId": _CREDENTIALS,
    "SignatureDoesNotMatch": _CREDENTIALS,
    "ExpiredToken": _CREDENTIALS,
    "NoSuchUpload": "something else aborted the upload",
}


class Refusal(Exception):
    """An error code that the caller said it expects."""

    def __init__(self, code: str) -> None:
        self.code = code


class Client:
    """Connects at the first request, and disconnects when it is dropped."""

    def __init__(self, options: Mapping[str, Any], timeout: float | None) -> None:
        self._options = options
        self._patience = min(PATIENCE, timeout or PATIENCE)
        self._lock = threading.Lock()
        self._system: s3fs.S3FileSystem | None = None
        self._process = os.getpid()
        self._answered = False

    @property
    def extras(self) -> dict[str, Any]:
        """The user's parameters for every request that takes them, such as those for encryption."""
        return dict(self._options.get("s3_additional_kwargs") or {})

    def endpoint(self, task: str) -> str:
        return self._connect(task).s3.meta.endpoint_url

    def call(
        self,
        task: str,
        method: str,
        *,
        expect: Collection[str] = (),
        receive: Receive | None = None,
        patience: float = PATIENCE,
        stop: threading.Event | None = None,
        **params: Any,
    ) -> dict[str, Any]:
        """Make a request, again and again while its faults may pass and `stop` is not set.

        Raises `Refusal` for the codes in `expect`, and otherwise a `StorageError`, "Cannot `task`".
        """
        system, stop = self._connect(task), stop or threading.Event()
        model = system.s3.meta.service_model.operation_model(system.s3.meta.method_to_api_mapping[method])
        shared = {**system.s3_additional_kwargs, **system.req_kw}
        params = {key: value for key, value in shared.items() if key in model.input_shape.members} | params
        operation, trouble_since = getattr(system.s3, method), None
        for attempt in itertools.count(1):
            started = time.monotonic()
            try:
                if "Body" in params:
                    params["Body"].seek(0)
                reply = perform(system.loop, lambda: operation(**params), receive, self._patience)
                self._answered = True
                return reply
            except CheckpointError:
                raise
            except Exception as error:
                code, passing, cause = _judge(error)
            self._answered |= bool(code)
            if code in expect:
                raise Refusal(code)
            cause = self._redact(cause)
            if not passing:
                break
            now = time.monotonic()
            # A transfer that ran well for long before it broke has not used up the patience.
            trouble_since = trouble_since or max(started, now - system.s3.meta.config.read_timeout)
            allowed = min(patience, self._patience, PATIENCE if self._answered else FIRST_PATIENCE)
            # Not from the global generator, whose state belongs to the training run.
            pause = min(0.05 * 2 ** min(attempt - 1, 7), allowed / 8) * random.SystemRandom().uniform(0.5, 1)
            logger.debug("Attempt %d to %s failed: %s", attempt, task, cause)
            if now + pause - trouble_since >= allowed or stop.wait(pause):
                endpoint = self._redact(self.endpoint(task))
                cause = f"gave up on {endpoint} after {attempt} tries in {now - trouble_since:.0f} s: {cause}"
                break
        # Raised out here so that the original, which may hold a credential, is not chained to it.
        raise StorageError(f"Cannot {task}: {cause}")

    def _connect(self, task: str) -> s3fs.S3FileSystem:
        if self._process != os.getpid():  # the loop's thread does not survive a fork
            self._lock, self._system, self._process = threading.Lock(), None, os.getpid()
        with self._lock:
            try:
                if self._system is None:
                    system = _connected(_settings(self._options, min(STALL, self._patience / 2)))
                    weakref.finalize(self, _disconnect, system, self._process).atexit = False
                    self._system = system
                return self._system
            except Exception as error:
                cause = self._redact(describe(error))
        raise StorageError(f"Cannot {task}: check storage_options and the AWS settings: {cause}")

    def _redact(self, text: str) -> str:
        settings = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        return redact(text, [*secrets_in(self._options), *secrets_in(settings)])


def _connected(settings: Mapping[str, Any]) -> s3fs.S3FileSystem:
    system = s3fs.S3FileSystem(**settings)
    if system.session is None:
        system.session = AioSession(**system.kwargs)
        system.session.register_component("data_loader", _DESCRIPTIONS)
    system.connect()
    return system


def _disconnect(system: s3fs.S3FileSystem, process: int) -> None:
    # s3fs does this too, but its objects are in cycles, so that their sockets would pile up first.
    if process == os.getpid():
        asyncio.run_coroutine_threadsafe(system.s3.close(), system.loop)


def _settings(options: Mapping[str, Any], stall: float) -> dict[str, Any]:
    """s3fs's arguments: the user's, over defaults that suit large transfers."""
    config: dict[str, Any] = {
        "connect_timeout": stall,  # urllib3 applies this one to sending too
        "read_timeout": stall,
        "max_pool_connections": 64,
        "retries": {"total_max_attempts": 1},
    }
    for name in ("request_checksum_calculation", "response_checksum_validation"):
        if f"AWS_{name.upper()}" not in os.environ:
            config[name] = "when_required"
    config |= options.get("config_kwargs") or {}
    config["s3"] = {"payload_signing_enabled": False, **(config.get("s3") or {})}
    config["http_session_cls"] = Session
    return {**options, "config_kwargs": config, "skip_instance_cache": True, "use_listings_cache": False}


def _judge(error: Exception) -> tuple[str, bool, str]:
    """The server's error code, if any; whether the fault may pass; and its cause in words."""
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        details = error.response.get("Error", {})
        code = details.get("Code") or str(status)
        cause = f"{code} (HTTP {status}): {(details.get('Message') or '')[:300]}".rstrip(".: ")
        advice = f"; {_ADVICE[code]}" if code in _ADVICE else ""
        return code, status in _PASSING_STATUS or code in _PASSING_CODES, cause + advice
    if isinstance(error, boto.NoCredentialsError):
        advice = "set the AWS settings, or give storage_options a key and secret, or anon=True"
        return "", False, f"found no credentials: {advice}"
    cause = describe(error)
    if "Invalid header value" in cause:  # which it goes on to quote
        return "", False, f"a credential or an option holds a line break: {_CREDENTIALS}"
    if isinstance(error, boto.ReadTimeoutError | TimeoutError) or "timed out" in repr(error.__context__):
        cause = f"the transfer stalled ({cause})"
    wrong_tls = "CERTIFICATE_VERIFY_FAILED" in cause or "WRONG_VERSION_NUMBER" in cause
    return "", isinstance(error, _BROKEN) and not wrong_tls, cause
