"""Plain values, containers and objects come back with their types, in the saved structure."""

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import pathlib
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dcheckpoint as dc
from dcheckpoint.state import values
from tests.support.compare import assert_same

VALUES = {
    "none": None,
    "flags": [True, 1, 1.0, -0.0],
    "big": [-(2**200), 2**64, -(2**63) - 1],
    "floats": (float("nan"), float("inf"), 1 + 2j),
    "text": ["", "é/%", b"\0\xff", bytearray(b"ab")],
    "keys": {1: "a", "1": "b", (2, "x"): {None: ()}, 2**70: [], b"k": {}},
    "sets": [{1, "a"}, frozenset({(1, 2)})],
    "collections": [
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], 3),
        range(1, 9, 2),
    ],
    "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 2)), np.array(["ab"]), np.array(3.0)],
    "scalars": [np.float32(1.5), np.float64(2), np.bool_(True), np.int64(3)],
    "torch": [torch.Size([2]), torch.bfloat16, torch.device("cpu")],
    "others": [pathlib.Path("/a"), datetime.datetime(2020, 1, 2), decimal.Decimal("1.10"), fractions.Fraction(1, 3)],
    "namespaces": [argparse.Namespace(lr=1), types.SimpleNamespace(a=(1,))],
    "large": np.arange(100_000),
    "empty": [[], {}, ()],
}


class Box:
    """Its state dict holds copies."""

    def __init__(self, **content):
        self.content = content

    def state_dict(self):
        return {key: item.clone() if torch.is_tensor(item) else item for key, item in self.content.items()}

    def load_state_dict(self, state):
        self.content = state


def test_values_keep_their_types(tmp_path):
    dc.save(VALUES, tmp_path, max_shard_size=200_000)
    state = dict.fromkeys(VALUES)
    dc.load(state, tmp_path)
    assert_same(state, VALUES)
    assert_same({key: dc.open(tmp_path)[key] for key in VALUES}, VALUES)


atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3)
keys = st.text("a/%.0", max_size=3) | st.integers(1, 3) | st.tuples(st.integers(0, 1)) | st.none()


def trees(leaves):
    def containers(inner):
        listed = st.lists(inner, max_size=3)
        return listed | listed.map(tuple) | st.dictionaries(keys, inner, max_size=3)

    return st.recursive(leaves, containers, max_leaves=6)


@given(trees(atoms))
def test_any_value_survives_encoding(value):
    assert_same(values.decode(values.encode(value, "value"), "value"), value)


mixed = trees(atoms | st.lists(st.integers(0, 9), max_size=2).map(torch.tensor))


@given(saved=mixed)
def test_any_tree_is_built_where_there_is_nothing(tmp_path_factory, saved):
    path, state = tmp_path_factory.mktemp("tree"), {"tree": None}
    dc.save({"tree": saved}, path)
    dc.load(state, path)
    assert_same(state["tree"], saved)


def test_an_object_gets_the_saved_structure(tmp_path):
    one, two = torch.ones(1), torch.ones(2)
    pairs = {
        "absent": (two, None),
        "gone": (None, two),
        "resized": (torch.rand(3, 2), torch.zeros(1)),
        "typed": (torch.arange(3), torch.empty(0)),
        "grown": ([one, two, 3], [torch.zeros(1)]),
        "shrunk": ([one], [torch.zeros(1), torch.zeros(2), 3]),
        "emptied": ([], [torch.zeros(1)]),
        "tuple": ((one, 1), [torch.zeros(1), 0]),
        "list": ([one, 1], (torch.zeros(1), 0)),
        "other keys": ({1: one, "b": 2}, {"c": 3, 1: torch.zeros(1)}),
        "now a dict": ({"a": one}, [torch.zeros(1)]),
        "now a list": ([one], {"a": torch.zeros(1)}),
        "now a tensor": (two, [torch.zeros(1)]),
        "deque": (collections.deque([one], 4), None),
    }
    saved = {key: pair[0] for key, pair in pairs.items()} | {"new": two}
    dc.save({"box": Box(**saved)}, tmp_path)
    box = Box(**{key: pair[1] for key, pair in pairs.items()})
    dc.load({"box": box}, tmp_path)
    assert_same(box.content, saved)


