"""The one way from stored boxes to tensors: intersect, fetch ranges, check blocks, copy."""

from dcheckpoint.reading.engine import read, read_box
from dcheckpoint.reading.runs import Request

__all__ = ["Request", "read", "read_box"]
