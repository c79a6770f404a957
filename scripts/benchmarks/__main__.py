"""Times dcheckpoint beside its peers and the hardware's limits, and prints the ratios."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.benchmarks import table

ALL_TASKS = ["save", "first", "reshard", "memory", "stall", "lost"]
WIDTH = ["1 MB", "bf16 + fp32", "DDP", "fused splits", "flat ranges", "GPT-2, DDP", "plain values"]


def torchrun(options, workload, root, place, tasks, ranks=2, repeats=None, env=None):
    if options.workloads and workload not in options.workloads:
        return
    settings = {
        "workload": workload,
        "root": root,
        "place": place,
        "device": options.device,
        "tasks": [task for task in tasks if not options.tasks or task in options.tasks],
        "repeats": repeats or options.repeats,
        "only": options.only,
        "out": options.out,
    }
    print(f"{workload}, {place}, {ranks} ranks", file=sys.stderr)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", "scripts.benchmarks.job", json.dumps(settings)]
    subprocess.run(command, check=True, env={"OMP_NUM_THREADS": "1"} | os.environ | (env or {}))


def disk(options, folder):
    cuda = options.device == "cuda"
    tasks = [task for task in ALL_TASKS if not cuda or task != "reshard"]
    for workload in ("dense", "many", "large") if cuda else ("dense", "many"):
        torchrun(options, workload, f"{folder}/disk", "GPU" if cuda else "disk", tasks, 1 if cuda else 2)


def width(options, folder):
    for workload in WIDTH:
        torchrun(options, workload, f"{folder}/width", "disk, other inputs", ["save", "stall"], repeats=3)
    torchrun(options, "one 4 GB tensor", f"{folder}/width", "disk, other inputs", ["save"], repeats=3)
    torchrun(options, "100,000 tiny", f"{folder}/width", "disk, other inputs", ["save"], repeats=1)
    for ranks in (1, 4, 8):
        torchrun(options, "medium", f"{folder}/width", "disk, other inputs", ["save"], ranks, repeats=3)


@contextlib.contextmanager
def _minio(folder):
    from tests.support.s3 import s3_server

    with s3_server(tempfile.mkdtemp(dir=folder)) as server:
        if not server.is_minio:
            raise SystemExit("the S3 suites need `minio` on the PATH, or in .venv/minio/bin")
        yield server


def s3(options, folder):
    with _minio(folder) as server:
        for workload, tasks in (("dense", ["save", "reshard", "memory"]), ("1 MB", ["save"]), ("DDP", ["save"])):
            torchrun(options, workload, server.new_bucket(), "MinIO", tasks, env=server.env)


def latency(options, folder):
    from tests.support.proxy import proxy_process

    with _minio(folder) as server, proxy_process(server.endpoint, latency=0.03, bandwidth=100e6) as proxy:
        torchrun(options, "dense", server.new_bucket(), "MinIO, 30 ms", ["save", "reshard"], repeats=2, env=proxy.env)


def _module(name):
    def run(options, folder):
        subprocess.run([sys.executable, "-m", f"scripts.benchmarks.{name}", folder, options.out], check=True)

    return run


SUITES = {"disk": disk, "s3": s3, "latency": latency, "width": width} | {n: _module(n) for n in ("foreign", "scale")}


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}, or 'none' (default: disk, and s3 on a CPU)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dir", help="a folder on the disk to measure (default: the temporary folder)")
    parser.add_argument("--repeats", type=int, default=4, help="of each timing; the first is not in the median")
    parser.add_argument("--workloads", nargs="+", help="run only these")
    parser.add_argument("--tasks", nargs="+", choices=ALL_TASKS, help="run only these; 'save' includes the load")
    parser.add_argument("--only", nargs="+", help="run only these contenders")
    parser.add_argument("--out", help="a file of JSON lines to add the rows to; all its rows are printed")
    parser.add_argument("--chart", help="a PNG file to draw")
    options = parser.parse_args()
    suites = options.suites or ["disk", "s3"][: 2 if options.device == "cpu" else 1]
    if unknown := set(suites) - {*SUITES, "none"}:
        parser.error(f"no such suite: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="dcheckpoint-bench-") as folder:
        options.out = os.path.abspath(options.out or f"{folder}/rows.jsonl")
        Path(options.out).touch()
        for suite in filter(SUITES.__contains__, suites):
            SUITES[suite](options, folder)
        rows = map(json.loads, Path(options.out).read_text().splitlines())
        rows = list({(row["place"], row["workload"], row["ranks"], row["task"]): row for row in rows}.values())
    print(table.markdown(rows))
    if options.chart:
        table.draw(rows, options.chart)


if __name__ == "__main__":
    main()
