"""Ways for a rank to freeze, be interrupted or host the store, and a save that waits to be let through."""

import contextlib
import os
import signal
import threading

import psutil
import torch.distributed as dist

from dcheckpoint.saving.hooks import SaveHooks
from tests.manager.runs import eventually


def host_store_on_rank_0():
    """Start the group anew as srun does. Gives the earlier store, which answers whichever rank is frozen."""
    outside, rank, world = dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()
    dist.barrier()
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        outside.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(outside.get("port")))
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    return outside


def process_ids():
    ids = [None] * dist.get_world_size()
    dist.all_gather_object(ids, os.getpid())
    return ids


def freeze():
    """Stop this process until another rank thaws it."""
    os.kill(os.getpid(), signal.SIGSTOP)


@contextlib.contextmanager
def while_frozen(process):
    """Wait until the rank with this process id has frozen, and thaw it after the block."""
    eventually(lambda: psutil.Process(process).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


def interrupt_soon(seconds=0.3):
    """Ctrl-C, once the main thread has had time to get into its next wait."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(seconds, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()


class Gate(SaveHooks):
    """Holds a save before it writes, until `open` is called."""

    def __init__(self):
        self._opened = threading.Event()
        self.open = self._opened.set

    def may_reuse(self, file):
        self._opened.wait()
        return False


def in_fork(call):
    """The text of what `call` gives or raises in a forked child, or "" if that hangs or crashes."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os.write(writer, repr(call()).encode())
        except BaseException as error:
            os.write(writer, repr(error).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader) as answer:
        return answer.read()
