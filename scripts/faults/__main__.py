"""Give dcheckpoint its worst days, and check that no checkpoint is lost, no value wrong and no job hung.

The seed fixes the layouts, the faults and the delays. The moments that these hit vary with the machine.
"""

import argparse
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from scripts.faults.kills import kill_often
from scripts.faults.nodes import lose_node
from scripts.faults.servers import long_listing, outage, restart_server, through_proxy
from scripts.faults.soak import soak
from tests.support.s3 import s3_server

SCENARIOS = {
    "kills": (kill_often, 1000),
    "proxy": (through_proxy, 30),
    "outages": (outage, 8),
    "restarts": (restart_server, 10),
    "listing": (long_listing, 1500),
    "nodes": (lose_node, 2),
    "soak": (soak, 2000),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/chaos", description=__doc__, epilog="Naming any scenario leaves out the others."
    )
    parser.add_argument("--seed", type=int, default=0)
    for name, (scenario, count) in SCENARIOS.items():
        meaning = scenario.__doc__.replace("`count`", "N").replace("%", "%%")
        parser.add_argument(f"--{name}", type=int, nargs="?", const=count, metavar="N", help=f"{meaning} ({count})")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    chosen = {name: count for name in SCENARIOS if (count := getattr(options, name))}
    violations = 0
    with s3_server() as server, tempfile.TemporaryDirectory(prefix="dcheckpoint-chaos-") as scratch:
        print(f"Seed {options.seed}, on disk and {'MinIO' if server.is_minio else 'moto'}\n")
        print(f"{'SCENARIO':10}{'RESULT':16}{'SECONDS':>7}  COUNTS", flush=True)
        for name, count in (chosen or {name: count for name, (_, count) in SCENARIOS.items()}).items():
            tally, started, result = Counter[str](), time.monotonic(), "ok"
            try:
                SCENARIOS[name][0](count, random.Random(f"{options.seed} {name}"), server, Path(scratch), tally)
            except Exception as error:
                traceback.print_exc()
                violations, result = violations + 1, type(error).__name__
            counts = f"\n{'':35}".join(f"{number:>6,} {what}" for what, number in sorted(tally.items()))
            print(f"{name:10}{result:16}{time.monotonic() - started:7.0f}  {counts}", flush=True)
    print(f"\n{violations} scenarios failed." if violations else "\nNothing was lost, wrong or hung.")
    return min(violations, 1)


if __name__ == "__main__":
    sys.exit(main())
