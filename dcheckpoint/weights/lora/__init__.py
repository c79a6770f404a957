"""LoRA adapters: their names, their settings and the view that merges one into its base."""

from dcheckpoint.weights.lora.merging import merged
from dcheckpoint.weights.lora.naming import as_adapter
from dcheckpoint.weights.lora.settings import find_settings

__all__ = ["as_adapter", "find_settings", "merged"]
