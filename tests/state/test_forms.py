"""Dataclasses, enums, configs, generators and their like are stored as data, and load into live objects."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import random
import types
import typing

import numpy as np
import omegaconf
import pydantic
import pytest
import torch
from torch import nn

import dcheckpoint as dc
from tests.state.test_values import Box
from tests.support.compare import assert_same


class Stage(enum.Enum):
    EARLY = (1, object)
    LATE = (2, object)


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Split(enum.StrEnum):
    TRAIN = "TEST"
    TEST = "held out"


class Label(str):
    pass


class Cursor(typing.NamedTuple):
    shard: int
    stage: Stage


class Options(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass(slots=True)
class Record:
    loss: float
    cursor: Cursor | None = None


@dataclasses.dataclass(frozen=True)
class Frozen:
    rate: float
    held: typing.Any = None


class Inner(pydantic.BaseModel, frozen=True):
    depth: int


class Settings(pydantic.BaseModel, extra="allow"):
    inner: Inner
    split: Split = Split.TRAIN
    _calls: int = 0


def settings(depth, **others):
    made = Settings(inner=Inner(depth=depth), **others)
    made._calls = depth
    return made


def load_into(live, saved, path):
    dc.save({"it": saved}, path, overwrite=True)
    state = {"it": live}
    assert not dc.load(state, path).notes
    return state["it"]


IMMUTABLE = {
    "enum": (Stage.LATE, Stage.EARLY),
    "flags": (Access.READ | Access.WRITE, Access(0)),
    "text enum": (Split.TRAIN, Split.TEST),
    "text": (Label("a"), Label("")),
    "named tuple": (Cursor(3, Stage.LATE), Cursor(0, Stage.EARLY)),
    "frozen": (Frozen(0.5, Frozen(2)), Frozen(0.1, Frozen(1))),
    "none now": (None, Record(0.0)),
}
MUTABLE = {
    "dataclass": lambda n: Record(n, Cursor(n, Stage.LATE if n else Stage.EARLY)),
    "dict subclass": lambda n: Options(rate=n, sizes=[1] * n),
    "user list": lambda n: collections.UserList([1] * n),
    "own factory": lambda n: collections.defaultdict(lambda: 1, dict.fromkeys(range(n), 5)),
    "enum keys": lambda n: {Stage.EARLY: n} | ({Stage.LATE: 1} if n else {}),
    "namespace": lambda n: argparse.Namespace(rate=n),
    "namespace of objects": lambda n: types.SimpleNamespace(record=Record(n)),
    "pydantic": lambda n: settings(n, **({"split": Split.TEST, "more": 1} if n else {})),
    "omegaconf": lambda n: omegaconf.OmegaConf.create({"a": {"b": n}, "c": [{"d": n}] * (3 - n), "e": "${a.b}"}),
    "growing list": lambda n: [Record(index) for index in range(1 + n)],
    "shrinking list": lambda n: [Record(index) for index in range(2 - n)],
    "shrinking dict": lambda n: {index: Record(index) for index in range(3 - n)},
}


@pytest.mark.parametrize("kind", IMMUTABLE)
def test_an_object_that_cannot_change_is_replaced_by_one_of_its_class(tmp_path, kind):
    saved, live = IMMUTABLE[kind]
    before = repr(live)
    loaded = load_into(live, saved, tmp_path)
    assert (type(loaded), loaded, repr(loaded), repr(live)) == (type(saved), saved, repr(saved), before)


@pytest.mark.parametrize("kind", MUTABLE)
def test_any_other_is_filled_in_place(tmp_path, kind):
    saved, live = MUTABLE[kind](2), MUTABLE[kind](0)
    assert load_into(live, saved, tmp_path) is live
    assert live == saved


@pytest.mark.parametrize("kind", MUTABLE)
def test_they_load_inside_a_state_dict(tmp_path, kind):
    saved = MUTABLE[kind](2)
    loaded = load_into(Box(inner=Box(it=MUTABLE[kind](0))), Box(inner=Box(it=saved)), tmp_path)
    it = loaded.content["inner"].content["it"]
    assert (type(it), it) == (type(saved), saved)


def test_modules_optimizers_and_tensors_in_a_frozen_dataclass_are_filled(tmp_path):
    def job(steps):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        return Frozen(0.1, [model, Frozen(0.2, optimizer), torch.rand(3)])

    saved, live = job(2), job(0)
    model, holder, tensor = live.held
    assert load_into(live, saved, tmp_path) is live
    assert_same([model, holder.held, tensor], [saved.held[0], saved.held[1].held, saved.held[2]])


def test_attributes_beside_the_fields_are_kept_and_caches_dropped(tmp_path):
    @dataclasses.dataclass
    class Meter:
        total: int

        def __post_init__(self):
            self.first = self.total

        @functools.cached_property
        def double(self):
            return 2 * self.total

    live = Meter(0)
    assert live.double == 0
    load_into(live, Meter(4), tmp_path)
    assert (live.first, live.double) == (4, 8)


def test_a_config_keeps_its_nodes_flags_and_interpolations(tmp_path, monkeypatch):
    def config(rate):
        made = omegaconf.OmegaConf.create({"optim": {"lr": rate}, "token": "${oc.env:TOKEN}", "later": "???"})
        omegaconf.OmegaConf.set_struct(made, True)
        omegaconf.OmegaConf.set_readonly(made, True)
        return made

    monkeypatch.setenv("TOKEN", "secret")
    live = config(0.1)
    node = live.optim
    load_into(live, config(0.5), tmp_path)
    assert node.lr == 0.5 and omegaconf.OmegaConf.is_readonly(live)
    assert dc.open(tmp_path)["it"] == {"optim": {"lr": 0.5}, "token": "${oc.env:TOKEN}", "later": "???"}


GENERATORS = {
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.randn(3, generator=g).tolist()),
    "numpy": (np.random.default_rng, lambda g: (g.random(dtype="f4"), g.spawn(1)[0].random())),
    "philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
    "random state": (np.random.RandomState, lambda g: g.normal()),
    "python": (random.Random, lambda g: g.gauss()),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_goes_on_with_the_saved_stream(tmp_path, kind):
    make, draw = GENERATORS[kind]
    saved, live = make(1), make(2)
    draw(saved)
    assert load_into(live, saved, tmp_path) is live
    made = load_into(None, saved, tmp_path)
    for _ in range(2):
        assert draw(live) == draw(made) == draw(saved)


@pytest.mark.parametrize("live", [None, io.BytesIO(b"a longer text")])
def test_a_buffer_keeps_its_bytes_and_position(tmp_path, live):
    saved = io.BytesIO(b"abc")
    saved.seek(1)
    loaded = load_into(live, saved, tmp_path)
    assert (loaded.getvalue(), loaded.read()) == (b"abc", b"bc")


def test_a_class_may_come_from_elsewhere_in_the_live_state(tmp_path):
    saved = {"now": Stage.LATE, "best": Stage.EARLY, "steps": collections.Counter({Stage.EARLY: 3})}
    assert_same(load_into({"now": Stage.EARLY, "best": None, "steps": collections.Counter()}, saved, tmp_path), saved)


def test_one_object_under_two_names_takes_each_value(tmp_path):
    assert load_into([Record(0)] * 2, [Record(1), Record(2)], tmp_path) == [Record(1), Record(2)]


def test_with_no_live_object_of_the_class_the_data_comes_with_a_warning(tmp_path, caplog):
    dc.save({"history": [Record(0.5, Cursor(1, Stage.LATE))]}, tmp_path)
    state = {"history": []}
    dc.load(state, tmp_path)
    assert state["history"] == [{"loss": 0.5, "cursor": (1, "LATE")}]
    assert "history/0" in caplog.text and "Record" in caplog.text


@pytest.mark.parametrize(
    ("saved", "live", "cause"),
    [
        (enum.Enum("Stage", "GONE").GONE, Stage.EARLY, "does not fit a Stage"),
        ((1, 2, 3), collections.namedtuple("Pair", "a b")(0, 0), "does not fit a Pair"),
        (3, Record(0), "does not fit a Record"),
        ([1], collections.UserDict(), "does not fit a UserDict"),
        ({"loss": 1}, Record(0), "lacks it/cursor"),
        ({"loss": 1, "cursor": None, "gone": 2}, Record(0), "no rank takes its it/gone"),
        (np.random.Generator(np.random.Philox()), np.random.default_rng(), "does not fit|lacks"),
    ],
)
def test_data_that_does_not_fit_is_refused_before_anything_changes(tmp_path, saved, live, cause):
    dc.save({"first": torch.ones(1), "it": saved}, tmp_path)
    state = {"first": torch.zeros(1), "it": live}
    with pytest.raises(dc.CheckpointError, match=cause):
        dc.load(state, tmp_path)
    assert state["first"] == 0 and state["it"] is live
