"""Keeping Python's cycle collector out of work that makes an object for each tensor."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For planning only, never around transfers.

    Plans hold no cycles, but their many new objects would set off full collections, and each of those takes
    a quarter of a second in a process that has imported torch.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
