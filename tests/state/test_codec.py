"""Every value that the codec accepts reads back with its type and its bits."""

import argparse
import collections
import pathlib
import struct
import types

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import dcheckpoint as dc
from dcheckpoint import dtypes
from dcheckpoint.state import values
from tests.support.compare import bits

PADDED = np.dtype([("a", "u1"), (("title", "b"), ">f8", (2,))], align=True)


def exact(value):
    """A form of `value` that is equal only for the same types, order and bits."""
    if isinstance(value, np.str_ | np.bytes_):
        content = value[:]
    elif isinstance(value, np.ndarray | np.generic):
        fields = value.dtype.names
        content = value.dtype, value.shape, [exact(value[key]) for key in fields] if fields else value.tobytes()
    elif torch.is_tensor(value):
        content = bits(value)
    elif isinstance(value, float | complex):
        content = struct.pack("dd", value.real, value.imag)
    elif isinstance(value, dict):
        content = exact(list(value.items())), getattr(value, "default_factory", None)
    elif isinstance(value, set | frozenset):
        content = sorted(repr(exact(item)) for item in value)
    elif isinstance(value, list | tuple | collections.deque):
        content = list(map(exact, value)), getattr(value, "maxlen", None)
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        content = exact(vars(value))
    else:
        content = repr(value)
    return type(value), content


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(sorted(dtypes.NAME_OF, key=str)))
    rows, columns = draw(st.integers(0, 2)), draw(st.integers(1, 2))
    size = rows * columns * dtype.itemsize
    data = draw(st.lists(st.integers(0, 1 if dtype is torch.bool else 255), min_size=size, max_size=size))
    tensor = torch.tensor(data, dtype=torch.uint8).view(dtype).view(rows, columns) if size else torch.empty(0, 2)
    return draw(st.sampled_from([tensor, tensor[:, 0], *tensor[:1, 0]]))


numpy_dtypes = (
    hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | hnp.byte_string_dtypes() | hnp.nested_dtypes(max_leaves=3)
)
arrays = hnp.arrays(numpy_dtypes, hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=2))
hashable = st.one_of(
    st.none(),
    st.booleans(),
    st.integers() | st.integers(-(2**70), 2**70),
    st.floats(),
    st.complex_numbers(),
    st.text(max_size=3) | st.text("a\0é", max_size=3).map(np.str_),
    st.binary(max_size=3) | st.binary(max_size=3).map(np.bytes_),
    st.builds(range, st.integers(), st.integers(), st.integers(1)),
    st.dates() | st.datetimes().map(lambda time: time.replace(fold=0)) | st.timedeltas(),
    st.decimals(allow_nan=False) | st.fractions(),
    st.text("a/.", max_size=4).map(pathlib.Path),
    st.lists(st.integers(0, 9), max_size=2).map(torch.Size),
    st.sampled_from([torch.bfloat16, torch.qint8, torch.device("cuda:1"), torch.device("meta")]),
)
keys = hashable | st.tuples(hashable) | st.frozensets(hashable, max_size=2)
leaves = st.one_of(
    hashable,
    st.binary(max_size=3).map(bytearray),
    st.sets(keys, max_size=2),
    arrays,
    arrays.map(lambda array: array.T),
    hnp.arrays(numpy_dtypes, ()).map(lambda array: array[()]),
    tensors(),
)


def namespace(kind, fields):
    made = kind()
    vars(made).update(fields)
    return made


def containers(inner):
    lists, dicts = st.lists(inner, max_size=2), st.dictionaries(keys, inner, max_size=2)
    fields = st.dictionaries(st.sampled_from(["lr", "self", "a-b"]), inner)
    return st.one_of(
        lists,
        lists.map(tuple),
        st.builds(collections.deque, lists, st.none() | st.integers(0, 3)),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(collections.Counter),
        st.builds(collections.defaultdict, st.sampled_from([None, int, list]), dicts),
        st.builds(namespace, st.sampled_from([argparse.Namespace, types.SimpleNamespace]), fields),
    )


@settings(max_examples=200)
@given(st.recursive(leaves, containers, max_leaves=4))
@example([np.str_(""), np.bytes_(b""), np.str_("a\0"), np.bytes_(b"\0"), np.void(b""), np.void(b"ab")])
@example([np.zeros(2, PADDED), np.zeros((), PADDED)[()], np.zeros(3, "V0"), np.zeros(2, []), np.array([""])])
@example([np.datetime64("NaT"), np.timedelta64(3, "25s"), np.arange(6)[::-2], np.broadcast_to(1.0, (2, 3))])
@example([torch.tensor(0.1, dtype=torch.bfloat16), torch.tensor([1j]).conj(), torch.ones(1).expand(2, 2)])
def test_what_is_accepted_reads_back(value):
    assert exact(values.decode(values.encode(value, "value"), "value")) == exact(value)


@pytest.mark.parametrize(
    "wrap", [lambda inner: (inner,), lambda inner: collections.deque([inner]), lambda inner: {1: inner}]
)
def test_the_deepest_value_that_is_accepted_reads_back(wrap):
    value, data = 2**70, None
    with pytest.raises(dc.CheckpointError, match="levels"):
        for _ in range(values.MAX_DEPTH + 2):
            data, deepest = values.encode(value, "value"), value
            value = wrap(value)
    assert values.decode(data, "value") == deepest


@pytest.mark.parametrize(
    "value",
    [
        np.zeros(1, {"names": ["a", "b"], "formats": ["i4", "i2"], "offsets": [0, 0]}),
        np.ma.masked_array([1], [True]),
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
        "\ud800",
    ],
    ids=["overlapping fields", "masked", "sparse", "meta", "surrogate"],
)
def test_what_would_not_read_back_is_refused(value):
    with pytest.raises(dc.CheckpointError, match="culprit cannot be stored"):
        values.encode([value], "culprit")
