"""A save names a pattern that matches nothing."""

import pytest
from torch import nn

import dcheckpoint as dc


def test_a_misspelt_split_is_refused(tmp_path):
    with pytest.raises(dc.CheckpointError, match="wieght"):
        dc.save(nn.Linear(2, 2), tmp_path, layout=dc.Layout(splits={"model/wieght": dc.Split(0, 0, 2)}))


def test_a_split_of_a_frozen_base_is_no_slip(tmp_path):
    model = nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    dc.save(dc.Trainable(model), tmp_path, layout=dc.Layout(splits={"model/weight": dc.Split(0, 0, 1, size=2)}))
    assert "model/bias" in dc.open(tmp_path)
