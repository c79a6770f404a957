"""The JSON files that lie beside the weights."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError
from dcheckpoint.sizes import MIB
from dcheckpoint.storage import Store

_LIMIT = 64 * MIB


def read_json(store: Store, name: str) -> dict[str, Any] | None:
    """The object in the file `name`, or None if there is no such file."""
    try:
        found = json.loads(store.read(name, _LIMIT).decode("utf-8-sig"))
    except NotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{store.where(name)} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise DamagedError(f"{store.where(name)} should hold a JSON object, and holds a {type(found).__name__}")
    return found


def typed(options: Mapping[str, Any], key: str, kind: Any, default: Any, where: str) -> Any:
    """The setting `key`, which must be of this type, or `default` if it is absent or null."""
    if options.get(key) is None:
        return default
    try:
        return msgspec.convert(options[key], kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"the setting {key} in {where} cannot be {options[key]!r:.80}: {error}") from error


def regex(pattern: str, where: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise CheckpointError(f"{pattern!r:.80} in {where} is not a regular expression: {error}") from error
