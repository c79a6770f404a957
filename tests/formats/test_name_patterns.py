import pytest
from hypothesis import given
from hypothesis import strategies as st

import dcheckpoint as dc
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats.name_patterns import expand, factor


@given(st.sets(st.text("012a./", max_size=5) | st.text(max_size=40), max_size=200))
def test_patterns_stand_for_exactly_the_names(names):
    single, patterns = factor(names)
    assert sorted(single + [name for pattern in patterns for name in expand(pattern)]) == sorted(names)


def of_values(group):
    return manifests.Manifest("0" * 12, 1, [], [group], {}, [], [], [])


def test_a_manifest_of_many_experts_stays_small():
    names = sorted(f"model/layers.{n}.experts.{e}.w{w}.weight" for n in range(99) for e in range(256) for w in "123")
    manifest = of_values(manifests.Values([*names, "model/norm"], b"\xc0"))
    data = manifests.encode(manifest)
    assert len(data) < 4000
    assert manifests.decode(data, "it") == manifest


def test_patterns_for_too_many_names_are_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifests, "_name_text", lambda manifest: 0)
        data = manifests.encode(of_values(manifests.Values([], b"\xc0", patterns=[[list("0123456789")] * 12])))
    with pytest.raises(dc.CheckpointError, match="at most 5,000,000 names"):
        manifests.decode(data, "it")
