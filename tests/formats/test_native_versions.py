"""A manifest has the lowest version whose readers understand all of it."""

import json

import dcheckpoint as dc
from tests.state.test_forms import Record


def test_only_a_checkpoint_with_such_objects_shuts_out_readers_of_version_1(tmp_path):
    for version, value in enumerate([[{"loss": 1}] * 9, [Record(1)] * 9], 1):
        dc.save({"it": value}, tmp_path, overwrite=True)
        assert json.loads((tmp_path / "manifest.json").read_text())["version"] == version
