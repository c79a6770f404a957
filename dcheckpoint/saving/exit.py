"""Finishing background work when the program ends."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit hook has to be registered first, so that it runs last)
import contextlib
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable

from dcheckpoint.progress import log

_callbacks: dict[object, tuple[int, Callable[[], object]]] = {}


def before_exit(callback: Callable[[], object]) -> Callable[[], object]:
    """Have `callback` run when the main thread ends, newest first, and give a function that cancels that.

    Threads, executors and fsspec still work then. If it raises, the process exits with status 1.
    """
    key = object()
    _callbacks[key] = (os.getpid(), callback)
    return lambda: _callbacks.pop(key, None)


def has_ended() -> bool:
    """Whether the main thread has ended, so that a new callback might never run."""
    return not threading.main_thread().is_alive()


def _run_callbacks() -> None:
    failed = False
    while _callbacks:
        owner, callback = _callbacks.popitem()[1]
        try:
            if owner == os.getpid():
                callback()
        except BaseException as error:
            log.error("the program ended with a checkpoint unfinished: %s", error or type(error).__name__)
            failed = True
    if failed and multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        _fail(run_handlers=False)  # a forked child leaves without its exit handlers, which are its parent's
    elif failed:
        atexit.register(_fail, run_handlers=True)


def _fail(run_handlers: bool) -> None:
    """An exit handler cannot set the status in any other way."""
    atexit.unregister(_fail)
    try:
        if run_handlers:
            atexit._run_exitfuncs()
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)


with contextlib.suppress(RuntimeError):  # imported by an exit handler, when `has_ended` holds already
    threading._register_atexit(_run_callbacks)  # type: ignore[attr-defined]
