import json

import pytest
import torch
from click.testing import CliRunner

import dcheckpoint as dc
from dcheckpoint.cli import main


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.fixture
def cli():
    """Runs a command, checks its exit code, and gives its parsed JSON, its text, or its one line of error."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        if code > 1:
            assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
        if "--json" in arguments:
            return json.loads(result.stdout, parse_constant=refuse)
        return result.stderr if code > 1 else result.stdout

    return run


@pytest.fixture
def run(tmp_path):
    """Steps 10 to 40, each with weights that equal its number."""
    with dc.CheckpointManager(tmp_path / "run", every=10) as manager:
        for step, loss in {10: 0.5, 20: 0.25, 30: float("nan"), 40: 0.75}.items():
            manager.save(step, {"model": {"w": torch.full((4,), float(step))}}, metrics={"loss": loss})
    return tmp_path / "run"


@pytest.fixture
def saved(tmp_path):
    def write(state, name="a.pt"):
        torch.save(state, tmp_path / name)
        return tmp_path / name

    return write
