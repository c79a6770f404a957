"""What a checkpoint's side files and file name say about its quantization."""

import re
from dataclasses import dataclass
from typing import Any

from dcheckpoint.errors import CheckpointError
from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.weights.side_files import read_json, typed

MARKERS = {"smooth_quant": "smoothquant.ini", "pertensor_quant": "pertensorquant.ini"}

_METHOD_KEYS = ("quant_method", "quant_algo")
_LEGACY_FILE = re.compile(r"4bit(?:-(\d{1,9})g)?")


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint is quantized. What neither its settings nor its tensors tell is None."""

    method: str
    """In lower case: "gptq", "awq", "fp8" or any other, or "unknown" if nothing names it."""
    bits: int | None
    group_size: int | None
    """How many inputs share a scale. -1 means all of them."""
    version: int | str | None
    """GPTQ's generation (0, 1 or 2), or the name of a layout, such as "gemm" or "marlin"."""


@dataclass(frozen=True)
class Settings:
    method: str
    options: dict[str, Any]
    where: str

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        return typed(self.options, key, kind, default, self.where)

    @property
    def layout(self) -> str:
        """Which arrangement of the bits it is, for methods that have several."""
        if self.method == "awq":
            if self.get("backend", str, "") == "llm-awq":
                return "llm-awq"
            keys, default = ["version", "format", "checkpoint_format"], "gemm"
        elif self.get("is_marlin_format", bool):
            return "marlin"
        else:
            keys, default = ["checkpoint_format", "format"], "gptq"
        return next(filter(None, (self.get(key, str) for key in keys)), default).lower()


def declared(catalog: Catalog) -> Settings | None:
    """The first settings found, which are not yet checked against the tensors."""
    store = catalog.store
    config, where = read_json(store, "config.json") or {}, store.where("config.json")
    holders = config, typed(config, "text_config", dict, {}, where)
    sections = [
        typed(holder, key, dict, {}, where) for key in ("quantization_config", "quantization") for holder in holders
    ]
    if own := read_json(store, "quantize_config.json"):
        where = f"{where} or quantize_config.json" if any(sections) else store.where("quantize_config.json")
    for section in (*sections, own or {}):
        if method := next(filter(None, (typed(section, key, str, "", where) for key in _METHOD_KEYS)), ""):
            settings = Settings(method.lower(), (own or {}) | section, where)
            if own and "checkpoint_format" in own and Settings(settings.method, own, where).layout != settings.layout:
                raise CheckpointError(f"config.json and quantize_config.json in {store.url} disagree on the format")
            return settings
    for method, marker in MARKERS.items():
        if store.stat(marker):
            return Settings(method, {"bits": 8, "group_size": -1}, store.where(marker))
    if options := (own or {}) | (sections[0] or sections[1]):
        return Settings("gptq" if "bits" in options and _has_qweight(catalog) else "unknown", options, where)
    if config.get("gptq_bits") is not None:
        keys = {"bits": "gptq_bits", "group_size": "gptq_groupsize", "generation": "gptq_version"}
        return Settings("gptq", {key: typed(config, old, int, None, where) for key, old in keys.items()}, where)
    if catalog.file and (match := _LEGACY_FILE.search(catalog.file)):
        return Settings("gptq", {"bits": 4, "group_size": int(match[1] or -1)}, store.where(catalog.file))
    return None


def _has_qweight(catalog: Catalog) -> bool:
    return any(name.endswith("qweight") for name in catalog.tensors)
