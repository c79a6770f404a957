"""A loopback proxy that makes an S3 server slow or unreliable, and counts what passes.

    with Proxy(server.endpoint, faults={"503": 0.1, "reset": 0.05}, seed=1) as proxy:
        dc.save(state, url, storage_options=proxy.options)

`proxy_process` gives the same in a process of its own, as does
`python -m tests.support.proxy UPSTREAM --latency 0.03 --bandwidth 100e6`, which prints its endpoint.
"""

import argparse
import collections
import contextlib
import http.client
import json
import os
import random
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.s3 import KEY, REGION, SECRET, env_for, options_for

FAULTS = ("500", "503", "reset", "short", "drop", "stall")
"""`reset` comes halfway through the request and `short` halfway through the reply. `drop` lets the
server do the work and loses its reply. `stall` neither reads nor answers."""

_STEP = 1 << 20
_COUNTS = "/_proxy/counts"


def error_reply(status, code):
    """An S3 error, as a fault for `Proxy.inject`. Any `(status, body)` is one."""
    return status, f"<Error><Code>{code}</Code><Message>Said by the proxy</Message></Error>"


_CANNED = {"500": error_reply(500, "InternalError"), "503": error_reply(503, "SlowDown")}


class _Address:
    """`options` are storage_options that lead through the proxy, and `env` the same for a subprocess."""

    def __init__(self, endpoint):
        self.endpoint, self.options, self.env = endpoint, options_for(endpoint), env_for(endpoint)

    def counts(self, reset=False):
        """`requests`, body bytes `uploaded` and `downloaded`, and the number of each method and fault."""
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.endpoint).netloc)) as connection:
            connection.request("DELETE" if reset else "GET", _COUNTS)
            return collections.Counter(json.load(connection.getresponse()))