def test_containers_and_tensors_are_loaded_in_place(tmp_path):
    saved = {"history": [1, 2, 3], "nested": {"step": 4, "sums": [torch.ones(2), torch.ones(3)]}, "short": [1]}
    dc.save(saved, tmp_path)
    first, history, short = torch.zeros(2), [], [7, 8]
    nested = {"step": 0, "sums": [first]}
    dc.load({"history": history, "nested": nested, "short": short}, tmp_path)
    assert_same({"history": history, "nested": nested, "short": short}, saved)
    assert nested["sums"][0] is first


def test_a_rollback_drops_later_items_but_no_named_field(tmp_path):
    saved = {"losses": {100: 1.0}, "seen": collections.Counter("a"), "fields": {"step": 1}}
    dc.save(saved, tmp_path)
    live = {"losses": {100: 1.0, 200: 0.5}, "seen": collections.Counter("ab"), "fields": {"step": 2, "new": 3}}
    assert dc.load(live, tmp_path, strict=False).missing == ["fields/new"]
    assert_same(live, saved | {"fields": {"step": 1, "new": 3}})


def test_a_list_of_modules_does_not_grow(tmp_path):
    dc.save({"chunks": [nn.Linear(1, 1), nn.Linear(1, 1)]}, tmp_path)
    with pytest.raises(dc.CheckpointError, match="no rank takes its chunks/1/bias"):
        dc.load({"chunks": [nn.Linear(1, 1)]}, tmp_path)


def test_one_placeholder_under_several_names_takes_each_value(tmp_path):
    saved = {"a": [1], "b": [2], "c": {"x": 1}, "d": {"y": 2}}
    dc.save(saved, tmp_path)
    state = dict.fromkeys("ab", []) | dict.fromkeys("cd", {})  # noqa: RUF024
    dc.load(state, tmp_path)
    assert_same(state, saved)


def test_extra_state_is_built_like_an_object(tmp_path):
    class Counting(nn.Linear):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, extra):
            self.extra = extra

    saved, live = (nn.Sequential(*(Counting(2, 2) for _ in range(3))) for _ in range(2))
    saved[0].extra, saved[1].extra, saved[2].extra = {"amax": torch.rand(3), "n": (1,)}, torch.arange(5).byte(), "text"
    live[1].extra = torch.empty(0, dtype=torch.uint8)
    dc.save(saved, tmp_path)
    dc.load(live, tmp_path)
    assert_same(live.state_dict(), saved.state_dict())


def test_keys_are_escaped(tmp_path):
    def state(n):
        model = nn.ParameterDict({"x/y%": torch.full([1], n)})
        return {
            "a/b": {"50%": torch.full([1], n), "%2F": n, "%kind": n, "": torch.full([2], n)},
            "a": {"b": n},
            "m": model,
        }

    dc.save(state(1.0), tmp_path)
    assert set(dc.open(tmp_path)) == {"a%2Fb/50%25", "a%2Fb/%252F", "a%2Fb/%25kind", "a%2Fb/", "a", "m/x%2Fy%25"}
    live = state(0.0)
    dc.load(live, tmp_path)
    assert_same(live, state(1.0))


def loop():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "builtins.object"),
        (lambda: 0, "function"),
        ({enum.Enum("Kind", "A").A}, "Kind"),
        ({enum.Enum("Kind", "A").A: 1, "A": 2}, "stored alike"),
        (types.MappingProxyType({}), "mappingproxy"),
        (np.array([None]), "array of objects"),
        (loop(), "levels, or itself"),
        ({1: torch.ones(1), "1": torch.ones(1)}, "read the same"),
        (dc.Parts([3]), "Parts takes"),
    ],
)
def test_what_would_not_come_back_is_refused_by_name(tmp_path, value, cause):
    with pytest.raises(dc.CheckpointError, match=f"culprit.*{cause}"):
        dc.save({"fine": 1, "culprit": value}, tmp_path / "c")
    assert not (tmp_path / "c" / "manifest.json").exists()
