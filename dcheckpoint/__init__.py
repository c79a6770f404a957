"""Fast, safe checkpoints for distributed PyTorch: save under any layout, load under any other."""

import importlib
from typing import TYPE_CHECKING, Any

from dcheckpoint.errors import CheckpointError

if TYPE_CHECKING:
    from dcheckpoint.exporting.export import export
    from dcheckpoint.loading import load
    from dcheckpoint.manager.following import follow
    from dcheckpoint.manager.manager import CheckpointManager
    from dcheckpoint.manager.workers import worker_init
    from dcheckpoint.saving import Saver, async_save, save
    from dcheckpoint.sharding.layout import Layout
    from dcheckpoint.sharding.specs import Flat, Split
    from dcheckpoint.state.markers import RNG, Parts, PerRank
    from dcheckpoint.state.trainable import Trainable
    from dcheckpoint.weights.checkpoint import open
    from dcheckpoint.weights.experts import expert_table
    from dcheckpoint.weights.verify import verify

# Names are imported on first use, since most of them bring torch with them.
_HOMES = {
    "CheckpointManager": "manager.manager",
    "Flat": "sharding.specs",
    "Layout": "sharding.layout",
    "Parts": "state.markers",
    "PerRank": "state.markers",
    "RNG": "state.markers",
    "Saver": "saving",
    "Split": "sharding.specs",
    "Trainable": "state.trainable",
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
    "CheckpointError",
    "CheckpointManager",
    "Flat",
    "Layout",
    "Parts",
    "PerRank",
    "Saver",
    "Split",
    "Trainable",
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
