"""Train a small transformer, kill it, resume it under three layouts, and compare with an uninterrupted run."""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable

from scripts.torchrun import launch

TOLERANCE = 1e-3
"""Layouts add in different orders, so losses differ by rounding. Lost optimizer state moves them by far more."""

EVERY = 5
"""The jobs' steps between saves."""

RESUMES = (
    ("The same job, started again", "pipeline_parallel.py", 4),
    ("The stages merged within each of the 2 tensor-parallel ranks", "tensor_parallel.py", 2),
    ("FSDP2 on 3 ranks", "fsdp.py", 3),
)


def follow(losses: Iterable[tuple[int, float]], reference: dict[int, float]) -> list[int]:
    """Print some losses beside the reference, check them all, and give the steps."""
    steps: list[int] = []
    for step, loss in losses:
        gap = abs(loss - reference[step])
        if not steps or step % EVERY == 0 or not gap <= TOLERANCE:
            print(f"   step {step:3}   loss {loss:.4f}   uninterrupted {reference[step]:.4f}   off by {gap:.0e}")
        if not gap <= TOLERANCE:
            sys.exit("The loss has left the uninterrupted run.")
        steps.append(step)
    return steps


def demonstrate(root: str, scratch: str, leg: int, env: dict[str, str] | None = None) -> None:
    """Each layout trains for `leg` steps, but the first, which is killed on the way, for twice as many."""
    print(f"1. An uninterrupted run of {4 * leg} steps on one rank")
    with launch("fsdp.py", 1, f"{scratch}/uninterrupted", "--steps", 4 * leg) as job:
        reference = dict(job.losses())
    print(f"   the loss goes from {reference[1]:.4f} to {reference[4 * leg]:.4f}")

    print(f"2. 2 tensor-parallel ranks x 2 pipeline stages, saving to {root} every {EVERY} steps")
    with launch("pipeline_parallel.py", 4, root, "--steps", 2 * leg, env=env) as job:
        reached = follow(itertools.islice(job.losses(), leg + 2), reference)[-1]
    print(f"   SIGKILL for every process, after step {reached}")

    durable = ((reached - 1) // EVERY - 1) * EVERY  # the save after it was in flight
    for number, (title, script, ranks) in enumerate(RESUMES, 2):
        print(f"{number + 1}. {title}")
        with launch(script, ranks, root, "--steps", number * leg, env=env) as job:
            steps = follow(job.losses(), reference)
        if not steps or steps[0] <= durable:
            sys.exit(f"The job should have resumed from step {durable} or a later one, and ran {steps}.")
        print(f"   it had resumed from step {steps[0] - 1}")
        durable = steps[-1]
    print(f"Every loss was within {TOLERANCE} of the uninterrupted run.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("root", nargs="?", help="a folder or s3:// URL, under which a new run is made and kept")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = f"{(options.root or scratch).rstrip('/')}/demo-{time.strftime('%Y%m%d-%H%M%S')}"
        try:
            demonstrate(root, scratch, leg=15)
        except ChildProcessError as error:
            sys.exit(str(error))
        print(f"\n$ dcheckpoint ls {root}")
        subprocess.run([sys.executable, "-m", "dcheckpoint", "ls", root], check=True)


if __name__ == "__main__":
    main()
