"""The real planner, for seeded random layouts whose ranks all live in this process."""

import collections
import itertools
import random

import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.saving import plan as planning
from dcheckpoint.saving.describe import describe, plan_files
from dcheckpoint.state.entries import Namer
from dcheckpoint.state.tensors import view_piece
from dcheckpoint.state.walk import walk


def planned(ranks, cap=10**9):
    """For each rank's state and layout, the name, box and values of all that it would write."""
    tensors = [walk(state, Namer(layout)).entries.tensors for state, layout in ranks]
    described = [describe(own, {}) for own in tensors]
    lists = {digest: names for own in described for digest, names in own.lists.items()}
    plan = planning.assign(planning.survey([own.description for own in described], lists), {})
    written = []
    for rank, own in enumerate(tensors):
        files = plan_files(described[rank], plan.shares[rank], own, rank, cap)
        assert all(file.file.size <= cap for file in files)
        items = [item for file in files for item in file.items]
        written.append([(i.name, i.box, view_piece(own[i.source.index].local, i.source.piece)) for i in items])
    return plan, written


def random_job(draw):
    """Whole tensors, and what each rank of a data x tensor x pipeline parallel job holds of them."""
    data, parts, stages = draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 2)
    wholes, kinds = {}, {}
    for family in range(draw.randint(1, 4)):
        shape = [draw.choice([0, 1, 2, 5, 7, 12, 12, 30]) for _ in range(draw.randint(0, 3))]
        dim = draw.randrange(len(shape)) if shape and draw.random() < 0.6 else None
        kind = (dim, draw.random() < 0.3, draw.choice([None, *range(stages)]))
        for number in range(draw.randint(1, 6)):
            name = f"t{family}.{number}"
            wholes[name], kinds[name] = torch.randint(1 << 30, shape), kind
    ranks = []
    for replica, index, stage in itertools.product(range(data), range(parts), range(stages)):
        state, splits = {}, {}
        for name, (dim, flat, home) in kinds.items():
            if home in (None, stage):
                local, specs = wholes[name], []
                if dim is not None:
                    local, specs = local.tensor_split(parts, dim)[index], [dc.Split(dim, index, parts)]
                if flat:
                    start, stop = (local.numel() * n // data for n in (replica, replica + 1))
                    local, specs = local.flatten()[start:stop], [*specs, dc.Flat(tuple(local.shape), start, stop)]
                state[name] = local.clone()
                splits |= {name: specs} if specs else {}
        ranks.append((state, dc.Layout(splits=splits)))
    draw.shuffle(ranks)
    return wholes, ranks


@pytest.mark.parametrize("worth_cutting", [64, 1 << 24])
def test_every_element_is_written_exactly_once_by_the_rank_that_the_manifest_names(monkeypatch, worth_cutting):
    monkeypatch.setattr(planning, "_WORTH_CUTTING", worth_cutting)
    for seed in range(120):
        torch.manual_seed(seed)
        wholes, ranks = random_job(draw := random.Random(seed))
        plan, written = planned(ranks, draw.choice([5_000, 10**9]))
        groups = {name: group for group in plan.tensors for name in group.names}
        tilings, rank_lists = list(plan.tables.tilings), list(plan.tables.rank_lists)
        assert {name: tilings[g.tiling].shape for name, g in groups.items()} == {n: w.shape for n, w in wholes.items()}
        times = {name: torch.zeros_like(tensor) for name, tensor in wholes.items()}
        for rank, own in enumerate(written):
            for name, box, values in own:
                assert torch.equal(values, wholes[name][box.slices]), seed
                times[name][box.slices] += 1
                if box.numel:
                    (cell,) = tilings[groups[name].tiling].cells_in(box)
                    assert rank_lists[groups[name].writers][cell] == rank, seed
        assert all((count == 1).all() for count in times.values()), seed


def test_the_holders_of_replicas_write_about_as_much_as_each_other(monkeypatch):
    """A kilobyte here stands for a mebibyte."""
    monkeypatch.setattr(planning, "_WORTH_A_WRITER", 4 << 10)
    monkeypatch.setattr(planning, "_WORTH_CUTTING", 16 << 10)
    for seed in range(30):
        draw = random.Random(seed)
        data, parts = draw.choice([2, 3, 4, 8, 12]), draw.choice([1, 2])
        families = [(draw.choice([1, 2, 3, 7, 32, 50]), draw.choice([3, 20, 90, 240, 960])) for _ in range(5)]
        shapes = {f"t{f}.{n}": (rows, 256) for f, (count, rows) in enumerate(families) for n in range(count)}
        state = {name: torch.empty(()).expand(shape) for name, shape in shapes.items()}
        ranks = [(state, dc.Layout(splits={"*": dc.Split(1, r % parts, parts)})) for r in range(data * parts)]
        written = collections.Counter()
        for rank, own in enumerate(planned(ranks)[1]):
            written[rank] = sum(values.nbytes for *_, values in own)
        even = written.total() / len(ranks)
        assert max(written.values()) <= 1.25 * even + (32 << 10), seed


def test_any_gap_or_overlap_is_refused():
    for seed in range(100):
        draw = random.Random(seed)
        edges = [0, *sorted(draw.sample(range(2, 58, 2), 3)), 60]
        spans = [list(span) for span in itertools.pairwise(edges)]
        index, end = draw.choice([(0, 1), (1, 0), (1, 1), (2, 0), (2, 1), (3, 0)])
        spans[index][end] += (shift := draw.choice([-1, 1]))
        ranks = [({"w": torch.ones(b - a)}, dc.Layout(splits={"w": dc.Flat((3, 4, 5), a, b)})) for a, b in spans]
        with pytest.raises(dc.CheckpointError, match="overlap" if (shift > 0) == bool(end) else "leave a gap"):
            planned(ranks)
