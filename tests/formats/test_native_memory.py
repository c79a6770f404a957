import gc
import weakref

import torch

import dcheckpoint as dc
from dcheckpoint.sharding.box import Box


def test_a_files_index_is_freed_with_its_checkpoint(tmp_path):
    dc.save({"w": torch.ones(3)}, tmp_path)
    file = weakref.ref(dc.open(tmp_path).catalog.tensors["w"].extents(Box.whole((3,)))[0].file)
    gc.collect()
    assert file() is None
