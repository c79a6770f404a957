import pytest
import torch

from dcheckpoint.storage.local_files import LocalReader


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a local file."""
    counts, read_into = [], LocalReader.read_into

    def counted(reader, buffer, offset, count):
        counts.append(count)
        read_into(reader, buffer, offset, count)

    monkeypatch.setattr(LocalReader, "read_into", counted)
    return counts
