"""Running jobs under torchrun on this machine alone, for the demo, the fault campaign and tests."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

PROJECT = Path(__file__).resolve().parents[1]


class Torchrun:
    """`torchrun *arguments`, with ranks that meet on loopback. Leaving the `with` block kills what is left."""

    def __init__(self, *arguments: object, env: Mapping[str, str] | None = None) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        loopback = "lo" if sys.platform == "linux" else "lo0"
        self.process = psutil.Popen(
            [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *map(str, arguments)],
            env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def losses(self) -> Iterator[tuple[int, float]]:
        """The steps and losses that a job of launch/ prints, as they come. Raises if the job fails."""
        for line in self.process.stdout:
            if found := re.fullmatch(r"step (\d+) loss (\S+)\n", line):
                yield int(found[1]), float(found[2])
        if code := self.process.wait():
            raise ChildProcessError(f"torchrun ended with code {code}:\n{self.errors()}")

    def errors(self) -> str:
        self._errors.seek(0)
        return self._errors.read()

    def kill(self) -> None:
        """SIGKILL for torchrun and all below it, as when the machine is lost."""
        if self.process.poll() is None:
            for process in (self.process, *self.process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def __enter__(self) -> "Torchrun":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        self.process.stdout.close()
        self._errors.close()


def launch(
    job: str, ranks: int, *arguments: object, restarts: int = 0, env: Mapping[str, str] | None = None
) -> Torchrun:
    """Start a job of launch/ on one node."""
    options = ("--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}")
    return Torchrun(*options, PROJECT / "launch" / job, *arguments, env=env)
