"""Looking for NaN among the weights, in the bytes of a file that is about to be written."""

import numpy as np
import torch

from dcheckpoint.saving.files import FilePlan

# For each floating type: the bytes of one number, and the largest bit pattern without a sign that is not NaN.
_LIMITS = {
    torch.float64: (8, 0x7FF0_0000_0000_0000),
    torch.float32: (4, 0x7F80_0000),
    torch.complex64: (4, 0x7F80_0000),
    torch.bfloat16: (2, 0x7F80),
    torch.float16: (2, 0x7C00),
    torch.float8_e5m2: (1, 0x7C),
    torch.float8_e4m3fn: (1, 0x7E),
}


def find_nan(file: FilePlan, found: set[str], part: memoryview, offset: int) -> None:
    """Add to `found` the name of a weight that holds NaN in `part`, which has the file's bytes from `offset` on."""

    def holds_nan(start: int, stop: int, dtype: torch.dtype) -> bool:
        return _holds_nan(part[max(start - offset, 0) : max(stop - offset, 0)], dtype)

    for start, stop, dtype in file.weight_runs:
        if holds_nan(start, stop, dtype):
            items = file.items_in(max(start, offset), min(stop, offset + len(part)))
            culprit = next(at for at in items if holds_nan(file.starts[at], file.starts[at + 1], dtype))
            found.add(file.items[culprit].name)
            return


def _holds_nan(data: memoryview, dtype: torch.dtype) -> bool:
    """Compares bit patterns, since NumPy lacks most of these types and torch would start a pool of threads."""
    if not data or dtype not in _LIMITS:
        return False
    width, limit = _LIMITS[dtype]
    sign = 1 << (8 * width - 1)
    positive = int(np.frombuffer(data, f"i{width}").max()) > limit
    return positive or int(np.frombuffer(data, f"u{width}").max()) > sign | limit
