"""The errors that all stores share, and keeping credentials out of them."""

from dcheckpoint.errors import CheckpointError, DamagedError, ExistsError, NotFoundError
from dcheckpoint.sizes import format_size


def not_found(where: str) -> NotFoundError:
    return NotFoundError(f"{where} does not exist")


def taken(where: str) -> ExistsError:
    return ExistsError(f"{where} exists already")


def cut_short(where: str, end: int) -> DamagedError:
    return DamagedError(f"{where} is cut short: it should hold at least {end} bytes")


def too_large(where: str, limit: int) -> CheckpointError:
    return CheckpointError(f"{where} is larger than the limit of {format_size(limit)} for such a file")
