import pytest
import torch


@pytest.fixture
def source(tmp_path):
    """Writes any state with torch.save, and gives its path."""

    def write(state, name="source.pt"):
        torch.save(state, tmp_path / name)
        return tmp_path / name

    torch.manual_seed(0)
    return write
