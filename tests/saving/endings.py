"""Programs that end with a save in flight. Prints the exit statuses of each.

Each is a fork that leaves through the interpreter's own shutdown, so torch is imported only once.
"""

import atexit
import json
import multiprocessing
import os
import sys
import threading
import time

import s3fs  # noqa: F401
import torch
import torch.distributed as dist

import dcheckpoint as dc

STATE = {"w": torch.arange(1000.0)}


def start(path, state=STATE, **options):
    from dcheckpoint.saving.hooks import SaveHooks

    class Slow(SaveHooks):
        def before_write(self, store):
            time.sleep(0.3)

    return dc.Saver(**options).start(state, path, hooks=Slow())


def failing():
    return start(f"{FOLDER}/file/below")


def disk():
    start(f"{FOLDER}/disk")


def s3():
    start(f"{BUCKET}/s3", {"w": STATE["w"].repeat(4500)})  # in two parts


def crashed():
    start(f"{FOLDER}/crashed")
    raise ZeroDivisionError


def failed():
    atexit.register(os.mkdir, f"{FOLDER}/handler ran")
    failing()
    sys.exit(0)


def failed_on_s3():
    start("s3://no-such-bucket/a")


def failed_and_seen():
    failing().exception()


def failed_in_a_forked_child():
    child = multiprocessing.get_context("fork").Process(target=failing)
    child.start()
    child.join()
    sys.exit(child.exitcode)


def from_an_exit_handler():
    atexit.register(lambda: start(f"{FOLDER}/from_an_exit_handler"))


def failed_in_a_thread_that_outlives_the_main_one():
    threading.excepthook = lambda raised: os._exit(3)
    threading.Thread(target=lambda: (threading.main_thread().join(), failing())).start()


def ranks(rank):
    """Rank 0 hosts the store, and both destroy their group first."""
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{PORT}", rank=rank, world_size=2)
    start(f"{FOLDER}/ranks", {"w": STATE["w"].chunk(2)[rank]}, layout=dc.Layout(splits={"w": dc.Split(0, rank, 2)}))
    dist.destroy_process_group()


def main():
    programs = {"rank 0": lambda: ranks(0), "rank 1": lambda: ranks(1)}
    for program in (
        *(disk, s3, crashed, from_an_exit_handler, failed, failed_on_s3, failed_and_seen),
        *(failed_in_a_forked_child, failed_in_a_thread_that_outlives_the_main_one),
    ):
        programs[program.__name__] = program
    children = {}
    for name, program in programs.items():
        children[name] = os.fork()
        if not children[name]:
            return program()
    print(json.dumps({name: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for name, pid in children.items()}))
    return None


if __name__ == "__main__":
    FOLDER, BUCKET, PORT = sys.argv[1:]
    main()
