import argparse

import numpy as np
import pytest
import torch

import dcheckpoint as dc
from tests.support.ranks import run_ranks

NAN, INF = float("nan"), float("inf")


def test_the_same_state_in_other_formats_is_equal(cli, saved, tmp_path):
    weight = torch.tensor([[1.0, NAN, INF]])
    state = {"model": {"embed": weight, "head": weight}, "info": {"loss": NAN, "ids": np.arange(3), "t": torch.ones(1)}}
    dc.save(state, tmp_path / "native")
    assert cli("diff", saved(state), tmp_path / "native", "--json")["compared"] == 5
    dc.export(tmp_path / "native", tmp_path / "hf")
    assert cli("diff", tmp_path / "native", tmp_path / "hf", "--key", "model").startswith("equal")
    assert len(cli("diff", tmp_path / "native", tmp_path / "hf", "--json", code=1)["only_in_a"]) == 3
    cli("diff", saved({"state_dict": state["model"]}), tmp_path / "hf", "--key", "state_dict", "--key-b", "model")


@pytest.mark.parametrize(
    ("a", "b", "elements", "not_finite", "largest"),
    [
        (torch.tensor([1.0, NAN, 0.0]), torch.tensor([1.5, NAN, -0.0]), 1, 0, 0.5),
        (torch.tensor([1.0, NAN, INF, INF]), torch.tensor([3.0, 2.0, -INF, INF]), 3, 2, 2.0),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), 1, 0, 1.0),
        (torch.tensor([0], dtype=torch.uint8), torch.tensor([255], dtype=torch.uint8), 1, 0, 255.0),
        (torch.tensor(True), torch.tensor(False), 1, 0, 1.0),
        (torch.tensor([3j]), torch.tensor([4 + 0j]), 1, 0, 5.0),
        (torch.tensor([2.0]).to(torch.float8_e4m3fn), torch.tensor([2.0]), 0, 0, 0.0),
        (torch.zeros(3_000_000), torch.zeros(3_000_000).index_fill(0, torch.tensor([5, -1]), 7), 2, 0, 7.0),
    ],
)
def test_elements(a, b, elements, not_finite, largest, cli, saved):
    paths = saved({"w": a}), saved({"w": b}, "b.pt")
    report = cli("diff", *paths, "--json", code=1)
    (row,) = report["different"]
    assert (row["elements"], row["not_finite"], report["largest_difference"]) == (elements, not_finite, largest)
    cli("diff", *paths, "--atol", largest, code=1 if not_finite else 0)


def test_shapes_and_values(cli, saved):
    a = saved({"model": {"w": torch.ones(2), "x": torch.ones(1)}, "step": 1, "name": "a"})
    b = saved({"model": {"w": torch.ones(3), "x": torch.zeros(1)}, "step": 2, "name": "a"}, "b.pt")
    lines = [" ".join(line.split()) for line in cli("diff", a, b, code=1).splitlines()]
    assert lines == [
        "differs model/x 1 element, by up to 1",
        "differs model/w float32 [2] in A, float32 [3] in B",
        "differs step 1 in A, 2 in B",
        "not equal: 4 compared, 3 different, 0 only in A, 0 only in B",
        "largest difference: 1 in model/x",
    ]


def save_layouts(rank, folder):
    whole = torch.arange(24.0).view(4, 6)
    for dim in (0, 1):
        state = {"model": {"w": whole.chunk(2, dim)[rank].clone()}, "own": dc.PerRank(rank * dim)}
        dc.save(state, folder / str(dim), layout=dc.Layout(splits={"model/w": dc.Split(dim, rank, 2)}))


def test_layouts_do_not_count_and_each_ranks_own_state_does(cli, tmp_path):
    run_ranks(2, save_layouts, tmp_path)
    cli("diff", tmp_path / "0", tmp_path / "1", "--key", "model")
    assert "own (rank 1)" in cli("diff", tmp_path / "0", tmp_path / "1", code=1)


def test_a_namespace_equals_its_export(cli, saved, tmp_path):
    source = saved({"args": argparse.Namespace(lr=0.1, more=[argparse.Namespace(a=1)]), "w": torch.ones(2)})
    dc.export(source, tmp_path / "out.pt", format="torch", key="")
    assert cli("diff", source, tmp_path / "out.pt").startswith("equal")
