"""Objects that have no `state_dict` and are stored as data: dataclasses, enums, configs, random generators and more.

A `Form` says how one family of classes turns into data, and back. The class itself comes from a live object, and
never from a checkpoint.
"""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import io
import random
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dcheckpoint.state import values
from dcheckpoint.torch_private import imported


@dataclass(frozen=True)
class Form:
    """How the objects of one family are stored and loaded."""

    data: Callable[[Any], Any]
    """Gives an object's content, which may hold tensors and other objects."""
    new: Callable[[Any, Any], Any]
    """Makes an object of an example's class from data. It raises an error for data of another kind."""
    fill: Callable[[Any, Any], object] | None = None
    """Puts data into an object. None if the objects cannot change."""
    check: Callable[[Any, Any], object] | None = None
    """Raises if the data does not fit an object, and changes nothing. By default a new object is made to try it."""
    has_fields: bool = False
    """Whether the data is a dict of attributes, each of which is an entry."""
    is_container: bool = False
    """Whether a `load_state_dict` gets a new one, since it may empty its own before it copies from that."""


def _expect(data: Any, kind: Any) -> Any:
    if not isinstance(data, kind):
        raise TypeError(f"it was saved as a {type(data).__name__}")
    return data


def _mutable(
    data: Callable[[Any], Any], fill: Callable[[Any, Any], object], clone: Callable[[Any], Any], **options: Any
) -> Form:
    def new(example: Any, content: Any) -> Any:
        made = clone(example)
        fill(made, content)
        return made

    return Form(data, new, fill, **options)


def declared_fields(obj: Any) -> list[str]:
    """The attributes that an object's class provides for, whether or not they are set."""
    if dataclasses.is_dataclass(obj):
        return [field.name for field in dataclasses.fields(obj)]
    return list(getattr(type(obj), "__private_attributes__", ()))


def takes_any_field(obj: Any) -> bool:
    """Whether an object is meant to have attributes that its class does not declare."""
    return isinstance(obj, NAMESPACES) or getattr(obj, "__pydantic_extra__", None) is not None


def _attributes(obj: Any) -> dict[str, Any]:
    keys = dict.fromkeys([*declared_fields(obj), *getattr(obj, "__dict__", ())])
    return {
        key: getattr(obj, key)
        for key in keys
        if not isinstance(getattr(type(obj), key, None), functools.cached_property)
        and not key.startswith("__")
        and hasattr(obj, key)
    }


def _set_attributes(obj: Any, data: Any) -> None:
    for key in list(getattr(obj, "__dict__", ())):
        if isinstance(getattr(type(obj), key, None), functools.cached_property):
            del vars(obj)[key]  # it was computed from the old values
    for key, item in _expect(data, dict).items():
        object.__setattr__(obj, key, item)


def _model_data(model: Any) -> dict[str, Any]:
    return _attributes(model) | (model.model_extra or {}) | (model.__pydantic_private__ or {})


def _fill_model(model: Any, data: Any) -> None:
    """Nothing is validated again, since a validator may change a value each time that it runs."""
    kind, fields = type(model), {}
    for key, item in _expect(data, dict).items():
        if key in kind.__private_attributes__:
            model.__pydantic_private__[key] = item
        elif key not in kind.model_fields and model.model_extra is not None:
            model.model_extra[key] = item
        else:
            fields[key] = item
    _set_attributes(model, fields)


def _config_data(config: Any) -> Any:
    """Interpolations stay as they are written, so what they read from the environment is not stored."""
    return imported("omegaconf", "OmegaConf").to_container(config, resolve=False)


def _fill_config(config: Any, data: Any) -> None:
    old = _config_data(config)
    _expect(data, type(old))
    with imported("omegaconf", "read_write")(config), imported("omegaconf", "open_dict")(config):
        if isinstance(old, list):
            del config[len(data) :]
            config.extend(data[len(old) :])
            old, data = dict(enumerate(old[: len(data)])), dict(enumerate(data[: len(old)]))
        for key in old.keys() - data.keys():
            del config[key]
        for key, item in data.items():
            if isinstance(item, dict | list) and type(old.get(key)) is type(item):
                _fill_config(config[key], item)
            elif key not in old or (type(old[key]), old[key]) != (type(item), item):
                config[key] = item


