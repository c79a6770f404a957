"""Moves the bytes of s3fs's requests on the thread that asked for them.

s3fs builds, signs and parses every request on its one event loop. Were the bytes to pass through that
loop too, each would be copied several times under the GIL, and all encryption would share one core.
So the signed request comes back to its caller, who sends from and receives into its own buffer over a
blocking socket. That also gives uploads a time-out, and needs no executor while the interpreter exits.
"""

import asyncio
import contextvars
import io
import queue
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from http.client import IncompleteRead
from typing import Any

from aiobotocore.awsrequest import AioAWSResponse
from aiobotocore.httpsession import AIOHTTPSession
from botocore.httpsession import URLLib3Session

from dcheckpoint.sizes import MIB

_SLICE = MIB
"""A socket's time-out covers a whole `sendall`, so a slow but live upload has to go in slices."""

_CALLER: contextvars.ContextVar[queue.SimpleQueue[Any]] = contextvars.ContextVar("caller")


class Body(io.RawIOBase):
    """A buffer as the seekable file that botocore asks for."""

    def __init__(self, view: memoryview, on_sent: Callable[[int], object]) -> None:
        self.view, self._on_sent = view, on_sent
        self.was_sent = False
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self.view))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self.view[self._position : self._position + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def slices(self) -> Iterator[memoryview]:
        for start in range(0, len(self.view), _SLICE):
            yield self.view[start : start + _SLICE]
            self._on_sent(min(_SLICE, len(self.view) - start))

    def close(self) -> None:
        """Let go of the buffer, however long botocore keeps the request."""
        self.view.release()
        super().close()


class Download:
    """The reply to a successful GET, with its body still to come."""

    def __init__(self, response: Any) -> None:
        self.headers = response.headers
        # urllib3's own readinto goes through a new bytes object. That of http.client below it does not.
        self._stream = response.raw._original_response

    def fill(self, view: memoryview) -> None:
        done = 0
        while done < len(view):
            if not (count := self._stream.readinto(view[done:])):
                raise IncompleteRead(b"", len(view) - done)
            done += count

    def read(self, limit: int) -> bytes:
        """The body, or its first `limit` bytes."""
        pieces = []
        while limit and (piece := self._stream.read(min(limit, 64 * MIB))):
            pieces.append(piece)
            limit -= len(piece)
        if limit and self._stream.length:
            raise IncompleteRead(b"", self._stream.length)
        return b"".join(pieces)

    def is_drained(self) -> bool:
        return self._stream.isclosed()


Receive = Callable[[Download], object]


class _Content:
    """A body that has arrived, as aiobotocore reads it."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    async def read(self) -> bytes:
        return self._data


class Session(AIOHTTPSession):
    """aiobotocore's `http_session_cls`, which is given the client's TLS, proxy and time-out settings."""

    def __init__(self, connector_args: Any = None, **settings: Any) -> None:
        super().__init__(connector_args=connector_args, **settings)
        self._blocking = URLLib3Session(**settings)

    async def __aexit__(self, *error: Any) -> None:
        self._blocking.close()
        await super().__aexit__(*error)

    async def send(self, request: Any) -> Any:
        caller = _CALLER.get(None)
        # With a trailing checksum, which a user may ask for, the body can only be read on the loop.
        if caller is None or not isinstance(request.body, Body | bytes | str | None):
            return await super().send(request)
        answer: Future[Any] = Future()
        caller.put((self._blocking, request, answer))
        return await asyncio.wrap_future(answer)


def perform(
    loop: asyncio.AbstractEventLoop,
    start: Callable[[], Awaitable[Any]],
    receive: Receive | None,
    limit: float,
) -> Any:
    """Run a client's call on `loop`, and its traffic here. The loop may take `limit` seconds a turn."""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    async def call() -> Any:
        _CALLER.set(inbox)
        return await start()

    outcome = asyncio.run_coroutine_threadsafe(call(), loop)
    outcome.add_done_callback(lambda _: inbox.put(None))
    try:
        while item := inbox.get(timeout=limit):
            session, request, answer = item
            answer.set_result(_exchange(session, request, receive))
    except queue.Empty:
        raise TimeoutError(f"no progress in {limit:g} s") from None
    finally:
        outcome.cancel()
    return outcome.result()


def _exchange(session: URLLib3Session, request: Any, receive: Receive | None) -> AioAWSResponse:
    body = request.body
    if isinstance(body, Body):
        request.body = body.slices()
        # Asking first costs a round trip. It only pays where a large body may well be refused.
        # A part asks when it is repeated: a server that hangs up on its body may have refused the credentials.
        if len(body.view) <= _SLICE or ("uploadId=" in request.url and not body.was_sent):
            request.headers.pop("Expect", None)
        body.was_sent = True
    try:
        response = session.send(request)
    finally:
        request.body = body
    if receive is None or not request.stream_output or response.status_code >= 300:
        content = response.content
        # Half of an error's body has lost its code, and would read as a refusal that lasts.
        if response.raw.length_remaining:
            raise IncompleteRead(content, response.raw.length_remaining)
    else:
        content, download = b"", Download(response)
        try:
            receive(download)
        except BaseException:
            response.raw.close()
            raise
        else:
            if not download.is_drained():
                response.raw.close()
        finally:
            response.raw.release_conn()
    headers = {name.lower(): value for name, value in response.headers.items()}
    return AioAWSResponse(request.url, response.status_code, headers, _Content(content))
