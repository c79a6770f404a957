"""Fast, safe checkpoints for distributed PyTorch: save under any layout, load under any other."""

import importlib
from typing import TYPE_CHECKING, Any

from dcheckpoint.errors import (
    CheckpointError,
    DamagedError,
    ExistsError,
    MismatchError,
    NotFoundError,
    RankTimeoutError,
    StorageError,
)

if TYPE_CHECKING:
    from dcheckpoint.data.resumable import ResumableLoader
    from dcheckpoint.exporting.export import Exported, export
    from dcheckpoint.loading import LoadReport, load
    from dcheckpoint.manager.events import Event
    from dcheckpoint.manager.following import follow
    from dcheckpoint.manager.manager import CheckpointManager
    from dcheckpoint.manager.restoring import RestoreReport
    from dcheckpoint.manager.workers import worker_init
    from dcheckpoint.saving import Saver, SaveReport, async_save, save
    from dcheckpoint.sharding.layout import Layout
    from dcheckpoint.sharding.specs import Flat, Split
    from dcheckpoint.state.markers import RNG, Parts, PerRank
    from dcheckpoint.state.trainable import Trainable
    from dcheckpoint.weights.checkpoint import Checkpoint, open
    from dcheckpoint.weights.experts import expert_table
    from dcheckpoint.weights.verify import Verdict, verify

# Names are imported on first use, since most of them bring torch with them.
_HOMES = {
    "Checkpoint": "weights.checkpoint",
    "CheckpointManager": "manager.manager",
    "Event": "manager.events",
    "Exported": "exporting.export",
    "Flat": "sharding.specs",
    "Layout": "sharding.layout",
    "LoadReport": "loading",
    "Parts": "state.markers",
    "PerRank": "state.markers",
    "RNG": "state.markers",
    "RestoreReport": "manager.restoring",
    "ResumableLoader": "data.resumable",
    "SaveReport": "saving",
    "Saver": "saving",
    "Split": "sharding.specs",
    "Trainable": "state.trainable",
    "Verdict": "weights.verify",
    "async_save": "saving",
    "expert_table": "weights.experts",
    "export": "exporting.export",
    "follow": "manager.following",
    "load": "loading",
    "open": "weights.checkpoint",
    "save": "saving",
    "verify": "weights.verify",
    "worker_init": "manager.workers",
}

__all__ = [
    "RNG",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "DamagedError",
    "Event",
    "ExistsError",
    "Exported",
    "Flat",
    "Layout",
    "LoadReport",
    "MismatchError",
    "NotFoundError",
    "Parts",
    "PerRank",
    "RankTimeoutError",
    "RestoreReport",
    "ResumableLoader",
    "SaveReport",
    "Saver",
    "Split",
    "StorageError",
    "Trainable",
    "Verdict",
    "async_save",
    "expert_table",
    "export",
    "follow",
    "load",
    "open",
    "save",
    "verify",
    "worker_init",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