class Proxy(_Address):
    """`faults` maps names in `FAULTS` to their chance per request. `latency` is seconds a request, and
    `bandwidth` bytes a second for each connection. All three may be changed while it runs."""

    def __init__(self, upstream, faults=None, seed=0, latency=0.0, bandwidth=None):
        address = urlsplit(upstream)
        if address.hostname != "127.0.0.1":
            raise ValueError(f"{upstream} is not on loopback")
        if unknown := set(faults or ()) - set(FAULTS):
            raise ValueError(f"Unknown faults {sorted(unknown)}: choose from {FAULTS}")
        self.faults, self.latency, self.bandwidth = dict(faults or {}), latency, bandwidth
        self.ignores_conditions = False
        """Set it to get a server that takes no notice of `If-None-Match`, and so overwrites."""
        self.accepts_any_key = False
        """Set it to have the server take requests under any access key. `inject` can then refuse chosen ones."""
        self.heads = collections.deque(maxlen=10_000)
        """The request line and headers of the latest requests."""
        self._upstream = (address.hostname, address.port)
        self._random, self._injected = random.Random(seed), []
        self._counts, self._lock = collections.Counter(), threading.Lock()
        self._clients, self._closed = set(), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        super().__init__(f"http://127.0.0.1:{self._listener.getsockname()[1]}")
        threading.Thread(target=self._accept, daemon=True).start()

    def inject(self, fault, match="", times=1, after=0):
        """Let `after` requests whose head matches the regex `match` pass, and fail the next `times`.

        A `fault` that is a function is called first, and gives the fault, or None to let the request pass.
        """
        with self._lock:
            self._injected.append({"fault": fault, "match": match, "times": times, "after": after})

    def heal(self):
        with self._lock:
            self.faults, self._injected = {}, []

    def close(self):
        self._closed.set()
        for connection in [self._listener, *self._clients.copy()]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _count(self, name, amount=1):
        with self._lock:
            self._counts[name] += amount

    def _choose_fault(self, head):
        with self._lock:
            for rule in self._injected:
                if rule["times"] and re.search(rule["match"], head):
                    rule["after"] -= 1
                    if rule["after"] < 0:
                        rule["times"] -= 1
                        return rule["fault"]
            draw = self._random.random()
            for fault, chance in self.faults.items():
                if (draw := draw - chance) < 0:
                    return fault
        return None

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        self._clients.add(client)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with client, contextlib.closing(_Link(self, self._upstream)) as link, contextlib.suppress(OSError):
            while self._relay(client, link):
                pass
        self._clients.discard(client)

    def _relay(self, client, link):
        """Pass on one request and its reply. False if the connection is to end."""
        head = _read_until(client, b"\r\n\r\n")
        method, target, _ = head.split(" ", 2)
        if target == _COUNTS:
            with self._lock:
                counts = json.dumps(self._counts)
                if method == "DELETE":
                    self._counts.clear()
            return _answer(client, method, 200, counts)
        self.heads.append(head)
        if callable(fault := self._choose_fault(head)):
            fault = fault()
        for name in ("requests", method, *([fault] if fault in FAULTS else [])):
            self._count(name)
        time.sleep(self.latency)
        if fault == "stall":
            self._closed.wait(600)
            return False
        head, asks = re.subn(r"(?im)^expect:.*\n", "", head)
        if self.ignores_conditions:
            head = re.sub(r"(?im)^if-none-match:.*\n", "", head)
        if self.ignores_conditions or self.accepts_any_key:
            head = _signed_anew(head)
        if asks:
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if canned := fault if isinstance(fault, tuple) else _CANNED.get(fault):
            link.body(client, None, head, "uploaded")
            return _answer(client, method, *canned)
        server = link.connect()
        if fault == "reset":
            if half := _length(head) // 2:
                server.sendall(head.encode("latin-1"))
                link.pump(client, server, half, "uploaded")
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return False
        server.sendall(head.encode("latin-1"))
        link.body(client, server, head, "uploaded")
        while (reply := _read_until(server, b"\r\n\r\n")).split()[1] == "100":
            pass
        has_body = method != "HEAD" and reply.split()[1] not in ("204", "304")
        if fault == "short" and has_body and _length(reply):
            client.sendall(reply.encode("latin-1"))
            link.pump(server, client, _length(reply) // 2, "downloaded")
            return False
        if fault in ("short", "drop"):
            if has_body and method != "GET":  # the server may still be at work
                link.body(server, None, reply, None)
            return False
        client.sendall(reply.encode("latin-1"))
        if has_body:
            link.body(server, client, reply, "downloaded")
        return not re.search(r"(?im)^connection: close", reply)


class _Link:
    """One client's connection to the server, and the means to move bytes between the two."""

    def __init__(self, proxy, upstream):
        self._proxy, self._upstream, self._server = proxy, upstream, None
        self._pipe = os.pipe()
        with contextlib.suppress(ImportError, OSError):
            from fcntl import F_SETPIPE_SZ, fcntl

            fcntl(self._pipe[1], F_SETPIPE_SZ, _STEP)

    def connect(self):
        if self._server is None:
            self._server = socket.create_connection(self._upstream)
            self._server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._server

    def close(self):
        for end in self._pipe:
            os.close(end)
        if self._server:
            self._server.close()

    def body(self, source, sink, head, counter):
        if not re.search(r"(?im)^transfer-encoding:.*chunked", head):
            self.pump(source, sink, _length(head), counter)
            return
        size = None
        while size != 0:
            line = _read_until(source, b"\r\n")
            size = int(line.partition(";")[0], 16)
            if sink:
                sink.sendall(line.encode("latin-1"))
            self.pump(source, sink, size, counter)
            self.pump(source, sink, 2, None)

    def pump(self, source, sink, count, counter):
        """Move `count` bytes at the proxy's bandwidth, or discard them if there is no `sink`."""
        started, done = time.monotonic(), 0
        while done < count:
            step = min(count - done, _STEP)
            if sink and hasattr(os, "splice"):  # the bytes stay in the kernel
                moved, data = os.splice(source.fileno(), self._pipe[1], step), None
            else:
                moved = len(data := source.recv(step))
            if not moved:
                raise ConnectionResetError
            done += moved
            # Before the bytes leave, so that whoever has them finds them counted and paid for.
            if counter:
                self._proxy._count(counter, moved)
            if self._proxy.bandwidth and (wait := started + done / self._proxy.bandwidth - time.monotonic()) > 0:
                time.sleep(wait)
            if data is None:
                while moved:
                    moved -= os.splice(self._pipe[0], sink.fileno(), moved)
            elif sink:
                sink.sendall(data)


def _read_until(connection, end):
    """Text up to and with `end`. What follows stays in the socket."""
    data = b""
    while not data.endswith(end):
        if not (seen := connection.recv(8192, socket.MSG_PEEK)):
            raise ConnectionResetError
        found = (data + seen).find(end)
        data += connection.recv(len(seen) if found < 0 else found + len(end) - len(data))
    return data.decode("latin-1")


def _signed_anew(head):
    """A request's head, signed with the server's own key over those of the signed headers that it still has."""
    if not (signed := re.search(r"Credential=[^/]*(/[^,]*), SignedHeaders=([^,]*), Signature=\w+", head)):
        return head
    first, *lines = head.strip().split("\r\n")
    method, target, _ = first.split(" ")
    given = {key.lower(): value for key, _, value in (line.partition(": ") for line in lines)}
    headers = {key: given[key] for key in signed[2].split(";") if key in given}
    request = AWSRequest(method, f"http://{given['host']}{target}", headers)
    request.context["timestamp"] = given["x-amz-date"]
    signer = S3SigV4Auth(Credentials(KEY, SECRET), "s3", REGION)
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return head.replace(
        signed[0], f"Credential={KEY}{signed[1]}, SignedHeaders={';'.join(headers)}, Signature={signature}"
    )


def _length(head):
    found = re.search(r"(?im)^content-length: *(\d+)", head)
    return int(found[1]) if found else 0


def _answer(client, method, status, body):
    data = body.encode()
    head = f"HTTP/1.1 {status} Proxy\r\nContent-Length: {len(data)}\r\n\r\n".encode()
    client.sendall(head if method == "HEAD" else head + data)
    return True


@contextlib.contextmanager
def proxy_process(upstream, faults=None, seed=0, latency=0.0, bandwidth=None):
    """A `Proxy` in its own process. Gives an object with `endpoint`, `options`, `env` and `counts()`."""
    command = [sys.executable, "-m", "tests.support.proxy", upstream, f"--seed={seed}", f"--latency={latency}"]
    command += [f"--bandwidth={bandwidth or 0}", f"--faults={json.dumps(faults or {})}"]
    root = Path(__file__).resolve().parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            if not (endpoint := child.stdout.readline().strip()):
                raise ChildProcessError("The proxy did not start")
            yield _Address(endpoint)
        finally:
            child.kill()


def main():
    parser = argparse.ArgumentParser(description="Run the proxy until standard input ends.")
    parser.add_argument("upstream")
    parser.add_argument("--faults", type=json.loads, help='such as {"503": 0.1}')
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--latency", type=float, default=0.0)
    parser.add_argument("--bandwidth", type=float)
    with Proxy(**vars(parser.parse_args())) as proxy:
        print(proxy.endpoint, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