def _member_data(member: Any) -> Any:
    """A member's name, unless it is a set of flags or equals its value, as one of an `IntEnum` does."""
    by_value = isinstance(member, enum.Flag | int | str)
    return member.value if by_value else member.name


def _member(example: Any, data: Any) -> Any:
    kind = type(example)
    named = kind.__members__.get(data) if isinstance(data, str) else None
    return named if named is not None and _member_data(named) == data else kind(data)


def _named_tuple(example: Any, data: Any) -> Any:
    return type(example)._make(_expect(data, tuple | list))


def _key_form(key: Any) -> Form | None:
    form = form_of(key)
    return form if form in (_MEMBER, _TEXT, _NAMED_TUPLE) else None


def _key_data(key: Any) -> Any:
    form = _key_form(key)
    return form.data(key) if form else key


def _has_typed_keys(mapping: Mapping[Any, Any]) -> bool:
    """Whether some key is an enum's member, a named tuple, or of a subclass of `str`."""
    return not values.TYPES.issuperset(map(type, mapping)) and any(map(_key_form, mapping))


def _has_own_factory(mapping: Mapping[Any, Any]) -> bool:
    return getattr(mapping, "default_factory", None) not in values.FACTORIES.values()


def _items(mapping: Any) -> Any:
    items = {_key_data(key): item for key, item in mapping.items()}
    if len(items) < len(mapping):
        raise ValueError("two of its keys would be stored alike")
    if isinstance(mapping, collections.defaultdict):
        return collections.defaultdict(None if _has_own_factory(mapping) else mapping.default_factory, items)
    for kind in (collections.Counter, collections.OrderedDict):
        if isinstance(mapping, kind):
            return kind(items)
    return items


def _typed_items(mapping: Any, data: Any) -> list[tuple[Any, Any]]:
    """The saved items under the live keys. A new key takes the class of the live ones, if they share one."""
    keys = {_key_data(key): key for key in mapping}
    example = next(iter(mapping)) if len(set(map(type, mapping))) == 1 else None
    form = _key_form(example)
    return [
        (keys[key] if key in keys else form.new(example, key) if form else key, item)
        for key, item in _expect(data, Mapping).items()
    ]


def _fill_mapping(mapping: Any, data: Any) -> None:
    items = _typed_items(mapping, data)
    mapping.clear()
    for key, item in items:
        mapping[key] = item


def _fill_list(items: Any, data: Any) -> None:
    items[:] = _expect(data, list | tuple)


def _fill_buffer(buffer: io.BytesIO, data: Any) -> None:
    content, position = data
    buffer.seek(0)
    buffer.write(content)
    buffer.truncate()
    buffer.seek(position)


def _torch_state(generator: torch.Generator) -> tuple[torch.device, bytes]:
    """The device is given without its index, so that equal generators of several ranks are stored alike."""
    return torch.device(generator.device.type), generator.get_state().numpy().tobytes()


def _fill_torch_generator(generator: torch.Generator, data: Any) -> None:
    generator.set_state(torch.frombuffer(bytearray(_expect(data[1], bytes)), dtype=torch.uint8))


def _numpy_state(generator: Any) -> tuple[Any, Any]:
    """The seed sequence is a part of it, because `spawn` draws on that."""
    bits = getattr(generator, "bit_generator", generator)
    seeds = bits.seed_seq
    return bits.state, seeds.state if isinstance(seeds, np.random.SeedSequence) else None


def _fill_numpy_generator(generator: Any, data: Any) -> None:
    bits = getattr(generator, "bit_generator", generator)
    bits.state, seeds = data
    if seeds is not None and isinstance(bits.seed_seq, np.random.SeedSequence):
        np.random.SeedSequence.__init__(bits.seed_seq, **seeds)  # its fields are read-only


def _numpy_bits(name: str) -> np.random.BitGenerator:
    kinds = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
    return {kind.__name__: kind for kind in kinds}[name](0)


