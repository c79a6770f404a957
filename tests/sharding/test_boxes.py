"""Boxes and tilings, against tensors that are painted element by element."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcheckpoint.errors import CheckpointError
from dcheckpoint.sharding.box import Box, cover_fault, flat_boxes, slabs
from dcheckpoint.sharding.kin import Selector, digest_of, kin_of
from dcheckpoint.sharding.tiling import tile

shapes = st.lists(st.integers(1, 5), max_size=3).map(tuple)


def elements(shape, *boxes):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    return [int(number) for box in boxes for number in numbers[box.slices].flatten()]


def box_in(data, shape):
    ends = [sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape]
    return Box(tuple(start for start, _ in ends), tuple(stop - start for start, stop in ends))


def cover_of(data, shape):
    boxes = [Box.whole(shape)]
    for _ in range(data.draw(st.integers(0, 6)) if shape else 0):
        box, dim = data.draw(st.sampled_from(boxes)), data.draw(st.integers(0, len(shape) - 1))
        if box.shape[dim] > 1:
            start, length = box.offset[dim], data.draw(st.integers(1, box.shape[dim] - 1))
            boxes.remove(box)
            boxes += [box.along(dim, start, length), box.along(dim, start + length, box.shape[dim] - length)]
    return boxes


@given(shapes, st.data())
def test_an_intersection_is_the_common_elements(shape, data):
    one, other = box_in(data, shape), box_in(data, shape)
    common, expected = one.intersect(other), sorted(set(elements(shape, one)) & set(elements(shape, other)))
    assert (common and elements(shape, common)) == (expected or None)
    if common:
        assert [elements(shape, one)[at] for at in elements(one.shape, common.within(one))] == expected


@given(shapes, st.data())
def test_flat_boxes_hold_the_range_in_order(shape, data):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    boxes = list(flat_boxes(shape, start, stop))
    assert elements(shape, *boxes) == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@given(shapes, st.integers(1, 30), st.data())
def test_slabs_hold_the_box_in_order(shape, limit, data):
    box = box_in(data, shape)
    parts = list(slabs(box, limit))
    assert elements(shape, *parts) == elements(shape, box) and all(part.numel <= limit for part in parts)


@given(shapes, st.data())
def test_only_exact_covers_are_tilings(shape, data):
    boxes = cover_of(data, shape)[data.draw(st.integers(0, 1)) :]
    boxes += [box_in(data, shape) for _ in range(data.draw(st.integers(0, 2)))]
    boxes = [box for box in boxes if box.numel]
    counts = np.bincount(elements(shape, *boxes), minlength=math.prod(shape))
    fault = cover_fault(shape, boxes)
    assert (fault is None) == (counts == 1).all()
    if fault:
        assert (counts > 1).any() if "overlap" in fault else (counts == 0).any()
        with pytest.raises(CheckpointError, match=r"gap|overlap"):
            tile(shape, boxes)


@given(shapes, st.data())
def test_a_tiling_finds_the_cells_that_a_box_reaches(shape, data):
    (tiling, cells), box = tile(shape, cover_of(data, shape)), box_in(data, shape)
    assert tiling.is_sound() and tiling.count == len(cells)
    if wanted := set(elements(shape, box)):
        assert tiling.cells_in(box) == [at for at, cell in enumerate(cells) if wanted & set(elements(shape, cell))]


@given(st.lists(st.lists(st.sets(st.sampled_from("abcde"), min_size=1).map(sorted), max_size=3), max_size=3))
def test_kin_have_the_same_holders_and_can_be_selected(ranks):
    lists = {digest_of(names): names for bundles in ranks for names in bundles}
    kin = kin_of([[digest_of(names) for names in bundles] for bundles in ranks], lists)
    assert sorted(name for each in kin for name in each.names) == sorted({n for names in lists.values() for n in names})
    for each in kin:
        for name in each.names:
            assert each.holders == [(r, i) for r, own in enumerate(ranks) for i, held in enumerate(own) if name in held]
        for rank, index in each.holders:
            names = ranks[rank][index]
            assert Selector(lists).select(digest_of(names), each.names).of(names) == each.names
