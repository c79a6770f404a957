"""An S3 server on loopback, for tests and scripts: MinIO where it is installed, and moto elsewhere."""

import contextlib
import http.client
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import botocore.session
import pytest
from botocore.config import Config

KEY, SECRET, REGION = "loopback-access-key", "loopback-secret-key", "us-east-1"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_minio():
    return shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio", "bin"))


def options_for(endpoint):
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "client_kwargs": {"region_name": REGION}}


def env_for(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _self_signed(folder):
    folder.mkdir()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt -subj /CN=loopback"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return str(folder / "public.crt")


class Server:
    """`options` are storage_options for this server, and `env` the same as variables for a subprocess."""

    def __init__(self, folder, minio, tls):
        self.folder, self._minio = Path(folder), minio
        self.certificate = _self_signed(self.folder / "certs") if tls else None
        self.is_minio = minio is not None
        self._process = None
        for tries_left in reversed(range(3)):  # another process may take the port first
            self.port = free_port()
            with contextlib.suppress(*([ChildProcessError] if tries_left else [])):
                self._launch()
                break
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.options, self.env = options_for(self.endpoint), env_for(self.endpoint)
        if tls:
            self.options["client_kwargs"]["verify"] = self.env["AWS_CA_BUNDLE"] = self.certificate
        self.client = botocore.session.Session().create_client(
            "s3",
            REGION,
            endpoint_url=self.endpoint,
            verify=self.certificate,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(proxies={}, request_checksum_calculation="when_required"),
        )
        """A plain botocore client, to check results without the code under test."""

    @property
    def pid(self):
        return self._process.pid

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def restart(self, down=0.0):
        """Kill the server, and start it on the same port and data `down` seconds later.

        moto keeps its data in memory, so it is only frozen for that time.
        """
        if self.is_minio:
            self.stop()
            time.sleep(down)
            self._launch()
        else:
            self._process.send_signal(signal.SIGSTOP)
            time.sleep(down)
            self._process.send_signal(signal.SIGCONT)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _launch(self):
        if self.is_minio:
            command = [
                self._minio,
                "server",
                self.folder / "data",
                "--quiet",
                "--certs-dir",
                self.folder / "certs",
            ]
            command += [
                "--address",
                f"127.0.0.1:{self.port}",
                "--console-address",
                f"127.0.0.1:{free_port()}",
            ]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
            if self.certificate:
                command += ["--ssl-cert", self.certificate, "--ssl-key", self.folder / "certs/private.key"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("MINIO_")}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        env |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
        log = self.folder / "server.log"
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
            )
        try:
            deadline = time.monotonic() + 90
            while not self._is_ready():
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise ChildProcessError(f"The S3 server did not start:\n{log.read_text()}")
                time.sleep(0.05)
        except BaseException:
            self.stop()
            raise

    def _is_ready(self):
        if self.certificate:
            context = ssl.create_default_context(cafile=self.certificate)
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=10, context=context)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        with contextlib.closing(connection):
            try:
                connection.request("GET", "/minio/health/cluster" if self.is_minio else "/")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False


@contextlib.contextmanager
def s3_server(folder=None, moto=False, tls=False):
    """A running `Server`, whose data lives in a temporary folder inside `folder`.

    Meanwhile this process and its children look for no credentials at the EC2 metadata address.
    """
    with (
        tempfile.TemporaryDirectory(prefix="dcheckpoint-s3-", dir=folder) as scratch,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = Server(scratch, None if moto else find_minio(), tls)
        try:
            yield server
        finally:
            server.client.close()
            server.stop()


@pytest.fixture(scope="session")
def s3():
    with s3_server() as server:
        yield server
