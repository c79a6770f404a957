"""A load that does not fit is refused on all ranks, by name, before anything changes."""

import pytest
import torch
from torch import nn

import dcheckpoint as dc
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def state_of(seed, dtype=torch.float32, **widths):
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(2, n, bias=False) for name, n in ({"first": 2} | widths).items()}).to(dtype)
    return {"step": seed, "history": [seed], "model": model, "optimizer": torch.optim.SGD(model.parameters(), seed)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("strict")
    dc.save(state_of(1, proj=3) | {"other": torch.ones(2), "stats": {"a": torch.ones(1), "b": torch.ones(1)}}, path)
    return path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"proj": 3, "head": 1}, r"lacks model/head.weight, optimizer/model/head.weight"),
        ({}, r"no rank takes its model/proj.weight"),
        ({"prog": 3}, r"lacks model/prog.weight.*nearest names are model/proj.weight"),
        ({"proj": 2}, r"model/proj.weight has the shape \[3, 2\] in the checkpoint, but \[2, 2\].*model/first.weight"),
        ({"proj": 3, "dtype": torch.bfloat16}, r"model/first.weight is float32.*bfloat16.*cast=True"),
    ],
)
def test_a_misfit_changes_nothing(path, options, message):
    live = state_of(2, **options)
    with pytest.raises(dc.CheckpointError, match=message):
        dc.load(live, path)
    assert_same(live, state_of(2, **options))


def test_what_a_lenient_load_reports(path):
    live = state_of(2, head=1) | {"absent": 7, "stats": {"a": torch.zeros(1)}}
    report = dc.load(live, path, strict=False)
    assert report.missing == ["absent", "model/head.weight", "optimizer/model/head.weight"]
    assert report.unexpected == ["model/proj.weight", "stats/b"]
    assert (report.bytes, live["step"], live["absent"]) == (20, 1, 7)
    assert_same(live["model"].first, state_of(1)["model"].first)
    assert_same(live["model"]["head"], state_of(2, head=1)["model"]["head"])
    with pytest.raises(dc.CheckpointError, match="has the shape"):
        dc.load(state_of(2, proj=2), path, strict=False)


def test_ignore_covers_both_sides(path):
    live = state_of(2, head=1)
    report = dc.load(live, path, ignore=["*head.*", "model/proj.weight", "step"])
    assert (report.missing, report.unexpected, report.skipped, live["step"]) == (
        [],
        [],
        ["model/proj.weight", "step"],
        2,
    )
    assert live["history"] == [1]


def test_casts(path):
    for dtype, cast in ((torch.float64, False), (torch.bfloat16, True)):
        live = state_of(2, dtype, proj=3)
        dc.load(live, path, cast=cast)
        assert_same(live["model"], state_of(1, dtype, proj=3)["model"])


def test_other_top_level_keys_are_not_read(tmp_path):
    state = state_of(1)
    state["optimizer"].state[state["model"].first.weight]["momentum_buffer"] = torch.ones(2, 2)
    dc.save(state, tmp_path)
    next(tmp_path.glob("optimizer-*")).unlink()
    live = state_of(2)["model"]
    dc.load(live, tmp_path)
    assert_same(live, state["model"])


def test_progress_counts_up_to_the_total(tmp_path):
    saved, calls = {f"t{n}": torch.rand(50_000) for n in range(4)}, []
    dc.save(saved, tmp_path, max_shard_size=250_000)
    dc.load({name: torch.empty(50_000) for name in saved}, tmp_path, progress=lambda *call: calls.append(call))
    assert len(calls) > 1 and calls == sorted(calls) and calls[-1][0] == calls[0][1] >= 800_000


def test_ranks_take_entries_between_them_and_fail_together(path):
    def job(rank):
        def stage(name, width):
            torch.manual_seed(2)
            return nn.ModuleDict({name: nn.Linear(2, width, bias=False)})

        own = [("first", 2), ("proj", 3)][rank]
        live = stage(*own)
        dc.load(live, path)
        assert_same(live[own[0]], state_of(1, proj=3)["model"][own[0]])
        for second, message in ((("first", 2), "no rank takes"), (("proj", 4), "has the shape")):
            own = [("first", 2), second][rank]
            live = stage(*own)
            with pytest.raises(dc.CheckpointError, match=message):
                dc.load(live, path)
            assert_same(live, stage(*own))

    run_ranks(2, job)
