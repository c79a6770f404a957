"""Imported only by multiprocessing's fork server, which then outlives the signals that announce a preemption.

A data loader's workers end when their parent does, and under the "forkserver" start method that is the server. It still
ends with the last process that uses it. Its children take the signals as usual.
"""

import os
import signal

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}

_blocked = _SIGNALS - signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _blocked)
    _blocked.clear()  # what a child blocks, its own children inherit


os.register_at_fork(after_in_child=_unblock)
