import itertools
import random

import numpy as np
import pytest
import torch

import dcheckpoint as dc
from dcheckpoint.data.order import Order
from dcheckpoint.data.steps import Steps


class Augmented(list):
    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.randn(), torch.rand(()).item()])


def take(batches, count):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


def test_the_order_never_changes():
    assert take(dc.ResumableLoader(range(10**9), 4), 1) == [[413309600, 364955712, 238104433, 977393542]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_load_redirects_an_iterator_and_repeats_the_augmentations(tmp_path, workers):
    expected = take(dc.ResumableLoader(Augmented(range(10)), 4), 9)
    assert len({row[2] for batch in expected for row in batch}) == 36
    loader = dc.ResumableLoader(Augmented(range(10)), 4, num_workers=workers)
    batches = iter(loader)
    np.random.seed(0)
    assert take(batches, 3) == expected[:3]
    dc.save({"data": loader}, tmp_path / "step")
    first = np.random.randn()
    take(batches, 2)
    assert [first, np.random.randn()] == np.random.RandomState(0).randn(2).tolist()
    dc.load({"data": loader}, tmp_path / "step")
    assert take(batches, 6) == expected[3:]
    with pytest.raises(dc.MismatchError, match="10 samples"):
        dc.ResumableLoader(range(11), 4).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("length", range(3, 30))
def test_a_ragged_end_gives_every_rank_a_batch_and_every_sample_once(length):
    shares = [list(Steps(Order(length, 0, True), 0, length, 2, False, rank, 3).batches()) for rank in range(3)]
    assert len(set(map(len, shares))) == 1 and all(map(all, shares))
    assert sorted(index for share in shares for batch in share for index in batch) == list(range(length))
