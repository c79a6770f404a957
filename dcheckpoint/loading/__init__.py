"""Loading: match the live state to a checkpoint, share reads between ranks, place tensors on devices."""

from dcheckpoint.loading.loader import Attempts, LoadReport, load

__all__ = ["Attempts", "LoadReport", "load"]
