"""An adapter's `adapter_config.json`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dcheckpoint.errors import CheckpointError, NotFoundError
from dcheckpoint.formats import native
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.storage import Store
from dcheckpoint.weights.side_files import read_json, regex, typed

_FILE = "adapter_config.json"

_UNSUPPORTED = ("target_parameters", "layer_replication", "trainable_token_indices", "alora_invocation_tokens")
# peft turns each new variant on with a setting `use_X` or `X_config`, so all but these are refused.
_SUPPORTED = ("use_dora", "use_rslora", "eva_config", "runtime_config")
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Settings:
    where: str
    rank: int
    alpha: float
    ranks: list[tuple[re.Pattern[str], int]]
    alphas: list[tuple[re.Pattern[str], float]]
    rslora: bool
    dora: bool
    fan_in_fan_out: bool
    keeps_ties: bool
    modules_to_save: list[str]

    def rank_of(self, module: str) -> int:
        return next((rank for pattern, rank in self.ranks if pattern.match(module)), self.rank)

    def scale_of(self, module: str) -> float:
        alpha = next((alpha for pattern, alpha in self.alphas if pattern.match(module)), self.alpha)
        return alpha / (math.sqrt(self.rank_of(module)) if self.rslora else self.rank_of(module))

    def saves_whole(self, name: str) -> bool:
        """Whether this tensor belongs to a module that the adapter has its own copy of."""
        return any(f"{module}." in name for module in self.modules_to_save)


def find_settings(adapter: Catalog, given: Store | None) -> Settings:
    """From the file or folder that was `given`, or else from the adapter's folder, or from its run's."""
    if given is not None:
        places = [given.parent() if given.url.endswith(".json") else (given, _FILE)]
    else:
        places = [(adapter.store, _FILE)] + [(adapter.store.parent()[0], _FILE)] * (
            adapter.file_format == native.FORMAT
        )
    for store, name in places:
        if (config := read_json(store, name)) is not None:
            return _parsed(config, store.where(name))
    raise NotFoundError(
        f"the adapter's settings are not at {' or '.join(store.where(name) for store, name in places)}. "
        f"Pass the path of its {_FILE} as config=, or on the command line as --lora-config"
    )


def _parsed(config: Mapping[str, Any], where: str) -> Settings:
    """The settings of a LoRA adapter. Any other method or variant is refused by name."""

    def get(key: str, kind: Any, default: Any) -> Any:
        return typed(config, key, kind, default, where)

    def patterns(key: str, kind: Any) -> list[tuple[re.Pattern[str], Any]]:
        return [(regex(rf"(.*\.)?({text})$", where), value) for text, value in get(key, kind, {}).items()]

    if config.get("peft_type", "LORA") != "LORA":
        raise CheckpointError(f"{where} is for a {config['peft_type']!r} adapter, and only LORA can be merged")
    for key, value in config.items():
        variant = key in _UNSUPPORTED or key.startswith("use_") or key.endswith("_config")
        if value and variant and key not in _SUPPORTED:
            raise CheckpointError(f"{where} sets {key!r}, a variant of LoRA that cannot be merged here. Use peft")
    if str(init := get("init_lora_weights", bool | str, True)).lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise CheckpointError(
            f"{where} has init_lora_weights={init!r}, so it was trained on a changed base. Have peft convert it to "
            "plain LoRA, or set init_lora_weights to true if this base is the changed one"
        )
    if missing := [key for key in ("r", "lora_alpha") if config.get(key) is None]:
        raise CheckpointError(f"{where} lacks {' and '.join(missing)}")
    return Settings(
        where,
        get("r", int, None),
        get("lora_alpha", float, None),
        patterns("rank_pattern", dict[str, int]),
        patterns("alpha_pattern", dict[str, float]),
        get("use_rslora", bool, False),
        get("use_dora", bool, False),
        get("fan_in_fan_out", bool, False),
        get("ensure_weight_tying", bool, False),
        get("modules_to_save", list[str], []),
    )