_MEMBER = Form(_member_data, _member)
_TEXT = Form(str.__str__, lambda example, data: str.__new__(type(example), _expect(data, str)))
_NAMED_TUPLE = Form(tuple, _named_tuple)
_FIELDS = _mutable(_attributes, _set_attributes, copy.copy, has_fields=True)
_MODEL = _mutable(_model_data, _fill_model, copy.copy, has_fields=True)
_CONFIG = _mutable(_config_data, _fill_config, copy.deepcopy, is_container=True)
_MAPPING = _mutable(_items, _fill_mapping, copy.copy, check=_typed_items, is_container=True)
_LIST = _mutable(list, _fill_list, copy.copy, is_container=True)
_BUFFER = _mutable(lambda buffer: (buffer.getvalue(), buffer.tell()), _fill_buffer, copy.copy, is_container=True)
_TORCH = _mutable(_torch_state, _fill_torch_generator, lambda generator: torch.Generator(generator.device))
_NUMPY = _mutable(_numpy_state, _fill_numpy_generator, copy.deepcopy)
_RANDOM_STATE = _mutable(lambda r: r.get_state(legacy=False), lambda r, data: r.set_state(data), copy.deepcopy)
_PYTHON = _mutable(lambda r: r.getstate(), lambda r, data: r.setstate(data), copy.copy)

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)

_STOCK: dict[str, Callable[[Any], Any]] = {
    "io.BytesIO": lambda data: io.BytesIO(),
    "torch.Generator": lambda data: torch.Generator(data[0]),
    "numpy.random.Generator": lambda data: np.random.Generator(_numpy_bits(data[0]["bit_generator"])),
    "numpy.random.RandomState": lambda data: np.random.RandomState(_numpy_bits(data["bit_generator"])),
    "random.Random": lambda data: random.Random(),
    "argparse.Namespace": lambda data: argparse.Namespace(),
    "types.SimpleNamespace": lambda data: types.SimpleNamespace(),
}
"""The classes that a load can make with no live object: for each, how to get an example that suits the data."""

_KEYED_BY = "dict keyed by "
_STOCK_NAMES = {
    io.BytesIO: "io.BytesIO",
    torch.Generator: "torch.Generator",
    np.random.Generator: "numpy.random.Generator",
    np.random.RandomState: "numpy.random.RandomState",
}


def class_name(obj: Any) -> str:
    """The name that a checkpoint records for an object's class."""
    kind = type(obj)
    if kind in values.TYPES and isinstance(obj, dict):
        keys = sorted({class_name(key) for key in obj if _key_form(key)})
        return _KEYED_BY + ", ".join(keys) if keys else "defaultdict with a factory of its own"
    return _STOCK_NAMES.get(kind) or f"{kind.__module__}.{kind.__qualname__}"


def example_of(kind: str, data: Any, live: Mapping[str, Any]) -> Any:
    """An object of the class named `kind`, from which one that holds `data` can be made. None if there is none.

    `live` has objects of the live state, by the names of their classes.
    """
    if kind in _STOCK:
        return _STOCK[kind](data)
    if kind.startswith(_KEYED_BY) and (key := live.get(kind.removeprefix(_KEYED_BY))) is not None:
        example = copy.copy(data)
        example.clear()
        example[key] = None
        return example
    return live.get(kind)


def form_of(value: Any) -> Form | None:
    """The form of a value's class, or None if it has none. Of the plain types, namespaces and some dicts have one."""
    kind = type(value)
    if kind in NAMESPACES:
        return _FIELDS
    if kind in values.TYPES and isinstance(value, dict) and (_has_typed_keys(value) or _has_own_factory(value)):
        return _MAPPING
    if kind in values.TYPES or isinstance(value, np.generic | type | random.SystemRandom):
        return None
    if isinstance(value, imported("omegaconf", "Container")):
        return _CONFIG
    if isinstance(value, imported("pydantic.main", "BaseModel")):
        return dataclasses.replace(_MODEL, fill=None) if value.model_config.get("frozen") else _MODEL
    if isinstance(value, tuple) and hasattr(kind, "_make") and not isinstance(value, enum.Enum):
        return _NAMED_TUPLE
    for kinds, form in (
        (enum.Enum, _MEMBER),
        (str, _TEXT),
        (dict | collections.UserDict, _MAPPING),
        (list | collections.UserList, _LIST),
        (io.BytesIO, _BUFFER),
        (torch.Generator, _TORCH),
        (np.random.Generator | np.random.BitGenerator, _NUMPY),
        (np.random.RandomState, _RANDOM_STATE),
        (random.Random, _PYTHON),
        (argparse.Namespace | types.SimpleNamespace, _FIELDS),
    ):
        if isinstance(value, kinds):
            return form
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(_FIELDS, fill=None) if kind.__dataclass_params__.frozen else _FIELDS
    return None
