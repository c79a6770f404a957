"""Keeping a data loader's workers alive through a preemption.

A scheduler signals a process group, or each process of the job. If the workers die of that, the loader raises in the
trainer before the step is saved. They cannot simply ignore SIGTERM: the trainer ends them with it, and at its exit then
waits for them without limit. So a worker has to know who sent the signal, which Python's handlers are not told.
`signal.sigwaitinfo` tells, but misses a signal that goes to a thread which a library started earlier, as NumPy does in
a spawned worker. That leaves a handler installed through libc.
"""

import atexit
import ctypes
import multiprocessing
import multiprocessing.forkserver
import os
import platform
import signal
import sys
import threading
from multiprocessing.process import BaseProcess
from typing import Any

_KNOWN_LIBC = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64", "ppc64le")
"""Whether the two structures and flags below are this system's."""
_SA_SIGINFO, _SA_RESTART = 0x4, 0x10000000


class _SignalInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("number", "errno", "code", "padding", "sender")]


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = [
        ("handler", _Handler),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    ]


def worker_init(worker_id: int = 0) -> None:
    """A DataLoader's `worker_init_fn`, which lets a preempted job go on to the step that it saves.

        loader = DataLoader(dataset, num_workers=4, worker_init_fn=dc.worker_init)

    The workers leave the trainer's process group, and disregard SIGUSR1, SIGUSR2 and, on Linux, any SIGTERM that does
    not come from the trainer. So do programs that the dataset starts: end those with `kill()`, not `terminate()`.
    The workers still end when the trainer ends, is killed or terminates them.
    """
    trainer = multiprocessing.parent_process()
    if trainer is None:
        return
    os.setpgid(0, 0)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if _KNOWN_LIBC:
        # The handler runs Python code, which is safe only in a thread that was idle. The kernel passes over threads
        # that block the signal, as this one and all that it starts now do.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        _set_sigterm_handler()
    threading.Thread(target=_end_with, args=(trainer,), name="dcheckpoint-worker-watch", daemon=True).start()


@_Handler
def _on_sigterm(number: int, info: Any, context: object) -> None:
    trainer = multiprocessing.parent_process()
    if trainer and info.contents.sender == trainer.pid:
        os._exit(0)  # with any other status, the loader would raise in the trainer


def _set_sigterm_handler() -> None:
    action = _SignalAction(handler=_on_sigterm, flags=_SA_SIGINFO | _SA_RESTART)
    if ctypes.CDLL(None, use_errno=True).sigaction(signal.SIGTERM, ctypes.byref(action), None):
        raise OSError(ctypes.get_errno(), "cannot set a loader worker's handler of SIGTERM")
    atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)  # the handler must not outlive the interpreter


def _end_with(trainer: BaseProcess) -> None:
    """Be the idle thread that takes SIGTERM, and end the worker once the trainer is gone.

    torch looks for that only between batches, and under a fork server never finds it.
    """
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    parent = os.getppid()
    # `is_alive` goes by a pipe, which another forked child of the trainer may hold open.
    while trainer.is_alive() and os.getppid() == parent:
        trainer.join(1)
    os._exit(0)


def _shield_fork_server() -> None:
    """Have multiprocessing's fork server, if it is yet to start, import the module that shields it from signals."""
    shield = "dcheckpoint.manager.fork_server"
    preloaded = getattr(multiprocessing.forkserver._forkserver, "_preload_modules", [])  # there is no public getter
    if shield not in preloaded:
        multiprocessing.forkserver.set_forkserver_preload([shield, *preloaded])


# The trainer never calls `worker_init`, so this import is all that runs there before the loader starts the server.
_shield_fork_server()
