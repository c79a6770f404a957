"""Saving: plan, snapshot, write, commit."""

from dcheckpoint.saving.job import SaveReport
from dcheckpoint.saving.saver import Saver, async_save, save

__all__ = ["SaveReport", "Saver", "async_save", "save"]
