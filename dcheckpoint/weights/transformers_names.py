"""The names that a transformers model gives to the weights of its published files."""

import re
import sys
from collections.abc import Collection
from typing import Any

from dcheckpoint.formats.catalog import Catalog
from dcheckpoint.weights.renamed import renamed


def as_named_by(catalog: Catalog, model: object, top: str, live: Collection[str]) -> Catalog:
    """`catalog` with the entries below `top` renamed by `model`'s own table, if it is a transformers 5 model.

    A weight that the table also reshapes or reorders keeps its name, so that it is never taken as it is.
    """
    tables = sys.modules.get("transformers.conversion_mapping")
    if tables is None or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return catalog
    rules = tables.get_model_conversion_mapping(model)
    converting = [rule for rule in rules if hasattr(rule, "operations")]
    renaming = [rule for rule in rules if not hasattr(rule, "operations")]
    new_names = {}
    # Some rules hold only after a key that sorts earlier has matched.
    for name in sorted((name for name in catalog.tensors if name.startswith(top)), key=_in_natural_order):
        key = name.removeprefix(top)
        for rule in renaming:
            key, _ = rule.rename_source_key(key)
        if (top + key in live or name not in live) and not any(rule.rename_source_key(key)[1] for rule in converting):
            new_names[name] = top + key
    return renamed(catalog, lambda name: new_names.get(name, name))


def _in_natural_order(name: str) -> list[Any]:
    return [(0, len(level), level) if level.isdecimal() else (1, 0, level) for level in re.split("[./]", name)]
