"""Jobs whose S3 server misbehaves. Passing faults must be ridden out, and lasting ones must be a clear error."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from dcheckpoint.errors import RankTimeoutError, StorageError
from scripts.faults.jobs import Run, live
from scripts.faults.kills import finish
from scripts.faults.states import Arrangement, Violation, another
from tests.support.proxy import Proxy
from tests.support.ranks import Job
from tests.support.s3 import Server

PASSING = {"500": 0.03, "503": 0.03, "reset": 0.03, "short": 0.03, "drop": 0.03}
LASTING = ("500", "reset", "stall", "drop")
MULTIPART_WIDTH = 24_000
"""Makes a state of 58 MB, whose files go up in several parts."""


def through_proxy(count: int, draw: random.Random, server: Server, scratch: Path, tally: Counter[str]) -> None:
    """`count` jobs through a proxy that fails 15% of requests."""
    bucket = server.new_bucket()
    runs = [
        Run(f"{bucket}/managed", scratch / "proxy-managed"),
        Run(str(scratch / "proxy-root"), scratch / "proxy-archived", archive=f"{bucket}/archive"),
        Run(f"{bucket}/single", scratch / "proxy-single", overwrites=True, width=MULTIPART_WIDTH),
    ]
    with Proxy(server.endpoint, PASSING, seed=draw.getrandbits(32)) as proxy:
        arrangement = None
        for number in range(count):
            run, arrangement = runs[number % len(runs)], another(draw, arrangement)
            finish(Job(arrangement.world, live, replace(run, options=proxy.options), number, arrangement, 3))
            replace(run, options=server.options).audit(everything=True)
            tally["jobs"] += 1
        counts = proxy.counts()
        tally.update({"requests": counts["requests"], **{f"faults: {fault}": counts[fault] for fault in PASSING}})


def outage(count: int, draw: random.Random, server: Server, scratch: Path, tally: Counter[str]) -> None:
    """`count` jobs whose server fails for good at a random moment."""
    bucket, arrangement = server.new_bucket(), None
    run = Run(f"{bucket}/run", scratch / "outages", options=server.options, width=MULTIPART_WIDTH)
    for number, fault in zip(range(count), itertools.cycle(LASTING)):
        arrangement = another(draw, arrangement)
        with Proxy(server.endpoint) as proxy:
            job = Job(arrangement.world, _fail, replace(run, options=proxy.options, timeout=6), number, arrangement)
            run.await_event("finished", number)
            time.sleep(draw.random() * 0.8)
            proxy.faults = {fault: 1.0}
            messages = finish(job)
        # A rank whose clean-up fails as well may take so long that the others name it, and not the server.
        named = [proxy.endpoint in message for message in messages]
        if not any(named) or not all(bucket in message for message in messages):
            raise Violation(f"the errors for a lasting {fault} do not name the place and the server: {messages}")
        tally["ranks that named a slow rank instead"] += named.count(False)
        run.audit(everything=True)
        tally[f"clear errors for: {fault}"] += 1


def _fail(rank: int, run: Run, number: int, arrangement: Arrangement) -> str:
    try:
        live(rank, run, number, arrangement, None)
    except (StorageError, RankTimeoutError) as error:
        return str(error)
    raise Violation("a job without end ended")


def restart_server(count: int, draw: random.Random, server: Server, scratch: Path, tally: Counter[str]) -> None:
    """`count` jobs, during whose saves the server is killed and started again."""
    run = Run(f"{server.new_bucket()}/run", scratch / "restarts", options=server.options, width=MULTIPART_WIDTH)
    arrangement = None
    for number in range(count):
        arrangement = another(draw, arrangement)
        job = Job(arrangement.world, live, run, number, arrangement, 4)
        run.await_event("begun", number)
        time.sleep(draw.random() * 0.8)
        server.restart(down=draw.random())
        finish(job)
        run.audit(everything=True)
        tally["restarts"] += 1


def long_listing(count: int, draw: random.Random, server: Server, scratch: Path, tally: Counter[str]) -> None:
    """A run among `count` other people's objects, whose names sort before its steps."""
    bucket = server.new_bucket()
    name, keys = bucket.removeprefix("s3://"), [f"run/other-{number}" for number in range(count)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: server.client.put_object(Bucket=name, Key=key), keys))
    run, arrangement = Run(f"{bucket}/run", scratch / "listing", options=server.options), None
    for number in range(2):
        arrangement = another(draw, arrangement)
        finish(Job(arrangement.world, live, run, number, arrangement, 3))
        run.audit(everything=True)
    pages = server.client.get_paginator("list_objects_v2").paginate(Bucket=name, Prefix="run/other-")
    tally["other objects kept"] = sum(page["KeyCount"] for page in pages)
    if tally["other objects kept"] != count:
        raise Violation("retention removed objects that it did not write")
