"""What a `Layout` says of names and parts, and the layouts that are refused."""

import pytest
import torch
from torch import nn

import dcheckpoint as dc
from tests.support.compare import assert_same
from tests.support.ranks import run_ranks


def test_gaps_and_overlaps_are_refused_and_any_uneven_parts_join(tmp_path):
    def job(rank):
        refused = [
            (dc.Split(0, rank, 3), (2,), r"gap.*no rank holds 2"),
            (dc.Split(0, 0, 2), (2 + rank,), "overlap"),
            (dc.Split(0, rank, 2), (2, 2 + rank), "do not join"),
            (dc.Split(0, rank, 2, size=9), (4,), "less than size=9"),
            (dc.Split(0, rank, 2, sections=(4, 4)), (3,), "cannot be cut"),
            (dc.Split(1, rank, 2), (2,), "does not have"),
            (dc.Flat((2, 4), 3 * rank, 3 * rank + 5), (5,), "overlap at element"),
            (dc.Flat((2, 4), 5 * rank, 5 * rank + 3), (3,), "gap at element"),
            (dc.Flat((2, 4), 0, 8), (7,), "needs a plain tensor of shape"),
            ([dc.Split(0, rank, 2)] * rank, (2,), "gap"),
        ]
        for spec, shape, message in refused:
            with pytest.raises(dc.CheckpointError, match=f"culprit.*{message}"):
                dc.save({"culprit": torch.ones(shape)}, tmp_path, layout=dc.Layout({"culprit": spec}))
        with pytest.raises(dc.CheckpointError, match=r"culprit.*gap"):
            dc.save({"culprit": torch.ones(1)}, tmp_path, layout=dc.Layout(indices={"culprit": [2 * rank]}))

        whole, layout = torch.arange(7.0), dc.Layout({"x": dc.Split(0, rank, 2)})
        dc.save({"x": whole.split([0, 7])[rank]}, tmp_path, layout=layout)
        live = torch.zeros([1, 6][rank])
        dc.load({"x": live}, tmp_path, layout=layout)
        assert_same(live, whole.split([1, 6])[rank])
        with pytest.raises(dc.CheckpointError, match=r"x has the shape \[7\] in the checkpoint, but \[6\]"):
            dc.load({"x": torch.zeros(3)}, tmp_path, layout=layout)

    run_ranks(2, job)


def test_one_process_loads_any_ranks_part(tmp_path):
    whole = torch.arange(24.0).view(12, 2)
    dc.save({"x": whole}, tmp_path)
    parts = [
        (dc.Split(0, 4, 5), whole[:0]),
        (dc.Split(0, 4, 5), whole[10:]),
        (dc.Split(0, 1, 2, sections=(8, 4)), whole[[4, 5, 6, 7, 10, 11]]),
        ([dc.Split(0, 1, 2), dc.Split(0, 0, 3)], whole[6:8]),
        ([dc.Split(1, 1, 2), dc.Flat((12, 1), 10, 14)], torch.tensor([21.0, 23, 0, 0])),
    ]
    for spec, expected in parts:
        live = torch.full_like(expected, -1)
        dc.load({"x": live}, tmp_path, layout=dc.Layout({"x": spec}))
        assert_same(live, expected)


def stack(seeds):
    layers = []
    for seed in seeds:
        torch.manual_seed(seed)
        layers.append(nn.Linear(2, 2))
    return nn.ModuleDict({"blocks": nn.ModuleList(layers)})


@pytest.mark.parametrize("rename", [{"model/blocks": "model/h"}, lambda name: name.replace("/blocks.", "/h.")])
def test_rename_follows_indices_and_takes_optimizer_states_along(tmp_path, rename):
    def build(seeds):
        model = stack(seeds)
        return {
            "model": model,
            "optimizer": torch.optim.Adagrad(model.parameters(), initial_accumulator_value=seeds[0]),
        }

    layout = dc.Layout(indices={"model/blocks": [7, 3]}, rename=rename)
    dc.save(build([1, 2]), tmp_path, layout=layout)
    checkpoint = dc.open(tmp_path)
    assert_same(checkpoint["model/h.3.bias"].read(), stack([2]).blocks[0].bias)
    assert checkpoint["optimizer/model/h.7.weight/sum"].read().eq(1).all()
    live = build([3, 4])
    dc.load(live, tmp_path, layout=layout)
    assert_same(live, build([1, 2]))


def test_parts_of_one_rank(tmp_path):
    with pytest.raises(dc.CheckpointError, match=r"two different tensors under the name model/blocks.0.*indices"):
        dc.save(dc.Parts([stack([0]), stack([1])]), tmp_path)
    chunks = dc.Parts([stack([0, 1]), stack([4]), stack([2, 3])])
    dc.save(chunks, tmp_path, layout=dc.Layout(indices={"model/blocks": [0, 1, 4, 2, 3]}))
    live = stack([9] * 5)
    dc.load(live, tmp_path)
    assert_same(live, stack(range(5)))


def test_chunks_that_keep_their_global_numbers_need_no_indices(tmp_path):
    def chunks(seeds):
        blocks = stack(seeds).blocks
        return [nn.ModuleDict({"blocks": nn.ModuleDict({str(n): blocks[n]})}) for n in (1, 0)]

    dc.save(stack([1, 2]), tmp_path)
    live = chunks([3, 4])
    dc.load(dc.Parts(live), tmp_path)
    assert_same(live, chunks([1, 2]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dc.Layout({"*.weight": dc.Split(0, 0, 1), "model/*": dc.Split(1, 0, 1)}), "disagree about model/"),
        (lambda: dc.Layout(indices={"model/blocks": [0]}), "is item 1, but the layout has 1 indices"),
        (lambda: dc.Layout(indices={"model/blocks": [0, -1]}), "negative"),
        (lambda: dc.Layout(rename=lambda name: None), "not a name"),
        (lambda: dc.Layout(rename=lambda name: "same"), "two different"),
        (lambda: dc.Layout({"*": 0}), "needs a Split"),
        (lambda: dc.Layout({"*": [dc.Flat((1,), 0, 1), dc.Split(0, 0, 1)]}), "may end in a Flat"),
        (lambda: dc.Layout([dc.Split(0, 0, 1)]), "splits must be a dict"),
        (lambda: dc.Layout(masters=[torch.ones(1)]), "masters must be a dict"),
        (lambda: dc.Split(0, 2, 2), "rank below parts"),
        (lambda: dc.Split(0, 0.5, 2), "whole numbers"),
        (lambda: dc.Flat((2,), 2, 1), "starts after"),
        (lambda: {"*": dc.Split(0, 0, 1)}, "must be a Layout"),
    ],
)
def test_bad_layouts(tmp_path, make, message):
    with pytest.raises(dc.CheckpointError, match=message):
        dc.save(stack([0, 1]), tmp_path, layout=make())
