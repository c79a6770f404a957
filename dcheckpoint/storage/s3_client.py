"""Requests to S3: retries, credentials that change during a run, and errors that name their cause."""

import contextlib
import itertools
import logging
import os
import random
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any

from dcheckpoint.errors import CheckpointError, StorageError
from dcheckpoint.storage.faults import describe, redact, secrets_in
from dcheckpoint.storage.s3_connection import Connection
from dcheckpoint.storage.s3_faults import Fault, judge
from dcheckpoint.storage.s3_transport import Receive

logger = logging.getLogger("dcheckpoint")

PATIENCE = 120.0
"""Seconds for which a failing request is retried."""

FIRST_PATIENCE = 15.0
"""The same while the endpoint has never answered, when a wrong address is the likely cause."""

ROTATION_PATIENCE = 15.0
"""The same when credentials that worked are refused, and new ones may be on their way."""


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
        self._connection: Connection | None = None
        self._looked_up_at = 0.0
        self._process = os.getpid()
        self._answered = self._has_worked = False
        self.bytes_sent = 0

    def count_sent(self, count: int) -> None:
        self.bytes_sent += count

    @property
    def extras(self) -> dict[str, Any]:
        """The user's parameters for every request that takes them, such as those for encryption."""
        return dict(self._options.get("s3_additional_kwargs") or {})

    def endpoint(self, task: str) -> str:
        return self._connect(task).endpoint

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

        A request that is refused for its credentials is made again if the settings give other ones by then.
        Raises `Refusal` for the codes in `expect`, and otherwise a `StorageError`, "Cannot `task`".
        """
        stop, trouble_since = stop or threading.Event(), None
        renewed, last_look = False, time.monotonic()
        for attempt in itertools.count(1):
            connection, started = self._connect(task), time.monotonic()
            try:
                reply = connection.request(method, params, receive, self._patience)
                self._answered = self._has_worked = True
                return reply
            except CheckpointError:
                raise
            except Exception as error:
                # The error is in a cycle, and its frames would keep a replaced connection open until a collection.
                fault = judge(error.with_traceback(None))
            self._answered |= bool(fault.code)
            if fault.code in expect:
                raise Refusal(fault.code)
            cause, allowed = self._redact(fault.cause), min(patience, self._patience_for(fault))
            logger.debug("Attempt %d to %s failed: %s", attempt, task, cause)
            if (fault.bad_credentials or fault.denied) and (allowed or not renewed):
                self._renew(unless_since=last_look)
                last_look = time.monotonic()
                if not renewed and self._connection is not connection:
                    renewed = True
                    continue
            if not allowed:
                break
            now = time.monotonic()
            # A transfer that ran well for long before it broke has not used up the patience.
            trouble_since = trouble_since or max(started, now - connection.stall)
            # Not from the global generator, whose state belongs to the training run.
            pause = min(0.05 * 2 ** min(attempt - 1, 7), allowed / 8) * random.SystemRandom().uniform(0.5, 1)
            if now + pause - trouble_since >= allowed or stop.wait(pause):
                endpoint = self._redact(connection.endpoint)
                cause = f"gave up on {endpoint} after {attempt} tries in {now - trouble_since:.0f} s: {cause}"
                break
        # Raised out here so that the original, which may hold a credential, is not chained to it.
        raise StorageError(f"Cannot {task}: {cause}")

    def _patience_for(self, fault: Fault) -> float:
        """Seconds for which to wait for this fault to pass."""
        if fault.passing:
            return min(self._patience, PATIENCE if self._answered else FIRST_PATIENCE)
        return min(self._patience, ROTATION_PATIENCE) if fault.bad_credentials and self._has_worked else 0.0

    def _connect(self, task: str) -> Connection:
        if self._process != os.getpid():  # the loop's thread does not survive a fork
            self._lock, self._connection, self._process = threading.Lock(), None, os.getpid()
        with self._lock:
            try:
                if self._connection is None:
                    self._connection = Connection(self._options, self._patience)
                return self._connection
            except Exception as error:
                cause = self._redact(describe(error))
        raise StorageError(f"Cannot {task}: check storage_options and the AWS settings: {cause}")

    def _renew(self, unless_since: float) -> None:
        """Look the credentials up again, unless another thread has done so since that time.

        botocore reads keys from a file or from variables only when it makes a client, so this makes a new one.
        Requests in flight keep the old one, which closes after the last of them.
        """
        # Settings that cannot be read, such as a file that is being rewritten, leave the old client in place.
        with self._lock, contextlib.suppress(Exception):
            if (old := self._connection) and self._looked_up_at < unless_since:
                self._looked_up_at = time.monotonic()
                new = Connection(self._options, self._patience)
                moves_the_run = self._has_worked and new.endpoint != old.endpoint
                if not moves_the_run and not new.has_same_credentials(old):
                    self._connection = new

    def _redact(self, text: str) -> str:
        settings = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        return redact(text, [*secrets_in(self._options), *secrets_in(settings)])
